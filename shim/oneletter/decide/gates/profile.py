"""A profile: what calibration learned about one model and its questions. It holds no row's text."""

import json
import re
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from oneletter.decide.gates.correction import Correction, Temperature
from oneletter.errors import InvalidRequest, UsageError
from oneletter.files import check_version, digest, read_text, replacing
from oneletter.wire.reply import Bound, Step
from oneletter.wire.request import Options, Probability, Question, validate

FORMAT = "oneletter-profile"
VERSION = 1
LADDER: tuple[Step, ...] = ("options-first", "read", "reread", "reason")

QuestionType = Literal["noul", "choice", "score"]

_NUMBER_LIST = re.compile(r"\[\n[-+\d.e,\s]+\]")


def question_digest(question: Question) -> str:
    """What the model is shown of a question: its wording and its options in order, and not its id."""
    return digest(question.model_dump(include={"type", "instructions", "criteria"}))


class _ProfilePart(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Stage(_ProfilePart):
    """One step of a policy."""

    step: Step
    options: Options = Field(description="Exactly what calibration sent, so that a server's defaults cannot alter it.")
    correction: Correction = Correction()
    stop: Probability = Field(default=0, description="An answer whose top probability is below this climbs on.")


class Certificate(_ProfilePart):
    """Answers whose top probability reaches `act` are covered by `bound`."""

    act: Probability
    bound: Bound
    acted: int = Field(description="How many of the bound's rows reached `act`.")
    wrong: int = Field(description="How many of those were wrong.")


class Calibrated(_ProfilePart):
    """The policy for one question."""

    id: str = Field(description="For people to read: a question is recognised by `digest` alone.")
    digest: str
    outcomes: tuple[str, ...] = Field(min_length=1)
    confirm: Probability
    certificate: Certificate | None = None
    stages: tuple[Stage, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        steps = [stage.step for stage in self.stages]
        if steps != [step for step in LADDER if step in steps]:
            raise ValueError(f"stages must be in the order {', '.join(LADDER)}, each at most once")
        if not all(stage.correction.suits(len(self.outcomes)) for stage in self.stages):
            raise ValueError("a correction does not have one entry for each outcome")
        return self


class Profile(_ProfilePart):
    format: Literal["oneletter-profile"] = "oneletter-profile"
    version: Literal[1] = 1
    model: str
    fingerprint: str
    joint: bool = Field(default=False, description="An answer depends on the other questions of its request.")
    temperatures: dict[QuestionType, Temperature] = {}
    questions: tuple[Calibrated, ...] = ()

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len({each.digest for each in self.questions}) < len(self.questions):
            raise ValueError("a question is listed twice")
        return self

    @property
    def hash(self) -> str:
        return digest(self.model_dump(mode="json", exclude_defaults=True))[:16]


def load_profile(path: Path) -> Profile:
    try:
        data = json.loads(read_text(path))
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is not a whole JSON file", "make a profile with `oneletter calibrate`") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise UsageError(f"{path} is not a profile", "make one with `oneletter calibrate`")
    check_version(path, data.get("version"), VERSION)
    try:
        return validate(Profile.model_validate, data)
    except InvalidRequest as error:
        raise UsageError(f"{path} is damaged ({error.problems[0]})", "run `oneletter calibrate` again") from None


def save_profile(profile: Profile, path: Path) -> None:
    """Indented JSON, with each row of numbers on one line."""
    text = profile.model_dump_json(indent=2, exclude_none=True)
    text = _NUMBER_LIST.sub(lambda found: json.dumps(json.loads(found[0])), text)
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")
