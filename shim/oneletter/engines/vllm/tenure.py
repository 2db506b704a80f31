"""Everything that a vLLM lets us see of which model it runs."""

import asyncio
from collections.abc import Mapping

from oneletter.engines.vllm.replies import Completion, ServedModel, ServedModels, Tokenized, parse
from oneletter.errors import Unconfirmed
from oneletter.http import Http

Headers = Mapping[str, str] | None

LOOK_TIMEOUT_S = 10
_TRIES = 8  # to meet one replica again behind a router that ignores affinity
_MOST_STAMPS = 1000
# Older vLLMs take a recurrent model's prompt of 1 token, or of 1 and a draft, for a decode step, and can give NaN.
SHORT_PROMPT = [1] * 24


class Tenure:
    """One model's time behind an address: its name, its source and its tokenizer stay as they are."""

    def __init__(self, http: Http, listed: ServedModel, timeout_s: float) -> None:
        self.listed = listed
        self._http = http
        self._timeout_s = timeout_s
        self._sample: tuple[str, list[int]] | None = None
        self._stamps: set[str | None] = {None}
        self._vetting = asyncio.Lock()

    def note_tokens(self, text: str, tokens: list[int]) -> None:
        """The first text to be tokenised is the chat frame around our own words. It is kept, to be tokenised again."""
        self._sample = self._sample or (text, tokens)

    async def continues(self, listed: ServedModel, headers: Headers = None) -> bool:
        if (listed.id, listed.root) != (self.listed.id, self.listed.root):
            return False
        if self._sample is None:
            return True
        text, tokens = self._sample
        body = {"model": listed.id, "prompt": text, "add_special_tokens": False}
        response = await self._http.post("/tokenize", body, headers=headers, timeout_s=self._timeout_s)
        return response.status != 404 and parse(Tokenized, response).tokens == tokens

    async def vouch(self, stamp: str | None, headers: Headers) -> None:
        """Raises unless the replica whose replies bear this `system_fingerprint` runs our model.

        A look reaches one replica, and a read may have gone to another. Replicas of one model can bear different
        stamps, so a new one is no proof of a change: its replica is looked at, once, by the read's own route.
        """
        if stamp in self._stamps:
            return
        async with self._vetting:
            for _ in range(_TRIES):
                if stamp in self._stamps:
                    return
                if not await self._replica_agrees(headers):
                    break
                if await self._stamp(headers) == stamp:
                    if len(self._stamps) > _MOST_STAMPS:
                        self._stamps = {None}
                    self._stamps.add(stamp)
                    return
        raise Unconfirmed("a replica that serves another model answered")

    async def _replica_agrees(self, headers: Headers) -> bool:
        response = await self._http.get("/v1/models", headers=headers, timeout_s=self._timeout_s)
        listed = [each for each in parse(ServedModels, response).data if each.id == self.listed.id]
        return bool(listed) and await self.continues(listed[0], headers)

    async def _stamp(self, headers: Headers) -> str | None:
        body = {"model": self.listed.id, "prompt": SHORT_PROMPT, "max_tokens": 1}
        return parse(Completion, await self._http.post("/v1/completions", body, headers=headers)).system_fingerprint
