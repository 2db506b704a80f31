"""What all callers share in the server itself: memory for their requests, and threads for long computations."""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from oneletter.budget import Budget, Share
from oneletter.decide.admission import Admission
from oneletter.errors import Overloaded
from oneletter.settings import Settings

T = TypeVar("T")

MEMORY_WAIT_S = 10
_LIGHT_BYTES = 128 << 10
_COLLECT_AFTER_BYTES = 64 << 20
_WORTH_COLLECTING_BYTES = 256 << 10


def out_of_room() -> Overloaded:
    cause = "other requests hold all of the server's memory for requests (SHIM_REQUEST_MEMORY)"
    return Overloaded(cause, "try again shortly, or send fewer large requests at once", retry_after="1")


async def reserve(share: Share, size: int) -> None:
    if share.grow_now(size):
        return
    try:
        async with asyncio.timeout(MEMORY_WAIT_S):
            await share.grow(size)
    except TimeoutError:
        raise out_of_room() from None


class Capacity:
    def __init__(self, settings: Settings) -> None:
        self.memory = Budget(settings.request_memory << 20)
        self._uncollected = 0
        # One thread each: more would do no more work under the GIL, and would keep it from the event loop.
        self._light, self._heavy = (
            (Admission(1, 1, settings.max_queue), ThreadPoolExecutor(1, name)) for name in ("light", "heavy")
        )

    async def compute(self, size: int, work: Callable[[], T]) -> T:
        """Do work on `size` bytes away from the event loop. Light work never waits behind heavy work."""
        admission, thread = self._light if size <= _LIGHT_BYTES else self._heavy
        with admission.admit(1, "normal"):
            return await asyncio.get_running_loop().run_in_executor(thread, work)

    def tidy(self, size: int) -> None:
        """Note that a request has ended. The collector counts objects, so a cycle that holds megabytes can linger."""
        if size >= _WORTH_COLLECTING_BYTES:
            self._uncollected += size
            if self._uncollected >= _COLLECT_AFTER_BYTES:
                self._uncollected = 0
                asyncio.get_running_loop().call_soon(gc.collect)

    def close(self) -> None:
        for _, thread in (self._light, self._heavy):
            thread.shutdown(wait=False, cancel_futures=True)
