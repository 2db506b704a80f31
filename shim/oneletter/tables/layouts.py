"""The columns of the tables that we write, and how to know each table again after people have worked on it.

- An answered table is the user's own, with each question's answer and its details added.
- A review file has the rows that need a person. Its marker column says which row each one was copied from.
- A sample has the rows that `oneletter label` drew. Its mark column says how each one was drawn.
  A labeller column says who gave each label.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, NamedTuple, cast

from oneletter.errors import UsageError
from oneletter.files import check_version, digest
from oneletter.tables.cells import Cell, as_text, fold, plain_text, unguard, value_of
from oneletter.tables.table import Row, Table, listed

VERSION = 1
MARKER = f"oneletter_review_v{VERSION}"
DRAWN = f"oneletter_sample_v{VERSION}"
LABELLER = "oneletter_labeller_"  # and then the question's id

# What follows a question's id in the names of its columns.
PROBABILITY = "_probability"
GATE = "_gate"
RUNNER_UP = "_runner_up"
BY = "_by"
OPTION = "_p_"  # and then the option's name
EXPECTED = "_expected"
UNSURE = "_unsure"  # only for tags
SUGGESTED = "_suggested"
ORIGINAL = "_original"

# Some tools turn the underscores of a header into spaces.
_MARKER_HEADER = re.compile(r"oneletter[ _]review[ _]v(\d{1,9})")
_DRAWN_HEADER = re.compile(r"oneletter[ _]sample[ _]v(\d{1,9})")

_MARKER_ROW = re.compile(r"\s*row (\d{1,12}):(?:.*\[#([0-9a-f]{16})\])?", re.DOTALL)
_MARKER_CHECKSUMS = re.compile(r"\[([0-9a-f]{4}(?: [0-9a-f]{4})*)\]\s*$")
_CHECKSUMS_WITHIN = 6000  # characters from a marker's end, which bounds the search
_ZERO_FRACTION = re.compile(r"(?<=\d)[.,]0+$")
_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_JSON_PAIR = rf"{_JSON_STRING}: {_JSON_STRING}"
_JSON_STRINGS = rf"\[{_JSON_STRING}(?:, {_JSON_STRING})*\]"
_MARK = re.compile(
    r"(\d{1,9}) (fit|certify|picked)( last)?"
    rf"(?: skipped ({_JSON_STRINGS}))?"
    rf"(?: waiting ({_JSON_STRINGS}))?"
    rf"(?: asked (\{{{_JSON_PAIR}(?:, {_JSON_PAIR})*\}}))?"
)
_ROWS_MEASURED = 1000


# Answered tables


def is_answered(table: Table, name: str) -> bool:
    """Whether the column of that name holds a model's answers, as `batch` wrote them."""
    columns = set(map(_as_words, table.columns))
    return _as_words(name + PROBABILITY) in columns and _as_words(name + SUGGESTED) not in columns


def answer_columns(table: Table, ids: Iterable[str]) -> set[str]:
    """The folded names of the columns that hold anyone's answers to these questions, under any prefix."""
    columns = set(map(fold, table.columns))
    asked = tuple(map(fold, ids))
    prefixed = [name for name in columns if name.endswith(asked) and name + PROBABILITY in columns]
    found = {stem + suffix for stem in (*asked, *prefixed) for suffix in ("", PROBABILITY, GATE, RUNNER_UP, BY)}
    for stem in prefixed:
        found.update(map(fold, unsure_columns(table, stem)))
        found.update(map(fold, distribution_columns(table, stem)))
    return found


def unsure_columns(table: Table, stem: str) -> list[str]:
    """The column in which `batch` listed a question's unsure tags, if any. It comes after the question's own."""
    start = table.find_all(stem)
    if not start:
        return []
    return [name for name in table.columns[start[-1] :] if fold(name) == fold(stem + UNSURE)]


def distribution_columns(table: Table, stem: str) -> list[str]:
    """The columns that `batch --probabilities` added for a question. They follow its answer's probability."""
    start = table.find_all(stem + PROBABILITY)
    if not start:
        return []
    after = table.columns[start[-1] :]
    found = [name for name in after if fold(name).startswith(fold(stem + OPTION))]
    if found:
        found += [name for name in after if fold(name) == fold(stem + EXPECTED)]
    return found


def text_column(table: Table, among: Sequence[int]) -> int | None:
    """The column with the most prose, if any has some. A value that is repeated counts once."""
    top = list(islice(table.rows(), _ROWS_MEASURED))
    letters = {index: count_letters({row.text(index) for row in top}) for index in among}
    if not any(letters.values()):
        return None
    return max(among, key=lambda index: letters[index])


def count_letters(texts: Iterable[str]) -> int:
    """The letters in these texts. Those in a date, as in 2-Jan-24, do not count."""
    return sum(sum(map(str.isalpha, text)) for text in texts if not value_of(text).is_date)


def _as_words(name: str) -> str:
    return fold(name.replace("_", " "))


# Review files


class Marker(NamedTuple):
    """Which row a row of a review file was copied from."""

    row: int
    """Its number in the input of `batch`."""
    hash: str
    """Its `row_hash`, or nothing if the marker has none."""


def is_review(table: Table) -> bool:
    """Whether the rows were picked for being unsure. They are no fair sample, so they must never feed a certificate."""
    return _versioned_column(table, _MARKER_HEADER) is not None


def review_columns(table: Table, ids: Iterable[str]) -> set[str]:
    """The folded names of the columns that `batch` added to a review file, whichever questions it was asked."""
    stems = suggested_ids(table) | set(map(fold, ids))
    found = {stem + suffix for stem in stems for suffix in ("", SUGGESTED, PROBABILITY, GATE, ORIGINAL)}
    unsure = {fold(name) for stem in suggested_ids(table) for name in unsure_columns(table, stem)}
    return {MARKER} | found | unsure


def suggested_ids(table: Table) -> set[str]:
    """The folded ids of the questions for which a review file has both a label column and a suggestion."""
    columns = set(map(fold, table.columns))
    return {name.removesuffix(SUGGESTED) for name in columns if name.endswith(SUGGESTED)} & columns


def marker_text(row: Row, why: str, suggestions: Mapping[str, Cell]) -> str:
    """A row's marker: its number, why it needs a person, its hash, and a checksum of each suggestion."""
    checksums = " ".join(_checksum(name, as_text(cell)) for name, cell in suggestions.items())
    return f"row {row.number}: {why} [#{row_hash(row.cells)}] [{checksums}]"


def row_hash(cells: Iterable[Cell]) -> str:
    """A hash of the user's cells in a row, whatever their columns are called. Review files store it."""
    text = "\n".join(map(plain_text, cells))
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def markers_of(table: Table, rows: Iterable[Row]) -> dict[int, Marker]:
    """The markers that can be read, by the numbers of the rows that hold them."""
    column = _versioned_column(table, _MARKER_HEADER)
    if column is None:
        return {}
    markers = {}
    for row in rows:
        found = _MARKER_ROW.match(row.text(column))
        if found:
            markers[row.number] = Marker(int(found[1]), found[2] or "")
    return markers


class Suggestions:
    """Finds the suggestions in a review file that a person has typed over, by the checksums in its markers.

    People do that as often as they fill in the empty label column. A marker without checksums cannot show it.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._marker_column = _versioned_column(table, _MARKER_HEADER)
        self._suggestion_columns: dict[str, int] = {}
        if self._marker_column is not None:
            self._suggestion_columns = {name: table.find_all(name + SUGGESTED)[0] for name in suggested_ids(table)}

    def typed_over(self, row: Row, name: str) -> str | None:
        """What a person put in place of the suggestion, if anything."""
        column = self._suggestion_columns.get(fold(name))
        if column is None:
            return None
        text = row.text(column)
        checksums = self._checksums(row)
        if not checksums or not text.strip():
            return None
        spellings = {text, _ZERO_FRACTION.sub("", text)}  # pandas saves 2 as 2.0 in a column with an empty cell
        if any(_checksum(name, spelling) in checksums for spelling in spellings):
            return None
        return text

    def remarks(self, name: str, rows: Sequence[Row]) -> list[str]:
        """What the user should know about how this question's labels were read."""
        path = self._table.path
        column = name + SUGGESTED
        if not self._table.find_all(name) and self._table.find_all(column):
            return [f"{path} has lost its column {name!r}, so no label for that question is read from it."]
        if fold(name) not in self._suggestion_columns:
            return []
        label_column = self._table.find_all(fold(name))[0]
        unlabelled = [row for row in rows if not row.text(label_column).strip()]
        typed_over = sum(self.typed_over(row, name) is not None for row in unlabelled)
        unverifiable = sum(not self._checksums(row) for row in unlabelled)
        remarks = []
        if typed_over:
            remarks.append(
                f"Rows of {path} where {column!r} was typed over, which is taken as the label: {typed_over}."
            )
        if unverifiable:
            remarks.append(
                f"Rows of {path} with nothing under {name!r}: {unverifiable}. This file cannot show whether "
                f"{column!r} was typed over, so move any such label to {name!r}."
            )
        if not remarks and len(unlabelled) == len(rows):
            remarks.append(
                f"{path} has no label under {name!r}; a suggestion that is left as it is counts for nothing."
            )
        return remarks

    def _checksums(self, row: Row) -> list[str]:
        if self._marker_column is None:
            return []
        found = _MARKER_CHECKSUMS.search(row.text(self._marker_column)[-_CHECKSUMS_WITHIN:])
        if not found:
            return []
        return found[1].split()


def aligned(review: Table, table: Table, columns: Sequence[str], ids: Iterable[str]) -> Table:
    """The review file, with the columns that `table` lacks hidden from a state.

    With no `columns` a state is the whole row, so a reviewer's notes or a renamed header would make one text two.
    """
    if columns or not is_review(review):
        return review
    added = review_columns(table, ids) | sample_columns(table)
    own = [index for index, name in enumerate(table.columns) if fold(name) not in added and index not in table.hidden]
    text = text_column(table, own)
    if text is not None and not review.find_all(table.columns[text]):
        cause = f"{review.path} has no column {table.columns[text]!r}, which holds the text in {table.path}"
        raise UsageError(cause, "put that column back under that name")
    own_names = {fold(table.columns[index]) for index in own}
    hidden = frozenset(index for index, name in enumerate(review.columns) if fold(name) not in own_names)
    return replace(review, hidden=hidden)


def _checksum(name: str, suggestion: str) -> str:
    return digest([fold(name), fold(unguard(suggestion))])[:4]


# Samples

Purpose = Literal["fit", "certify", "picked"]
"""A row is drawn at random to learn from or to test on, or else it was picked for being hard."""


@dataclass(frozen=True)
class Mark:
    """How a row of a sample was drawn. Its text is the row's cell under `DRAWN`."""

    place: int
    """The row's place in the order of drawing, from 1."""
    purpose: Purpose
    last: bool = False
    """The table had no more rows to draw."""
    skipped: tuple[str, ...] = ()
    """The questions that the person skipped."""
    waiting: tuple[str, ...] = ()
    """The questions that the page has put to someone, and that have no answer yet. No test runs past them."""
    asked: tuple[tuple[str, str], ...] = ()
    """On the sample's first row: each question's id, and a digest of its wording and options."""

    def __str__(self) -> str:
        text = f"{self.place} {self.purpose}"
        if self.last:
            text += " last"
        if self.skipped:
            text += f" skipped {json.dumps(self.skipped, ensure_ascii=False)}"
        if self.waiting:
            text += f" waiting {json.dumps(self.waiting, ensure_ascii=False)}"
        if self.asked:
            text += f" asked {json.dumps(dict(self.asked), ensure_ascii=False)}"
        return text


def is_sample(table: Table) -> bool:
    return _versioned_column(table, _DRAWN_HEADER) is not None


def sample_columns(table: Table) -> set[str]:
    """The folded names of the columns in which a sample keeps its marks and its labellers."""
    labellers = {fold(name) for name in table.columns if _as_words(name).startswith(_as_words(LABELLER))}
    return {DRAWN} | labellers


def first_waiting(name: str, marks: Iterable[Mark], labelled: Collection[int]) -> int | None:
    """The first place at which a question waits for its answer. `labelled` has the places at which it has a label."""
    return min((mark.place for mark in marks if name in mark.waiting and mark.place not in labelled), default=None)


def reached_marks(name: str, marks: Sequence[Mark], labelled: Collection[int]) -> list[Mark]:
    """The rows that the labelling of a question has come to. The random ones are a prefix of the draw.

    They end before the first row that waits, since a hard row is the likeliest to be left open.
    Any other empty label before the last one given counts as a skip.
    """
    waiting = first_waiting(name, marks, labelled)
    if waiting:
        marks = [mark for mark in marks if mark.place < waiting]
    done = [mark for mark in marks if mark.place in labelled or name in mark.skipped]
    last_place = max((mark.place for mark in done if mark.purpose != "picked"), default=0)
    return [mark for mark in marks if mark.place <= last_place or mark.place in labelled]


def marks_of(table: Table, rows: Iterable[Row]) -> list[Mark]:
    """Each row's mark. Rows may have been sorted, but not removed: dropping the hard ones flatters a certificate."""
    column = next(index for index, name in enumerate(table.columns) if _DRAWN_HEADER.fullmatch(fold(name)))
    marks = [_parse_mark(row.text(column), table.where(row)) for row in rows]
    for expected, place in enumerate(sorted(mark.place for mark in marks), 1):
        if place < expected:
            raise UsageError(f"{table.path} has row {place} of the sample twice", "keep one, and do not join samples")
        if place > expected:
            fix = "put it back from an earlier copy, with its labels empty if need be"
            raise UsageError(f"{table.path} has lost row {expected} of the sample", fix)
    return marks


def _parse_mark(text: str, where: str) -> Mark:
    found = _MARK.fullmatch(text.strip())
    if found:
        place, purpose, last, skipped, waiting, asked = found.groups()
        with suppress(ValueError):
            skipped_ids = tuple(json.loads(skipped or "[]"))
            waiting_ids = tuple(json.loads(waiting or "[]"))
            digests = tuple(json.loads(asked or "{}").items())
            return Mark(int(place), cast(Purpose, purpose), bool(last), skipped_ids, waiting_ids, digests)
    cause = f"{where}: {listed([text])} under {DRAWN} is not what `oneletter label` wrote"
    raise UsageError(cause, "put that cell back, or remove a row that was not drawn")


def _versioned_column(table: Table, header: re.Pattern[str]) -> int | None:
    """The first column with such a header. A header that names a later version than ours is refused."""
    versions = {}
    for index, name in enumerate(table.columns):
        found = header.fullmatch(fold(name))
        if found:
            versions[index] = int(found[1])
    check_version(table.path, max(versions.values(), default=0), VERSION)
    return min(versions, default=None)
