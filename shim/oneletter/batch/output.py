"""Where a run's answers go: the table with its new columns, and the review file."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from oneletter.batch.job import Job
from oneletter.batch.journal import Journal, journal_path, scratch
from oneletter.batch.review import Pile, check_no_labels, check_replaceable, review_layout
from oneletter.batch.verdict import AnswerColumns
from oneletter.errors import UsageError
from oneletter.files import check_outputs
from oneletter.tables.labels import level_names
from oneletter.tables.table import Row
from oneletter.tables.write import Extended, Extension, check_fits_workbook, kind_to_write


@dataclass
class Summary:
    distinct: int
    resumed: int
    """How many of the distinct rows an earlier run had decided."""
    rows: int = 0
    errors: int = 0
    retryable: int = 0
    for_review: int | None = None
    by_encoder: dict[str, int] | None = None
    """For each question, the rows on which the encoder stood in for the model."""


@dataclass(frozen=True)
class Output:
    path: Path
    prefix: str = ""
    review: Path | None = None
    review_below: float = 0.8
    guard_formulas: bool = True

    @property
    def paths(self) -> list[Path]:
        return [self.path, self.review] if self.review else [self.path]

    def check(self, job: Job, also_read: Sequence[Path] = (), *, matched: bool = False) -> None:
        """Refuse now whatever would stop the writing hours from now."""
        for path in self.paths:
            kind_to_write(path)
        check_outputs([*self.paths, journal_path(self.path)], [job.table.path, *also_read])
        AnswerColumns.beside(job.table, job.questions, self.prefix, matched=matched)
        check_no_labels(self.path)
        if self.review:
            review_layout(job.table, list(job.questions), gated=True)
            check_replaceable(self.review)

    def check_row(self, job: Job, row: Row, position: int) -> None:
        if any(kind_to_write(path) == "xlsx" for path in self.paths):
            check_fits_workbook(job.table, row, position, added=4 * len(job.questions) + 1)

    def write(self, job: Job, journal: Journal, summary: Summary, *, gated: bool, matched: bool = False) -> None:
        """Write both files, counting their rows into `summary`."""
        check_no_labels(self.path)
        self._remove_drafts()
        ids = list(job.questions)
        columns = replace(AnswerColumns.beside(job.table, ids, self.prefix, matched=matched), gated=gated)
        summary.by_encoder = dict.fromkeys(ids, 0) if matched else None
        levels = [level_names(question) for question in job.questions.values()]

        def rows(pile: Pile) -> Iterator[Extended]:
            for item in job.items():
                if (verdict := journal.get(item.key)) is None:
                    job.check_unchanged()
                    raise UsageError(f"{journal.path} has no answer for {job.table.where(item.row)}", "run this again")
                verdict = verdict.spelt(levels)
                summary.rows += 1
                summary.errors += bool(verdict.error)
                summary.retryable += verdict.retry
                if summary.by_encoder:
                    for name, decision in zip(ids, verdict.decisions, strict=False):
                        summary.by_encoder[name] += decision.by == "encoder"
                if self.review:
                    pile.offer(item.row, verdict)
                yield item.row, columns.cells(verdict)
            job.check_unchanged()

        with scratch() as db:
            pile = Pile(db, ids, self.review_below, gated=gated)
            Extension(job.table, job.table.columns, columns.names, self.guard_formulas).write(self.path, rows(pile))
            if self.review:
                check_replaceable(self.review)  # someone may have started on the last one meanwhile
                layout = review_layout(job.table, ids, gated=gated, guard_formulas=self.guard_formulas)
                layout.write(self.review, pile.least_sure_first())
                summary.for_review = pile.count

    def _remove_drafts(self) -> None:
        """A run that was killed while writing leaves its hidden draft behind."""
        for path in self.paths:
            for draft in path.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(path.name)}"):
                draft.unlink()
