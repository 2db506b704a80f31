"""Who goes to the engine next: a bound on reads in flight, a bound on the queue, and turns between requests."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from oneletter.errors import Overloaded
from oneletter.wire.request import Priority

# Bulk work stands aside while any ordinary request is open. So that steady traffic does not stall it, it gets one read
# once this many ordinary requests, or seconds, have gone by.
_BULK_PATIENCE_REQUESTS = 4
_BULK_PATIENCE_S = 5.0


@dataclass
class Timing:
    """Where one HTTP request's time went: waiting with no read running, and with at least one running."""

    queue_s: float = 0.0
    engine_s: float = 0.0
    _open: int = 0
    _running: int = 0
    _since: float = 0.0

    def count(self, *, opened: int = 0, started: int = 0) -> None:
        now = time.perf_counter()
        if self._running:
            self.engine_s += now - self._since
        elif self._open:
            self.queue_s += now - self._since
        self._since = now
        self._open += opened
        self._running += started


timing: ContextVar[Timing | None] = ContextVar("timing", default=None)


@dataclass
class _Lane:
    """The requests of one priority."""

    limit: int
    running: int = 0
    questions: int = 0
    last_start: float = 0.0
    overtaken: int = 0
    """Requests of a higher priority that have ended since then."""
    turns: deque["Ticket"] = field(default_factory=deque)


class Ticket:
    """An admitted request. Each of its reads waits for a slot."""

    def __init__(self, admission: "Admission", lane: _Lane) -> None:
        self._admission = admission
        self._lane = lane
        self._timing = timing.get() or Timing()
        self.waiting: deque[asyncio.Future[None]] = deque()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        if not self.waiting:
            self._lane.turns.append(self)
        self.waiting.append(granted)
        self._timing.count(opened=1)
        self._admission.dispatch()
        started = 0
        try:
            await granted
            started = 1
            self._timing.count(started=1)
            yield
        finally:
            self._timing.count(opened=-1, started=-started)
            if not granted.cancelled():
                self._lane.running -= 1
                self._admission.dispatch()


class Admission:
    def __init__(self, max_reads: int, bulk_reads: int, max_queue: int) -> None:
        self._normal = _Lane(max_reads)
        self._bulk = _Lane(min(bulk_reads, max_reads))
        self._max_queue = max_queue
        self._reminder: asyncio.TimerHandle | None = None

    @contextmanager
    def admit(self, questions: int, priority: Priority) -> Iterator[Ticket]:
        """Take a request in, or refuse it at once. One that finds its lane empty is taken whatever its size."""
        lane = self._bulk if priority == "bulk" else self._normal
        if lane.questions and lane.questions + questions > lane.limit + self._max_queue:
            raise Overloaded("the queue is full", "try again shortly, or send fewer requests at once", retry_after="1")
        lane.questions += questions
        try:
            yield Ticket(self, lane)
        finally:
            lane.questions -= questions
            self._bulk.overtaken += lane is self._normal
            self.dispatch()

    def dispatch(self) -> None:
        """Hand free slots out, one read to each waiting request in turn."""
        while lane := self._next_lane():
            ticket = lane.turns.popleft()
            granted = ticket.waiting.popleft()
            if ticket.waiting:
                lane.turns.append(ticket)
            if not granted.cancelled():
                granted.set_result(None)
                lane.running += 1
                lane.last_start, lane.overtaken = time.monotonic(), 0
        if self._bulk.turns and not self._bulk.running and not self._reminder:
            self._reminder = asyncio.get_running_loop().call_later(_BULK_PATIENCE_S, self._remind)

    def _remind(self) -> None:
        self._reminder = None
        self.dispatch()

    def _next_lane(self) -> _Lane | None:
        normal, bulk = self._normal, self._bulk
        if normal.running + bulk.running >= normal.limit:
            return None
        if bulk.turns and bulk.running < bulk.limit:
            overdue = bulk.overtaken >= _BULK_PATIENCE_REQUESTS or time.monotonic() - bulk.last_start > _BULK_PATIENCE_S
            if not normal.questions or (overdue and not bulk.running):
                return bulk
        return normal if normal.turns else None
