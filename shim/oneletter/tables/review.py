"""The layout of a review file: rows that `batch` picked for a person, and that `calibrate` takes back."""

import re
from collections.abc import Iterable

from oneletter.files import check_version
from oneletter.tables.cells import fold
from oneletter.tables.table import Table

VERSION = 1
MARKER = f"oneletter_review_v{VERSION}"
SUGGESTED, PROBABILITY, GATE, ORIGINAL = "_suggested", "_probability", "_gate", "_original"
_ANY_MARKER = re.compile(r"oneletter_review_v(\d{1,9})")


def is_review(table: Table) -> bool:
    """Whether the rows were picked for being unsure. They are no fair sample, so they must never feed a certificate."""
    versions = [int(found[1]) for column in table.columns if (found := _ANY_MARKER.fullmatch(fold(column)))]
    check_version(table.path, max(versions, default=0), VERSION)
    return bool(versions)


def review_columns(table: Table, ids: Iterable[str]) -> set[str]:
    """The folded names of the columns that `batch` added to a review file, whichever questions it was asked."""
    names = {fold(column) for column in table.columns}
    asked = {name.removesuffix(SUGGESTED) for name in names if name.endswith(SUGGESTED)} & names
    suffixes = ("", SUGGESTED, PROBABILITY, GATE, ORIGINAL)
    return {MARKER} | {name + suffix for name in asked | set(map(fold, ids)) for suffix in suffixes}
