"""What a run puts out: the table with its new columns, the review file, and a summary."""

import glob
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from oneletter.batch.checkpoint import Checkpoint, journal_path
from oneletter.batch.job import Job
from oneletter.batch.results import BLANK, AnswerColumns, RowResult
from oneletter.batch.review import ReviewQueue, check_out_replaceable, check_review_replaceable, review_layout
from oneletter.batch.tags import REVIEW_BELOW, Doubt
from oneletter.errors import Message, UsageError, printable
from oneletter.files import check_outputs
from oneletter.policy.table_check import TableVerdict
from oneletter.progress import Progress
from oneletter.schemas.request import Question
from oneletter.schemas.tags import TagSet, by_column, tag_of, tag_sets
from oneletter.store import scratch_database
from oneletter.tables.labels import answer_words, level_names
from oneletter.tables.table import Extended, Row
from oneletter.tables.write import Extension, check_fits_workbook, keeping_edits, kind_to_write

_CHECK_WORDING = "If that is not what you expect, check --column and the question's wording."
_MAX_ANSWERS_SHOWN = 8
_LOPSIDED_SHARE = 0.95
_LOPSIDED_FROM_ROWS = 20


@dataclass
class Summary:
    """A run's counts. The fields are the keys of `batch --json`."""

    distinct: int
    resumed: int
    """How many of the distinct rows an earlier run had decided."""
    rows: int = 0
    errors: int = 0
    empty: int = 0
    """How many of the errors are rows with nothing to decide."""
    retryable: int = 0
    truncated: int = 0
    for_review: int | None = None
    beyond_review: int = 0
    """How many more need a person, and are past the review file's cap."""
    by_encoder: dict[str, int] | None = None
    """For each question, the rows on which the encoder stood in for the model."""
    answers: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each question, the rows that got each answer."""
    gates: dict[str, dict[str, int]] = field(default_factory=dict)
    table_check: dict[str, TableVerdict] = field(default_factory=dict)
    """For each certified question, how the table compares with the labelled rows."""
    warnings: list[str] = field(default_factory=list)

    def add(self, questions: Mapping[str, Question], result: RowResult) -> None:
        """Count one row."""
        self.rows += 1
        self.errors += bool(result.error)
        self.empty += result == BLANK
        self.retryable += result.retry
        self.truncated += bool(result.omitted)
        for name, decision in zip(questions, result.decisions, strict=False):
            answer = str(decision.answer)
            answers = self.answers.setdefault(name, {})
            answers[answer] = answers.get(answer, 0) + 1
            if decision.gate:
                gates = self.gates.setdefault(name, {"act": 0, "confirm": 0, "escalate": 0})
                gates[decision.gate] += 1
            if self.by_encoder and decision.by == "encoder":
                self.by_encoder[name] += 1

    def warn_if_lopsided(self, questions: Mapping[str, Question]) -> None:
        """One answer on nearly every row often means the wrong column, or a question that the model misreads."""
        decided = self.rows - self.errors
        if decided < _LOPSIDED_FROM_ROWS:
            return
        for name, counts in self.answers.items():
            answer, rows = Counter(counts).most_common(1)[0]
            is_rare_tag = answer == "no" and tag_of(questions[name]) is not None
            if rows >= _LOPSIDED_SHARE * decided and len(questions[name].outcomes) > 1 and not is_rare_tag:
                answer = answer_words(questions[name]).get(answer, answer)
                self.warnings.append(
                    f"{printable(name)}: {rows:,} of {decided:,} rows got the answer {printable(answer)}. "
                    f"{_CHECK_WORDING}"
                )

        for column, tags in tag_sets(questions).items():
            if not any("yes" in self.answers.get(tag, {}) for tag in tags.ids.values()):
                self.warnings.append(f"{printable(column)}: no row got any tag. {_CHECK_WORDING}")

    def failure(self) -> str | None:
        """Why the run counts as failed, although its table is written."""
        asked = self.rows - self.empty
        failed = self.errors - self.empty
        if not asked:
            return Message("every row is empty; check {column}")
        if failed > asked / 2:
            return f"over half of the rows that are not empty have an error ({failed:,} of {asked:,})"
        return None

    def lines(self, questions: Mapping[str, Question]) -> list[str]:
        """For each question, its commonest answers and its gates. Then the warnings."""
        lines = []
        for name, question in by_column(questions).items() if self.answers else ():
            if isinstance(question, TagSet):
                lines += self._tag_lines(name, question)
            else:
                lines += self._answer_lines(name, answer_words(question))
        return lines + [f"Warning: {warning}" for warning in self.warnings]

    def _answer_lines(self, name: str, words: Mapping[str, str]) -> list[str]:
        counts = self.answers[name]
        commonest = Counter(counts).most_common(_MAX_ANSWERS_SHOWN)
        parts = [f"{printable(words.get(answer, answer), 40)} {self._with_share(rows)}" for answer, rows in commonest]
        if len(counts) > len(commonest):
            parts.append(f"and {len(counts) - len(commonest)} other answers")
        lines = [f"{printable(name)}: {', '.join(parts)}."]
        if name in self.gates:
            lines.append(f"  Gates: {self._gate_shares(name)}.")
        return lines

    def _tag_lines(self, column: str, tags: TagSet) -> list[str]:
        lines = [f"{printable(column)}:"]
        uncertified = 0
        for name, question_id in tags.ids.items():
            line = f"  {printable(name, 40)}: {self._with_share(self.answers[question_id].get('yes', 0))}"
            if question_id in self.gates:
                if question_id in self.table_check or self.gates[question_id]["act"]:
                    line += f"; {self._gate_shares(question_id)}"
                else:
                    line += "; no certificate"
                    uncertified += 1
            lines.append(f"{line}.")
        if uncertified:
            lines.append(
                f"  Tags with no certificate: {uncertified}. So no row gets act, and such a tag counts as unsure only "
                "below --review-below. Nothing bounds its errors above that."
            )
        return lines

    def _with_share(self, rows: int) -> str:
        return f"{rows:,} ({rows / (self.rows - self.errors):.0%})"

    def _gate_shares(self, name: str) -> str:
        decided = self.rows - self.errors
        return ", ".join(f"{gate} {rows / decided:.0%}" for gate, rows in self.gates[name].items())


@dataclass(frozen=True)
class Output:
    """The files that a run is to write, and how."""

    path: Path | None
    """None where the answered table is only wanted in memory."""
    prefix: str = ""
    review: Path | None = None
    review_below: float = REVIEW_BELOW
    guard_formulas: bool = True
    review_rows: int | None = None
    runner_up: bool = False
    progress: Progress = field(default_factory=Progress)

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.path, self.review) if path]

    def check(self, job: Job, also_read: Sequence[Path] = (), *, matched: bool = False) -> None:
        """Refuse now whatever would stop the writing hours from now."""
        for path in self.paths:
            kind_to_write(path)
        journals = [journal_path(self.path)] if self.path else []
        check_outputs([*self.paths, *journals], [job.table.path, *also_read])
        AnswerColumns.beside(job, self.prefix, matched=matched, runner_up=self.runner_up)
        if self.path:
            check_out_replaceable(self.path)
        if self.review:
            review_layout(job, gated=True, guard_formulas=self.guard_formulas)
            check_review_replaceable(self.review)

    def check_row(self, job: Job, row: Row, position: int) -> None:
        """Refuse a row that a workbook could not hold."""
        if any(kind_to_write(path) == "xlsx" for path in self.paths):
            added = 4 * len(job.questions) + 1 + job.truncate
            if job.probabilities:
                added += sum(len(question.outcomes) + 1 for question in job.questions.values())
            check_fits_workbook(job.table, row, position, added=added)

    def columns(self, job: Job, checkpoint: Checkpoint) -> AnswerColumns:
        """The new columns, once every row is decided."""
        columns = AnswerColumns.beside(job, self.prefix, matched=checkpoint.is_matched, runner_up=self.runner_up)
        certified = {name for name in job.questions if checkpoint.certificate(name)}
        return replace(columns, gated=checkpoint.is_gated, doubt=Doubt(self.review_below, certified))

    def write(self, job: Job, checkpoint: Checkpoint, summary: Summary) -> None:
        """Write both files, counting their rows into `summary`."""
        self._remove_drafts()
        columns = self.columns(job, checkpoint)
        summary.by_encoder = dict.fromkeys(job.questions, 0) if columns.matched else None

        def rows(queue: ReviewQueue) -> Iterator[Extended]:
            for row, result in results(job, checkpoint):
                summary.add(job.questions, result)
                if self.review:
                    queue.add_if_unsure(row, result)
                yield row, columns.cells(result)

        with scratch_database() as db:
            queue = ReviewQueue(db, job.questions, columns.doubt, gated=columns.gated)
            if self.path:
                check_out_replaceable(self.path)
                layout = Extension(job.table, job.table.columns, columns.names, self.guard_formulas)
                with keeping_edits(self.path, self.progress, trial=job.is_trial):
                    layout.write(self.path, rows(queue))
            else:
                for row, result in results(job, checkpoint):
                    queue.add_if_unsure(row, result)
            summary.warn_if_lopsided(job.questions)
            if self.review:
                self._write_review(self.review, job, queue, summary)

    def _write_review(self, path: Path, job: Job, queue: ReviewQueue, summary: Summary) -> None:
        check_review_replaceable(path)  # someone may have started on the last one meanwhile
        layout = review_layout(job, gated=queue.gated, guard_formulas=self.guard_formulas)
        summary.for_review = min(queue.count, self.review_rows or queue.count)
        summary.beyond_review = queue.count - summary.for_review
        with keeping_edits(path, self.progress, trial=job.is_trial):
            layout.write(path, queue.least_sure_first(summary.for_review))

    def _remove_drafts(self) -> None:
        """A run that was killed while writing leaves its hidden draft behind."""
        for path in self.paths:
            for draft in path.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(path.name)}"):
                draft.unlink()


def results(job: Job, checkpoint: Checkpoint) -> Iterator[tuple[Row, RowResult]]:
    """Every row of the job with its result. Raises if the input has changed since it was decided."""
    levels = [level_names(question) for question in job.questions.values()]
    for item in job.items():
        result = checkpoint.get(item.key)
        if result is None:
            job.check_unchanged()
            raise UsageError(f"{checkpoint.path} has no answer for {job.table.where(item.row)}", "run this again")
        yield item.row, result.with_level_names(levels)
    job.check_unchanged()
