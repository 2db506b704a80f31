"""A server's queue at an encoder. States take turns by window, so a short one does not wait for a long one to end."""

import asyncio
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from oneletter.errors import Overloaded
from oneletter.policy.encoder import MAX_CHARACTERS, SentenceEncoder, Vectors, plain_text, unit
from oneletter.schemas.request import Priority, Text

# Work is counted in bytes of UTF-8. They are known before tokenising, and follow tokens better than characters do.
MAX_QUEUED_BYTES = 512_000
_MAX_QUEUED_BYTES_IF_LONG = 384_000  # the rest is kept for short states, so that long ones cannot shut them out
MAX_BULK_BYTES = 8_192_000  # nobody waits for one row, so this holds the 64 that `batch` sends, however long
_WINDOW_BYTES = 500  # about one window of English. A state of more is long.
_BYTES_FOR_A_RUN = 20  # even an empty state takes about as long as this much text
_WINDOWS_IN_A_TURN = 4


@dataclass(eq=False)
class _Job:
    """One state's way through the encoder. Its text is split into windows at its first turn."""

    text: str
    size: int
    result: asyncio.Future[Vectors]
    windows: list[list[int]] | None = None
    vectors: list[Vectors] = field(default_factory=list)

    @property
    def is_embedded(self) -> bool:
        return self.windows is not None and len(self.vectors) == len(self.windows)


class BatchingEncoder:
    """An `Encoder` for a server. States that arrive during one turn share the next, and bulk states go last."""

    def __init__(self, encoder: SentenceEncoder, max_queue: int = 4096) -> None:
        self.pin = encoder.pin
        self.width = encoder.width
        self.vocabulary = encoder.vocabulary
        self.uncertified = encoder.uncertified
        self._encoder = encoder
        self._max_queue = max_queue
        self._queues: dict[Priority, deque[_Job]] = {"normal": deque(), "bulk": deque()}
        self._admitted_states: Counter[Priority] = Counter()
        self._admitted_bytes: Counter[Priority] = Counter()
        self._worker: asyncio.Task[None] | None = None

    def embed(self, states: Sequence[Text]) -> Vectors:
        return self._encoder.embed(states)

    async def submit(self, state: Text, priority: Priority = "normal") -> Vectors:
        """Queue one state, and return its vector as a matrix of one row. The event loop goes on meanwhile.

        A full queue refuses it at once. Each priority has its own queue, so bulk states take no room from others.
        """
        text = plain_text(state)
        if len(text) > MAX_CHARACTERS:
            return np.zeros((1, self.width), dtype=np.float32)
        job = _Job(text, len(text.encode(errors="replace")), asyncio.get_running_loop().create_future())
        if not self._has_room(job, priority):
            raise Overloaded("too much text is waiting for the encoder", "send less at once", retry_after="1")
        self._admitted_states[priority] += 1
        self._admitted_bytes[priority] += job.size
        try:
            return await self._wait_for(job, priority)
        finally:
            self._admitted_states[priority] -= 1
            self._admitted_bytes[priority] -= job.size

    async def aclose(self) -> None:
        """Wait for the worker, which ends by itself once the queues are empty."""
        if self._worker:
            await self._worker

    def _has_room(self, job: _Job, priority: Priority) -> bool:
        if priority == "bulk":
            limit = MAX_BULK_BYTES
        elif job.size > _WINDOW_BYTES:
            limit = _MAX_QUEUED_BYTES_IF_LONG
        else:
            limit = MAX_QUEUED_BYTES
        return self._admitted_states[priority] <= self._max_queue and self._admitted_bytes[priority] + job.size <= limit

    async def _wait_for(self, job: _Job, priority: Priority) -> Vectors:
        self._queues[priority].append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await job.result

    async def _work(self) -> None:
        while any(self._queues.values()):
            queue = self._queues["normal"] or self._queues["bulk"]
            jobs = _take_jobs(queue)
            if jobs:
                await self._take_turn(jobs)
                queue.extend(job for job in jobs if not job.result.done())

    async def _take_turn(self, jobs: list[_Job]) -> None:
        try:
            await asyncio.to_thread(self._embed_next_windows, jobs)
        except Exception as error:
            if len(jobs) > 1:  # the fault may be one state's, which must not fail the others
                for job in jobs:
                    await self._take_turn([job])
            elif not jobs[0].result.done():
                jobs[0].result.set_exception(error)
        for job in jobs:
            if job.is_embedded and not job.result.done():
                total = sum(job.vectors, np.zeros((1, self.width), dtype=np.float32))
                job.result.set_result(unit(total))

    def _embed_next_windows(self, jobs: list[_Job]) -> None:
        """Each job gets an equal share of the turn, and at least one window."""
        share = max(1, _WINDOWS_IN_A_TURN // len(jobs))
        owners, windows = [], []
        for job in jobs:
            if job.windows is None:
                job.windows = self._encoder.split(job.text)
            start = len(job.vectors)
            for window in job.windows[start : start + share]:
                owners.append(job)
                windows.append(window)
        for job, vector in zip(owners, self._encoder.embed_windows(windows), strict=True):
            job.vectors.append(vector)


def _take_jobs(queue: deque[_Job]) -> list[_Job]:
    """Take the next turn's jobs from the front of the queue, and drop those whose callers have left."""
    jobs = []
    room = _WINDOWS_IN_A_TURN * _WINDOW_BYTES
    while queue and room > 0:
        job = queue.popleft()
        if not job.result.done():
            jobs.append(job)
            room -= min(job.size + _BYTES_FOR_A_RUN, _WINDOW_BYTES)
    return jobs
