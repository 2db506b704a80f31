"""Tags: a question to which any number of its options may apply.

On the wire, in a profile and in a certificate, each tag is a yes/no question of its own, with the id `ID.TAG`.
In a table, all the tags share the one column `ID`.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from oneletter.errors import InvalidRequest, Problem
from oneletter.schemas.request import MAX_OPTIONS, Noul, Question, Text, validate

# The words and signs of a cell of tags, which a tag's name must not be mistaken for.
SEPARATOR = ";"
NO_TAG = "none"
NOT_LABELLED = "?"
DENIAL = "=no"

# Profiles know a tag by a hash of its wording, so this must not change.
_TAG_QUESTION = "Does this tag apply? "


class Tags(BaseModel):
    """A question of the type `tags`, as a user writes it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    type: Literal["tags"] = "tags"
    instructions: Text | None = None
    criteria: dict[str, Text | None] = Field(min_length=1, max_length=MAX_OPTIONS)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        seen = set()
        for name in self.criteria:
            plain = " ".join(name.casefold().split())
            if plain == NO_TAG:
                raise ValueError("leave out the tag 'none': that is what a row is called when no tag applies")
            if plain in ("", NOT_LABELLED) or SEPARATOR in name or "\n" in name or plain.endswith(DENIAL):
                raise ValueError(f"a tag cannot be empty or '?', hold ';' or a line break, or end in '=no': {name!r}")
            if plain in seen:
                raise ValueError(f"the tag {name!r} appears twice")
            seen.add(plain)
        return self


class Tag(Noul):
    """The yes/no question for one tag. It is sent and hashed as a plain `Noul`."""

    column: str = Field(exclude=True)
    """The id of the question that it is a tag of."""
    name: str = Field(exclude=True)


@dataclass(frozen=True)
class TagSet:
    """The tags that share a column."""

    ids: dict[str, str] = field(default_factory=dict)
    """The id of each tag's yes/no question, by the tag's name."""


def expand_tags(questions: Mapping[str, object]) -> dict[str, object]:
    """Put its yes/no questions in the place of each question of tags. Raises `InvalidRequest`."""
    expanded: dict[str, object] = {}
    for column, question in questions.items():
        if not isinstance(question, dict) or question.get("type") != "tags":
            expanded[column] = question
            continue
        tags = _validate_tags(column, question)
        for other in questions:
            if str(other).startswith(f"{column}."):
                message = f"This id could be taken for one of the tags of {column!r}; rename it"
                raise InvalidRequest.at(["questions", other], message, "id_of_a_tag")
        for name in tags.criteria:
            expanded[f"{column}.{name}"] = Tag(instructions=_instructions(tags, name), column=column, name=name)
    return expanded


def as_tag(question_id: str, question: Question, column: str) -> Tag:
    """A tag again, from what a profile keeps of it."""
    return Tag(instructions=question.instructions, column=column, name=question_id.removeprefix(f"{column}."))


def tag_wording(question: Question) -> tuple[str, str]:
    """What the user wrote for a tag: the instructions that it shares with the others, and its own description."""
    assert isinstance(question, Tag)
    shared, _, own = _as_text(question.instructions or "").partition(_TAG_QUESTION + question.name)
    return shared.removesuffix("\n"), own.removeprefix(": ")


def tag_of(question: Question) -> str | None:
    """The id of the question that this is a tag of, if it is one."""
    if isinstance(question, Tag):
        return question.column
    return None


def by_column(questions: Mapping[str, Question]) -> dict[str, Question | TagSet]:
    """The questions as a table has them, under the name of each one's column."""
    columns: dict[str, Question | TagSet] = {}
    found: dict[str, TagSet] = {}
    for question_id, question in questions.items():
        if isinstance(question, Tag):
            tags = found.setdefault(question.column, TagSet())
            tags.ids[question.name] = question_id
            columns[question.column] = tags
        else:
            columns[question_id] = question
    return columns


def tag_sets(questions: Mapping[str, Question]) -> dict[str, TagSet]:
    return {column: tags for column, tags in by_column(questions).items() if isinstance(tags, TagSet)}


def _validate_tags(column: str, question: object) -> Tags:
    try:
        return validate(Tags.model_validate, question)
    except InvalidRequest as error:
        problems = [Problem(("questions", column, *found.loc), found.msg, found.type) for found in error.problems]
        raise InvalidRequest(problems) from None


def _instructions(tags: Tags, name: str) -> str:
    """No other tag is named, so adding or dropping one leaves the rest their certificates."""
    text = _TAG_QUESTION + name
    description = tags.criteria[name]
    if description:
        text += f": {_as_text(description)}"
    if tags.instructions:
        return f"{_as_text(tags.instructions)}\n{text}"
    return text


def _as_text(text: Text) -> str:
    if isinstance(text, str):
        return text
    return json.dumps(text, ensure_ascii=False)
