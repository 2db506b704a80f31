"""Questions, rows and estimates, in the form that the page draws."""

from collections.abc import Mapping, Sequence
from typing import Any

from oneletter.prompts.format import as_text, question_text
from oneletter.schemas.levels import leading_number, scale_numbers
from oneletter.schemas.request import Choice, Noul, NoulCriteria, Question, Score, Text
from oneletter.schemas.tags import TagSet, by_column, tag_wording

Json = dict[str, Any]

_LETTER_KEYS = "abcdefghijklmnopqrtvwxyz"  # s and u are for skip and undo
_KEYS = "123456789" + _LETTER_KEYS
_NO_TAG_KEY = "0"
_NAMES_IN_A_LINE = 3


def describe_state(state: Text) -> list[list[str]]:
    """Pairs of a field's name and its text."""
    if isinstance(state, dict):
        return [[name, as_text(value)] for name, value in state.items()]
    return [["", as_text(state)]]


def merge_lines(texts: Mapping[str, str]) -> list[list[str]]:
    """Pairs of the questions' ids and their text. Many tags often have the same text, which is then shown once."""
    names_by_text: dict[str, list[str]] = {}
    for name, text in texts.items():
        names_by_text.setdefault(text, []).append(name)
    lines = []
    for text, names in names_by_text.items():
        title = ", ".join(names[:_NAMES_IN_A_LINE])
        if len(names) > _NAMES_IN_A_LINE:
            title += f" and {len(names) - _NAMES_IN_A_LINE} more"
        lines.append([title, text])
    return lines


def describe_questions(questions: Mapping[str, Question]) -> dict[str, Json]:
    """Each column's question. Its options have no keys if they must be typed."""
    described = {}
    for name, question in by_column(questions).items():
        if isinstance(question, TagSet):
            described[name] = _describe_tags(question, questions)
        else:
            described[name] = {"type": question.type, "text": question_text(question), "options": _options(question)}
    return described


def _describe_tags(tags: TagSet, questions: Mapping[str, Question]) -> Json:
    wordings = {name: tag_wording(questions[question_id]) for name, question_id in tags.ids.items()}
    keys = _keys_in_order(len(wordings))
    options = [_option(name, name, wordings[name][1], key) for name, key in zip(wordings, keys, strict=True)]
    options.append(_option([], "None of these", None, _NO_TAG_KEY if keys[0] else ""))
    instructions, _ = next(iter(wordings.values()))
    return {"type": "tags", "text": instructions or "Which of these apply?", "options": options}


def _options(question: Question) -> list[Json]:
    if isinstance(question, Noul):
        sides = question.criteria or NoulCriteria()
        return [_option("yes", "Yes", sides.true, "y"), _option("no", "No", sides.false, "n")]
    if isinstance(question, Choice):
        return _choice_options(question)
    return _level_options(question)


def _option(outcome: str | list[str], name: str, meaning: Text | None, key: str) -> Json:
    return {"outcome": outcome, "name": name, "meaning": as_text(meaning or ""), "key": key, "number": ""}


def _choice_options(question: Choice) -> list[Json]:
    """Options such as `0` and `1`, or `5 stars` down to `1 star`, go by their own numbers, as a scale does."""
    names = question.outcomes
    keys = _keys_in_order(len(names))
    options = [_option(name, name, question.criteria[name], key) for name, key in zip(names, keys, strict=True)]
    numbers = [number for number in map(leading_number, names) if number]
    if len(set(numbers)) == len(names):
        return _numbered(options, numbers)
    return options


def _level_options(question: Score) -> list[Json]:
    names = [as_text(words).strip() or f"level {level}" for level, words in enumerate(question.criteria)]
    levels = zip(question.outcomes, names, _keys_in_order(len(names), _LETTER_KEYS), strict=True)
    options = [_option(outcome, name, None, key) for outcome, name, key in levels]
    numbers = scale_numbers(question)
    if numbers is None:
        return options
    return _numbered(options, numbers)


def _numbered(options: Sequence[Json], numbers: Sequence[str]) -> list[Json]:
    """If any number is longer than a key, all are typed. Otherwise 10 would label one row 1 and the next row 0."""
    are_keys = all(len(number) == 1 and number.isascii() for number in numbers)
    return [
        option | {"number": number, "key": number if are_keys else ""}
        for option, number in zip(options, numbers, strict=True)
    ]


def _keys_in_order(count: int, keys: str = _KEYS) -> Sequence[str]:
    if count > len(keys):
        return [""] * count
    return keys[:count]
