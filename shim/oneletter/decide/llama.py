"""The Decider for a llama-server: letters from a chat model, and its own route for a trained decision model."""

import logging
from contextlib import aclosing

from oneletter.decide.decider import Decider
from oneletter.decide.readout.readout import Readout
from oneletter.decide.readout.truncating import Truncating
from oneletter.engines.llama.engine import LlamaEngine
from oneletter.engines.llama.serving import Serving
from oneletter.errors import printable
from oneletter.settings import Settings
from oneletter.wire.reply import Card, Inspection, Reply
from oneletter.wire.request import Request

_log = logging.getLogger("oneletter")


class OnLlama:
    """The choice is made for each request, since the server may come back with the other kind."""

    def __init__(self, url: str, settings: Settings) -> None:
        self.engine = LlamaEngine(url, settings)
        self._settings = settings
        self._readout = Truncating(Readout(self.engine, settings))
        self._relay: Decider | None = None
        self._announced: Serving | None = None

    async def decide(self, request: Request) -> Reply:
        return await (await self._pick()).decide(request)

    async def inspect(self, request: Request) -> Inspection:
        return await (await self._pick()).inspect(request)

    async def describe(self, model: str | None = None) -> Card:
        return await (await self._pick()).describe(model)

    async def aclose(self) -> None:
        async with aclosing(self._readout):
            if self._relay:
                await self._relay.aclose()

    async def _pick(self) -> Decider:
        serving = await self.engine.lookout.current()
        if not serving.trained_to_decide:
            return self._readout
        if self._announced is not serving:
            self._announced = serving
            _log.warning("%s is a trained decision model: relaying to its own /v1/systemone", printable(serving.name))
        if self._relay is None:  # plain serving loads no relay
            from oneletter.decide.relays.llama import LlamaRoute
            from oneletter.decide.relays.relay import Relay

            self._relay = Relay(LlamaRoute(self.engine, self._settings), self._settings)
        return self._relay
