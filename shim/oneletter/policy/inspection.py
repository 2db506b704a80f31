"""What a request is read as under its profiles: /inspect, and the encoder's part of a trace."""

import asyncio
from collections.abc import Mapping

from oneletter.decide.protocol import Decider
from oneletter.policy.cascade import EncoderStage
from oneletter.policy.encoder import MAX_CHARACTERS, plain_text
from oneletter.policy.encoder_queue import BatchingEncoder
from oneletter.policy.profile import QuestionPolicy
from oneletter.policy.profile_set import Binding
from oneletter.policy.question_run import too_long_for_encoder
from oneletter.policy.runner import stage_request
from oneletter.policy.start import Followed, followed_policies
from oneletter.schemas.reply import MAX_TRACED_CHARACTERS, Answer, InspectedQuestion, Inspection, TracedRead
from oneletter.schemas.request import Options, Question, Request

Encoders = Mapping[str, BatchingEncoder]
"""By fingerprint."""

_NO_PROMPT = InspectedQuestion(tokens=0, fits=True)


async def inspect_with_profiles(request: Request, binding: Binding, model: Decider, encoders: Encoders) -> Inspection:
    """A calibrated question is shown as its first read of the model, though the encoder may answer before that."""
    followed = followed_policies(request, binding)
    needs_no_model = any(not policy.reads for _, policies in followed for policy in policies.values())
    if needs_no_model and len(plain_text(request.state)) > MAX_CHARACTERS:
        raise too_long_for_encoder()

    parts = [await model.inspect(part) for part in _first_requests(request, binding, followed)]
    questions = dict.fromkeys(request.questions, _NO_PROMPT)
    for part in parts:
        questions |= part.questions
    if request.x_options.trace:
        by_encoder = await asyncio.to_thread(_encoder_reads, request, binding, followed, encoders)
        for name, reads in by_encoder.items():
            questions[name] = questions[name].model_copy(update={"trace": reads + (questions[name].trace or [])})

    if not parts:
        status = binding.status
        return Inspection(
            model=status.model,
            x_fingerprint=status.fingerprint,
            fits=True,
            state_tokens=0,
            input_tokens=0,
            questions=questions,
        )
    counted_again = sum(part.common_tokens for part in parts[1:])
    input_tokens = sum(part.input_tokens for part in parts) - counted_again
    fits = all(part.fits for part in parts)
    return parts[0].model_copy(update={"fits": fits, "input_tokens": input_tokens, "questions": questions})


async def with_encoder_reads(
    answers: dict[str, Answer], request: Request, binding: Binding, followed: Followed, encoders: Encoders
) -> dict[str, Answer]:
    """Start each answer's trace with what its encoder read."""
    by_encoder = await asyncio.to_thread(_encoder_reads, request, binding, followed, encoders)
    traced = dict(answers)
    for name, reads in by_encoder.items():
        traced[name] = answers[name].model_copy(update={"x_trace": reads + (answers[name].x_trace or [])})
    return traced


def _first_requests(request: Request, binding: Binding, followed: Followed) -> list[Request]:
    """The request for the questions that follow no policy, and those for each policy's first read."""
    requests = []
    uncalibrated = dict(request.questions)
    for profile, policies in followed:
        groups: dict[Options, dict[str, Question]] = {}
        for name, policy in policies.items():
            question = uncalibrated.pop(name)
            if policy.reads:
                groups.setdefault(policy.reads[0].options, {})[name] = question
        for options, questions in groups.items():
            requests.append(stage_request(request, binding, profile, questions, options))
    if uncalibrated:
        requests.insert(0, binding.with_default_wording(request).model_copy(update={"questions": uncalibrated}))
    return requests


def _encoder_reads(
    request: Request, binding: Binding, followed: Followed, encoders: Encoders
) -> dict[str, list[TracedRead]]:
    """By id, for the questions that start at an encoder."""
    text = plain_text(request.state)
    characters_left = MAX_TRACED_CHARACTERS
    reads = {}
    for _, policies in followed:
        for name, policy in policies.items():
            if not policy.uses_encoder:
                continue
            encoder = encoders[binding.profiles.encoder_of(policy)]
            if len(text) > MAX_CHARACTERS:
                part = f"skipped, since it takes {MAX_CHARACTERS:,} characters"
                reads[name] = [TracedRead(reader=encoder.pin.name, step="encoder", part=part, text="")]
            elif characters_left < len(text):
                reads[name] = [TracedRead(reader=encoder.pin.name, step="encoder")]
            else:
                reads[name] = _embedded_texts(text, policy, encoder)
                characters_left -= len(text) * len(reads[name])
    return reads


def _embedded_texts(text: str, policy: QuestionPolicy, encoder: BatchingEncoder) -> list[TracedRead]:
    """The probe answers from the whole text. Its content is embedded too, to tell whether it is familiar."""
    stage = policy.stages[0]
    assert isinstance(stage, EncoderStage)
    name = encoder.pin.name
    prefix = encoder.pin.config.prompt if encoder.pin.config else ""
    reads = [TracedRead(reader=name, step="encoder", text=prefix + text)]
    if stage.text_check:
        content, _ = stage.text_check.inspect(text, encoder.vocabulary)
        if content != text:
            part = "its content alone, to tell whether it is familiar"
            reads.append(TracedRead(reader=name, step="encoder", part=part, text=prefix + content))
    return reads
