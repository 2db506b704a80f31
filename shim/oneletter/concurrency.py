"""Two patterns of asyncio that the standard library leaves to its users."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


async def all_of(work: Sequence[Callable[[], Coroutine[Any, Any, T]]], at_once: int | None = None) -> list[T]:
    """Run all, or so many at once. The first failure cancels the rest, and is raised as itself."""
    if len(work) == 1:
        return [await work[0]()]
    waiting = enumerate(work)
    results: dict[int, T] = {}

    async def worker() -> None:
        for index, each in waiting:
            results[index] = await each()

    try:
        async with asyncio.TaskGroup() as group:
            for _ in work[:at_once]:
                group.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [results[index] for index in range(len(work))]


class Shared(Generic[T]):
    """Work that concurrent callers do once between them. A caller who gives up does not stop it for the others."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._work = work
        self._task: asyncio.Task[T] | None = None

    async def __call__(self) -> T:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._task)

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
