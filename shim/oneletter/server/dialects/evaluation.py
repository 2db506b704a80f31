"""POST /v1/evaluate: an answer and its evidence in, checks and judged rubrics out."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from oneletter.server.dialects.translating import Loc, extras_of, json_type, one_of, origin_of
from oneletter.wire.reply import Extras, NoulAnswer, Reply, Traits, Usage
from oneletter.wire.request import Closed, Noul, Options, Probability, Request

MAX_ANSWER_CHARACTERS = 100_000
MAX_EVIDENCE_CHARACTERS = 1_000_000
MAX_SOURCES = 1000

Check = Literal["quotations", "numbers", "citations", "json"]
Rubric = Literal["supported", "contradicted", "relevant", "complete", "follows_instructions"]

# Profiles recognise a question by its wording, so changing one of these retires users' calibration of it.
RUBRICS: dict[Rubric, Noul] = {
    "supported": Noul(instructions="Is every claim in the answer stated in the evidence?"),
    "contradicted": Noul(instructions="Does the answer say something that conflicts with the evidence?"),
    "relevant": Noul(instructions="Is the answer about what the question asks?"),
    "complete": Noul(instructions="Does the answer cover every part of the question?"),
    "follows_instructions": Noul(instructions="Is the answer written as the instructions require?"),
}
_NEEDS: dict[Rubric, str] = {"relevant": "question", "complete": "question", "follows_instructions": "instructions"}

if TYPE_CHECKING:
    Evidence = str | list[str] | dict[str, str]
else:
    _Some = Field(min_length=1, max_length=MAX_SOURCES)
    Evidence = one_of(
        json_type,
        "Input should be a text, an array of texts, or an object from each source's id to its text",
        str=str,
        list=Annotated[list[str], _Some],
        dict=Annotated[dict[str, str], _Some],
    )


class EvaluateRequest(Closed):
    answer: str = Field(max_length=MAX_ANSWER_CHARACTERS, description="The answer to grade.")
    evidence: Evidence = Field(description="Sources by id. Those of an array, or one text, are numbered from 1.")
    question: str | None = Field(default=None, description="What the answer's author was asked.")
    instructions: str | None = Field(default=None, description="How its author was told to answer.")
    checks: list[Check] = Field(default=["quotations", "numbers", "citations"], max_length=16)
    rubrics: list[Rubric] | None = Field(
        default=None, max_length=16, description="By default, every rubric that has what it needs."
    )
    threshold: Probability = Field(default=0.5, description="A rubric passes if its good side is above this.")
    model: str | None = None
    x_options: Options = Options()

    @model_validator(mode="after")
    def _gradable(self) -> Self:
        if sum(len(name) + len(text) for name, text in self.sources.items()) > MAX_EVIDENCE_CHARACTERS:
            raise ValueError(f"the evidence is over {MAX_EVIDENCE_CHARACTERS:,} characters")
        for rubric in self.rubrics or ():
            if not self._can_judge(rubric):
                raise ValueError(f"the rubric {rubric} needs the field {_NEEDS[rubric]}")
        if not self.checks and self.rubrics == []:
            raise ValueError("with no checks and no rubrics, there is nothing to grade")
        return self

    @property
    def sources(self) -> dict[str, str]:
        if isinstance(self.evidence, dict):
            return self.evidence
        texts = [self.evidence] if isinstance(self.evidence, str) else self.evidence
        return {str(number): text for number, text in enumerate(texts, 1)}

    def translate(self) -> Request | None:
        """One request for all the rubrics, or None where only checks are wanted."""
        wanted = filter(self._can_judge, RUBRICS) if self.rubrics is None else self.rubrics
        if not (questions := {str(rubric): RUBRICS[rubric] for rubric in wanted}):
            return None
        # As JSON, an answer cannot pass itself off as evidence. It goes last, so that rival answers share a prefix.
        given = {name: text for name in ("question", "instructions") if (text := getattr(self, name))}
        state = {"evidence": self.sources, **given, "answer": self.answer}
        return Request(state=state, model=self.model, questions={**questions}, x_options=self.x_options)

    @staticmethod
    def locate(loc: Loc) -> Loc:
        return ("evidence",) if loc[:1] in (("state",), ("questions",)) else loc

    def _can_judge(self, rubric: Rubric) -> bool:
        return rubric not in _NEEDS or bool((getattr(self, _NEEDS[rubric]) or "").strip())


class Checked(BaseModel):
    passed: bool
    checked: int = Field(description="How many distinct things were found to check. With none, the check passes.")
    failures: list[str] = Field(description="Those that failed, as the answer spells them.")


class _JudgedFields(BaseModel):
    passed: bool
    probability: Probability = Field(description="That the rubric holds. For `contradicted`, low is good.")


class Judged(Extras, _JudgedFields):
    """One rubric's verdict."""


class EvaluateReply(BaseModel):
    passed: bool = Field(description="Whether every check and every rubric passed.")
    checks: dict[Check, Checked]
    rubrics: dict[str, Judged]
    model: str | None = Field(default=None, description="Left out where no rubric was asked for.")
    usage: Usage
    x_fingerprint: str | None = None
    x_traits: Traits | None = None
    x_profile: str | None = None

    @classmethod
    def of(cls, checks: dict[Check, Checked], reply: Reply | None, threshold: float) -> "EvaluateReply":
        rubrics = {}
        for name, answer in reply.answers.items() if reply else ():
            assert isinstance(answer, NoulAnswer)
            good = 1 - answer.noul if name == "contradicted" else answer.noul
            rubrics[name] = Judged(passed=good > threshold, probability=answer.noul, **extras_of(answer))
        return cls(
            passed=all(each.passed for each in checks.values()) and all(each.passed for each in rubrics.values()),
            checks=checks,
            rubrics=rubrics,
            model=reply.model if reply else None,
            usage=reply.usage if reply else Usage(),
            **origin_of(reply),
        )
