"""A table's undecided rows as requests. They are prepared in blocks, while the block before is being decided."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from oneletter.batch.checkpoint import Checkpoint
from oneletter.batch.job import Item, Job
from oneletter.batch.results import RowResult, result_without_asking
from oneletter.decide.protocol import Decider, prepare
from oneletter.errors import OneletterError
from oneletter.schemas.request import Request, Text

# A block is about a second's work for the default encoder.
_MOST_ROWS = 1024
_MOST_CHARACTERS = 64_000
_MOST_ANSWERS = 16_000  # rows times questions


class WaitingRow(NamedTuple):
    key: bytes
    refusal: RowResult | None
    """Set where the state cannot be sent at all. Such a row has no request."""
    block: asyncio.Task[dict[bytes, Request]]

    async def request(self) -> Request:
        await asyncio.sleep(0)  # a prepared row may need no waiting, and the next block must get to the encoder
        return (await self.block)[self.key]


class Blocks:
    """Gives out each distinct state that has no result, once."""

    def __init__(self, job: Job, checkpoint: Checkpoint, decider: Decider) -> None:
        self._job = job
        self._checkpoint = checkpoint
        self._decider = decider
        self._most_rows = min(_MOST_ROWS, _MOST_ANSWERS // len(job.questions))
        self._unfinished: set[bytes] = set()
        self._tasks: set[asyncio.Task[dict[bytes, Request]]] = set()

    def rows(self, items: Iterable[Item]) -> Iterator[WaitingRow | None]:
        """Yields None for an item that needs no decision, so that a long run of those can be interrupted."""
        stream = iter(items)
        block = self._next_block(stream)
        while block:
            following = self._next_block(stream)
            yield from block
            block = following

    def finish(self, row: WaitingRow) -> None:
        """Call this once the row's result is in the checkpoint."""
        self._unfinished.remove(row.key)

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _next_block(self, stream: Iterator[Item]) -> Sequence[WaitingRow | None]:
        states: dict[bytes, Text] = {}
        skipped = 0
        characters = 0
        for item in stream:
            if item.key in self._unfinished or self._checkpoint.get(item.key) is not None:
                skipped += 1
            else:
                self._unfinished.add(item.key)
                states[item.key] = item.state
                characters += len(str(item.state))
            if len(states) + skipped >= self._most_rows or characters >= _MOST_CHARACTERS:
                break

        refusals = {key: result_without_asking(state) for key, state in states.items()}
        requests = {key: self._job.request(state) for key, state in states.items() if not refusals[key]}
        task = asyncio.create_task(self._prepare(requests))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        rows = [WaitingRow(key, refusal, task) for key, refusal in refusals.items()]
        return [*rows, *[None] * skipped]

    async def _prepare(self, requests: dict[bytes, Request]) -> dict[bytes, Request]:
        try:
            prepared = await prepare(self._decider, list(requests.values()))
        except OneletterError:
            return requests  # decided one by one, they show whether the fault is one row's, or will pass
        return dict(zip(requests, prepared, strict=True))
