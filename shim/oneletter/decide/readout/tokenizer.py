"""Tokenising text as text: whatever it spells, no control token comes out."""

import asyncio
from collections import OrderedDict
from functools import partial

from oneletter.concurrency import Shared
from oneletter.engines.engine import Model, Tokens
from oneletter.errors import ContextOverflow
from oneletter.letters.control import break_up, is_control

_CALLS_AT_ONCE = 32
_LONG_CALLS_AT_ONCE, _LONG_CHARACTERS = (
    2,
    20_000,
)  # long texts queue apart, so that a short one never waits for them all
_REMEMBERED_CHARACTERS = 2_000_000
_ENTRY_OVERHEAD = 500  # in characters, so that a stream of tiny questions is bounded too
_SAMPLE_CHARACTERS = 200_000
_CUT_SLACK = 64  # cutting a text can add a few tokens at the cut


class PlainTokenizer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._long_calls = asyncio.Semaphore(_LONG_CALLS_AT_ONCE)
        self._ordinary: set[int] = set()
        self._spelled_out: dict[int, Tokens] = {}
        self._recurring: OrderedDict[str, Tokens | Shared[Tokens]] = OrderedDict()
        self._remembered = 0

    async def encode(self, text: str) -> Tokens:
        if not text:
            return ()
        await self._refuse_hopeless(text)
        ids, spellings = await self._tokenize(text)
        control = self._control_tokens(text, ids, spellings)
        if not control:
            return tuple(ids)
        for token, spelling in control.items():
            if token not in self._spelled_out:
                self._spelled_out[token] = await self.encode(spelling[0]) + await self.encode(spelling[1:])
        return tuple(plain for token in ids for plain in (self._spelled_out[token] if token in control else (token,)))

    async def encode_recurring(self, text: str) -> Tokens:
        """For questions, which callers send again and again. States are never kept."""
        if text not in self._recurring:
            self._recurring[text] = Shared(partial(self.encode, text))
            self._remembered += len(text) + _ENTRY_OVERHEAD
        self._recurring.move_to_end(text)
        known = self._recurring[text]
        while self._remembered > _REMEMBERED_CHARACTERS:
            self._remembered -= len(self._recurring.popitem(last=False)[0]) + _ENTRY_OVERHEAD
        if isinstance(known, tuple):
            return known
        tokens = await known()
        if text in self._recurring:
            self._recurring[text] = tokens
        return tokens

    async def defuse(self, text: str) -> str:
        """The text with its control tokens broken up, for an engine that has to be given text."""
        await self._refuse_hopeless(text)
        while control := self._control_tokens(text, *await self._tokenize(text)):
            text = break_up(text, set(control.values()))
        return text

    async def _tokenize(self, text: str) -> tuple[list[int], list[str]]:
        async with self._long_calls if len(text) > _LONG_CHARACTERS else self._calls:
            return await self._model.tokenize(text)

    def _control_tokens(self, text: str, ids: list[int], spellings: list[str]) -> dict[int, str]:
        if self._ordinary.issuperset(ids):
            return {}
        seen = dict(zip(ids, spellings, strict=True))
        suspects = {token: spelling for token, spelling in seen.items() if is_control(spelling)}
        self._ordinary.update(seen.keys() - suspects.keys())
        # Byte tokens such as <0x0A> look the same, but the text does not spell them.
        return {token: spelling for token, spelling in suspects.items() if spelling in text}

    async def _refuse_hopeless(self, text: str) -> None:
        """Tokenising megabytes takes many seconds, and their start is enough to show that they cannot fit."""
        context = self._model.info.context
        size = max(_SAMPLE_CHARACTERS, 6 * context)
        while size < len(text):
            count = len((await self._tokenize(text[:size]))[0]) - _CUT_SLACK
            if count >= context:
                raise ContextOverflow(("state",), count, context - 1, exact=False)
            size *= 4
