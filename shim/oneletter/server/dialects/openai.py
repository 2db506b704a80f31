"""The bodies of OpenAI's POST /v1/decisions. As on /v1/systemone, unknown fields are ignored."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from oneletter.server.dialects.translating import json_type, one_of
from oneletter.wire.reply import Extras, Traits
from oneletter.wire.request import MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS, Options, Probability, Text

_MAX_ITEMS = 10_000


class _Posted(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)


def _type(value: object) -> object:
    """A message may leave its type out."""
    return value.get("type", "message") if isinstance(value, dict) else None


class TextPart(_Posted):
    type: Literal["input_text", "output_text"]
    text: str


class RefusalPart(_Posted):
    type: Literal["refusal"]
    refusal: str


class JsonPart(_Posted):
    type: Literal["input_json"]
    data: Text


class ImagePart(_Posted):
    type: Literal["input_image"]
    image_url: str = Field(description="A base64 data URL. No other URL is ever fetched.")


if TYPE_CHECKING:
    Part = TextPart | RefusalPart | JsonPart | ImagePart
    Content = str | list[Part]
    Value = str | bool
else:
    Part = one_of(
        lambda value: "input_text" if _type(value) == "output_text" else _type(value),
        "Unknown type of part; use input_text, input_image, input_json, output_text or refusal",
        input_text=TextPart,
        refusal=RefusalPart,
        input_json=JsonPart,
        input_image=ImagePart,
    )
    _Parts = Annotated[list[Part], Field(max_length=_MAX_ITEMS, fail_fast=True)]
    Content = one_of(json_type, "Input should be a string or an array of parts", str=str, list=_Parts)
    Value = one_of(json_type, "Input should be a string or a boolean", str=str, bool=bool)


class Message(_Posted):
    type: Literal["message"] = "message"
    role: Literal["user", "system", "developer", "assistant"]
    content: Content


class _ToolCall(_Posted):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(_ToolCall):
    type: Literal["function_call"]
    arguments: str


class CustomToolCall(_ToolCall):
    type: Literal["custom_tool_call"]
    input: str


class ToolOutput(_Posted):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class _PostedQuestion(_Posted):
    instructions: Content
    name: str | None = None


class PredicateQuestion(_PostedQuestion):
    type: Literal["predicate"]


class Option(_Posted):
    value: Value
    description: str | None = None


class ChoiceQuestion(_PostedQuestion):
    type: Literal["choice"]
    choices: list[Option] = Field(min_length=1, max_length=MAX_OPTIONS)


class Level(_Posted):
    label: str
    description: str | None = None


class ScoreQuestion(_PostedQuestion):
    type: Literal["score"]
    levels: list[Level] = Field(min_length=1, max_length=MAX_LEVELS)


if TYPE_CHECKING:
    Item = Message | FunctionCall | CustomToolCall | ToolOutput
    Input = str | list[Item]
    AnyQuestion = PredicateQuestion | ChoiceQuestion | ScoreQuestion
else:
    Item = one_of(
        lambda value: "function_call_output" if _type(value) == "custom_tool_call_output" else _type(value),
        "Unknown type of item; use message, function_call, custom_tool_call or the output of either",
        message=Message,
        function_call=FunctionCall,
        custom_tool_call=CustomToolCall,
        function_call_output=ToolOutput,
    )
    _Items = Annotated[list[Item], Field(min_length=1, max_length=_MAX_ITEMS, fail_fast=True)]
    Input = one_of(json_type, "Input should be a string or an array of items", str=str, list=_Items)
    AnyQuestion = one_of(
        _type,
        "Unknown type of question; use predicate, choice or score",
        predicate=PredicateQuestion,
        choice=ChoiceQuestion,
        score=ScoreQuestion,
    )


class DecisionRequest(_Posted):
    model: str | None = None
    input: Input
    questions: list[AnyQuestion] = Field(min_length=1, max_length=MAX_QUESTIONS)
    x_options: Options = Options()

    @model_validator(mode="before")
    @classmethod
    def _not_jev(cls, data: object) -> object:
        if isinstance(data, dict) and "input" not in data and "state" in data:
            raise PydanticCustomError("wrong_route", "This route takes OpenAI's form; send this body to /v1/systemone")
        return data


class _PredicateFields(BaseModel):
    type: Literal["predicate"]
    name: str | None
    probability: Probability


class OptionProbability(BaseModel):
    value: str | bool
    probability: Probability


class _ChoiceFields(BaseModel):
    type: Literal["choice"]
    name: str | None
    choice: str | bool
    confidence: Probability
    probabilities: list[OptionProbability]


class LevelProbability(BaseModel):
    value: int
    label: str
    probability: Probability


class _ScoreFields(BaseModel):
    type: Literal["score"]
    name: str | None
    score: float
    confidence: Probability
    probabilities: list[LevelProbability]


class PredicateDecision(Extras, _PredicateFields):
    """`probability` is that the statement holds."""


class ChoiceDecision(Extras, _ChoiceFields):
    """`choice` is the most probable value."""


class ScoreDecision(Extras, _ScoreFields):
    """`score` is the expected level, counted from 0."""


Decided = Annotated[PredicateDecision | ChoiceDecision | ScoreDecision, Field(discriminator="type")]


class InputDetails(BaseModel):
    cached_tokens: int
    cache_write_tokens: int


class OutputDetails(BaseModel):
    reasoning_tokens: int


class DecisionUsage(BaseModel):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputDetails
    output_tokens_details: OutputDetails


class Decision(BaseModel):
    model: str
    answers: list[Decided]
    usage: DecisionUsage
    x_fingerprint: str | None = None
    x_traits: Traits | None = None
    x_profile: str | None = None

    def to_json(self) -> bytes:
        """An unnamed answer has a null name, while those of our additions that do not apply are left out."""
        return self.model_dump_json(exclude_unset=True).encode()


class OpenAIError(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class OpenAIFailure(BaseModel):
    error: OpenAIError
