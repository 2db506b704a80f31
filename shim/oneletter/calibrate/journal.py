"""The reads file: each row's raw label logprobs, kept so that a run resumes and another bound needs no model.

It is JSON Lines: a header, then a `Source` line for a model and the `Read` lines that it gave. A row appears only as a
hash of its state.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from oneletter.decide.gates.profile import digest
from oneletter.errors import UsageError

FORMAT = "oneletter-reads"
VERSION = 1

Key = tuple[str, str]


class Source(BaseModel):
    """The model that gave the reads which follow."""

    model_config = ConfigDict(frozen=True)

    model: str
    fingerprint: str
    joint: bool = False
    relayed: bool = False


class Read(BaseModel):
    model_config = ConfigDict(frozen=True)

    row: str
    asked: str = Field(description="A digest of the question and the options that it was sent with.")
    logprobs: list[Annotated[float, Field(allow_inf_nan=False)]] | None = Field(
        description="In the order of the outcomes; null for a row that is too long for the model."
    )
    tokens: float = Field(default=0, description="Those that the engine computed, or generated as a thought.")
    cached: float = 0
    reads: float = 1
    late: bool = False


_LINE: TypeAdapter[Read | Source] = TypeAdapter(Read | Source)


class ReadsFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.source: Source | None = None
        self._file = file
        self._reads: dict[Source | None, dict[Key, Read]] = {}
        self._load()

    @property
    def reads(self) -> dict[Key, Read]:
        """Those of the current source: another model's are kept, and never mixed in."""
        return self._reads.setdefault(self.source, {})

    def answered(self, key: Key) -> bool:
        """A refusal as too long is no answer: the server's context may have been raised since."""
        return key in self.reads and self.reads[key].logprobs is not None

    def switch(self, source: Source) -> None:
        if source != self.source:
            self.add(source)

    def add(self, entry: Read | Source) -> None:
        self._write(entry.model_dump_json(exclude_defaults=True))
        self._remember(entry)

    def _remember(self, entry: Read | Source) -> None:
        if isinstance(entry, Source):
            self.source = entry
        else:
            self.reads[entry.row, entry.asked] = entry

    def _write(self, line: str) -> None:
        self._file.write(line.encode() + b"\n")
        self._file.flush()

    def _load(self) -> None:
        self._file.seek(0)
        if not (header := self._file.readline(1024)):
            self._write(json.dumps({"format": FORMAT, "version": VERSION}))
            return
        self._check(header)
        whole = len(header)
        for number, line in enumerate(self._file, start=2):
            if not line.endswith(b"\n"):  # cut short by a crash: that row is read again
                self._file.truncate(whole)
                break
            try:
                self._remember(_LINE.validate_json(line))
            except ValidationError:
                raise UsageError(f"{self.path}:{number}: not a recorded read", "delete that line") from None
            whole += len(line)

    def _check(self, line: bytes) -> None:
        try:
            header = json.loads(line)
        except ValueError:
            header = None
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise UsageError(f"{self.path} exists and is not a reads file", "choose another with --reads")
        if header.get("version") != VERSION:
            raise UsageError(
                f"{self.path} has format version {header.get('version')} and this release reads {VERSION}",
                "upgrade oneletter",
            )


@contextmanager
def open_reads(path: Path) -> Iterator[ReadsFile]:
    lock = Path(tempfile.gettempdir(), f"oneletter-reads-{digest(str(path.resolve()))}.lock")
    try:
        with FileLock(lock, timeout=0), path.open("a+b") as file:
            yield ReadsFile(path, file)
    except Timeout:
        raise UsageError(f"another run is writing {path}", "wait for it, or choose another with --reads") from None
