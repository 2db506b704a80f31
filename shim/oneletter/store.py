"""The prediction store: the model's answers, saved as they arrive, so that `batch`, `calibrate` and distilling resume.

The file is JSON Lines, and is only ever added to, so a kill can at most cut its last line short. After a header, each
line is a `Source`, `Prediction`, `Price`, `WideTokens` or `Fact`, and takes the place of any earlier line about the
same thing. A row appears only as a hash of its state.

Opening the file indexes it in a temporary SQLite database, so memory does not grow with the number of rows.
"""

import base64
import json
import math
import sqlite3
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter

from oneletter import migrations
from oneletter.engines.identity import ModelIdentity
from oneletter.errors import Message, UsageError
from oneletter.files import check_version, locked, replacing
from oneletter.schemas.reply import Answer, Gate, Traits

FORMAT = "oneletter-predictions"
VERSION = 3

_HEADER = json.dumps({"format": FORMAT, "version": VERSION}).encode() + b"\n"
_MAX_HEADER_BYTES = 1024
_SMALLEST_PROBABILITY = 1e-300
_LOWEST_FLOAT16 = -65504.0


class Source(BaseModel, frozen=True):
    """The model that made the predictions and prices which follow this line."""

    model: str
    fingerprint: str
    wording: str | None = None
    """The name of the wording that has this fingerprint, if it is known."""
    joint: bool = False
    relayed: bool = False
    traits: Traits | None = None
    """None where they were not recorded."""

    @property
    def identity(self) -> ModelIdentity:
        return ModelIdentity(self.model, self.fingerprint, self.traits)

    def __hash__(self) -> int:
        return hash(self.fingerprint)


class Decision(NamedTuple):
    """What `batch` writes into a row for one question."""

    answer: str | int
    """An option's name, yes or no, or a score's most probable level."""
    probability: float
    gate: Gate | None
    by: str | None = None
    """Set where the encoder answered alone."""
    runner_up: str | int | None = None
    unfamiliar: bool = False
    """The text is unlike those that the encoder learned from. It has no column, and is kept for the table's check."""


class Prediction(BaseModel, frozen=True, extra="forbid"):
    """One question's answer on one state."""

    row: str
    """A hash of the state."""
    asked: str
    """Identifies the question, and how it was asked."""
    logprobs: list[FiniteFloat] | None = None
    """The whole distribution, in the order of the question's outcomes. None where there is none, as for a long row."""
    wide: str | None = None
    """The logprobs of the question's `WideTokens`, as `pack_logprobs` writes them."""

    decision: Decision | None = None
    omitted: int = 0
    """The tokens of the state that truncation left out."""
    late: bool = False
    """Reasoning ran out of time."""
    error: str | None = None
    retry: bool = False
    """The error was the server's, so this prediction is forgotten when the store is next opened."""

    tokens: float = 0
    """The tokens that the engine computed, or generated as reasoning."""
    thought: float | None = None
    """How many of `tokens` were reasoning."""
    cached: float = 0
    reads: float = 1


class Price(BaseModel, frozen=True):
    """The mean tokens of one read, for a question that is asked in one way."""

    asked: str
    price: float


class WideTokens(BaseModel, frozen=True):
    """The tokens of a question's wide reads. Its predictions depend on them, so they are written only once."""

    question: str
    """The question's digest."""
    wide_tokens: tuple[int, ...]


class Fact(BaseModel, frozen=True):
    """Something about the whole run, such as the hash of its input. A value of None removes the fact."""

    fact: str
    value: str | None


Record = Prediction | Source | Price | WideTokens | Fact
_RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(union_mode="left_to_right")])


def logprobs_of(answer: Answer, outcomes: Sequence[str]) -> list[float]:
    """The answer's logprobs as the model gave them, before they were scaled to sum to one."""
    probabilities = answer.probabilities
    mass = answer.x_label_mass or 1.0
    shares = [probabilities[outcome] * mass for outcome in outcomes]
    if min(shares) < _SMALLEST_PROBABILITY:
        shares = [max(share, _SMALLEST_PROBABILITY) for share in shares]
    return list(map(math.log, shares))


def pack_logprobs(logprobs: Sequence[float]) -> str:
    """Return base64 of little-endian float16. That keeps a logprob of -30 to within 0.01, in under three bytes."""
    in_range = [max(logprob, _LOWEST_FLOAT16) for logprob in logprobs]
    return base64.b64encode(struct.pack(f"<{len(in_range)}e", *in_range)).decode()


def unpack_logprobs(packed: str, count: int) -> tuple[float, ...]:
    """Raises ValueError unless the text holds `count` finite numbers."""
    try:
        logprobs = struct.unpack(f"<{count}e", base64.b64decode(packed, validate=True))
    except struct.error:
        raise ValueError(f"not {count} logprobs") from None
    if not all(map(math.isfinite, logprobs)):
        raise ValueError("a logprob is not finite")
    return logprobs


class PredictionStore:
    """An open store. It gives only the current source's predictions: another model's are kept, and never mixed in."""

    def __init__(self, path: Path, file: FileIO, index: sqlite3.Connection) -> None:
        self.path = path
        self.source: Source | None = None
        self._file = file
        self._size = len(_HEADER)
        self._facts: dict[str, str] = {}
        self._prices: dict[tuple[int, str], float] = {}
        self._wide_tokens: dict[tuple[int, str], tuple[int, ...]] = {}
        self._source_ids: dict[Source, int] = {}
        self._source_id = 0
        self._index = index
        index.execute(
            "CREATE TABLE lines (source INTEGER, row TEXT, asked TEXT, start INTEGER, length INTEGER,"
            " PRIMARY KEY (source, row, asked)) WITHOUT ROWID"
        )

    @property
    def facts(self) -> Mapping[str, str]:
        return self._facts

    def has_predictions(self) -> bool:
        return self._index.execute("SELECT 1 FROM lines LIMIT 1").fetchone() is not None

    def get(self, row: str, asked: str) -> Prediction | None:
        query = "SELECT start, length FROM lines WHERE source = ? AND row = ? AND asked = ?"
        found = self._index.execute(query, (self._source_id, row, asked)).fetchone()
        if found is None:
            return None
        start, length = found
        self._file.seek(start)
        return Prediction.model_validate_json(self._file.read(length))

    def price(self, asked: str) -> float | None:
        return self._prices.get((self._source_id, asked))

    def wide_tokens(self, question: str) -> tuple[int, ...]:
        return self._wide_tokens.get((self._source_id, question), ())

    def add(self, *records: Record) -> None:
        """The records are safe from a kill once this returns."""
        lines = [_line(record) for record in records]
        self._append(b"".join(lines))
        for record, line in zip(records, lines, strict=True):
            self._remember(record, len(line))

    def use_source(self, source: Source) -> None:
        if source != self.source:
            self.add(source)

    def set_price(self, asked: str, tokens: float) -> None:
        if tokens != self.price(asked):
            self.add(Price(asked=asked, price=tokens))

    def pin_wide_tokens(self, question: str, tokens: tuple[int, ...]) -> tuple[int, ...]:
        """Store these tokens, unless the question has some already. Return those that it has."""
        if not self.wide_tokens(question):
            self.add(WideTokens(question=question, wide_tokens=tokens))
        return self.wide_tokens(question)

    def set_fact(self, name: str, value: str | None) -> None:
        if value != self._facts.get(name):
            self.add(Fact(fact=name, value=value))

    def clear(self) -> None:
        """Forget everything."""
        self._file.truncate(0)
        self._size = 0
        self._append(_HEADER)
        self._size = len(_HEADER)
        self._index.execute("DELETE FROM lines")
        self._facts.clear()
        self._prices.clear()
        self._wide_tokens.clear()
        self._source_ids.clear()
        self._source_id = 0
        self.source = None

    def delete(self) -> None:
        """Remove the file. The store cannot be used afterwards."""
        self._file.close()
        self.path.unlink(missing_ok=True)

    def load(self) -> None:
        """Check and index every line."""
        with self.path.open("rb") as lines:
            header = lines.readline()
            self._size = len(header)
            if not header.endswith(b"\n"):
                self.clear()
                return
            for number, line in enumerate(lines, 2):
                if not line.endswith(b"\n"):  # a kill cut it short, so that row is asked about again
                    self._file.truncate(self._size)
                    break
                if line.isspace():
                    self._size += len(line)
                    continue
                try:
                    record = _RECORD.validate_json(line)
                except ValueError:
                    raise _damaged_line(self.path, number) from None
                if isinstance(record, Prediction) and record.retry:
                    self._size += len(line)
                else:
                    self._remember(record, len(line))

    def _append(self, data: bytes) -> None:
        try:
            while data:
                written = self._file.write(data)
                data = data[written:]
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self._size)  # a later write must not follow half of a line
            raise _cannot_write(self.path, error) from None

    def _remember(self, record: Record, length: int) -> None:
        """Take in the file's next line."""
        match record:
            case Prediction():
                entry = (self._source_id, record.row, record.asked, self._size, length)
                self._index.execute("INSERT OR REPLACE INTO lines VALUES (?, ?, ?, ?, ?)", entry)
            case Source():
                self._switch_to(record)
            case Price():
                self._prices[self._source_id, record.asked] = record.price
            case WideTokens():
                self._wide_tokens[self._source_id, record.question] = record.wide_tokens
            case Fact(value=str(value)):
                self._facts[record.fact] = value
            case Fact():
                self._facts.pop(record.fact, None)
        self._size += length

    def _switch_to(self, source: Source) -> None:
        key = source.model_copy(update={"wording": None})  # the fingerprint covers it
        if key not in self._source_ids:
            # Predictions with no recorded traits go to the first source that may have made them.
            without_traits = key.model_copy(update={"traits": None})
            self._source_ids[key] = self._source_ids.pop(without_traits, len(self._source_ids) + 1)
        self.source = source
        self._source_id = self._source_ids[key]


@contextmanager
def open_store(path: Path, choose_another: str, *, restart: bool = False) -> Iterator[PredictionStore]:
    """Open or create the store, and keep other runs out of it.

    `choose_another` tells the user how to name another file. `restart` empties the store, even a damaged one.
    """
    with locked(path, Message("wait for it, or {choose_another}", choose_another=choose_another)):
        is_new = not path.exists() or not path.stat().st_size
        if not is_new:
            _upgrade(path, choose_another, restart=restart)
        with _open_for_writing(path) as file, scratch_database() as index:
            store = PredictionStore(path, file, index)
            if is_new or restart:
                store.clear()
            else:
                store.load()
            yield store


@contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """A database for what may be as long as a table. Its file has no name, so not even a kill leaves it behind."""
    try:
        with closing(sqlite3.connect("")) as db:
            db.execute("PRAGMA cache_size = -32000")  # in KiB
            yield db
    except sqlite3.Error as error:
        raise UsageError(f"cannot write a temporary file: {error}", "free some disk space, or set TMPDIR") from None


def _open_for_writing(path: Path) -> FileIO:
    try:
        return FileIO(path, "a+")
    except OSError as error:
        raise _cannot_write(path, error) from None


def _upgrade(path: Path, choose_another: str, *, restart: bool) -> None:
    """Rewrite an older store in today's version. Refuse a newer one, and any other kind of file."""
    header: object = None
    with path.open("rb") as file, suppress(ValueError):
        header = json.loads(file.readline(_MAX_HEADER_BYTES))
    if isinstance(header, dict) and header.get("format") == FORMAT:
        check_version(path, header.get("version"), VERSION)
        return

    records = migrations.predictions(path, header)
    if records is None:
        raise UsageError(f"{path} exists and is not a file of oneletter's predictions", choose_another)
    with closing(records), replacing(path.resolve()) as draft, draft.open("wb") as file:
        file.write(_HEADER)
        if not restart:
            file.writelines(_checked_lines(path, records))


def _checked_lines(path: Path, records: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    """The old file is replaced only if all of it could be read."""
    try:
        for record in records:
            yield _line(_RECORD.validate_python(record))
    except ValueError:
        raise UsageError(f"{path} is damaged", "delete it to start again") from None


def _line(record: Record) -> bytes:
    return record.model_dump_json(exclude_defaults=True).encode() + b"\n"


def _damaged_line(path: Path, number: int) -> UsageError:
    return UsageError(f"{path}:{number}: this line is damaged", "delete that line, or the file to start again")


def _cannot_write(path: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write {path}: {error.strerror}", "mend that, and run it again to resume")
