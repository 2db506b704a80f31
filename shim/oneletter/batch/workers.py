"""Keeping requests in flight, over a stream of any length."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

T = TypeVar("T")
_FIRST_WORKERS = 8
_QUICK_S = 5.0
_ITEMS_BETWEEN_BREATHS = 100


async def for_each(
    items: Iterator[T], wanted: Callable[[T], bool], work: Callable[[T], Awaitable[None]], most: int
) -> None:
    """Work on each item that is wanted. The first failure cancels the rest, and is raised as it is.

    Each quick reply adds a worker, up to `most`. A fast engine gets them all within moments, and a slow one is spared
    a queue so long that requests would time out in it.
    """
    workers = min(_FIRST_WORKERS, most)

    async def worker() -> None:
        nonlocal workers
        for count, item in enumerate(items, 1):
            if wanted(item):
                began = time.monotonic()
                await work(item)
                if workers < most and time.monotonic() - began < _QUICK_S:
                    workers += 1
                    group.create_task(worker())
            if count % _ITEMS_BETWEEN_BREATHS == 0:
                await asyncio.sleep(0)  # a long stretch of rows that need no waiting must not shut out Ctrl-C

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(workers):
                group.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
