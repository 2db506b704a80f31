"""Finding the rows of an answered table that people's corrections are about.

A review file's marker has a hash of its row, which finds that row wherever it now is. Where there is no hash, or the
answered table has been saved again since, rows are compared cell by cell. The marker's row number then chooses among
rows that look alike, but only if the whole file shows that the table still has its order.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oneletter.errors import UsageError
from oneletter.tables.cells import Cell, Value, fold, plain_text, value_of
from oneletter.tables.layouts import (
    ORIGINAL,
    PROBABILITY,
    count_letters,
    is_review,
    is_sample,
    markers_of,
    review_columns,
    row_hash,
    sample_columns,
    text_column,
)
from oneletter.tables.state import Field, fields
from oneletter.tables.table import Row, Table, listed

_UNNAMED = re.compile(r"(unnamed: \d+)?")  # pandas adds its index under no name, and reads that back as "Unnamed: 0"


class UnconfirmedRow(Exception):
    """No row is known to be the correction's own. The message says why."""


class AnsweredTable:
    """The table that `batch` wrote.

    `own` has the indexes of the user's columns, and `probabilities` the index of each question's probability.
    """

    def __init__(self, table: Table, own: Sequence[int], probabilities: Mapping[str, int]) -> None:
        self.table = table
        self.own = own
        self.probabilities = probabilities
        # Nothing records which column the model read, so the one with the most prose stands for it.
        self.text_column = text_column(table, own)

    def hash(self, row: Row) -> str:
        return row_hash(row.cells[index] for index in self.own)


class _ColumnPair(NamedTuple):
    """One column's index in the answered table, and its index in a file of corrections."""

    answered: int
    correction: int
    path: str = ""
    """The nested field that is compared, where the user has named one."""

    def in_answered(self, row: Row) -> Cell:
        return self._cell(row, self.answered)

    def in_correction(self, row: Row) -> Cell:
        return self._cell(row, self.correction)

    def _cell(self, row: Row, index: int) -> Cell:
        if self.path:
            return Field(index, self.path).of(row)
        return row.cells[index]


@dataclass(eq=False)
class _Candidates:
    """The answered rows that match a correction's `values` in every column that is compared.

    Corrections with the same cells share one of these.
    """

    values: Sequence[Value]
    hashes: dict[int, str] = field(default_factory=dict)
    """Each matching row's hash, by its number."""
    exact: set[int] = field(default_factory=set)
    """The rows whose cells are also spelled the same."""

    @property
    def is_one_row(self) -> bool:
        """Whether there is one row, or only duplicates of one."""
        return len(set(self.hashes.values())) == 1


class Locator:
    """Finds the answered rows for the `rows` of one file of corrections. `columns` are those that the user named."""

    def __init__(
        self,
        answered: AnsweredTable,
        corrections: Table,
        rows: Sequence[Row],
        ids: Iterable[str],
        columns: Sequence[str],
    ) -> None:
        self._answered = answered
        self._by_named_columns = bool(columns)
        self._markers = markers_of(corrections, rows)

        if columns:
            self._pairs = _pair_named_columns(answered.table, corrections, columns)
        else:
            self._pairs = _pair_columns(answered, corrections, rows, ids)
            if self._markers:  # a column that was cleared is as good as deleted
                self._pairs = [pair for pair in self._pairs if _is_filled_in_both(pair, answered.table, rows)]
        if not self._pairs and not self._markers:
            cause = f"{corrections.path} has no column of {answered.table.path} by which to find its rows"
            raise UsageError(cause, "put back the text or an id")
        paired = {pair.answered for pair in self._pairs}
        self._has_text = answered.text_column in paired or paired.issuperset(answered.own)
        self._compared = list(self._pairs)
        if self._markers and not self._has_text and not columns:
            # Without the text, only the model's probabilities show that a row is the one that the reviewer saw.
            self._compared += _pair_probabilities(answered, corrections)

        self._candidates = self._group_corrections(rows)
        self._rows_by_hash: dict[str, set[int]] = {
            marker.hash: set() for marker in self._markers.values() if marker.hash
        }
        self._search()
        self._offset = self._common_offset()
        # If every correction that matches has an exact match, nothing has respelled the files' numbers and dates.
        self._spelling_is_kept = all(found.exact for found in self._candidates.values() if found.hashes)
        self._claims = self._claims_by_hash()

    def rows_for(self, row: Row) -> set[int]:
        """The numbers of the correction's own row and of that row's duplicates. Raises `UnconfirmedRow`."""
        found = self._candidates[row.number]
        marker = self._markers.get(row.number)
        has_exact = self._spelling_is_kept and bool(found.exact)
        if self._by_named_columns and has_exact and not self._has_only_dates(found):
            return found.exact
        if marker and self._rows_by_hash.get(marker.hash):
            return self._by_hash(marker.hash, found)
        if not found.hashes:
            raise UnconfirmedRow(f"no row has the same {self._compared_names()}")
        if marker and self._offset is not None:
            return self._by_position(row, marker.row + self._offset)
        if marker and not self._has_text and self._has_only_dates(found):
            raise UnconfirmedRow("neither the text nor an id is left to know the row by")

        numbers = found.exact if has_exact else set(found.hashes)
        if not marker and self._has_text and numbers == found.exact:
            return numbers  # a label for a text, and for no row in particular
        hashes = {found.hashes[number] for number in numbers}
        if len(hashes) > 1 or (len(numbers) > 1 and self._is_contested(row, min(hashes))):
            names = self._compared_names()
            raise UnconfirmedRow(f"several rows have the same {names}, and nothing shows which one is meant")
        return numbers

    def _by_hash(self, marked_hash: str, found: _Candidates) -> set[int]:
        """A cell that the reviewer has edited is no obstacle, unless the cells are now another row's."""
        numbers = self._rows_by_hash[marked_hash]
        if found.hashes and numbers.isdisjoint(found.hashes):
            raise UnconfirmedRow("the marker names one row and the cells another, as when only some columns are sorted")
        return numbers

    def _by_position(self, row: Row, number: int) -> set[int]:
        """The answered row of that number, with its duplicates unless another correction is about one of them."""
        hashes = self._candidates[row.number].hashes
        if self._is_contested(row, hashes[number]):
            return {number}
        return {other for other in hashes if hashes[other] == hashes[number]}

    def _is_contested(self, row: Row, answered_hash: str) -> bool:
        """Whether a different row of this file may be about an answered row with that hash.

        Rows that differ in this file are no duplicates, even if a spreadsheet has since made the answered ones equal.
        """
        return bool(self._claims[answered_hash] - {self._identity(row.number)})

    def _identity(self, number: int) -> Hashable:
        """A value that is equal for two rows of this file only if they are duplicates."""
        marker = self._markers.get(number)
        if marker and marker.hash:
            return marker.hash
        return self._candidates[number]

    def _has_only_dates(self, found: _Candidates) -> bool:
        return all(value.is_date or not value.text for value in found.values[: len(self._pairs)])

    def _compared_names(self) -> str:
        return listed([self._answered.table.columns[pair.answered] for pair in self._compared]) or "hash"

    def _group_corrections(self, rows: Sequence[Row]) -> dict[int, _Candidates]:
        """Each correction's candidates, still empty, by its row number."""
        by_texts: dict[tuple[str, ...], _Candidates] = {}
        by_number = {}
        for row in rows:
            cells = [pair.in_correction(row) for pair in self._compared]
            texts = tuple(map(plain_text, cells))
            if texts not in by_texts:
                by_texts[texts] = _Candidates([value_of(cell) for cell in cells])
            by_number[row.number] = by_texts[texts]
        return by_number

    def _search(self) -> None:
        """Fill in the candidates and the marked hashes' rows, in one pass over the answered table."""
        groups = list(dict.fromkeys(self._candidates.values()))
        shortlist = _Shortlist(groups, self._compared, first_probability=len(self._pairs)) if self._compared else None
        for row in self._answered.table.rows():
            answered_hash = self._answered.hash(row)
            if answered_hash in self._rows_by_hash:
                self._rows_by_hash[answered_hash].add(row.number)
            possible = shortlist.for_row(row) if shortlist else []
            if not possible:
                continue
            values = [value_of(pair.in_answered(row)) for pair in self._compared]
            for found in possible:
                self._add_if_matching(found, values, row.number, answered_hash)

    def _add_if_matching(self, found: _Candidates, values: Sequence[Value], number: int, answered_hash: str) -> None:
        both = list(zip(values, found.values, strict=True))
        cells = both[: len(self._pairs)]
        # An earlier merge has emptied the probabilities of the rows that it corrected.
        probabilities = [(ours, theirs) for ours, theirs in both[len(self._pairs) :] if ours.text and theirs.text]
        if all(ours.matches(theirs) for ours, theirs in cells + probabilities):
            found.hashes[number] = answered_hash
            if all(ours.text == theirs.text for ours, theirs in cells):
                found.exact.add(number)

    def _common_offset(self) -> int | None:
        """How far every row lies from the number in its marker, if the table is seen to have kept its order.

        The marker counts the rows of `batch`'s input, which may have had a title above its header.
        """
        matched = [number for number in self._markers if self._candidates[number].hashes]
        if not matched:
            return None
        surest = min(matched, key=lambda number: len(self._candidates[number].hashes))
        if not self._has_text and not self._candidates[surest].is_one_row:
            return None  # every one of these rows could have changed places with another
        offsets = {candidate - self._markers[surest].row for candidate in self._candidates[surest].hashes}
        for number in matched:
            marked_row = self._markers[number].row
            offsets = {offset for offset in offsets if marked_row + offset in self._candidates[number].hashes}
        if len(offsets) != 1:
            return None
        offset = offsets.pop()
        if len(matched) == 1 and offset != 0:  # one row alone fits some offset in any order
            return None
        return offset

    def _claims_by_hash(self) -> dict[str, set[Hashable]]:
        """For each answered row's hash, the identities of the rows of this file that may be about it."""
        claims: dict[str, set[Hashable]] = defaultdict(set)
        seen = set()
        for number, found in self._candidates.items():
            identity = self._identity(number)
            marker = self._markers.get(number)
            if marker and self._offset is not None and found.hashes:
                claims[found.hashes[marker.row + self._offset]].add(identity)
            elif identity not in seen:
                seen.add(identity)
                for candidate in found.exact if self._spelling_is_kept else found.hashes:
                    claims[found.hashes[candidate]].add(identity)
        return claims


class _Shortlist:
    """Finds the corrections that an answered row may match, by the column that tells the most of them apart."""

    def __init__(self, groups: Sequence[_Candidates], pairs: Sequence[_ColumnPair], first_probability: int) -> None:
        variety = [len({group.values[position].text for group in groups}) for position in range(len(pairs))]
        key = variety.index(max(variety))
        self._groups = groups
        self._pair = pairs[key]
        self._is_probability = key >= first_probability
        self._index = _ValueIndex(group.values[key] for group in groups)
        self._empty = {position for position, group in enumerate(groups) if not group.values[key].text}

    def for_row(self, row: Row) -> Sequence[_Candidates]:
        value = value_of(self._pair.in_answered(row))
        positions = self._index.matching(value)
        if self._is_probability:  # an empty one, on either side, rules out no row
            if not value.text:
                return self._groups
            positions |= self._empty
        return [self._groups[position] for position in positions]


class _ValueIndex:
    """Finds the positions of the values that match another, as `Value.matches` would."""

    def __init__(self, values: Iterable[Value]) -> None:
        self._by_meaning: dict[Hashable, list[int]] = defaultdict(list)
        self._by_saved_form: dict[Hashable, list[int]] = defaultdict(list)
        for position, value in enumerate(values):
            for meaning in value.meanings:
                self._by_meaning[meaning].append(position)
            for saved_form in value.saved_as:
                self._by_saved_form[saved_form].append(position)

    def matching(self, value: Value) -> set[int]:
        positions: set[int] = set()
        for meaning in value.meanings:
            positions.update(self._by_saved_form.get(meaning, ()))
        for saved_form in value.saved_as:
            positions.update(self._by_meaning.get(saved_form, ()))
        return positions


# Pairing the two files' columns


def _pair_named_columns(answered: Table, corrections: Table, columns: Sequence[str]) -> list[_ColumnPair]:
    pairs = []
    for name in columns:
        for ours, theirs in zip(fields(answered, name), fields(corrections, name), strict=False):
            if ours.path != theirs.path:
                raise UsageError(f"{name!r} is a nested field in only one of {answered.path} and {corrections.path}")
            pairs.append(_ColumnPair(ours.index, theirs.index, ours.path))
    return pairs


def _pair_columns(
    answered: AnsweredTable, corrections: Table, rows: Sequence[Row], ids: Iterable[str]
) -> list[_ColumnPair]:
    """Pair the user's columns that both files have: by name, and then by what they hold."""
    added = {name for name in review_columns(corrections, ids) if not name.endswith(ORIGINAL)}
    added |= sample_columns(corrections)
    unpaired = {index: fold(name) for index, name in enumerate(corrections.columns) if fold(name) not in added}
    pairs = []
    missing = []
    for index in answered.own:
        name = fold(answered.table.columns[index])
        if _UNNAMED.fullmatch(name) and index != answered.text_column:
            continue
        if name in added:
            name += ORIGINAL
        same_name = [other for other in unpaired if unpaired[other] == name]
        if same_name:
            pairs.append(_ColumnPair(index, same_name[0]))
            del unpaired[same_name[0]]
        else:
            missing.append(index)
    spare = [index for index, name in unpaired.items() if not _UNNAMED.fullmatch(name)]

    if not is_review(corrections) and not is_sample(corrections):
        # In a file that someone made by hand, a number under another name need not be the same thing.
        missing_text = [index for index in missing if index == answered.text_column]
        return pairs + _pair_renamed(answered, missing_text, rows, spare)
    # Our own files have the user's columns first. What comes after the labels is the reviewer's notes.
    first_added = min((index for index, name in enumerate(corrections.columns) if fold(name) in added), default=0)
    pairs += _pair_renamed(answered, missing, rows, spare, before=first_added)
    return pairs + _pair_other_prose(answered, pairs, rows, [index for index in spare if index < first_added])


def _pair_renamed(
    answered: AnsweredTable, missing: Sequence[int], rows: Sequence[Row], spare: Sequence[int], before: int = 0
) -> list[_ColumnPair]:
    """Pair each missing column with a spare one, over half of whose values it holds.

    The text may have been moved anywhere. Any other column is looked for only `before` that index.
    """
    possible = [_ColumnPair(ours, theirs) for ours in missing for theirs in spare]
    possible = [pair for pair in possible if pair.answered == answered.text_column or pair.correction < before]
    if not possible:
        return []
    values = {column: {value_of(row.cells[column]) for row in rows if row.text(column).strip()} for column in spare}
    indexes = {column: _ValueIndex(values[column]) for column in spare}
    shared: dict[_ColumnPair, set[int]] = {pair: set() for pair in possible}
    for row in answered.table.rows():
        row_values = {column: value_of(row.cells[column]) for column in missing}
        for pair in possible:
            shared[pair] |= indexes[pair.correction].matching(row_values[pair.answered])

    pairs: list[_ColumnPair] = []
    # The most values in common come first, and then the columns that have moved least.
    for pair in sorted(possible, key=lambda pair: (-len(shared[pair]), abs(pair.answered - pair.correction))):
        is_free = all(pair.answered != taken.answered and pair.correction != taken.correction for taken in pairs)
        if is_free and len(shared[pair]) > len(values[pair.correction]) / 2:
            pairs.append(pair)
    return pairs


def _pair_other_prose(
    answered: AnsweredTable, pairs: Sequence[_ColumnPair], rows: Sequence[Row], spare: Sequence[int]
) -> list[_ColumnPair]:
    """Prose that stands in the text's place is compared with it, or another table's file would pass on its ids."""
    if answered.text_column is None or any(pair.answered == answered.text_column for pair in pairs):
        return []
    for column in spare:
        if any(pair.correction == column for pair in pairs):
            continue
        rows_with_prose = sum(count_letters([row.text(column)]) > 0 for row in rows)
        if rows_with_prose > len(rows) / 2:
            return [_ColumnPair(answered.text_column, column)]
    return []


def _pair_probabilities(answered: AnsweredTable, corrections: Table) -> list[_ColumnPair]:
    pairs = []
    for name, index in answered.probabilities.items():
        found = corrections.find_all(name + PROBABILITY)
        if found:
            pairs.append(_ColumnPair(index, found[-1]))
    return pairs


def _is_filled_in_both(pair: _ColumnPair, answered: Table, rows: Sequence[Row]) -> bool:
    in_corrections = any(row.text(pair.correction).strip() for row in rows)
    return in_corrections and any(row.text(pair.answered).strip() for row in answered.rows())
