"""Unicode normalisation in linear time."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Literal

# Marks are not word characters, but for the two half-width sound marks.
_MAYBE_MARKS = re.compile(r"(?:[^\w\x00-\x7f]|[\uff9e\uff9f]){64}")


def normalize(form: Literal["NFC", "NFKC"], text: str) -> str:
    """`unicodedata.normalize`, which sorts a run of combining marks in quadratic time, and holds the GIL meanwhile.

    A run of 64 marks or more, which no language writes, is sorted in pieces. No character is added or lost.
    """
    if text.isascii():
        return text
    return "".join(unicodedata.normalize(form, piece) for piece in _pieces(text))


def _pieces(text: str) -> Iterator[str]:
    start = 0
    for run in _MAYBE_MARKS.finditer(text):
        if all(unicodedata.combining(unicodedata.normalize("NFKD", each)[0]) for each in set(run[0])):
            yield text[start : run.end()]
            start = run.end()
    yield text[start:]
