"""One press of the Calibrate button. It runs beside the labelling, and anyone on the page can watch or stop it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from oneletter.annotate.describe import Json
from oneletter.calibrate.outputs import Outputs, Written
from oneletter.calibrate.report import summaries
from oneletter.calibrate.workflow import Calibration
from oneletter.decide.factory import Server, open_decider
from oneletter.decide.protocol import Decider, Wrapping
from oneletter.errors import OneletterError, Stopped
from oneletter.progress import Progress, Status
from oneletter.schemas.reply import Inspection, ModelStatus, Reply
from oneletter.schemas.request import Request

log = logging.getLogger("oneletter")

_STOPPED = "Stopped. The profile is as it was, and the next run reuses whatever the model has read."
_SERVER_SILENT_S = 5
_STALLED_S = 15

ReadLabels = Callable[[Progress], Awaitable[Calibration]]


class CalibrationRun:
    """Starts at once. `rows` and `revision` say what the sample held then."""

    def __init__(
        self, read_labels: ReadLabels, server: Server, outputs: Outputs, terminal: Progress, rows: int, revision: int
    ) -> None:
        self.id = secrets.token_urlsafe(16)
        self.report: Path | None = None
        self._terminal = terminal
        self._rows = rows
        self._revision = revision
        self._progress = _PageProgress(terminal)
        self._calibration: Calibration | None = None
        self._server: _TimedDecider | None = None
        self._status: Status | None = None
        self._advanced_at = time.monotonic()
        self._outcome: Json = {"state": "stopped", "message": _STOPPED}
        self.task = asyncio.create_task(self._run(read_labels, server, outputs))

    def stop(self) -> None:
        """A thread that is fitting ends at its next report. Cancelling also ends a wait for a server that hangs."""
        if self._calibration and self._calibration.is_writing:  # too late: the page must show what was written
            return
        self._progress.stop()
        self.task.cancel()

    def describe(self, revision: int) -> Json:
        """What the page shows, now that the sample is at `revision`."""
        if self.task.done():
            return {"id": self.id, "rows": self._rows, "outdated": revision != self._revision, **self._outcome}
        if self._progress.status != self._status:
            self._status = self._progress.status
            self._advanced_at = time.monotonic()
        status = self._status or Status("Starting")
        return {
            "id": self.id,
            "state": "running",
            "message": str(status),
            "share": status.done / status.total if status.total else None,
            "delay": self._describe_delay(),
        }

    def _describe_delay(self) -> str:
        if self._server and self._server.silent_s >= _SERVER_SILENT_S:
            return f"Waiting for the model's server, which has not answered for {self._server.silent_s:.0f} seconds."
        stalled_s = time.monotonic() - self._advanced_at
        if stalled_s >= _STALLED_S:
            return f"This step has taken {stalled_s:.0f} seconds so far."
        return ""

    async def _run(self, read_labels: ReadLabels, server: Server, outputs: Outputs) -> None:
        try:
            self._calibration = await read_labels(self._progress)
            async with open_decider(server) as decider:
                self._server = _TimedDecider(decider)
                written = await self._calibration.run(self._server, outputs, self._progress)
            self._show(written)
        except Stopped:
            return
        except OneletterError as error:
            self._outcome = {"state": "failed", "message": error.message}
        except Exception:
            log.exception("The calibration failed")
            self._outcome = {"state": "failed", "message": "The calibration failed. The command's terminal says why."}

    def _show(self, written: Written) -> None:
        self.report = written.report
        questions = []
        for section in summaries(written.shown):
            questions.append([section.title, [block for block in section.blocks if isinstance(block, str)]])
        advice = " ".join([*written.notes, written.advice])
        self._terminal.say(advice)
        self._outcome = {"state": "done", "questions": questions, "message": advice}


class _PageProgress(Progress):
    """Its status is for the page to show. What it says still goes to the terminal."""

    def __init__(self, terminal: Progress) -> None:
        super().__init__(shown=False)
        self._terminal = terminal

    def say(self, message: str) -> None:
        self._terminal.say(message)


class _TimedDecider(Wrapping):
    """Knows how long its server has left requests unanswered."""

    def __init__(self, inner: Decider) -> None:
        super().__init__(inner)
        self._open_requests = 0
        self._silent_since = 0.0

    @property
    def silent_s(self) -> float:
        if not self._open_requests:
            return 0
        return time.monotonic() - self._silent_since

    async def decide(self, request: Request) -> Reply:
        with self._waiting():
            return await self._inner.decide(request)

    async def inspect(self, request: Request) -> Inspection:
        with self._waiting():
            return await self._inner.inspect(request)

    async def describe(self, model: str | None = None) -> ModelStatus:
        with self._waiting():
            return await self._inner.describe(model)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        if not self._open_requests:
            self._silent_since = time.monotonic()
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1
            self._silent_since = time.monotonic()
