"""What a server answers: decisions, token counts, its status and its alarms."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from oneletter.schemas.request import MAX_QUESTIONS, Probability, Question, Text

MAX_KNOWN_ROWS = 1000
MAX_TRACED_CHARACTERS = 2_000_000

Gate = Literal["act", "confirm", "escalate"]
Bypass = Literal["not_calibrated", "other_steps", "other_wording", "other_questions", "images"]
"""Why a server with a profile answered a question without following a policy."""
GateReason = Literal[
    "reaches_act",
    "below_act",
    "below_confirm",
    "unfamiliar",
    "no_certificate",
    "never_acts",
    "refit",
    "suspended",
    "late",
    "truncated",
    "halted",
    "departure",
    "distilled",
    Bypass,
]
ReadStep = Literal["options-first", "read", "reread", "reason"]
Step = Literal["encoder", ReadStep]
Traits = dict[str, str | int]
"""What changes how a model's answers are read, and is not in its fingerprint. The usual way of reading has none."""


class _ReplyPart(BaseModel):
    model_config = ConfigDict(frozen=True)

    def to_json(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()


class Bound(_ReplyPart):
    """With `confidence`, at most `max_error` of the answers gated `act` are wrong, as shown on `rows` rows."""

    max_error: float
    confidence: float
    rows: int


class MissBound(_ReplyPart):
    """Of the rows whose right answer is one of `options`, at most `max_miss` are automated as something else.

    It was shown on `rows` such rows. It holds together with the bound that it comes with, at that one's confidence.
    """

    options: tuple[str, ...] = Field(min_length=1)
    max_miss: float
    rows: int


class Agreement(_ReplyPart):
    """With `confidence`, at least `min_agreement` of the encoder's answers are the model's. Both may be wrong."""

    min_agreement: float
    confidence: float
    rows: int
    miss_bounds: tuple[MissBound, ...] | None = Field(default=None, description="The model's answer counts as right.")


class TracedRead(_ReplyPart):
    """One text that the encoder or the model is given."""

    reader: str = Field(description="The encoder's name, or the model's.")
    step: Step
    part: str | None = Field(default=None, description="Which of its step's reads it is, such as `page 2 of 6`.")
    text: str | None = Field(default=None, description="Left out once a request's traces are too long.")
    options: dict[str, str] | None = Field(default=None, description="The outcome under each letter of this prompt.")


class Extras(_ReplyPart):
    """Our additions to an answer. Those that do not apply are left out."""

    x_label_mass: float | None = Field(default=None, description="The probability that fell on the option letters.")
    x_read: Literal["top-k"] | None = Field(default=None, description="Set where the engine has no exact label read.")
    x_steps: list[Step] | None = None
    x_pages: int | None = Field(default=None, description="How many pages of a long list were read before its final.")
    x_orders: int | None = Field(default=None, description="How many option orders a reread took.")
    x_disagreement: float | None = Field(default=None, description="Mean total variation between those orders.")
    x_reason: Literal["finished", "budget", "deadline"] | None = Field(
        default=None, description="How reasoning ended. After `deadline`, the earlier answer stands."
    )
    x_none: float | None = Field(default=None, description="The probability of the extra option, none of these.")
    x_wide: list[float] | None = Field(default=None, description="The logprob of each token in `x_options.wide`.")
    x_omitted_tokens: int | None = Field(default=None, description="What `truncate` left out of the state.")
    x_trace: list[TracedRead] | None = Field(default=None, description="What was read, with `x_options.trace`.")
    x_gate: Gate | None = None
    x_gate_reason: GateReason | None = Field(default=None, description="Why the answer has this gate, or has none.")
    x_gate_threshold: float | None = Field(default=None, description="The threshold that the reason speaks of.")
    x_certified: bool | None = None
    x_uncertified: str | None = Field(default=None, description="How the request departs from what was calibrated.")
    x_bound: Bound | None = None
    x_miss_bounds: tuple[MissBound, ...] | None = Field(default=None, description="They hold together with `x_bound`.")
    x_refit: bool | None = Field(default=None, description="Set where the fit on all labelled rows answered.")
    x_suspended: bool | None = Field(default=None, description="Set where an alarm turned `act` into `confirm`.")
    x_agreement: Agreement | None = Field(default=None, description="Set where the encoder stood in for the model.")
    x_unfamiliar: bool | None = Field(default=None, description="Set where the state is unlike the encoder's rows.")


class _NoulCore(_ReplyPart):
    type: Literal["noul"] = "noul"
    noul: Probability

    @property
    def probabilities(self) -> dict[str, float]:
        return {"yes": self.noul, "no": 1 - self.noul}


class _ChoiceCore(_ReplyPart):
    type: Literal["choice"] = "choice"
    choice: str
    confidence: Probability
    probabilities: dict[str, Probability]


class _ScoreCore(_ReplyPart):
    type: Literal["score"] = "score"
    score: float
    confidence: Probability
    legend: dict[str, Text]
    probabilities: dict[str, Probability]


# In this order of bases, TypeSafe's fields come first in the JSON.


class NoulAnswer(Extras, _NoulCore):
    """`noul` is the probability of yes."""


class ChoiceAnswer(Extras, _ChoiceCore):
    """`choice` is the most probable option."""


class ScoreAnswer(Extras, _ScoreCore):
    """`score` is the expected level, counted from 0."""


Answer = Annotated[NoulAnswer | ChoiceAnswer | ScoreAnswer, Field(discriminator="type")]


class Usage(_ReplyPart):
    """Token counts, in TypeSafe's spelling and OpenAI's. A state shared by several questions counts once."""

    input_tokens: int = 0
    output_tokens: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0
    x_reads: int | None = None
    x_computed_tokens: int | None = Field(default=None, description="Prompt tokens that the engine had to compute.")
    x_cached_tokens: int | None = Field(default=None, description="Prompt tokens that it found in its cache.")
    x_reasoning_tokens: int | None = None

    @classmethod
    def of(cls, input_tokens: int, output_tokens: int, **extras: int | None) -> "Usage":
        return cls(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            prompt_tokens=input_tokens,
            completion_tokens=output_tokens,
            total_tokens=input_tokens + output_tokens,
            **extras,
        )

    def __add__(self, other: "Usage") -> "Usage":
        """A count that neither side has stays unset."""
        totals = {}
        for name in Usage.model_fields:
            counts = [count for count in (getattr(self, name), getattr(other, name)) if count is not None]
            if counts:
                totals[name] = sum(counts)
        return Usage(**totals)


class Reply(_ReplyPart):
    """An answer under each question's id, such as `reply.answers["team"].choice`, and what they cost."""

    model: str
    answers: dict[str, Answer]
    usage: Usage = Usage()
    x_fingerprint: str | None = None
    x_traits: Traits | None = Field(default=None, description="As in /health; left out where there are none.")
    x_profile: str | None = Field(default=None, description="The hash of the profile or profiles followed, if any.")
    state_tokens: SkipJsonSchema[int] = Field(default=0, exclude=True, repr=False)
    """Never sent: the input tokens that another request about the same state would count again."""

    def tags(self, question_id: str) -> list[str]:
        """The tags that apply, of a question of tags. Each tag's own answer is under `ID.TAG`."""
        prefix = f"{question_id}."
        answers = {key.removeprefix(prefix): found for key, found in self.answers.items() if key.startswith(prefix)}
        if not answers:
            raise KeyError(question_id)
        return [name for name, answer in answers.items() if answer.probabilities.get("yes", 0) > 0.5]

    def with_answers(self, answers: dict[str, Answer]) -> Self:
        return self.model_copy(update={"answers": answers})


AlarmCause = Literal["unsure", "unfamiliar", "audit", "unreadable"]


class Quantiles(BaseModel, frozen=True, extra="forbid"):
    """How sure the rows that got one answer were."""

    rows: int = Field(ge=1, le=10**9)
    tops: list[Probability] = Field(min_length=1, description="Top probabilities at evenly spaced ranks.")


class DriftBaseline(BaseModel, frozen=True, extra="forbid"):
    """How traffic looked in a random sample."""

    rows: int = Field(ge=1, le=10**9)
    unsure_below: Probability
    unsure: int = Field(ge=0, description="The rows whose top probability was below that.")
    unfamiliar: int = Field(ge=0)
    by_answer: dict[str, Quantiles] = Field(default={}, description="For each outcome that was some row's answer.")

    @model_validator(mode="after")
    def _within_rows(self) -> Self:
        if max(self.unsure, self.unfamiliar) > self.rows:
            raise ValueError("a count is larger than rows")
        return self


class CertificateStatus(BaseModel, frozen=True):
    """What a client needs to compare a table with a certificate's rows."""

    usual: DriftBaseline
    suspends: bool = Field(description="Whether traffic that is unlike those rows turns `act` into `confirm`.")
    suspended: bool = Field(description="Whether an alarm does so now.")


class Alarm(BaseModel, frozen=True):
    question: str = Field(description="Its id in the profile.")
    digest: str | None = Field(default=None, description="Tells apart two questions that have the same id.")
    cause: AlarmCause
    since: str
    suspended: bool = Field(description="Whether `act` is given as `confirm` meanwhile.")


class ClearAlarmsRequest(BaseModel, extra="forbid"):
    """An empty object clears every alarm. `oneletter audit` fills in the rest."""

    profile: str | None = Field(default=None, description="Only while the profile has this hash.")
    audited: dict[str, DriftBaseline] | None = Field(
        default=None, max_length=MAX_QUESTIONS, description="Only these questions, by digest, with their traffic now."
    )


class ClearAlarmsReply(BaseModel):
    cleared: list[Alarm]


class RaiseAlarmsRequest(BaseModel, extra="forbid"):
    """`oneletter audit` sends this to suspend the certificates that it found broken."""

    profile: str = Field(description="Only while the profile has this hash.")
    broken: list[str] = Field(max_length=MAX_QUESTIONS, description="The questions, by digest.")


class RaiseAlarmsReply(BaseModel):
    raised: list[Alarm]


class KnownRowsRequest(BaseModel, extra="forbid"):
    """`oneletter audit` sends this to find the rows that a calibration used."""

    profile: str = Field(description="Only while the profile has this hash.")
    question: str = Field(description="Its digest.")
    rows: list[Annotated[str, Field(max_length=64)]] = Field(max_length=MAX_KNOWN_ROWS, description="States' hashes.")


class KnownRowsReply(BaseModel):
    known: list[str] | None = Field(default=None, description="Left out if the profile does not know its rows.")


class Limits(_ReplyPart):
    context_tokens: int | None = Field(default=None, description="A prompt and its one answer token must fit in this.")
    questions: int
    options: int
    levels: int
    images: int = 0
    read_tokens: int | None = Field(default=None, description="The logprobs in one read, where it can be `wide`.")
    max_token_id: int | None = Field(default=None, description="The highest id that `wide` may name.")


class ProfileQuestion(_ReplyPart):
    """A question that a profile was calibrated with."""

    id: str
    question: Question | None = Field(default=None, description="Profiles from 0.1 do not hold the wording.")
    tag_of: str | None = Field(default=None, description="The id of the question that this is one tag of.")
    state_fields: tuple[str, ...] | None = Field(default=None, description="Set if its states were objects of these.")


class ModelStatus(_ReplyPart):
    """A model that is ready to answer: the body of GET /health."""

    ready: Literal[True] = True
    model: str
    fingerprint: str = Field(description="A hash of the model and the prompt.")
    limits: Limits
    engine: str
    read: Literal["exact", "top-k", "relayed", "none"]
    joint: bool = Field(default=False, description="Whether an answer depends on the other questions of its request.")
    settings: dict[str, str | int | float | bool] = Field(
        default={}, description="Whatever else changes answers: default steps, and the profile's hash."
    )
    traits: Traits = Field(
        default={}, description="What else a profile is bound to: top-k reads, or a relay's checkpoint and window."
    )
    wordings: dict[str, str] = Field(default={}, description="The fingerprint under each `x_options.wording`.")
    profiles: list[str] | None = Field(
        default=None, description="Each profile's hash, where several are served. `settings` has one hash of them all."
    )
    columns: dict[str, str] | None = Field(
        default=None, description="By a question's digest, the one column whose text it was calibrated on."
    )
    raw_cells: list[str] | None = Field(
        default=None, description="Digests of the questions whose calibration ignored a workbook's cell formats."
    )
    matched: list[str] | None = Field(
        default=None, description="Digests of the questions on which a distilled encoder may stand in for the model."
    )
    certificates: dict[str, CertificateStatus] | None = Field(default=None, description="By a question's digest.")
    questions: list[ProfileQuestion] | None = Field(default=None, description="Those of the served profiles.")
    alarms: list[Alarm] | None = Field(default=None, description="Certificates that drifted, or failed an audit.")
    profile_problem: str | None = Field(default=None, description="Why a replaced profile was not taken up.")
    other_models: list[str] = Field(default=[], description="Further names that this server routes by.")

    def wording_name(self, fingerprint: str | None) -> str | None:
        """Return the name of the wording that has this fingerprint, if this model has one."""
        for name, known in self.wordings.items():
            if known == fingerprint:
                return name
        return None

    def wording_for(self, fingerprint: str | None) -> str | None:
        """Return the wording to ask for, to be answered under `fingerprint`. None if it is the default, or unknown."""
        if fingerprint == self.fingerprint:
            return None
        return self.wording_name(fingerprint)

    def in_wording(self, wording: str | None) -> Self:
        """Return the status as it would be if `wording` were the default."""
        if wording is None or wording not in self.wordings:
            return self
        return self.model_copy(update={"fingerprint": self.wordings[wording]})


class InspectedQuestion(_ReplyPart):
    tokens: int
    fits: bool
    prefix_tokens: int | None = Field(default=None, description="Those before the state, the same for every state.")
    prompt: str | None = Field(default=None, description="For a list that is read in pages, the first page's.")
    pages: int | None = None
    labels: dict[str, str] = Field(default={}, description="Each outcome's letter, on its own page if in pages.")
    trace: list[TracedRead] | None = Field(
        default=None, description="With `x_options.trace`, the reads that are known before the model has run."
    )


class Inspection(_ReplyPart):
    """The body of POST /inspect."""

    model: str
    x_fingerprint: str | None = None
    fits: bool
    max_prompt_tokens: int | None = None
    state_tokens: int
    input_tokens: int = Field(description="What `usage.input_tokens` would be for one read of each question.")
    questions: dict[str, InspectedQuestion]
    common_tokens: SkipJsonSchema[int] = Field(default=0, exclude=True, repr=False)
    """Never sent: the input tokens that another request about the same state would count again."""
