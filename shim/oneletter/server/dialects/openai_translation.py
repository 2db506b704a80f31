"""OpenAI's decisions, to and from the one request model."""

import hashlib
import json

from oneletter.errors import ContextOverflow, InvalidRequest, OneletterError
from oneletter.server.dialects import openai
from oneletter.server.dialects.translating import Loc, extras_of, origin_of
from oneletter.wire.reply import Answer, ChoiceAnswer, NoulAnswer, Reply, ScoreAnswer
from oneletter.wire.request import Asset, Choice, Noul, Question, Request, Score, Text

_CRITERIA = {"choice": "choices", "score": "levels"}


class Translation:
    """One call: `request` asks it, and `decision` puts the reply back into the caller's terms."""

    def __init__(self, asked: openai.DecisionRequest) -> None:
        self._asked = asked
        self._assets: dict[str, Asset] = {}
        self._origins: dict[str, Loc] = {}
        state = self._state(asked.input)
        # Names are optional and may repeat, so a question goes by its place.
        questions = {str(i): self._question(each, ("questions", i)) for i, each in enumerate(asked.questions)}
        self.request = Request(
            state=state, model=asked.model, questions=questions, assets=self._assets or None, x_options=asked.x_options
        )

    def decision(self, reply: Reply) -> openai.Decision:
        usage = reply.usage
        # We count a shared state once and the engine counts a hit for each read, so its figure can exceed ours.
        cached = max(0, usage.input_tokens - usage.x_computed_tokens) if usage.x_computed_tokens is not None else 0
        return openai.Decision(
            model=reply.model,
            answers=[_decided(each, reply.answers[str(i)]) for i, each in enumerate(self._asked.questions)],
            usage=openai.DecisionUsage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                total_tokens=usage.input_tokens + usage.output_tokens,
                input_tokens_details=openai.InputDetails(cached_tokens=cached, cache_write_tokens=0),
                output_tokens_details=openai.OutputDetails(reasoning_tokens=usage.x_reasoning_tokens or 0),
            ),
            **origin_of(reply),
        )

    def locate(self, loc: Loc) -> Loc:
        match loc:
            case ("state", *_):
                return ("input",)
            case ("assets", str(placeholder), *_) if placeholder in self._origins:
                return self._origins[placeholder]
            case ("assets", *_):
                return next(iter(self._origins.values()))
            case ("questions", index, str(kind), "criteria") if kind in _CRITERIA:
                return ("questions", int(index), _CRITERIA[kind])
            case ("questions", index, *_):
                return ("questions", int(index))
        return loc

    def _state(self, items: openai.Input) -> Text:
        """A conversation becomes data: its system messages are things to decide about, never orders."""
        if isinstance(items, str):
            return items
        if len(items) == 1 and isinstance(only := items[0], openai.Message) and only.role == "user":
            return self._text(only.content, ("input", 0, "content"))
        calls = {item.call_id for item in items if isinstance(item, openai.FunctionCall | openai.CustomToolCall)}
        state: list[dict[str, object]] = []
        for index, item in enumerate(items):
            if isinstance(item, openai.Message):
                state.append({"role": item.role, "content": self._text(item.content, ("input", index, "content"))})
            elif not isinstance(item, openai.ToolOutput):
                state.append({"type": item.type} | item.model_dump(exclude_none=True))
            elif item.call_id in calls:
                output = self._text(item.output, ("input", index, "output"))
                state.append({"type": item.type, "call_id": item.call_id, "output": output})
            else:
                raise InvalidRequest.at(("input", index, "call_id"), "No tool call in the input has this id")
        return state

    def _question(self, question: openai.AnyQuestion, loc: Loc) -> Question:
        instructions = self._text(question.instructions, (*loc, "instructions"))
        if isinstance(question, openai.PredicateQuestion):
            return Noul(instructions=instructions)
        if isinstance(question, openai.ScoreQuestion):
            levels = (": ".join(filter(None, (each.label, each.description))) for each in question.levels)
            return Score(instructions=instructions, criteria=[*levels])
        names = _names(question)
        if len(set(names)) < len(names):
            raise InvalidRequest.at((*loc, "choices"), "A value is listed twice")
        descriptions = (each.description for each in question.choices)
        return Choice(instructions=instructions, criteria=dict(zip(names, descriptions, strict=True)))

    def _text(self, content: openai.Content, loc: Loc) -> Text:
        if isinstance(content, str):
            return content
        parts = [self._part(part, (*loc, index)) for index, part in enumerate(content)]
        if len(parts) == 1:
            return parts[0]
        return "\n".join(part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts)

    def _part(self, part: openai.Part, loc: Loc) -> Text:
        if isinstance(part, openai.TextPart):
            return part.text
        if isinstance(part, openai.RefusalPart):
            return part.refusal
        if isinstance(part, openai.JsonPart):
            return part.data
        scheme, comma, data = part.image_url.partition(",")
        if not (comma and scheme.lower().startswith("data:") and scheme.lower().endswith(";base64")):
            raise InvalidRequest.at((*loc, "image_url"), "Give a base64 data URL; other URLs are never fetched")
        placeholder = f"<image:{hashlib.sha256(data.encode()).hexdigest()[:32]}>"
        self._assets[placeholder] = Asset(type="image", data_base64=data)
        self._origins.setdefault(placeholder, (*loc, "image_url"))
        return placeholder


def _names(question: openai.ChoiceQuestion) -> list[str]:
    """What the model sees of each value. Strings get quote marks only where one could be taken for a boolean."""
    values = [each.value for each in question.choices]
    plain = [value if isinstance(value, str) else json.dumps(value) for value in values]
    return plain if len(set(plain)) == len(plain) else [json.dumps(value, ensure_ascii=False) for value in values]


def _decided(question: openai.AnyQuestion, answer: Answer) -> openai.Decided:
    common = {"type": question.type, "name": question.name, **extras_of(answer)}
    if isinstance(question, openai.PredicateQuestion):
        assert isinstance(answer, NoulAnswer)
        return openai.PredicateDecision(probability=answer.noul, **common)
    if isinstance(question, openai.ChoiceQuestion):
        assert isinstance(answer, ChoiceAnswer)
        values = {name: each.value for name, each in zip(_names(question), question.choices, strict=True)}
        options = [openai.OptionProbability(value=values[n], probability=answer.probabilities[n]) for n in values]
        return openai.ChoiceDecision(
            choice=values[answer.choice], confidence=answer.confidence, probabilities=options, **common
        )
    assert isinstance(answer, ScoreAnswer)
    levels = [
        openai.LevelProbability(value=index, label=level.label, probability=answer.probabilities[str(index)])
        for index, level in enumerate(question.levels)
    ]
    return openai.ScoreDecision(score=answer.score, confidence=answer.confidence, probabilities=levels, **common)


def failure(error: OneletterError) -> tuple[int, openai.OpenAIFailure]:
    """The status and body that OpenAI's callers expect: there, input that cannot be taken is a 400."""
    if not isinstance(error, InvalidRequest):
        kind = "server_error" if error.status >= 500 else error.kind
        said = openai.OpenAIError(message=error.message, type=kind, param=None, code=error.kind)
        return error.status, openai.OpenAIFailure(error=said)
    first = error.problems[0]
    said = openai.OpenAIError(
        message="; ".join(f"{_param(each.loc)}: {each.msg}" if each.loc else each.msg for each in error.problems),
        type="invalid_request_error",
        param=_param(first.loc) or None,
        code="context_length_exceeded" if first.type == ContextOverflow.kind else first.type,
    )
    return 400, openai.OpenAIFailure(error=said)


def _param(loc: Loc) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in loc).removeprefix(".")
