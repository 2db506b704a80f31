"""A run, in three passes over the table: check and count its rows, decide them, write them."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from oneletter.batch.asker import MODEL, PROFILE, TRAITS, Asker
from oneletter.batch.job import TABLE_RULES, Item, Job
from oneletter.batch.journal import Journal, journal_path, open_journal
from oneletter.batch.output import Output, Summary
from oneletter.batch.verdict import AnswerColumns
from oneletter.concurrency import for_each
from oneletter.decide.connect import Target, open_decider
from oneletter.decide.decider import Decider
from oneletter.decide.retrying import RETRY_FOR_S, Retrying
from oneletter.decide.worded import Worded
from oneletter.engines.embedded.formats import as_made, way_back
from oneletter.errors import UsageError
from oneletter.progress import Progress
from oneletter.settings import Settings
from oneletter.tables.cells import Cell
from oneletter.tables.labels import level_names
from oneletter.wire.reply import Traits

_SAVE_EVERY_S = 0.2
_SLOW_TO_WRITE = 10_000  # rows; a silence after the bar has filled would look like a hang
_GATED = "gated"
MATCHED = "--match"
_STOOD_IN = "stood in"
_AS_CALIBRATED = (
    "Reading the rows as version 0.1 did (0.75 for 75%), since the profile was calibrated that way. "
    "For today's reading, calibrate again with a new --reads."
)


@dataclass(frozen=True)
class Pace:
    concurrency: int = 64
    retry_for_s: float = RETRY_FOR_S


Deciding = Callable[[Job, Journal, Decider, Pace, Progress], Awaitable[None]]
"""What takes the place of `decide_rows`."""


def run(
    job: Job,
    output: Output,
    target: Target,
    pace: Pace,
    progress: Progress,
    *,
    restart: bool = False,
    deciding: Deciding | None = None,
) -> Summary:
    async def connect_and_decide(planned: Job) -> Job:
        resuming = journal.has_verdicts()
        same = as_made(target, _traits(journal)) if resuming and isinstance(target, Settings) else target
        async with open_decider(same) as decider:
            job = planned if resuming else await _as_calibrated(planned, decider)
            if job is not planned:
                progress.say(_AS_CALIBRATED)
                journal.begin(job.identity, restart=True)
                journal.plan(item.key for item in checked_items(job, output))
            await (deciding or decide_rows)(job, journal, decider, pace, progress)
        return job

    with open_journal(journal_path(output.path)) as journal:
        job = _begin(job, journal, progress, restart=restart)
        journal.plan(item.key for item in checked_items(job, output))
        resumed, distinct = journal.counts()
        if resumed:
            progress.say(f"Resuming: {resumed:,} of {distinct:,} distinct rows are already decided.")
        if resumed < distinct:
            job = asyncio.run(connect_and_decide(job))
            _, distinct = journal.counts()
        summary = Summary(distinct, resumed)
        if distinct >= _SLOW_TO_WRITE:
            progress.say(f"Writing {' and '.join(map(str, output.paths))}.")
        output.write(job, journal, summary, gated=is_gated(journal), matched=_is_matched(journal))
        journal.finish()
    return summary


async def _as_calibrated(job: Job, decider: Decider) -> Job:
    """A certificate holds for states that are built as its labelled rows' were."""
    if job.table.as_before and set(job.table_rules(await decider.describe(job.model)).values()) == {1}:
        return job.before or job
    return job


def _traits(journal: Journal) -> Traits:
    traits: Traits = json.loads(journal.fact(TRAITS) or "{}")
    return traits


def _begin(job: Job, journal: Journal, progress: Progress, *, restart: bool) -> Job:
    """The job as it will be done. One table's rows are never read by two sets of rules."""
    begun = job.as_begun(journal.fact) if journal.has_verdicts() and not restart else job
    journal.begin(job.identity, restart=restart)
    if begun is job:
        journal.bind(TABLE_RULES)
    else:
        progress.say("Reading the rows as version 0.1 did, as when this run began. To begin anew: --restart")
    return begun


async def answer_columns(
    job: Job,
    path: Path,
    decider: Decider,
    prefix: str,
    pace: Pace,
    progress: Progress,
    deciding: Deciding | None = None,
) -> tuple[list[str], list[list[Cell]]]:
    """For a table in memory: the names of the new columns, and each row's cells. `path` is for the journal."""
    AnswerColumns.beside(job, prefix, matched=deciding is not None)
    levels = [level_names(question) for question in job.questions.values()]
    with open_journal(path) as journal:
        journal.begin(job.identity)
        journal.plan(item.key for item in job.items())
        await (deciding or decide_rows)(job, journal, decider, pace, progress)
        columns = AnswerColumns.beside(job, prefix, matched=_is_matched(journal))
        columns = replace(columns, gated=is_gated(journal))
        verdicts = [verdict for item in job.items() if (verdict := journal.get(item.key))]
        journal.finish()
    return columns.names, [columns.cells(verdict.spelt(levels)) for verdict in verdicts]


def checked_items(job: Job, output: Output | None) -> Iterator[Item]:
    position = 0
    for position, item in enumerate(job.items(), 1):
        if output:
            output.check_row(job, item.row, position)
        yield item
    if not position:
        raise UsageError(f"{job.table.path} has a header and no rows")


def is_gated(journal: Journal) -> bool:
    return bool(journal.fact(PROFILE) or journal.fact(_GATED))


def _is_matched(journal: Journal) -> bool:
    return bool(journal.fact(MATCHED) or journal.fact(_STOOD_IN))


async def decide_rows(
    job: Job, journal: Journal, decider: Decider, pace: Pace, progress: Progress, only: Iterable[Item] | None = None
) -> None:
    """Give a verdict to each planned state that has none, or to `only` some."""
    in_flight: set[bytes] = set()

    def undecided(item: Item) -> bool:
        return item.key not in in_flight and not journal.get(item.key)

    async def settle(item: Item) -> None:
        in_flight.add(item.key)
        verdict = await asker.verdict(item.state)
        if any(decision.gate for decision in verdict.decisions):
            journal.bind({_GATED: "yes"})
        if any(decision.by and not decision.gate for decision in verdict.decisions):  # a match has no gate
            journal.bind({_STOOD_IN: "yes"})
        journal.record(item.key, verdict)
        in_flight.remove(item.key)
        advance()

    def bind(facts: Mapping[str, str]) -> None:
        try:
            journal.bind(facts)
        except UsageError as error:
            if back := way_back(_traits(journal), json.loads(facts[TRAITS])):
                error.fix = f"{back}, or give --restart to decide every row again"
            raise

    worded = Worded(decider, (journal.fact(MODEL) or "").rpartition(" ")[2])
    asker = Asker(job, Retrying(worded, pace.retry_for_s, progress, resumes=True), bind)
    await asker.identify()
    done, total = journal.counts()
    items = job.items() if only is None else only
    with progress.counting("Deciding", total, done) as advance:
        working = asyncio.create_task(for_each(items, settle, pace.concurrency, wanted=undecided, gradually=True))
        try:
            while not working.done():
                await asyncio.wait([working], timeout=_SAVE_EVERY_S)
                journal.save()
        finally:
            working.cancel()
            await asyncio.gather(working, return_exceptions=True)
            journal.save()
        working.result()
