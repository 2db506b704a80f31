"""The seam between whatever asks and whatever answers."""

from typing import Protocol

from oneletter.wire.reply import Card, Inspection, Reply
from oneletter.wire.request import Request


class Decider(Protocol):
    """Every method raises a `OneletterError` where it cannot answer."""

    async def decide(self, request: Request) -> Reply: ...

    async def inspect(self, request: Request) -> Inspection:
        """Token counts and prompts, without running the model."""

    async def describe(self, model: str | None = None) -> Card:
        """What would answer a request that names `model`."""

    async def aclose(self) -> None: ...
