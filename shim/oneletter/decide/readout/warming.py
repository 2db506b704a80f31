"""Paying for a shared state once, on engines that would not do so by themselves.

A dense model's reads share cache blocks even when they start together. A hybrid model (attention with recurrent
layers) shares nothing between such reads, and saves its state only near the end of a prompt, at a multiple of some
step. There the shared tokens have to go first, alone, and that pays only if they are longer than the step.
"""

import random
from collections.abc import Sequence
from typing import Literal

from oneletter.concurrency import Shared
from oneletter.engines.engine import Cost, Model, Prompt, Tokens

_WORTH_A_PASS = 128  # fewer shared tokens cost less than the extra forward pass
_BLIND_MINIMUM = 1024  # for an engine that reports no cache hits
_RETRY_GROWTH = 1.25
_PROBE_SHARED, _PROBE_OWN = 130, 70  # past a 128-token block, and then past the next 64-token step


class Warming:
    def __init__(self, model: Model, mode: Literal["auto", "always", "never"], filler: Sequence[int]) -> None:
        """`filler` is any ordinary tokens, to build a probe from."""
        self._model = model
        self._mode = "never" if model.info.engine == "embedded" else mode
        self._filler = filler
        self._probe = Shared(self._classify)
        self._kind: Literal["dense", "hybrid", "silent"] | None = None
        self._shortest_hit = model.info.context
        self._longest_miss = 0

    async def pays(self, shared: int) -> bool:
        """Whether to send `shared` tokens ahead of the two or more reads that start with them."""
        if self._mode != "auto" or shared < _WORTH_A_PASS:
            return self._mode == "always"
        if self._kind is None:
            await self._probe()
        if self._kind == "dense" or (self._kind == "silent" and shared < _BLIND_MINIMUM):
            return False
        return shared >= self._shortest_hit or shared > self._longest_miss * _RETRY_GROWTH

    def learn(self, shared: int, reads: Sequence[Cost]) -> None:
        """Narrow down the step from what the reads found cached after a warm-up."""
        reported = [read.cached for read in reads if read.cached is not None]
        if hits := [cached for cached in reported if cached]:
            self._shortest_hit = min(self._shortest_hit, *hits)
        elif reported:
            self._longest_miss = max(self._longest_miss, shared)

    async def _classify(self) -> None:
        """Two fresh prompts that part ways early: only a dense model reuses their common start."""
        start = self._noise(_PROBE_SHARED)
        for _ in range(2):
            reading = await self._model.read(Prompt(start, self._noise(_PROBE_OWN)), self._filler[:1])
        cached = reading.cost.cached
        self._kind = "silent" if cached is None else "dense" if cached else "hybrid"

    def _noise(self, length: int) -> Tokens:
        return tuple(random.choices(self._filler, k=length))
