"""One question of a request on its way up its policy's stages, and the marks that its answer ends with."""

import numpy as np

from oneletter.decide.gates.correction import Floats
from oneletter.decide.gates.encoder import MAX_CHARACTERS, Vectors
from oneletter.decide.gates.ladder import Climb, EncoderStage, Hunch, ReadStage, Stage
from oneletter.decide.gates.own import gate
from oneletter.decide.gates.profile import Calibrated
from oneletter.errors import ContextOverflow, InvalidRequest
from oneletter.letters.answers import build_answer
from oneletter.wire.reply import Answer, Step
from oneletter.wire.request import Question


class Ascent:
    def __init__(self, question: Question, policy: Calibrated) -> None:
        self.question = question
        self.policy = policy
        self._climb = Climb(1)
        self._steps: list[Step] = []
        self._hunch: Hunch | None = None
        self._answer: Answer | None = None
        self._truncated = False  # calibration left such rows out
        self._halted: str | None = None
        self.was_read = False

    @property
    def ahead(self) -> Stage | None:
        reached = int(self._climb.stage[0]) + 1
        return self.policy.stages[reached] if self._climb.climbing[0] and reached < len(self.policy.stages) else None

    def halt(self, why: str) -> None:
        """The answer so far stands. The policy would have gone on, so nothing is promised of it."""
        self._halted = why
        self._climb.climbing[0] = False

    def take_embedding(self, stage: EncoderStage, embedding: Vectors) -> None:
        if not self.policy.reads and not embedding.any():
            message = f"The encoder takes {MAX_CHARACTERS:,} characters, with no model behind it; shorten the input"
            raise InvalidRequest.at(("state",), f"{ContextOverflow.kind}: {message}", ContextOverflow.kind)
        self._hunch = stage.judge(embedding)
        self._take(stage, self._hunch.probabilities, None)

    def take_read(self, stage: ReadStage, read: Answer) -> None:
        self.was_read = True
        self._truncated |= bool(read.x_omitted_tokens)
        named = read.probabilities
        letters = np.array([[named[each] for each in self.question.outcomes]])
        # This stage's correction was fitted to finished thoughts.
        self._take(stage, letters if read.x_reason == "deadline" else stage.judge(letters, self._hunch), read)

    def _take(self, stage: Stage, probabilities: Floats, read: Answer | None) -> None:
        late = read is not None and read.x_reason == "deadline"
        unfamiliar = read is None and self._hunch is not None and self._hunch.unfamiliar[0]
        if self._climb.take(stage.stop, probabilities.max(axis=1), np.array([late]), np.array([unfamiliar]))[0]:
            self._answer = build_answer(self.question, probabilities[0].tolist(), *([read] if read else []))
            self._steps.append("read" if late else stage.step)

    def gated(self) -> Answer:
        assert self._answer is not None
        late, match = self._climb.late[0], self.policy.match
        certificate = None if late or self._truncated or self._halted else self.policy.certificate
        marks: dict[str, object] = {
            "x_steps": self._steps,
            "x_gate": gate(self._answer, certificate.act if certificate else None, self.policy.confirm),
            "x_certified": certificate is not None,
            "x_uncertified": self._halted if self.policy.certificate else None,
            "x_bound": certificate.bound if certificate else None,
            "x_unfamiliar": bool(self._hunch and self._hunch.unfamiliar[0]) or None,
        }
        if late:
            marks["x_reason"] = "deadline"
        if self._climb.unfamiliar[0]:
            marks["x_gate"] = "escalate"
        if match:  # no label has shown any of its answers to be right, so there is nothing to gate on
            marks |= {"x_gate": None, "x_agreement": match.agreement if self._steps == ["encoder"] else None}
        return self._answer.model_copy(update=marks)
