"""The one request model: TypeSafe's /v1/systemone body, with our `x_options`."""

from collections.abc import Callable
from difflib import get_close_matches
from itertools import islice
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, PydanticKnownError, core_schema

from oneletter.errors import InvalidRequest, Problem, printable

MAX_QUESTIONS = 1000
MAX_OPTIONS = 255
MAX_LEVELS = 26
MAX_ORDERS = 16
MAX_WIDE_TOKENS = 256
_MAX_PROBLEMS = 20
_MAX_LISTED = 5000  # pydantic lists all of its findings or none, at a kilobyte each
_MAX_ASSETS = 64  # a model's own limit is lower, and is checked where images are opened
_NAMES_FOR_INSTRUCTIONS = ("instructions", "question", "questiontext", "prompt", "query", "ask")
_MAX_KEYS_COMPARED = 10  # of a question that has no instructions; comparing spellings is slow
# vLLM's own route takes these fields. A caller who sends one means it, so it is refused and not ignored.
_UNSUPPORTED_FIELDS = {
    "audio": "This server reads text and images, and cannot hear audio",
    "videos": "This server reads text and images, and cannot watch videos",
    "instructions": "Instructions for the whole request are not read; put them in each question's instructions",
}

T = TypeVar("T")


def _text_schema(_source: object, _handler: GetCoreSchemaHandler) -> CoreSchema:
    return core_schema.union_schema(
        [
            core_schema.str_schema(strict=True),
            core_schema.dict_schema(core_schema.str_schema(), strict=True),
            core_schema.list_schema(strict=True),
        ],
        custom_error_type="text_type",
        custom_error_message="Input should be a string, an object or an array",
    )


def _at_most(limit: int) -> BeforeValidator:
    """Limit a dictionary's length. pydantic's own check comes after validating every entry, which can take seconds."""

    def check(value: object) -> object:
        if isinstance(value, dict) and len(value) > limit:
            counts = {"field_type": "Dictionary", "max_length": limit, "actual_length": len(value)}
            raise PydanticKnownError("too_long", counts)
        return value

    return BeforeValidator(check)


Text = Annotated[str | dict[str, Any] | list[Any], GetPydanticSchema(_text_schema)]
Layout = Literal["state-first", "options-first"]
WordingName = Literal["pages", "pairs", "v1"]
Priority = Literal["normal", "bulk"]
Probability = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
TokenId = Annotated[int, Field(ge=0, strict=True)]
WideTokens = Annotated[tuple[TokenId, ...], Field(min_length=1, max_length=MAX_WIDE_TOKENS, strict=False)]


class _LenientModel(BaseModel):
    """TypeSafe's part of the body, where unknown fields are ignored."""

    model_config = ConfigDict(frozen=True)


class StrictModel(BaseModel):
    """A part where an unknown field is a typing mistake that would silently change the answer."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _limit_unknown_keys(cls, data: object) -> object:
        """Keep only the first unknown keys. An error for each of many would take far more memory than they do."""
        if not isinstance(data, dict) or len(data) <= _MAX_PROBLEMS + len(cls.model_fields):
            return data
        unknown = (key for key in data if key not in cls.model_fields)
        kept = [*cls.model_fields, *islice(unknown, _MAX_PROBLEMS)]
        return {key: data[key] for key in kept if key in data}


class NoulCriteria(StrictModel):
    true: Text | None = None
    false: Text | None = None


class _BaseQuestion(_LenientModel):
    @model_validator(mode="before")
    @classmethod
    def _refuse_misspelt_instructions(cls, data: object) -> object:
        """Without its instructions, the model would be asked something else, and would answer."""
        if not isinstance(data, dict) or data.get("instructions"):
            return data
        unknown_keys = (key for key in data if key not in ("type", "instructions", "criteria"))
        for key in islice(unknown_keys, _MAX_KEYS_COMPARED):
            spelling = str(key)[:40].lower()
            if data[key] and get_close_matches(spelling, _NAMES_FOR_INSTRUCTIONS, 1, cutoff=0.82):
                message = "'{key}' is not read; the key for the question's text is 'instructions'"
                raise PydanticCustomError("misspelt_key", message, {"key": printable(str(key), 40)})
        return data


class Noul(_BaseQuestion):
    """A yes/no question."""

    type: Literal["noul"] = "noul"
    instructions: Text | None = None
    criteria: NoulCriteria | None = None

    @property
    def outcomes(self) -> tuple[str, ...]:
        return ("yes", "no")


class Choice(_BaseQuestion):
    """One of several named options."""

    type: Literal["choice"] = "choice"
    instructions: Text | None = None
    criteria: Annotated[dict[str, Text | None], Field(min_length=1, max_length=MAX_OPTIONS), _at_most(MAX_OPTIONS)]

    @property
    def outcomes(self) -> tuple[str, ...]:
        return tuple(self.criteria)


class Score(_BaseQuestion):
    """A level on a scale, lowest first."""

    type: Literal["score"] = "score"
    instructions: Text | None = None
    criteria: list[Text] = Field(min_length=1, max_length=MAX_LEVELS)

    @property
    def outcomes(self) -> tuple[str, ...]:
        return tuple(map(str, range(len(self.criteria))))


Question = Annotated[Noul | Choice | Score, Field(discriminator="type")]
Questions = Annotated[
    dict[Annotated[str, StringConstraints(min_length=1)], Question],
    Field(min_length=1, max_length=MAX_QUESTIONS),
    _at_most(MAX_QUESTIONS),
]


class Reason(StrictModel):
    """Think before answering. What is left out comes from the server's settings."""

    max_tokens: int | None = Field(default=None, ge=1, le=32768)
    deadline_s: float | None = Field(default=None, gt=0, le=3600)


class Gates(StrictModel):
    """The caller's own thresholds on the top probability. They are never certified."""

    act: Probability
    confirm: Probability | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.confirm is not None and self.confirm > self.act:
            raise ValueError("confirm must not be above act")
        return self


class Options(StrictModel):
    """Our additions to a request. What is left out comes from the server's profile or settings."""

    layout: Layout | None = None
    priority: Priority = "normal"
    reread: bool | Annotated[int, Field(ge=2, le=MAX_ORDERS)] | None = Field(
        default=None, description="Ask a choice in several orders; a number is the most orders to try."
    )
    reason: bool | Reason | None = None
    none_of_these: bool | None = None
    wording: WordingName | None = Field(
        default=None, description="How over 26 options are read: in `pages`, or at once with `pairs` of letters."
    )
    truncate: bool | None = Field(
        default=None, description="Keep the start and end of a state that is over the context, and certify nothing."
    )
    wide: WideTokens | None = Field(
        default=None, description="Token ids whose logprobs are read beside the letters', and returned in `x_wide`."
    )
    gates: Gates | None = None
    trace: bool | None = Field(default=None, description="Return each text that was read, in `x_trace`.")
    raw: bool = Field(default=False, description="Ignore the server's profile and its default steps.")


class Asset(_LenientModel):
    """An image that a placeholder stands for: inline, or in a named part of a multipart body."""

    type: Literal["image"] | None = "image"
    format: str | None = None
    data_base64: str | None = None
    part: str | None = None


class Request(_LenientModel):
    state: Text
    model: str | None = None
    questions: Questions
    assets: Annotated[dict[str, Asset], _at_most(_MAX_ASSETS)] | None = None
    images: Annotated[list[str], Field(max_length=_MAX_ASSETS)] | None = None
    x_options: Options = Options()

    @property
    def has_images(self) -> bool:
        return bool(self.assets or self.images)

    def with_options(self, **changes: object) -> Self:
        """A copy in which these fields of `x_options` are changed."""
        options = self.x_options.model_copy(update=changes)
        return self.model_copy(update={"x_options": options})

    def to_json(self) -> bytes:
        """The body that asks another server the same thing, with `x_options` only if one was set."""
        left_out = set()
        if self.x_options == Options():
            left_out.add("x_options")
        return self.model_dump_json(exclude_none=True, exclude=left_out).encode()


def parse_request(data: object) -> Request:
    """Validate a body. Raises `InvalidRequest`."""
    if isinstance(data, dict):
        for field, reason in _UNSUPPORTED_FIELDS.items():
            if data.get(field):
                raise InvalidRequest.at([field], reason, "unsupported")
    return validate(Request.model_validate, data)


def validate(parse: Callable[[object], T], data: object) -> T:
    """Run a pydantic validator, and report what it finds without quoting the input."""
    try:
        return parse(data)
    except ValidationError as error:
        if error.error_count() > _MAX_LISTED:
            raise InvalidRequest.at((), f"{error.error_count():,} fields are wrong or unknown", "too_long") from None
        details = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS]
        raise InvalidRequest([_to_problem(detail) for detail in details]) from None


def _to_problem(error: ErrorDetails) -> Problem:
    loc = tuple(error["loc"])
    if error["type"] == "union_tag_not_found":
        return Problem((*loc, "type"), "Field required", "missing")
    if error["type"] == "union_tag_invalid":  # pydantic's own message would echo the caller's text
        message = "Unknown type; use noul, choice or score"
        if error.get("ctx", {}).get("tag") == "box":
            message = "A box question needs coordinates, which option letters cannot give; use noul, choice or score"
        if error.get("ctx", {}).get("tag") == "tags":
            message = "Tags are for a questions file and the Python library; in a request, ask one noul for each tag"
        return Problem((*loc, "type"), message, error["type"])
    return Problem(loc, error["msg"], error["type"])
