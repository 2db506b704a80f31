"""How a score's levels are shown to a person. On the wire and in files, a level is its place, counted from 0."""

import json
import re
from collections import Counter
from itertools import pairwise

from oneletter.documents import normalize
from oneletter.errors import printable
from oneletter.schemas.request import Question, Score, Text

_MAX_NAME_LENGTH = 60
_LEADING_NUMBER = re.compile(r"[(\[+]?(-?\d+(?:[.,]\d+)?)")


def outcome_names(question: Question) -> dict[str, str]:
    """A different name for each outcome. A score's level goes by its words."""
    return level_words(question) or {outcome: outcome for outcome in question.outcomes}


def level_words(question: Question) -> dict[str, str]:
    """Each level's words, shortened to one line and made to differ. Empty unless the question is a score."""
    if not isinstance(question, Score):
        return {}

    words = [printable(_words(level), _MAX_NAME_LENGTH) for level in question.criteria]
    counts = Counter(words)
    names = {}
    for outcome, name in zip(question.outcomes, words, strict=True):
        if not name:
            names[outcome] = f"level {outcome}"
        elif counts[name] > 1:
            names[outcome] = f"{name} (level {outcome})"
        else:
            names[outcome] = name
    if len(set(names.values())) < len(names):  # a level's own words look like a name that was made here
        return {outcome: f"{name} (level {outcome})" for outcome, name in names.items()}
    return names


def scale_numbers(question: Score) -> list[str] | None:
    """The number by which a person knows each level, or None if any number would mislead.

    A scale has its own numbers if every level starts with one, and they only rise or only fall.
    Any other scale counts from 0, unless a level starts with the number that another level would get.
    """
    found = [leading_number(_words(level)) for level in question.criteria]
    numbers = [number for number in found if number is not None]
    if len(numbers) == len(found) and _is_monotonic(numbers):
        return numbers
    for outcome, number in zip(question.outcomes, found, strict=True):
        if number != outcome and number in question.outcomes:
            return None
    return list(question.outcomes)


def leading_number(text: str) -> str | None:
    """The number that a level's words start with, as in `2 annoyed`, `(2)` or `+2.0`. Each of those gives 2."""
    found = _LEADING_NUMBER.match(normalize("NFKC", text).strip())
    if not found:
        return None
    return re.sub(r"[.,]0{1,2}$", "", found[1])


def _words(level: Text) -> str:
    if not isinstance(level, str):
        level = json.dumps(level, ensure_ascii=False)
    return " ".join(level.split())


def _is_monotonic(numbers: list[str]) -> bool:
    steps = list(pairwise(float(number.replace(",", ".")) for number in numbers))
    return all(low < high for low, high in steps) or all(high > low for high, low in steps)
