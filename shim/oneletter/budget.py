"""A bound on the memory that concurrent work holds."""

import asyncio

_SMALL = 1 << 20
_FOR_LARGE = 0.75  # the rest is kept for small shares, so that large ones cannot shut them out


class Budget:
    """Bytes that shares take and give back.

    One share at a time may go past the total. So work of any size gets its turn, and shares that all wait to grow
    cannot deadlock.
    """

    def __init__(self, total: int) -> None:
        self._total = total
        self._used = 0
        self._overdrawn: Share | None = None
        self._waiting: dict[Share, tuple[int, asyncio.Future[None]]] = {}

    def grant(self, share: "Share", size: int) -> bool:
        """Have `share` hold at least `size` bytes, if that needs no wait."""
        if size <= share.size:
            return True
        if share is not self._overdrawn:
            if self._used - share.size + size <= self._total * (1 if size <= _SMALL else _FOR_LARGE):
                self._used += size - share.size
            elif self._overdrawn is None:
                self._overdrawn = share
                self._used -= share.size
            else:
                return False
        share.size = size
        return True

    async def wait(self, share: "Share", size: int) -> None:
        if self.grant(share, size):
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting[share] = size, granted
        try:
            await granted
        finally:
            del self._waiting[share]

    def release(self, share: "Share") -> None:
        if share is self._overdrawn:
            self._overdrawn = None
        else:
            self._used -= share.size
        share.size = 0
        for waiter, (size, granted) in self._waiting.items():  # oldest first
            if not granted.done() and self.grant(waiter, size):
                granted.set_result(None)


class Share:
    """One piece of work's part of a budget, until the end of its `with` block."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size = 0

    def grow_now(self, size: int) -> bool:
        return self._budget.grant(self, size)

    async def grow(self, size: int) -> None:
        await self._budget.wait(self, size)

    def __enter__(self) -> "Share":
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.release(self)
