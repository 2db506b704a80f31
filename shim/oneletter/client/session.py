"""What stands behind a connection: a thread with an event loop, and the decider that runs on it.

The caller's own loop, if there is one, is never needed. Nor is it blocked, by a model that loads or by a large frame.
Calibrating and distilling are imported when they are first used, because they load NumPy and SciPy.
"""

import asyncio
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from pydantic import BaseModel

from oneletter.batch.checkpoint import journal_path
from oneletter.batch.job import Job, check_choice_of_rows
from oneletter.batch.output import Output
from oneletter.batch.rows import Concurrency
from oneletter.batch.run import Estimate, answer_in_memory, estimate_with
from oneletter.client.questions import FileName, Questions, parse_questions, questions_file
from oneletter.decide.factory import ProfileWatcher, Target, find_running_server, open_decider
from oneletter.decide.protocol import Decider
from oneletter.decide.questions import questions_by_id
from oneletter.errors import UsageError, python_errors, python_spelling
from oneletter.files import check_outputs, digest, expanded
from oneletter.progress import Progress
from oneletter.schemas.reply import ModelStatus, Reply
from oneletter.schemas.request import Question, Request, Text, parse_request
from oneletter.schemas.tags import by_column
from oneletter.tables.frames import InMemoryTable, as_plain_data, is_instance
from oneletter.tables.read import open_table
from oneletter.tables.table import Table

if TYPE_CHECKING:
    from oneletter.calibrate.audit_report import AuditResult
    from oneletter.client.calibration import CalibrationResult, MatchResult
    from oneletter.client.counting import CountResult

P = ParamSpec("P")
T = TypeVar("T")


class EventLoopThread:
    """An event loop on a thread of its own. Closing it cancels its tasks, and then awaits `cleanup`."""

    def __init__(self, cleanup: Callable[[], Awaitable[None]]) -> None:
        self._cleanup = cleanup
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="oneletter", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[P, Coroutine[Any, Any, T]], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Start `work` on the loop. Cancelling the future cancels the work."""
        if self._closed:
            raise UsageError("this connection is closed", "call connect() again")

        async def run() -> T:
            with python_errors():
                return await work(*args, **kwargs)

        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def run(self, work: Callable[P, Coroutine[Any, Any, T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """Do `work` on the loop, and wait for its result."""
        future = self.submit(work, *args, **kwargs)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, the work must not go on unseen

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the garbage collector may close it from its own thread
            self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._run_until_closed())

    async def _run_until_closed(self) -> None:
        await self._closing.wait()
        unfinished = asyncio.all_tasks() - {asyncio.current_task()}
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        await self._cleanup()


class Session:
    """Turns a connection's arguments into calls of the decider and the workflows. It is used from one loop only."""

    def __init__(self, target: Target, model: str | None, *, show_progress: bool) -> None:
        self._target = target
        self._model = model
        self._progress = Progress(shown=show_progress, speller=python_spelling)
        self._resources = AsyncExitStack()
        self._decider: Decider | None = None
        self._files = ProfileWatcher(raises_alarms=False)
        self._opening = asyncio.Lock()
        self._calibrating = asyncio.Lock()
        self._job_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # This holds the hashes and answers of unfinished jobs, so that the same call resumes. No row's text goes there.
        self._folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="oneletter-")))

    async def aclose(self) -> None:
        await self._resources.aclose()

    async def decide(
        self, state: Text | BaseModel, questions: Questions | None, options: Mapping[str, Any] | None
    ) -> Reply:
        if options is not None and not isinstance(options, Mapping):
            raise UsageError("options= is the request's x_options", "give a question's options as Choice(criteria=...)")
        if isinstance(state, BaseModel):
            state = as_plain_data(state)
        body = {"state": state, "questions": await self._questions_to_ask(questions), "model": self._model}
        request = parse_request(body | {"x_options": dict(options or {})})
        _check_is_json(request)
        decider = await self._open_decider()
        return await decider.decide(request)

    async def label(
        self,
        rows: object,
        questions: Questions | None,
        *,
        columns: str | Sequence[str] = (),
        match: float | str | None = None,
        encoder: FileName | None = None,
        out: FileName | None = None,
        review: FileName | None = None,
        review_below: float = Output.review_below,
        review_rows: int | None = None,
        limit: int | None = None,
        sample: int | None = None,
        runner_up: bool = False,
        probabilities: bool = False,
        truncate: bool = False,
        prefix: str = "",
        no_formula_guard: bool = False,
        dry_run: bool = False,
        restart: bool = False,
        concurrency: int = Concurrency.concurrency,
        retry_for: float = Concurrency.retry_for_s,
    ) -> Any:
        _check_counts(concurrency=concurrency, review_rows=review_rows, limit=limit, sample=sample)
        check_choice_of_rows(limit, sample, review_rows, has_review=bool(review))
        if not 0 <= review_below <= 1:
            raise UsageError("review_below= must be from 0 to 1")
        distillation, deciding = None, None
        if match is not None:
            from oneletter.calibrate.distill import decide_matching
            from oneletter.calibrate.options import parse_match

            distillation = parse_match(match, encoder)
            deciding = partial(decide_matching, distillation)

        data = await asyncio.to_thread(InMemoryTable, rows)
        parsed = await self._questions_to_ask(questions)
        if not data.table.columns and not len(data):
            return Estimate() if dry_run else data.extended([], [])
        state_columns = parse_columns(columns) or data.text_columns
        job = await asyncio.to_thread(Job.in_memory, data.table, state_columns, parsed, self._model)
        job = job.adjusted(probabilities=probabilities, truncate=truncate, limit=limit, sample=sample)
        output = Output(
            path=_optional_path(out),
            prefix=prefix,
            review=_optional_path(review),
            review_below=review_below,
            guard_formulas=not no_formula_guard,
            review_rows=review_rows,
            runner_up=runner_up,
            progress=self._progress,
        )
        output.check(job, _files_read(self._target, questions), matched=match is not None)

        decider = await self._open_decider()
        limits = Concurrency(concurrency, retry_for)
        if dry_run:
            return await estimate_with(job, output, nullcontext(decider), limits, self._progress)
        if output.path:
            journal = journal_path(output.path)
        else:
            journal = self._folder / _job_name(job, await decider.describe(self._model), repr(distillation))
        async with self._job_locks[str(journal)]:
            added = await answer_in_memory(job, output, journal, decider, limits, restart=restart, deciding=deciding)
        return data.extended(*added)

    async def calibrate(
        self,
        rows: object,
        questions: Questions,
        *,
        columns: str | Sequence[str] = (),
        match: float | str | None = None,
        review: object = (),
        out: FileName | None = None,
        reads: FileName | None = None,
        report: FileName | None = None,
        **arguments: Any,
    ) -> "CalibrationResult | MatchResult":
        from oneletter.calibrate.options import CalibrationOptions, parse_match
        from oneletter.calibrate.outputs import Outputs
        from oneletter.calibrate.workflow import Calibration, distill_profile
        from oneletter.client.calibration import CalibrationResult, MatchResult

        data = await asyncio.to_thread(InMemoryTable, rows)
        parsed = parse_questions(questions)
        options = CalibrationOptions(
            columns=parse_columns(columns) or data.text_columns, model=self._model, **arguments
        )
        reviews = await asyncio.to_thread(as_tables, review, "review", [*options.columns, *by_column(parsed)])
        options.check_goal(match, has_review=bool(reviews), has_report=bool(report))
        if report and not out:
            raise UsageError("report= is written with the profile", "give out= too")

        reads_file = _optional_path(reads)
        if out:
            profile = as_path(out)
        else:  # a profile holds no row's text
            profile = Path(tempfile.mkdtemp(dir=self._folder), "profile.json")
            reads_file = reads_file or self._folder / "reads"
        outputs = Outputs.checked(profile, reads_file, _optional_path(report))
        check_outputs([outputs.profile, outputs.reads], [table.path for table in reviews if table.path.is_file()])

        if match is not None:
            distillation = parse_match(match, options.encoder)
            job = await asyncio.to_thread(Job.in_memory, data.table, options.columns, parsed, self._model)
            async with self._calibrating:
                decider = await self._open_decider()
                distilled, saved = await distill_profile(distillation, job, options, decider, outputs, self._progress)
            return MatchResult(distilled, parsed, saved if out else None)

        calibration = await asyncio.to_thread(Calibration, data.table, parsed, options, reviews, self._progress)
        async with self._calibrating:
            if not out:
                result = await calibration.learn(await self._open_decider(), outputs.reads, self._progress)
                return CalibrationResult(result, self._progress)
            written = await calibration.run(await self._open_decider(), outputs, self._progress)
        return CalibrationResult(written.result, self._progress, replace(written.saved, notes=written.notes))

    async def clear_alarms(self) -> list[str]:
        from oneletter.calibrate.audit import clear_alarms

        return [alarm.question for alarm in await clear_alarms(self._target)]

    async def audit(
        self, rows: object, questions: Questions | None, *, columns: str | Sequence[str] = (), **arguments: Any
    ) -> "AuditResult":
        from oneletter.calibrate.audit import Audit, open_keeper

        _check_counts(concurrency=arguments.get("concurrency"))
        data = await asyncio.to_thread(InMemoryTable, rows)
        parsed = await self._questions_to_ask(questions)
        audit = await asyncio.to_thread(
            Audit, data.table, parsed, parse_columns(columns), model=self._model, **arguments
        )
        decider = await self._open_decider()
        async with open_keeper(self._target, self._files) as keeper:
            return await audit.run(decider, keeper, self._progress)

    async def count(self, rows: object, questions: Questions | None, **arguments: Any) -> "CountResult":
        from oneletter.client.counting import count

        arguments.setdefault("profile", self._target.profile)
        return await asyncio.to_thread(count, rows, questions, **arguments)

    async def _questions_to_ask(self, given: Questions | None) -> dict[str, Question]:
        if given is not None:
            return parse_questions(given)
        decider = await self._open_decider()
        status = await decider.describe(self._model)
        return questions_by_id(status.questions)

    async def _open_decider(self) -> Decider:
        """The first call opens it, which may load a model."""
        async with self._opening:
            if self._decider is None:
                url = await find_running_server(self._target)
                if url:
                    self._progress.say(f"A server is running, and this loads a model too. To use it: endpoint={url!r}")
                self._decider = await self._resources.enter_async_context(open_decider(self._target, self._files))
        return self._decider


def as_path(name: FileName) -> Path:
    return expanded(os.fspath(name))


def as_table(rows: object, argument: str, expected: Sequence[str]) -> Table:
    """A file, or rows in memory. Messages call those by the name of their argument."""
    if isinstance(rows, str | os.PathLike):
        return open_table(as_path(rows), expect=expected)
    return replace(InMemoryTable(rows).table, path=Path(argument))


def as_tables(given: object, argument: str, expected: Sequence[str]) -> list[Table]:
    """One table, a tuple of tables, or a list of files and frames. Any other list is one table's rows."""
    several: Sequence[object] = [given]
    if isinstance(given, tuple) or (isinstance(given, list) and all(map(_is_file_or_frame, given))):
        several = given
    return [as_table(rows, argument, expected) for rows in several]


def _is_file_or_frame(item: object) -> bool:
    is_frame = is_instance(item, "pandas", "DataFrame") or is_instance(item, "polars", "DataFrame")
    return is_frame or isinstance(item, str | os.PathLike)


def _optional_path(name: FileName | None) -> Path | None:
    return as_path(name) if name else None


def _files_read(target: Target, questions: Questions | None) -> list[Path]:
    """The user's files, which no output may replace."""
    files = list(target.profile)
    file = questions_file(questions)
    if file:
        files.append(file)
    return files


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise UsageError(f"{name}= must be 1 or more")


def parse_columns(given: str | Sequence[str]) -> list[str]:
    if isinstance(given, str):
        return [given]
    return [str(name) for name in given]


def _check_is_json(request: Request) -> None:
    """A request that was not parsed from JSON may hold what JSON cannot."""
    try:
        request.to_json()
    except ValueError:
        cause = "the state or a question holds something that is not JSON data, or half of a surrogate pair"
        raise UsageError(cause, "turn it into text first") from None


def _job_name(job: Job, status: ModelStatus, distillation: str) -> str:
    """A hash of all that a job's answers depend on, so that no other job resumes from its file."""
    return digest([status.model_dump(), distillation, dict(job.identity)])
