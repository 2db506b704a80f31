"""What a connection does, on an event loop of its own.

The caller's loop, if there is one, is never needed and never blocked: not by a model that loads, nor by a large frame.
"""

import asyncio
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from oneletter.batch.job import Job
from oneletter.batch.run import Pace, answer_columns
from oneletter.decide.connect import Target, open_decider, running_instead
from oneletter.decide.decider import Decider
from oneletter.errors import UsageError
from oneletter.files import digest
from oneletter.library.arguments import (
    FileName,
    QuestionsGiven,
    RewordedProgress,
    Rewording,
    columns_from,
    questions_from,
)
from oneletter.library.rows import HeldRows
from oneletter.settings import Settings
from oneletter.tables.state import States
from oneletter.wire.reply import Reply
from oneletter.wire.request import Request, Text, parse_request

if TYPE_CHECKING:
    from oneletter.library.calibrating import CalibrationResult

P = ParamSpec("P")
T = TypeVar("T")


class Backstage:
    def __init__(self, target: Target, model: str | None, *, progress: bool) -> None:
        self._target = target
        self._model = model
        self._reword = Rewording(settings_are_ours=isinstance(target, Settings))
        self._progress = RewordedProgress(self._reword, shown=progress)
        self._stack = AsyncExitStack()
        self._decider: Decider | None = None
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # Hashes and answers of unfinished jobs, so that the same call resumes. No row's text goes there.
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="oneletter-")))
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="oneletter", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[P, Coroutine[Any, Any, T]], *given: P.args, **named: P.kwargs) -> Future[T]:
        """Cancelling the future cancels the work."""
        if self._closed:
            raise UsageError("this connection is closed", "call connect() again")

        async def reworded() -> T:
            with self._reword.errors():
                return await work(*given, **named)

        return asyncio.run_coroutine_threadsafe(reworded(), self._loop)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the collector may close it from there
            self._thread.join()

    async def decider(self) -> Decider:
        async with self._turns["opening"]:
            if self._decider is None:
                if url := await running_instead(self._target):
                    self._progress.say(f"A server is running, and this loads a model too. To use it: endpoint={url!r}")
                self._decider = await self._stack.enter_async_context(open_decider(self._target))
        return self._decider

    async def decide(self, state: Text, questions: QuestionsGiven, options: Mapping[str, Any] | None) -> Reply:
        body = {"state": state, "questions": questions_from(questions), "model": self._model}
        request = parse_request(body | {"x_options": dict(options or {})})
        check_sendable(request)
        return await (await self.decider()).decide(request)

    async def label(
        self,
        rows: object,
        questions: QuestionsGiven,
        *,
        columns: str | Sequence[str] = (),
        match: float | str | None = None,
        encoder: FileName | None = None,
        truncate: bool = False,
        prefix: str = "",
        concurrency: int = Pace.concurrency,
        retry_for: float = Pace.retry_for_s,
    ) -> Any:
        if concurrency < 1:
            raise UsageError("concurrency= must be 1 or more")
        pace, matching, deciding = Pace(concurrency, retry_for), None, None
        if match is not None:
            from oneletter.calibrate.standin import decide_matching  # loads SciPy
            from oneletter.calibrate.wishes import matching_from

            matching = matching_from(match, encoder)
            deciding = partial(decide_matching, matching)
        held, asked = await asyncio.to_thread(HeldRows, rows), questions_from(questions)
        if not held.table.columns and not len(held):
            return held.extended([], [])
        decider = await self.decider()
        card = await decider.describe(self._model)
        states = States(held.table, columns_from(columns), questions=asked)
        job = Job(held.table, states, asked, self._model, identity={}, truncate=truncate)
        # Named after all that its answers depend on, a journal is never taken up by another job.
        wording = [question.model_dump() for question in asked.values()]
        name = digest([card.model_dump(), repr(matching), truncate, wording, [item.key.hex() for item in job.items()]])
        async with self._turns[name]:
            added = await answer_columns(job, self._folder / name, decider, prefix, pace, self._progress, deciding)
        return held.extended(*added)

    async def calibrate(
        self, rows: object, questions: QuestionsGiven, *, columns: str | Sequence[str] = (), **wishes: Any
    ) -> "CalibrationResult":
        from oneletter.library.calibrating import calibrate_rows  # loads SciPy

        table = (await asyncio.to_thread(HeldRows, rows)).table
        async with self._turns["calibrating"]:
            return await calibrate_rows(
                await self.decider(),
                table,
                questions_from(questions),
                columns_from(columns),
                model=self._model,
                folder=self._folder,
                progress=self._progress,
                **wishes,
            )

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_closed())

    async def _until_closed(self) -> None:
        async with self._stack:
            await self._closing.wait()
            unfinished = asyncio.all_tasks() - {asyncio.current_task()}
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)


def check_sendable(request: Request) -> None:
    """A request that was not parsed from JSON may hold what JSON cannot."""
    try:
        request.to_json()
    except ValueError:
        cause = "the state or a question holds something that is not JSON data, or half of a surrogate pair"
        raise UsageError(cause, "turn it into text first") from None
