"""The encoder, for callers on an event loop: it runs in a thread, on all the states that came while it was busy."""

import asyncio
from collections import deque
from collections.abc import Sequence

import numpy as np

from oneletter.decide.gates.encoder import MAX_CHARACTERS, Encoder, Vectors, plain_text
from oneletter.errors import Overloaded
from oneletter.progress import Progress
from oneletter.wire.request import Priority, Text

_CHARACTERS_AT_ONCE = 4000  # about a quarter of a second's work, which is what an urgent state may wait
_STATES_AT_ONCE = 64
_STATES_IN_A_JOB = 256

_Turn = tuple[str, asyncio.Future[Vectors]]


class Embedder:
    def __init__(self, encoder: Encoder, max_queue: int = 4096) -> None:
        self._encoder = encoder
        self._max_queue = max_queue
        self._waiting: dict[Priority, deque[_Turn]] = {"normal": deque(), "bulk": deque()}
        self._worker: asyncio.Task[None] | None = None

    async def embed(self, state: Text, priority: Priority = "normal") -> Vectors:
        """One row."""
        text, queue = plain_text(state), self._waiting[priority]
        if len(text) > MAX_CHARACTERS:
            return np.zeros((1, self._encoder.width), dtype=np.float32)
        if len(queue) > self._max_queue:
            raise Overloaded("too many states are waiting for the encoder", "send fewer at once", retry_after="1")
        future: asyncio.Future[Vectors] = asyncio.get_running_loop().create_future()
        queue.append((text, future))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await future

    async def aclose(self) -> None:
        if self._worker:
            await self._worker

    async def _work(self) -> None:
        while turns := self._next():
            try:
                vectors = await asyncio.to_thread(self._encoder.embed, [text for text, _ in turns])
            except Exception as error:
                for _, future in turns:
                    if not future.done():
                        future.set_exception(error)
                continue
            for row, (_, future) in enumerate(turns):
                if not future.done():
                    future.set_result(vectors[row : row + 1])

    def _next(self) -> list[_Turn]:
        turns: list[_Turn] = []
        room = _CHARACTERS_AT_ONCE
        for queue in self._waiting.values():
            while queue and room > 0 and len(turns) < _STATES_AT_ONCE:
                text, future = queue.popleft()
                if not future.done():  # its caller has left
                    turns.append((text, future))
                    room -= len(text)
            if turns:
                break
        return turns


async def embed_all(encoder: Encoder, states: Sequence[Text], progress: Progress) -> Vectors:
    """For a job. It goes a part at a time, so that Ctrl-C need not wait for the whole."""
    parts = [np.zeros((0, encoder.width), dtype=np.float32)]
    with progress.counting("Embedding", len(states)) as advance:
        for start in range(0, len(states), _STATES_IN_A_JOB):
            parts.append(await asyncio.to_thread(encoder.embed, states[start : start + _STATES_IN_A_JOB]))
            advance(len(parts[-1]))
    return np.concatenate(parts)
