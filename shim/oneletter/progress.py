"""What a long job tells its user: a bar on a terminal or in a notebook, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import rich.progress
from rich.console import Console

_LOG_EVERY_S = 30

# Markup is off: what we print may hold users' text.
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class Progress:
    def __init__(self, *, shown: bool = True) -> None:
        self._shown = shown

    def say(self, message: str) -> None:
        if self._shown:
            stderr.print(message)

    @contextmanager
    def counting(self, what: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
        """Yields a function to call as work gets done: with the amount, where that is not 1."""
        drawn = stderr.is_terminal or stderr.is_jupyter
        bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("{task.fields[rate]}"),
            console=stderr,
        )
        task = bar.add_task(what, total=total, completed=done, rate="")
        began = logged = time.monotonic()
        count = 0

        def advance(amount: int = 1) -> None:
            nonlocal count, logged
            count, now = count + amount, time.monotonic()
            speed = count / max(now - began, 1e-3)
            rate = f"{speed:,.{0 if speed >= 100 else 2}f} a second"
            bar.update(task, advance=amount, rate=rate)
            if not drawn and now - logged >= _LOG_EVERY_S:
                logged = now
                self.say(f"{what}: {done + count:,}{f' of {total:,}' if total else ''}, {rate}")

        with bar if self._shown and drawn else nullcontext():
            yield advance


SILENT = Progress(shown=False)
