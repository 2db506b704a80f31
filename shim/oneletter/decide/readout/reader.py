"""One request's calls to the model: label reads and thoughts, each checked and counted."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass

from oneletter.decide.admission import Ticket
from oneletter.decide.readout.warming import Warming
from oneletter.engines.engine import Chat, Cost, Model, Prompt, Reading, Thought
from oneletter.errors import EngineError
from oneletter.letters.answers import logsumexp
from oneletter.letters.labels import Label
from oneletter.wire.reply import Usage

_ROUNDING = 0.05  # how far past certainty bfloat16 can push a sum of probabilities, in log space
_LEAST_MASS = 1e-9  # far under what a model that knew nothing would give a letter


@dataclass(frozen=True)
class LabelRead:
    logprobs: list[float]
    mass: float | None


@dataclass
class _Held:
    """A state that the engine has been asked to keep."""

    warming: Warming
    opener: Prompt
    token: int
    lock: asyncio.Lock
    saved: bool = False
    saves: int = 0


class Reader:
    def __init__(self, model: Model, ticket: Ticket) -> None:
        self._model = model
        self._ticket = ticket
        self._reasoned: int | None = None
        self.input_tokens = 0
        self.reads: list[Cost] = []
        self._others: list[Cost] = []
        self._held: _Held | None = None

    async def labels(self, prompt: Prompt | Chat, labels: Sequence[Label]) -> LabelRead:
        """Each label's logprob. Its two spellings are summed where they all fit in one read."""
        info = self._model.info
        tokens = [label.token for label in labels]
        variants = {index: label.variant for index, label in enumerate(labels) if label.variant is not None}
        if not info.exact or len(tokens) + len(variants) > info.max_ids:
            variants = {}
        values = await self._logprobs(prompt, [*tokens, *variants.values()])
        logprobs = values[: len(tokens)]
        for index, value in zip(variants, values[len(tokens) :], strict=True):
            logprobs[index] = logsumexp((logprobs[index], value))
        mass = min(1.0, math.exp(logsumexp(logprobs)))
        if mass < _LEAST_MASS:
            cause = f"the model gave the option letters a probability of {mass:.0e} between them"
            raise EngineError(cause, "check that it is a chat model, served with its own tokenizer")
        return LabelRead(logprobs, mass if info.exact else None)

    async def warm(self, warming: Warming, prompt: Prompt, token: int, reads: int) -> None:
        """Have the engine save the shared tokens of `prompt`, for about this many reads."""
        await self._ticket.hold(len(prompt.shared), reads)
        self._held = _Held(warming, warming.opener(prompt), token, asyncio.Lock())
        async with self._ticket.slot():
            await self._save(self._held)

    async def think(self, prompt: Prompt, max_tokens: int, stop: str) -> Thought:
        self._ticket.let_go()  # a thought is slow, and its prompt starts differently
        thought = await self._model.generate(prompt, max_tokens, stop)
        self._others.append(thought.cost)
        self._reasoned = (self._reasoned or 0) + thought.cost.generated
        return thought

    def usage(self) -> Usage:
        costs = self.reads + self._others
        reported = [cost.cached for cost in costs if cost.cached is not None]
        cached = sum(reported) if reported else None
        return Usage.of(
            self.input_tokens,
            sum(cost.generated for cost in costs),
            x_reads=len(self.reads),
            x_computed_tokens=None if cached is None else sum(cost.prompt for cost in costs) - cached,
            x_cached_tokens=cached,
            x_reasoning_tokens=self._reasoned,
        )

    async def _logprobs(self, prompt: Prompt | Chat, tokens: list[int]) -> list[float]:
        values: list[float] = []
        cap = self._model.info.max_ids
        for start in range(0, len(tokens), cap):  # in turn, so that the second part finds the prompt cached
            reading = await self._read(prompt, tokens[start : start + cap])
            self.reads.append(reading.cost)
            values += reading.logprobs
        if not all(map(math.isfinite, values)) or logsumexp(values) > _ROUNDING:
            raise EngineError("the engine's numbers are not logprobs", "check its --logprobs-mode and its dtype")
        return values

    async def _read(self, prompt: Prompt | Chat, tokens: list[int]) -> Reading:
        held = self._held
        if not held or not isinstance(prompt, Prompt) or prompt.shared != held.opener.whole:
            return await self._model.read(prompt, tokens)
        await self._save(held)
        saves = held.saves
        reading = await self._model.read(prompt, tokens)
        # Other traffic can still push the state out, and then every later question would pay for it in full.
        if saves == held.saves and held.warming.was_evicted(held.opener, reading.cost.cached):
            held.saved = False
        return reading

    async def _save(self, held: _Held) -> None:
        async with held.lock:
            if not held.saved:
                self._others.append((await self._model.read(held.opener, [held.token])).cost)
                held.saved, held.saves = True, held.saves + 1
