"""A profile: what calibration learned about one model and its questions. It holds no row's text."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, field_serializer, model_validator

from oneletter import migrations
from oneletter.engines.identity import ModelIdentity
from oneletter.errors import InvalidRequest, UsageError
from oneletter.files import check_version, digest, read_text, replacing
from oneletter.policy.cascade import STEP_ORDER, ReadStage, Stage
from oneletter.policy.encoder import EncoderPin
from oneletter.policy.estimators import Temperature
from oneletter.policy.row_hashes import OutOfFold, RowHashes
from oneletter.schemas.reply import Agreement, Bound, DriftBaseline, MissBound, ProfileQuestion, Traits
from oneletter.schemas.request import Probability, Question, Text, WordingName, validate
from oneletter.tables.cells import fold
from oneletter.tables.table import listed

FORMAT = "oneletter-profile"
VERSION = 3

QuestionType = Literal["noul", "choice", "score"]

_CHECKS = ("familiar", "text_check")
_NUMBER_LIST = re.compile(r"\[\n[-+\d.e,\s]+\]")


class _ProfilePart(BaseModel):
    """Hashes leave out fields that are at their defaults. So a new field needs a default, which must never change."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Certificate(_ProfilePart):
    """Answers whose top probability reaches their threshold are covered by `bound` and `miss_bounds`."""

    act: Probability
    act_by_answer: dict[str, Probability | None] = Field(default={}, description="In place of `act`. None is never.")
    bound: Bound
    miss_bounds: tuple[MissBound, ...] = ()
    acted: int = Field(description="How many of the bound's rows reached `act`.")
    wrong: int = Field(description="How many of those were wrong.")
    usual: DriftBaseline = Field(description="How those rows looked, for the drift monitor.")
    suspends: bool = Field(description="Whether a drift alarm turns `act` into `confirm`.")

    def threshold(self, outcome: str) -> float | None:
        """The top probability at which this answer is gated `act`, or None if it never is."""
        return self.act_by_answer.get(outcome, self.act)


class Match(_ProfilePart):
    """Answers that stop at the encoder are covered by `agreement`. It says nothing of whether the model is right."""

    agreement: Agreement
    answered: int = Field(description="How many of the agreement's rows stopped at the encoder.")
    differed: int = Field(description="On how many of those the model said something else.")
    stop_by_answer: dict[str, Probability | None] = Field(
        default={}, description="In place of the encoder's `stop`. None is never."
    )


class StateSchema(_ProfilePart):
    """How the labelled rows became states: the text of one column, or an object of several."""

    column: str | None = None
    fields: tuple[str, ...] = ()
    optional: tuple[str, ...] = Field(default=(), description="Those of `fields` that some rows lacked.")

    @classmethod
    def of(cls, states: Sequence[Text], columns: Sequence[str]) -> Self | None:
        """Return None for a column that holds objects: their keys are the user's data, which a profile never has."""
        if len(columns) == 1:
            if not all(isinstance(state, str) for state in states):
                return None
            return cls(column=columns[0].strip())
        fields = tuple(dict.fromkeys(key for state in states for key in state))
        optional = tuple(key for key in fields if any(key not in state for state in states))
        return cls(fields=fields, optional=optional)

    def departure(self, state: Text) -> str | None:
        """Say how a state is built differently, if it is. This is logged, so it names none of the state's own keys."""
        if self.column is not None:
            if isinstance(state, str):
                return None
            column = listed([self.column])
            return f"it was calibrated on the text of the column {column}, and this state is not a plain text"
        difference = self._difference_in_fields(state)
        if difference is None:
            return None
        return f"it was calibrated on the fields {listed(self.fields)}, and this state {difference}"

    def _difference_in_fields(self, state: Text) -> str | None:
        if not isinstance(state, dict):
            return "is not an object of those"
        keys = [fold(key) for key in state]
        required = {fold(field): field for field in self.fields if field not in self.optional}
        lacking = [field for key, field in required.items() if key not in keys]
        if lacking:
            return f"lacks {listed(lacking)}"
        if set(keys) - {fold(field) for field in self.fields}:
            return "has others too"
        order = list(dict.fromkeys(key for key in keys if key in required))
        if order != list(required):
            return "has them in another order"
        return None


class QuestionPolicy(_ProfilePart):
    """One question's cascade, its thresholds, and what is promised of its answers."""

    id: str = Field(description="For people to read: a question is recognised by `digest` alone.")
    digest: str
    outcomes: tuple[str, ...] = Field(min_length=1)
    instructions: str | None = Field(default=None, description="Their digest, to tell a caller what has changed.")
    question: Question | None = Field(default=None, description="Its wording. Profiles from 0.1 have only the digest.")
    tag_of: str | None = Field(default=None, description="The id of the question that this is one tag of.")
    state: StateSchema | None = None
    labelled_rows: RowHashes | None = Field(default=None, description="Every row that was fitted or tested on.")
    out_of_fold: OutOfFold | None = Field(default=None, description="Those rows' answers, as `count` needs them.")
    raw_cells: bool = Field(default=False, description="Calibration read a workbook's 75% as 0.75, and so on.")
    confirm: Probability
    certificate: Certificate | None = None
    match: Match | None = None
    stages: tuple[Stage, ...] = Field(min_length=1)
    refit: tuple[Stage, ...] | None = Field(
        default=None, description="The same steps, fitted on the held-out rows too. It answers what is not `act`."
    )
    original_hash: str | None = Field(
        default=None, pattern=r"^[0-9a-f]{32}$", description="The hash that it had before it was migrated."
    )

    @model_validator(mode="before")
    @classmethod
    def _share_checks(cls, data: Any) -> Any:
        """The encoder's refit has its stage's checks for unfamiliar text, which a file holds once."""
        match data:
            case {"stages": [{"step": "encoder"} as stage, *_], "refit": [{"step": "encoder"} as refit, *others]}:
                checks = {name: stage[name] for name in _CHECKS if name in stage}
                return {**data, "refit": [checks | refit, *others]}
        return data

    @field_serializer("refit", mode="wrap")
    def _without_checks(self, refit: object, serialize: SerializerFunctionWrapHandler) -> list[dict[str, Any]] | None:
        stages: list[dict[str, Any]] | None = serialize(refit)
        if stages is None:
            return None
        return [{name: value for name, value in stage.items() if name not in _CHECKS} for stage in stages]

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        steps = [stage.step for stage in self.stages]
        if steps != [step for step in STEP_ORDER if step in steps]:
            raise ValueError(f"stages must be in the order {', '.join(STEP_ORDER)}, each at most once")
        refit = self.refit or self.stages
        refit_options = [stage.options for stage in refit if isinstance(stage, ReadStage)]
        if [stage.step for stage in refit] != steps or refit_options != [stage.options for stage in self.reads]:
            raise ValueError("a refit must have the same steps and options as the stages, whose reads it uses")
        if not all(stage.has_shape(len(self.outcomes)) for stage in (*self.stages, *refit)):
            raise ValueError("a correction does not have one entry for each outcome")
        rows = self.labelled_rows.size if self.labelled_rows else 0
        if self.out_of_fold and not self.out_of_fold.has_shape(rows, len(self.outcomes)):
            raise ValueError("the out-of-fold answers are not one outcome for each labelled row")
        needs_encoder = self.match or any(stage.blend for stage in self.reads)
        if needs_encoder and not self.uses_encoder:
            raise ValueError("a match or a blend needs the encoder's stage")
        if self.match and (self.certificate or not self.reads):
            raise ValueError("a match needs a read to fall back on, and certifies nothing")
        if self.certificate and not self.certificate.act_by_answer.keys() <= set(self.outcomes):
            raise ValueError("a threshold is for an answer that the question does not have")
        return self

    def stop(self, stage: Stage, outcome: str) -> float:
        """The top probability at which this answer ends the cascade at this stage."""
        if self.match is None or stage.step != "encoder":
            return stage.stop
        threshold = self.match.stop_by_answer.get(outcome, stage.stop)
        if threshold is None:
            return math.inf
        return threshold

    @model_validator(mode="after")
    def _check_wording(self) -> Self:
        if self.question and question_digest(self.question) != self.digest:
            raise ValueError("a question's wording is not the one that it was calibrated with")
        return self

    @property
    def hash(self) -> str:
        """A hash of the whole policy, which names its alarm file."""
        return self.original_hash or digest(self.model_dump(mode="json", exclude_defaults=True))

    @property
    def summary(self) -> ProfileQuestion:
        fields = self.state.fields if self.state else ()
        return ProfileQuestion(id=self.id, question=self.question, tag_of=self.tag_of, state_fields=fields or None)

    @property
    def uses_encoder(self) -> bool:
        return self.stages[0].step == "encoder"

    @property
    def reads(self) -> list[ReadStage]:
        """The stages that need the model."""
        return [stage for stage in self.stages if isinstance(stage, ReadStage)]


class Profile(_ProfilePart):
    """The contents of a profile's file."""

    format: Literal["oneletter-profile"] = "oneletter-profile"
    version: Literal[3] = 3
    model: str
    fingerprint: str
    traits: Traits | None = Field(default=None, description="The model's, as in /health. None if not recorded.")
    wording: WordingName | None = Field(default=None, description="Without it, the fingerprint tells which it was.")
    joint: bool = Field(default=False, description="An answer depends on the other questions of its request.")
    encoder: EncoderPin | None = None
    temperatures: dict[QuestionType, Temperature] = {}
    questions: tuple[QuestionPolicy, ...] = ()
    original_hash: str | None = Field(default=None, exclude=True, description="Its hash before it was migrated.")

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, data: object) -> object:
        if isinstance(data, dict):
            return migrations.profile(data)
        return data

    @model_validator(mode="after")
    def _check_questions(self) -> Self:
        if len({policy.digest for policy in self.questions}) < len(self.questions):
            raise ValueError("a question is listed twice")
        if self.encoder is None and any(policy.uses_encoder for policy in self.questions):
            raise ValueError("a question has an encoder's stage, and the profile names no encoder")
        return self

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with changes is another profile, so it gets a hash of its own."""
        if update:
            update = {**update, "original_hash": None}
        return super().model_copy(update=update, deep=deep)

    @property
    def hash(self) -> str:
        """What replies and journals know this profile by."""
        return self.original_hash or digest(self.model_dump(mode="json", exclude_defaults=True))[:16]

    @property
    def identity(self) -> ModelIdentity:
        """The model that it was made for."""
        return ModelIdentity(self.model, self.fingerprint, self.traits)

    @property
    def stands_alone(self) -> bool:
        """Whether nothing in it depends on a language model, so that it may stand in front of any, or of none."""
        needs_model = bool(self.temperatures) or any(policy.reads for policy in self.questions)
        return self.encoder is not None and not needs_model


def load_profile(path: Path, *, with_temperatures: bool = True) -> Profile:
    """Read a profile of any version up to today's."""
    try:
        data = json.loads(read_text(path))
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is not a whole JSON file", "calibrate to make a profile") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise UsageError(f"{path} is not a profile", "calibrate to make one")
    check_version(path, data.get("version"), VERSION)
    if not with_temperatures:
        data.pop("temperatures", None)
    try:
        return validate(Profile.model_validate, data)
    except InvalidRequest as error:
        raise UsageError(f"{path} is damaged ({error.problems[0]})", "calibrate again") from None


def save_profile(profile: Profile, path: Path) -> None:
    """Write indented JSON, with each row of numbers on one line."""
    text = profile.model_dump_json(indent=2, exclude_none=True)
    text = _NUMBER_LIST.sub(lambda found: json.dumps(json.loads(found[0])), text)
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def question_digest(question: Question) -> str:
    """Hash what the model is shown of a question: its wording and its options in order, and not its id."""
    return digest(question.model_dump(include={"type", "instructions", "criteria"}))


def confirm_threshold(question: Question) -> float:
    """Halfway from a blind guess to certainty."""
    return (1 + 1 / len(question.outcomes)) / 2


def instructions_digest(question: Question) -> str:
    return digest([question.type, question.instructions])[:16]
