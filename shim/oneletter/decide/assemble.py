"""Putting a Decider together from the settings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from oneletter.decide.decider import Decider
from oneletter.decide.gated import Gated
from oneletter.decide.profile import load_profile
from oneletter.decide.readout import Readout
from oneletter.engines.embedded.engine import EmbeddedEngine
from oneletter.engines.vllm.engine import VllmEngine
from oneletter.settings import Settings


async def build_readout(settings: Settings) -> Readout:
    """A vLLM may still be loading when this returns. An embedded model has been downloaded and loaded."""
    engine = VllmEngine(settings.vllm, settings) if settings.vllm else await EmbeddedEngine.load(settings)
    return Readout(engine, settings)


@asynccontextmanager
async def open_decider(settings: Settings) -> AsyncIterator[Decider]:
    profile = load_profile(settings.profile) if settings.profile else None
    decider = Gated(await build_readout(settings), profile)
    try:
        yield decider
    finally:
        await decider.aclose()
