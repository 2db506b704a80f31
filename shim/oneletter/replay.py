"""Asking a decision log's requests again, and finding what changed."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel, Field
from pydantic_core import from_json

from oneletter.concurrency import for_each
from oneletter.decide.protocol import Decider
from oneletter.decide.remote import Retrying
from oneletter.errors import InvalidRequest, OneletterError, TooLarge, Unanswerable, UsageError
from oneletter.files import check_version
from oneletter.jsonl import Line, read_lines
from oneletter.progress import Progress
from oneletter.prompts.answers import top_outcome
from oneletter.report.stats import percentile
from oneletter.schemas.levels import level_words
from oneletter.schemas.log import OPENING, VERSION, LogEntry
from oneletter.schemas.reply import Answer, Gate, Reply, ScoreAnswer
from oneletter.schemas.request import Score

_MAX_JOINS = 16


class Log:
    """A log as it stood when it was opened: the server being asked may be adding to this very file."""

    def __init__(self, path: Path, ids: Collection[str] = ()) -> None:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a plain file; a log is read twice, so unpack or copy it first")
        self._path = path
        self._ids = set(ids)
        self._lines = 0
        self.cut_lines: list[int] = []
        self.count = 0
        missing = set(ids)
        # All of it is read first, so that a damaged log costs no model time.
        for line in read_lines(path, written_by_us=True):
            self._lines += 1
            for record in _records(line):
                if record is None:
                    self.cut_lines.append(line.number)
                elif self._wanted(record):
                    self.count += 1
                    missing.discard(record.id)
        if missing:
            raise UsageError(f"{path} has no request {min(missing)}")
        if not self.count:
            raise UsageError(f"{path} holds no decisions; `oneletter serve --record FILE` writes them")

    def __iter__(self) -> Iterator[tuple[int, LogEntry]]:
        for line in islice(read_lines(self._path, written_by_us=True), self._lines):
            for record in _records(line):
                if record and self._wanted(record):
                    yield line.number, record

    def _wanted(self, record: LogEntry) -> bool:
        return not self._ids or record.id in self._ids


def _records(line: Line) -> list[LogEntry | None]:
    """The records of one line, with None for each that was cut short.

    A line holds several where `cat` has joined a log that was cut short to the next log.
    """
    # A state may hold the opening bytes too, but what starts there does not parse to the end of the line.
    for opening in islice(re.finditer(re.escape(OPENING), line.data), _MAX_JOINS):
        before, last = line.data[: opening.start()], line.data[opening.start() :]
        try:
            record = _parse(replace(line, data=last))
        except UsageError:
            continue
        if record:
            return [*_records_before_join(replace(line, data=before)), record]
    return [_parse(line)]


def _records_before_join(line: Line) -> list[LogEntry | None]:
    if not line.data.strip():
        return []
    try:
        return _records(line)
    except UsageError:
        if not line.data.startswith(OPENING[:1]):
            raise
        return [None]  # one cut record after another


def _parse(line: Line) -> LogEntry | None:
    """None for a line that a kill cut short. Its reply was never sent."""
    try:
        record = line.parse(LogEntry, "a recorded decision")
    except UsageError:
        text = line.data.strip()
        try:
            data = from_json(text)
        except ValueError as error:
            if OPENING.startswith(text[: len(OPENING)]) and "EOF" in str(error):
                return None
            data = None
        if isinstance(data, dict):
            check_version(f"{line.path}:{line.number}", data.get("version"), VERSION)
        raise
    asked = {name: set(question.outcomes) for name, question in record.request.questions.items()}
    if asked != {name: set(answer.probabilities) for name, answer in record.reply.answers.items()}:
        raise line.error("the reply does not answer the request")
    return record


class TopAnswer(BaseModel):
    answer: str
    """The most probable outcome: yes or no, an option's name, or a level's number."""
    probability: float
    gate: Gate | None
    certified: bool
    name: str = Field(exclude=True)
    """What a person calls that outcome."""

    @classmethod
    def of(cls, answer: Answer) -> "TopAnswer":
        top = top_outcome(answer.probabilities)
        certified = bool(answer.x_certified)
        name = top
        if isinstance(answer, ScoreAnswer):
            name = level_words(Score(criteria=list(answer.legend.values()))).get(top, top)
        probability = answer.probabilities[top]
        return cls(answer=top, probability=probability, gate=answer.x_gate, certified=certified, name=name)


class Change(BaseModel):
    line: int
    id: str
    question: str
    before: TopAnswer
    after: TopAnswer
    moved: float

    @property
    def answer_changed(self) -> bool:
        return self.before.answer != self.after.answer

    @property
    def gate_changed(self) -> bool:
        return (self.before.gate, self.before.certified) != (self.after.gate, self.after.certified)


class Refusal(BaseModel):
    line: int
    id: str
    status: int
    message: str


class Source(BaseModel):
    model: str
    fingerprint: str | None
    requests: int


class Movement(BaseModel):
    """Total variation distance: the share of an answer's probability that went to other outcomes."""

    mean: float
    median: float
    p95: float
    most: float


class Report(BaseModel):
    version: int = 1
    requests: int
    not_asked: int
    stopped_by: str | None
    before: list[Source]
    after: list[Source]
    answers: int
    answers_changed: int
    gates_changed: int
    tolerance: float
    moved: Movement | None
    changes: list[Change]
    refusals: list[Refusal]
    cut_lines: list[int]


@dataclass
class Replay:
    """Asks a log's requests again, and compares the answers with the recorded ones."""

    log: Log
    model: str | None
    """Asked for in place of each request's own."""
    tolerance: float
    _moves: list[float] = field(default_factory=list)
    _changes: list[Change] = field(default_factory=list)
    _refusals: list[Refusal] = field(default_factory=list)
    _before: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    _after: Counter[tuple[str, str | None]] = field(default_factory=Counter)

    async def run(self, decider: Decider, concurrency: int, retry_for_s: float, progress: Progress) -> Report:
        """If the server fails partway, what was learned until then is reported, with the cause."""
        retrying = Retrying(decider, retry_for_s, progress)

        async def ask(entry: tuple[int, LogEntry]) -> None:
            line, record = entry
            request = record.request.model_copy(update={"model": self.model or record.request.model})
            try:
                self._compare(line, record, await retrying.decide(request.with_options(priority="bulk")))
            except (InvalidRequest, TooLarge, Unanswerable) as error:
                self._refusals.append(Refusal(line=line, id=record.id, status=error.status, message=error.message))
            advance()

        try:
            with progress.counting("Asking", self.log.count) as advance:
                await for_each(self.log, ask, concurrency)
        except OneletterError as error:
            if not self._after:
                raise
            return self._report(error.message)
        return self._report(None)

    def _compare(self, line: int, record: LogEntry, reply: Reply) -> None:
        self._before[record.reply.model, record.reply.x_fingerprint] += 1
        self._after[reply.model, reply.x_fingerprint] += 1
        for name, old in record.reply.answers.items():
            new = reply.answers[name]
            now = new.probabilities
            moved = math.fsum(abs(p - now[outcome]) for outcome, p in old.probabilities.items()) / 2
            before, after = TopAnswer.of(old), TopAnswer.of(new)
            change = Change(line=line, id=record.id, question=name, before=before, after=after, moved=moved)
            self._moves.append(moved)
            if change.answer_changed or change.gate_changed or moved > self.tolerance:
                self._changes.append(change)

    def _report(self, stopped_by: str | None) -> Report:
        moves, asked = self._moves, self._after.total() + len(self._refusals)
        moved = None
        if moves:
            moved = Movement(
                mean=fmean(moves), median=percentile(moves, 0.5), p95=percentile(moves, 0.95), most=max(moves)
            )
        return Report(
            requests=asked,
            not_asked=self.log.count - asked,
            stopped_by=stopped_by,
            before=_sources(self._before),
            after=_sources(self._after),
            answers=len(moves),
            answers_changed=sum(change.answer_changed for change in self._changes),
            gates_changed=sum(change.gate_changed for change in self._changes),
            tolerance=self.tolerance,
            moved=moved,
            changes=sorted(self._changes, key=_largest_first),
            refusals=sorted(self._refusals, key=lambda refusal: refusal.line),
            cut_lines=self.log.cut_lines,
        )


def _sources(counts: Counter[tuple[str, str | None]]) -> list[Source]:
    return [
        Source(model=model, fingerprint=fingerprint, requests=count)
        for (model, fingerprint), count in counts.most_common()
    ]


def _largest_first(change: Change) -> tuple[bool, bool, float, int]:
    """Changed answers, then changed gates, then the probabilities that moved most."""
    return not change.answer_changed, not change.gate_changed, -change.moved, change.line
