"""A run, in three passes over the table: check and count its rows, decide them, write them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from oneletter.batch.asker import PROFILE, Asker
from oneletter.batch.job import Item, Job
from oneletter.batch.journal import Journal, journal_path, open_journal
from oneletter.batch.output import Output, Summary
from oneletter.batch.workers import for_each
from oneletter.decide.decider import Decider
from oneletter.errors import UsageError

Connect = Callable[[], AbstractAsyncContextManager[Decider]]
_SAVE_EVERY_S = 0.2
_SLOW_TO_WRITE = 10_000  # rows; a silence after the bar has filled would look like a hang
_GATED = "gated"


class Watcher(Protocol):
    def start(self, done: int, total: int) -> None: ...

    def advance(self) -> None: ...

    def say(self, message: str) -> None: ...


@dataclass(frozen=True)
class Pace:
    concurrency: int = 64
    retry_for_s: float = 60


def run(job: Job, output: Output, connect: Connect, pace: Pace, watcher: Watcher, *, restart: bool = False) -> Summary:
    with open_journal(journal_path(output.path)) as journal:
        journal.begin(job.identity, restart=restart)
        journal.plan(item.key for item in checked_items(job, output))
        resumed, distinct = journal.counts()
        if resumed:
            watcher.say(f"Resuming: {resumed:,} of {distinct:,} distinct rows are already decided.")
        if resumed < distinct:
            watcher.start(resumed, distinct)
            asyncio.run(_decide(job, journal, connect, pace, watcher))
        summary = Summary(distinct, resumed)
        if distinct >= _SLOW_TO_WRITE:
            watcher.say(f"Writing {' and '.join(map(str, output.paths))}.")
        output.write(job, journal, summary, gated=bool(journal.fact(PROFILE) or journal.fact(_GATED)))
        journal.finish()
    return summary


def checked_items(job: Job, output: Output | None) -> Iterator[Item]:
    position = 0
    for position, item in enumerate(job.items(), 1):
        if output:
            output.check_row(job, item.row, position)
        yield item
    if not position:
        raise UsageError(f"{job.table.path} has a header and no rows")


async def _decide(job: Job, journal: Journal, connect: Connect, pace: Pace, watcher: Watcher) -> None:
    in_flight: set[bytes] = set()

    def undecided(item: Item) -> bool:
        return item.key not in in_flight and not journal.get(item.key)

    async def settle(item: Item) -> None:
        in_flight.add(item.key)
        verdict = await asker.verdict(item.state)
        if any(decision.gate for decision in verdict.decisions):
            journal.bind({_GATED: "yes"})
        journal.record(item.key, verdict)
        in_flight.remove(item.key)
        watcher.advance()

    async with connect() as decider:
        asker = Asker(job, decider, journal.bind, watcher.say, pace.retry_for_s)
        await asker.identify()
        working = asyncio.create_task(for_each(job.items(), undecided, settle, pace.concurrency))
        try:
            while not working.done():
                await asyncio.wait([working], timeout=_SAVE_EVERY_S)
                journal.save()
        finally:
            working.cancel()
            await asyncio.gather(working, return_exceptions=True)
            journal.save()
        working.result()
