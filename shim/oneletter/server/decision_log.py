"""Writing the decision log: private to its owner, and whole up to the last reply even if the server is killed."""

import asyncio
import io
import os
import stat
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from oneletter.errors import SetupError
from oneletter.schemas.log import OPENING, VERSION, LogEntry
from oneletter.schemas.reply import Reply
from oneletter.schemas.request import Request

_OWNER_ONLY = 0o600
_TEST_WRITE_BYTES = 64 << 10
_TRACES = {"reply": {"answers": {"__all__": {"x_trace"}}}}  # each would repeat the state


class DecisionLog:
    """Each method raises `SetupError` if the log cannot be kept."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._failed = False

    def create(self) -> None:
        """Create the file, or check the one that is there."""
        self._append(b"")

    async def add(self, request_id: str, route: str, request: Request, reply: Reply) -> None:
        """Call this before replying: a decision that cannot be recorded is not given out."""
        entry = LogEntry(
            format="oneletter-decisions",
            version=VERSION,
            id=request_id,
            time=datetime.now(UTC),
            route=route,
            request=request,
            reply=reply,
        )
        try:
            await asyncio.to_thread(self._write, entry)
        except SetupError:
            self._failed = True
            raise

    async def check(self) -> None:
        """After a failed write, this raises until the log can grow again."""
        if self._failed:
            await asyncio.to_thread(self._check_room)
            self._failed = False

    def _write(self, entry: LogEntry) -> None:
        self._append(entry.model_dump_json(exclude_none=True, exclude=_TRACES).encode() + b"\n")

    def _append(self, line: bytes) -> None:
        """One unbuffered write at the end, so workers' lines never mix. Opening it each time lets the log be moved."""
        try:
            with open(self._path, "a+b", buffering=0, opener=_open_private) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or not _is_owned_by_us(status):
                    raise self._error("it is not a plain file that this user owns")
                if status.st_size:
                    if not _starts_like_a_log(file):
                        raise self._error("it holds something else")
                    file.seek(status.st_size - 1)
                    if file.read(1) != b"\n":  # a kill cut the last line short
                        line = b"\n" + line
                if sys.platform != "win32" and status.st_mode & 0o077:
                    os.fchmod(file.fileno(), _OWNER_ONLY)
                if file.write(line) != len(line):
                    raise self._error("there is no room for it to grow")
        except OSError as error:
            raise self._error(str(error.strerror)) from None

    def _check_room(self) -> None:
        """Grow a temporary file beside the log as the log would grow. A test line would stay in the log itself."""
        self.create()
        try:
            with tempfile.TemporaryFile(dir=self._path.resolve().parent) as file:
                file.seek(self._path.stat().st_size)
                file.write(bytes(_TEST_WRITE_BYTES))
        except PermissionError:
            pass  # the folder takes no new file, so only the next decision can tell
        except OSError as error:
            raise self._error(str(error.strerror)) from None

    def _error(self, cause: str) -> SetupError:
        fix = "mend that, or choose another --record"
        return SetupError(f"cannot keep the decision log in {self._path} ({cause})", fix)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, _OWNER_ONLY)


def _is_owned_by_us(status: os.stat_result) -> bool:
    """Windows reports no owner and has no such modes. There, the folder's permissions protect the log."""
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def _starts_like_a_log(file: io.FileIO) -> bool:
    """A kill may have cut the first line short, even within its opening."""
    file.seek(0)
    start = file.read(len(OPENING)).partition(b"\n")[0]
    return bool(start) and OPENING.startswith(start)
