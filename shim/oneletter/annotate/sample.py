"""A sample that grows: the rows that are in it, and those that the draw has not reached."""

from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from oneletter.annotate.sampling import Population, SampledRow, match_key
from oneletter.annotate.store import Item, LabelStore
from oneletter.calibrate.groups import IdColumns, Ids
from oneletter.errors import UsageError
from oneletter.schemas.request import Question, Text
from oneletter.schemas.tags import by_column
from oneletter.tables.labels import labelled_rows
from oneletter.tables.layouts import Mark, Purpose, aligned, is_answered
from oneletter.tables.state import States
from oneletter.tables.table import Table

_MAX_CANDIDATES = 600


class Sample:
    """Draws rows from `source` into the file `out`, and resumes a sample that is there."""

    def __init__(
        self,
        source: Table,
        columns: Sequence[str],
        questions: Mapping[str, Question],
        out: Path,
        *,
        seed: int = 0,
        excluded: Sequence[Table] = (),
        group: str | None = None,
    ) -> None:
        self.path = out
        self.columns = columns
        self.questions = questions
        self.group = group
        self._store = LabelStore(out, source, columns, questions)
        self.items = self._store.items
        source = self._store.source
        self._population = Population(source, States(source, columns, questions=questions), group)
        self._taken_this_run: dict[Item, SampledRow] = {}
        self._undrawn = deque(self._draw(seed, excluded))

        if not self.items and not self._undrawn:
            if excluded:
                raise UsageError(f"{source.path} has no rows with a text that is not excluded")
            raise UsageError(f"{source.path} has no rows with a text")
        self._store.check_can_hold(self._undrawn)

    @property
    def done(self) -> int:
        """How many rows have every question labelled or skipped."""
        return sum(all(map(item.is_done, self.questions)) for item in self.items)

    @property
    def has_labels(self) -> bool:
        return any(item.labels for item in self.items)

    @property
    def total_certifying(self) -> int | None:
        """How many certifying rows there will be in all. None unless the draw ends with a last test."""
        rows: list[Mark | SampledRow] = [*(item.mark for item in self.items), *self._undrawn]
        random = [row for row in rows if row.purpose != "picked"]
        if not random or not random[-1].last:
            return None
        return sum(row.purpose == "certify" for row in rows)

    def candidates(self) -> list[SampledRow]:
        """Rows that active learning may pick: the fitting rows that the draw would reach last."""
        fitting = [row for row in self._undrawn if row.purpose == "fit"]
        later_half = fitting[len(fitting) // 2 :]
        return later_half[-_MAX_CANDIDATES:]

    def draw_up_to(self, rows: int) -> None:
        """Grow the sample to this many random rows, and write it with their labels empty for people to fill in."""
        while self._undrawn and len(self._random_items()) < rows:
            self._take(self._undrawn[0], picked=False)
        self._taken_this_run.clear()
        self._store.save(self.items)

    def add_reviewed(self, review: Table) -> tuple[int, int]:
        """Add a review file's labelled rows as picked rows.

        Returns how many were added, and how many were left out because a test must be free to draw them.
        """
        if any(is_answered(review, name) for name in by_column(self.questions)):
            raise UsageError(f"{review.path} holds a model's answers", "give the review file that people filled in")
        review = aligned(review, self._population.table, self.columns, by_column(self.questions))
        rows = list(labelled_rows(review, self.questions, self.columns, partial=True))
        in_sample = {match_key(item.state) for item in self.items}

        added = left_out = 0
        for row, state, labels in rows:
            key = match_key(state)
            if not labels or key in in_sample:
                continue
            if self._population.purpose_of(state) == "certify":
                left_out += 1
                continue
            unlabelled = tuple(name for name in self.questions if name not in labels)
            item = self._store.make_item(review, row, state, Mark(len(self.items) + 1, "picked", skipped=unlabelled))
            item.labels = labels
            self.items.append(item)
            in_sample.add(key)
            added += 1

        taken = {self._population.group_of(item.state) for item in self.items}
        self._undrawn = deque(row for row in self._undrawn if self._population.group_of(row.state) not in taken)
        if added:
            self._store.save(self.items)
        return added, left_out

    def upcoming(self, count: int) -> list[SampledRow]:
        """The rows that the draw reaches next."""
        return list(islice(self._undrawn, count))

    def grow(self, preferred: Sequence[SampledRow] = ()) -> Item | None:
        """Add the first `preferred` row that is undrawn, or else the draw's next row. None if no row is left."""
        if not self._undrawn:
            return None
        picked = self._first_undrawn(preferred)
        return self._take(picked or self._undrawn[0], picked=picked is not None)

    def shrink(self, keep: Container[Item]) -> None:
        """Rows at the end that were only shown go back to the draw, as far as the last one to `keep`."""
        while self._count_shown_only() and self.items[-1] not in keep:
            self._put_back_last()

    def save(self) -> None:
        self._store.save(self.items[: len(self.items) - self._count_shown_only()])

    def _draw(self, seed: int, excluded: Sequence[Table]) -> list[SampledRow]:
        first: Purpose = "fit"
        earlier = self._random_items()
        if earlier and earlier[-1].mark.purpose == "fit":
            first = "certify"
        taken = [item.state for item in self.items]
        drawn = self._population.draw(seed, taken, self._rows_of(excluded), first)
        if any(item.mark.last for item in self.items):  # the table has grown, and only its first end is a test
            return [replace(row, last=False) for row in drawn]
        return drawn

    def _rows_of(self, tables: Sequence[Table]) -> Iterator[tuple[Text, Ids]]:
        for table in tables:
            states = States(table, self.columns, questions=self.questions)
            ids = IdColumns(table, self.group, required=False)
            for row in table.rows():
                yield states.of(row), ids.of(row)

    def _random_items(self) -> list[Item]:
        return [item for item in self.items if item.mark.purpose != "picked"]

    def _first_undrawn(self, rows: Sequence[SampledRow]) -> SampledRow | None:
        if not rows:
            return None
        undrawn = {id(row) for row in self._undrawn}
        return next((row for row in rows if id(row) in undrawn), None)

    def _take(self, sampled: SampledRow, *, picked: bool) -> Item:
        """Move an undrawn row to the end of the sample."""
        position = next(index for index, row in enumerate(self._undrawn) if row is sampled)
        del self._undrawn[position]
        purpose = "picked" if picked else sampled.purpose
        mark = Mark(len(self.items) + 1, purpose, sampled.last)
        item = self._store.make_item(self._population.table, sampled.row, sampled.state, mark)
        self.items.append(item)
        self._taken_this_run[item] = sampled
        return item

    def _put_back_last(self) -> None:
        """A random row returns to the front of the queue. A picked row goes to the back, but not after the last."""
        item = self.items.pop()
        sampled = self._taken_this_run.pop(item)
        if item.mark.purpose != "picked":
            self._undrawn.appendleft(sampled)
        elif self._undrawn and self._undrawn[-1].last:
            self._undrawn.insert(len(self._undrawn) - 1, sampled)
        else:
            self._undrawn.append(sampled)

    def _count_shown_only(self) -> int:
        """How many rows at the end of the sample came up in this run and have no label. They are not saved."""
        count = 0
        for item in reversed(self.items):
            if not item.is_blank or item not in self._taken_this_run:
                break
            count += 1
        return count
