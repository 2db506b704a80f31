"""Putting a Decider together from the settings."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from pydantic import SecretStr

from oneletter.decide.backends import Backend, load_backends
from oneletter.decide.decider import Decider
from oneletter.decide.gates.gated import Gated
from oneletter.decide.gates.profile import load_profile
from oneletter.decide.readout.readout import Readout
from oneletter.decide.relays.clef import Clef
from oneletter.decide.relays.jev import Jev
from oneletter.decide.relays.peer import Peer
from oneletter.decide.relays.relay import Relay
from oneletter.decide.relays.systemone import SystemOne
from oneletter.decide.router import Named, Router
from oneletter.engines.embedded.engine import EmbeddedEngine
from oneletter.engines.vllm.engine import VllmEngine
from oneletter.errors import OneletterError, ProfileMismatch, UsageError
from oneletter.settings import Settings

_PEERS: dict[str, Callable[[Backend, Settings], Peer]] = {"systemone": SystemOne, "clef": Clef, "decide": Jev}


async def build_readout(settings: Settings) -> Readout:
    """A vLLM may still be loading when this returns. An embedded model has been downloaded and loaded."""
    engine = VllmEngine(settings.vllm, settings) if settings.vllm else await EmbeddedEngine.load(settings)
    return Readout(engine, settings)


@asynccontextmanager
async def open_decider(settings: Settings) -> AsyncIterator[Decider]:
    if settings.backends is None:
        profile = load_profile(settings.profile) if settings.profile else None
        async with aclosing(Gated(await build_readout(settings), profile)) as decider:
            yield decider
        return
    router, profiled = await _route(settings, settings.backends)
    async with aclosing(router):
        for name in profiled:
            try:
                await router.describe(name)
            except OneletterError as error:  # a back end that is down may yet come up, and is checked then
                if isinstance(error, ProfileMismatch):
                    raise
        yield router


async def _route(settings: Settings, path: Path) -> tuple[Router, list[str]]:
    """The router, and the names of its models that have a profile. Each model has gates of its own."""
    backends = load_backends(path)
    if settings.vllm and settings.model in backends:
        raise UsageError(f"{settings.model} names both the model of --vllm and one in {path}", "drop or rename one")
    if not settings.vllm and settings.model not in (None, *backends):
        raise UsageError(f"{path} has no model {settings.model}; --model may be {', '.join(backends)}")
    default = None if settings.vllm else settings.model or next(iter(backends))
    profiles = {name: load_profile(backend.profile) for name, backend in backends.items() if backend.profile}
    given = load_profile(settings.profile) if settings.profile else None
    if given and (owner := given.model if given.model in backends else default):
        if owner in profiles:
            raise UsageError(f"{owner} has a profile in {path} and another from --profile", "keep one")
        profiles[owner], given = given, None
    named = {name: Gated(Named(name, _open(each, settings)), profiles.get(name)) for name, each in backends.items()}
    return Router(named[default] if default else Gated(await build_readout(settings), given), named), list(profiles)


def _open(backend: Backend, settings: Settings) -> Decider:
    if backend.kind != "readout":
        return Relay(_PEERS[backend.kind](backend, settings), settings)
    key = backend.key()  # never SHIM_VLLM_API_KEY, which belongs to another server
    own = settings.model_copy(update={"model": backend.model, "vllm_api_key": SecretStr(key) if key else None})
    return Readout(VllmEngine(backend.url, own), own)
