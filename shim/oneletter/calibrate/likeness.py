"""Which rows are the same text: those that differ only in spelling, or in an id, a time or the like."""

import json
import re
from collections.abc import Collection, Sequence

from oneletter.files import digest
from oneletter.unicode import normalize
from oneletter.wire.request import Text

_BOOKKEEPING = re.compile(
    r"(?:^|[\W_])(?:id|uuid|guid|key|ref|index|timestamp|time|date|at|created|updated|duration|seconds"
    r"|annotator|labell?er|rater|reviewer|worker)$"
)
_STAMP = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:[t ,]+\d\d?:\d\d.{0,20})?|\d\d?:\d\d(?::\d\d)?"  # a date, a time or both
    r"|[0-9a-f-]{16,64}|[a-z]{1,10}[-_#]\d{1,18}",  # a hash or a UUID, or SUP-1234
    re.ASCII,
)
_PROSE_CHARACTERS = 12
_PROSE_WORDS = 3
_PROSE_VALUES = 10  # fewer make a category, such as the name of a channel


def likeness(state: Text, ignored: Collection[str] = ()) -> str:
    """The same for states that differ only in case, spacing, Unicode form or the `ignored` fields."""
    if isinstance(state, dict):
        state = {key: value for key, value in state.items() if key not in ignored}
    return digest(_folded(state))


def _folded(value: object) -> object:
    if isinstance(value, dict):
        return sorted(json.dumps([key, _folded(each)]) for key, each in value.items())
    if isinstance(value, list):
        return [_folded(each) for each in value]
    return " ".join(normalize("NFKC", str(value)).casefold().split())


def incidental_fields(states: Sequence[Text], *, chosen: bool) -> list[str]:
    """Those that do not make one text two. Unless the user has `chosen` the fields, only the prose among them counts.

    To take two rows for one costs a row. To take one for two puts it on both sides of the split, and certifies memory.
    """
    fields: dict[str, list[str]] = {}
    for state in states:
        for key, value in state.items() if isinstance(state, dict) else ():
            fields.setdefault(key, []).append("" if value is None else str(_folded(value)))
    filled = {key: [value for value in values if value] for key, values in fields.items()}
    prose = [key for key, values in filled.items() if _is_prose(values)]
    if prose and not chosen:
        return [key for key in fields if key not in prose]
    found = [key for key, values in filled.items() if key not in prose and _is_bookkeeping(key, values)]
    return found if len(found) < len(fields) else []


def _is_prose(values: Sequence[str]) -> bool:
    # Some scripts put no spaces between words.
    wordy = [each for each in values if len(each.split()) >= _PROSE_WORDS or not each.isascii()]
    sentences = [each for each in wordy if len(each.encode(errors="replace")) >= _PROSE_CHARACTERS]
    sentences = [each for each in sentences if not _STAMP.fullmatch(each)]
    return 2 * len(sentences) > len(values) and len(set(sentences)) >= max(_PROSE_VALUES, len(values) / 20)


def _is_bookkeeping(key: str, values: Sequence[str]) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower()
    if _BOOKKEEPING.search(words) or all(_STAMP.fullmatch(each) for each in values):
        return True
    return all(each.isdecimal() for each in values) and len(set(values)) == len(values)  # a counter, by any name
