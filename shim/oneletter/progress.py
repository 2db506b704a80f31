"""What a long job tells its user: a bar on a terminal or in a notebook, and a line now and then in a log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import rich.progress
from rich.console import Console

from oneletter.errors import Speller, Stopped, command_line_spelling, spell

_LOG_EVERY_S = 10
_CHECK_EVERY_S = 1

# Markup is off: what we print may hold users' text.
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def counted(number: int, noun: str) -> str:
    """Such as "1 row" and "1,200 rows"."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


@dataclass(frozen=True)
class Status:
    """Where a job is."""

    what: str
    done: int = 0
    total: int | None = None
    detail: str = ""
    """The step that is under way, or else the rate."""

    def __str__(self) -> str:
        parts = []
        if self.total:
            parts.append(f"{self.done:,} of {self.total:,}")
        elif self.done:
            parts.append(f"{self.done:,}")
        if self.detail:
            parts.append(self.detail)
        if not parts:
            return self.what
        return f"{self.what}: {', '.join(parts)}"


class Progress:
    """Any thread may read `status` or call `stop`. `speller` spells the parameters that a `Message` names."""

    def __init__(self, *, shown: bool = True, speller: Speller = command_line_spelling) -> None:
        self.status: Status | None = None
        """The latest that the job reported."""
        self._shown = shown
        self._speller = speller
        self._stopping = False
        self._logged_at = time.monotonic()
        self._open_reports = 0
        self._bars: list[rich.progress.Progress] = []

    def say(self, message: str) -> None:
        if self._shown:
            stderr.print(spell(message, self._speller))

    def stop(self) -> None:
        """Make the job raise `Stopped` the next time that it reports."""
        self._stopping = True

    @contextmanager
    def counting(self, what: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
        """Yields a function to call as work gets done. It takes the amount, which is 1 by default."""
        started_at = time.monotonic()
        count = 0

        def advance(amount: int = 1) -> None:
            nonlocal count
            count += amount
            rate = _format_rate(count / max(time.monotonic() - started_at, 1e-3))
            report(Status(what, done + count, total, rate))

        with self._reporting(Status(what, done, total), transient=False) as report:
            yield advance

    @contextmanager
    def steps(self, what: str, total: int | None = None) -> Iterator[Callable[[int, str], None]]:
        """For a few long pieces of work. Yields a function that takes how many are done, and the step that begins."""
        first = Status(what, total=total)
        with self._reporting(first, transient=True) as report:
            yield lambda done, step: report(replace(first, done=done, detail=step))

    @contextmanager
    def _reporting(self, first: Status, *, transient: bool) -> Iterator[Callable[[Status], None]]:
        """One report may be made within another, which shows again when it ends."""
        outer = self.status
        self._set_status(first)
        with self._display(first, transient=transient) as show:

            def report(status: Status) -> None:
                self._set_status(status)
                show(status)

            self._open_reports += 1
            try:
                yield report
            finally:
                self._open_reports -= 1
                if self._open_reports:
                    self.status = outer

    def _set_status(self, status: Status) -> None:
        if self._stopping:
            raise Stopped("stopped on request")
        self.status = status

    @contextmanager
    def _display(self, first: Status, *, transient: bool) -> Iterator[Callable[[Status], None]]:
        if not self._shown:
            yield lambda _: None
        elif stderr.is_terminal or stderr.is_jupyter:
            with self._drawing(_progress_bar(first, transient=transient)) as bar:
                task = bar.add_task(first.what, total=first.total, completed=first.done, detail="")
                yield lambda status: bar.update(task, completed=status.done, detail=status.detail)
        else:
            with _repeating(self._log_if_due, _CHECK_EVERY_S):  # one step may take minutes
                yield lambda _: self._log_if_due()

    @contextmanager
    def _drawing(self, bar: rich.progress.Progress) -> Iterator[rich.progress.Progress]:
        """Only the newest bar is drawn."""
        if self._bars:
            self._bars[-1].stop()
        self._bars.append(bar)
        try:
            with bar:
                yield bar
        finally:
            self._bars.remove(bar)
            if self._bars:
                self._bars[-1].start()

    def _log_if_due(self) -> None:
        now = time.monotonic()
        if now - self._logged_at >= _LOG_EVERY_S:
            self._logged_at = now
            self.say(str(self.status))


SILENT = Progress(shown=False)


@contextmanager
def _repeating(action: Callable[[], None], interval_s: float) -> Iterator[None]:
    """Run an action again and again on another thread, until the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(interval_s):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _progress_bar(first: Status, *, transient: bool) -> rich.progress.Progress:
    columns = [rich.progress.TextColumn("{task.description}", markup=False), rich.progress.BarColumn()]
    if first.total is not None or not transient:
        columns += [rich.progress.MofNCompleteColumn(), rich.progress.TimeRemainingColumn()]
    detail = rich.progress.TextColumn("{task.fields[detail]}", markup=False)
    return rich.progress.Progress(*columns, detail, console=stderr, transient=transient)


def _format_rate(per_second: float) -> str:
    if per_second >= 100:
        return f"{per_second:,.0f} a second"
    return f"{per_second:.2f} a second"
