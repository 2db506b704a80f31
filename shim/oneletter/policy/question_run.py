"""One question's way through its cascade, for one state. The answer that comes out has no gate yet."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from oneletter.errors import ContextOverflow, InvalidRequest
from oneletter.policy.cascade import CascadeState, EncoderPrediction, ReadStage, Stage
from oneletter.policy.encoder import MAX_CHARACTERS
from oneletter.policy.encoding import Encoding
from oneletter.policy.estimators import Floats
from oneletter.policy.gate import Evidence, earns_act
from oneletter.policy.profile import QuestionPolicy
from oneletter.prompts.answers import build_answer
from oneletter.schemas.reply import Answer, Extras, Step, TracedRead
from oneletter.schemas.request import Question

_NO_EXTRAS = Extras()


@dataclass(frozen=True)
class Outcome:
    """One question's answer, with all that the gate needs to know. `policy` is None if it followed none."""

    answer: Answer
    policy: QuestionPolicy | None
    evidence: Evidence
    refit: "Outcome | None" = None
    """Where this answer does not earn `act`, the answer of the policy's fit on all rows."""


class QuestionRun:
    """It starts from the encoder's answer, if the policy has that stage. It is given each read, and does no I/O."""

    def __init__(self, question: Question, policy: QuestionPolicy, encoding: Encoding | None) -> None:
        self.question = question
        self.policy = policy
        self._encoding = encoding
        self._steps: list[Step] = []
        self._last_read: Answer | None = None
        self._probabilities: list[float] = []
        self._extras = _NO_EXTRAS
        self._truncated = False
        self._halted: str | None = None
        self._trace: list[TracedRead] | None = None
        if encoding is None:
            self._state = CascadeState(rows=1)
            return

        if encoding.is_too_long and not policy.reads:
            raise too_long_for_encoder()
        self._state = encoding.state()
        self._steps.append("encoder")
        self._probabilities = encoding.probabilities()

    @property
    def was_read(self) -> bool:
        return self._last_read is not None

    @property
    def next_stage(self) -> Stage | None:
        index = int(self._state.stage[0]) + 1
        if self._halted or not self._state.active[0] or index == len(self.policy.stages):
            return None
        return self.policy.stages[index]

    def take_read(self, stage: ReadStage, read: Answer) -> None:
        self._last_read = read
        if read.x_trace:
            self._trace = (self._trace or []) + read.x_trace
        if stage.probe and _wide_logprobs(stage, read) is None:
            self.halt("the model gave no wide read, which this profile was calibrated with")
        if read.x_omitted_tokens:
            self._truncated = True
        if read.x_reason == "deadline":
            # The stage's correction was fitted to finished reasoning, so it does not apply.
            self._advance(stage, np.array([in_order(self.question, read)]), read, late=True)
        else:
            from_encoder = self._encoding.prediction() if self._encoding else None
            self._advance(stage, self._predict(stage, read, from_encoder), read)

    def halt(self, why: str) -> None:
        """Keep the answer so far, although the policy would have gone on."""
        self._halted = why

    def outcome(self, departure: str | None) -> Outcome:
        evidence = Evidence(
            by_encoder=self._steps == ["encoder"],
            unfamiliar=bool(self._state.unfamiliar[0]),
            late=bool(self._state.late[0]),
            truncated=self._truncated,
            halted=self._halted,
            departure=departure,
        )
        notes: dict[str, object] = {"x_steps": self._steps, "x_wide": None, "x_trace": self._trace}
        if evidence.late:
            notes["x_reason"] = "deadline"
        if self._encoding and self._encoding.is_unfamiliar:
            notes["x_unfamiliar"] = True
        extras = self._extras.model_copy(update=notes)
        answer = build_answer(self.question, self._probabilities, extras)

        refit = None
        if self.policy.refit and not evidence.late and not earns_act(answer, self.policy, evidence):
            probabilities = self._predict_again(self.policy.refit)[0].tolist()
            refit_answer = build_answer(self.question, probabilities, extras.model_copy(update={"x_refit": True}))
            refit = Outcome(refit_answer, self.policy, replace(evidence, refit=True))
        return Outcome(answer, self.policy, evidence, refit)

    def _predict_again(self, stages: Sequence[Stage]) -> Floats:
        """What another fit says at the stage where this run stopped. It has the same features, so it costs no read."""
        last = stages[int(self._state.stage[0])]
        from_encoder = None
        if self._encoding:
            from_encoder = self._encoding.refit_prediction()
            if last.step == "encoder":
                return from_encoder.probabilities
        assert isinstance(last, ReadStage) and self._last_read is not None
        return self._predict(last, self._last_read, from_encoder)

    def _predict(self, stage: ReadStage, read: Answer, from_encoder: EncoderPrediction | None) -> Floats:
        letters = np.array([in_order(self.question, read)])
        return stage.predict_proba(letters, _wide_logprobs(stage, read), from_encoder)

    def _advance(self, stage: ReadStage, probabilities: Floats, extras: Extras, *, late: bool = False) -> None:
        top = probabilities.max(axis=1)
        adopted = self._state.advance(stage.stop, top, late=np.array([late]), unfamiliar=np.array([False]))
        if adopted[0]:
            self._probabilities = probabilities[0].tolist()
            self._extras = extras
            self._steps.append("read" if late else stage.step)


def too_long_for_encoder() -> InvalidRequest:
    message = f"The encoder takes {MAX_CHARACTERS:,} characters, with no model behind it; shorten the input"
    return InvalidRequest.at(("state",), f"{ContextOverflow.kind}: {message}", ContextOverflow.kind)


def in_order(question: Question, answer: Answer) -> list[float]:
    """Return the answer's probabilities in the order of the question's outcomes."""
    probabilities = answer.probabilities
    return [probabilities[outcome] for outcome in question.outcomes]


def _wide_logprobs(stage: ReadStage, read: Answer) -> Floats | None:
    """Return the read's logprobs of the stage's tokens as one row, or None unless it has them all."""
    if read.x_wide is None or len(read.x_wide) != len(stage.options.wide or ()):
        return None
    return np.array([read.x_wide])
