"""One press of the Calibrate button. It runs beside the labelling, and anyone on the page can watch or stop it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from oneletter.annotate.describe import Json
from oneletter.calibrate.outputs import Written
from oneletter.calibrate.report import summaries
from oneletter.errors import OneletterError, Stopped
from oneletter.progress import Progress, Status

log = logging.getLogger("oneletter")

_STOPPED = "Stopped. The profile is as it was, and the next run reuses whatever the model has read."


class CalibrationRun:
    """Starts `calibrate` at once. `rows` and `revision` say what the sample held then."""

    def __init__(
        self, calibrate: Callable[[Progress], Awaitable[Written]], terminal: Progress, rows: int, revision: int
    ) -> None:
        self.id = secrets.token_urlsafe(16)
        self.report: Path | None = None
        self._terminal = terminal
        self._rows = rows
        self._revision = revision
        self._progress = _PageProgress(terminal)
        self._status: Status | None = None
        self._advanced_at = time.monotonic()
        self._outcome: Json = {"state": "stopped", "message": _STOPPED}
        self.task = asyncio.create_task(self._run(calibrate))

    def stop(self) -> None:
        """A thread that is fitting ends at its next report. Cancelling also ends a wait for a server that hangs."""
        status = self._progress.status
        if status and status.what.startswith("Writing"):  # too late: the page must show what was written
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
            "stalled_s": int(time.monotonic() - self._advanced_at),
        }

    async def _run(self, calibrate: Callable[[Progress], Awaitable[Written]]) -> None:
        try:
            written = await calibrate(self._progress)
        except Stopped:
            return
        except OneletterError as error:
            self._outcome = {"state": "failed", "message": error.message}
            return
        except Exception:
            log.exception("The calibration failed")
            self._outcome = {"state": "failed", "message": "The calibration failed. The command's terminal says why."}
            return

        self.report = written.report
        questions = []
        for section in summaries(written.shown):
            questions.append([section.title, [block for block in section.blocks if isinstance(block, str)]])
        advice = " ".join([*written.notes, _advice(written)])
        self._terminal.say(advice)
        self._outcome = {"state": "done", "questions": questions, "message": advice}


class _PageProgress(Progress):
    """Its status is for the page to show. What it says still goes to the terminal."""

    def __init__(self, terminal: Progress) -> None:
        super().__init__(shown=False)
        self._terminal = terminal

    def say(self, message: str) -> None:
        self._terminal.say(message)


def _advice(written: Written) -> str:
    is_certified = any(question.policy.certificate for question in written.result.questions)
    if is_certified or not written.saved.written:
        return written.advice
    return f"Wrote {written.saved.path} and {written.report}. Nothing is certified yet, so go on labelling."
