"""Who goes to llama-server next, so that it computes a state once and never runs out of room.

Its slots share no prefix: six questions sent at once pay for their state in each slot that they land in. Sent in turn,
they all find it in the first one. Naming a slot is worse, since a named one gets nothing back from the cache in RAM.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from oneletter.engines.engine import Tokens


@dataclass
class _Queue:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    members: int = 0
    seated: bool = False


class Turns:
    def __init__(self, slots: int, context: int) -> None:
        self._lines: dict[Tokens, _Queue] = {}
        self._seats = asyncio.Semaphore(slots)
        self._room = context  # by default the slots share it, and when it fills, all that are generating fail
        self._door = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def take(self, prefix: Tokens, size: int) -> AsyncIterator[bool]:
        """A turn among the calls that start with `prefix`, with room for `size` tokens. Tells whether others wait.

        A line keeps its seat until it is empty, so that more states than slots do not push each other out.
        """
        line = self._lines.setdefault(prefix, _Queue())
        line.members += 1
        try:
            async with line.lock:
                if not line.seated:
                    line.seated = await self._seats.acquire()
                    await asyncio.sleep(0)  # the request's other questions are about to join
                async with self._holding(size):
                    yield line.members > 1
        finally:
            line.members -= 1
            if not line.members:
                del self._lines[prefix]
                if line.seated:
                    self._seats.release()

    @asynccontextmanager
    async def _holding(self, size: int) -> AsyncIterator[None]:
        async with self._door:  # in order of arrival, so that small calls cannot shut a large one out
            while size > self._room:
                self._freed.clear()
                await self._freed.wait()
            self._room -= size
        try:
            yield
        finally:
            self._room += size
            self._freed.set()
