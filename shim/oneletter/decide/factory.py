"""Opening a Decider: a running server, or one that is put together here from the settings.

The policy and the relays are imported only where they are used, so that plain serving loads neither, and no NumPy.
"""

import asyncio
import errno
import logging
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from oneletter.decide.protocol import Decider, Wrapping
from oneletter.decide.remote import Remote
from oneletter.decide.router import NamedBackend, Router
from oneletter.engines import registry
from oneletter.engines.base import DecisionModel, DecisionServer, Engine
from oneletter.engines.registry import keep_number_format
from oneletter.errors import Message, OneletterError, ProfileMismatch, UsageError, printable
from oneletter.readout.decider import Readout
from oneletter.schemas.backends import Backend, load_backends
from oneletter.schemas.reply import (
    Alarm,
    ClearAlarmsRequest,
    Inspection,
    KnownRowsRequest,
    ModelStatus,
    RaiseAlarmsRequest,
    Reply,
)
from oneletter.schemas.request import Request
from oneletter.settings import Settings

if TYPE_CHECKING:
    from oneletter.policy.decider import PolicyDecider
    from oneletter.policy.profile import Profile
    from oneletter.policy.reload import ProfileFiles, ProfileReloader

log = logging.getLogger("oneletter")

DEFAULT_ENDPOINT = "http://127.0.0.1:8009"
TIMEOUT_S = 600
_WATCH_EVERY_S = 1.0


@dataclass(frozen=True)
class Server:
    """A running oneletter server."""

    url: str = DEFAULT_ENDPOINT
    key: str | None = field(default=None, repr=False)
    timeout_s: float = TIMEOUT_S
    profile: tuple[Path, ...] = ()
    """Profiles to follow in this process, on that server's plain reads."""


Target = Server | Settings
"""What answers. With settings, this process does the deciding."""

Loaded = Mapping[Path, "Profile"]
"""Profiles that have been read already, perhaps on another machine. Each takes the place of its file."""


class ProfileWatcher:
    """A server's view of the profiles of all its models. `open_decider` fills it.

    A job never runs it, since its profiles must not change under it. It has one only to record what an audit found,
    with `raises_alarms=False`, so that its traffic raises no alarm.
    """

    def __init__(self, *, raises_alarms: bool = True) -> None:
        self.raises_alarms = raises_alarms
        self.reloaders: list[ProfileReloader] = []

    @property
    def alarms(self) -> list[Alarm]:
        return [alarm for reloader in self.reloaders for alarm in reloader.decider.monitor.alarms]

    # These three are also methods of `Remote`, so that an audit treats files and a server alike.

    async def clear_alarms(self, request: ClearAlarmsRequest) -> list[Alarm]:
        """End alarms, and return them."""
        deciders = self._deciders(request.profile)
        return [alarm for decider in deciders for alarm in decider.monitor.clear(request.audited)]

    async def raise_alarms(self, request: RaiseAlarmsRequest) -> list[Alarm]:
        """Suspend the certificates that failed an audit, and return their alarms."""
        deciders = self._deciders(request.profile)
        return [alarm for decider in deciders for alarm in decider.monitor.suspend(request.broken)]

    async def known_rows(self, request: KnownRowsRequest) -> list[str] | None:
        """Those of the rows that the question was calibrated on. None if its profile cannot tell."""
        for decider in self._deciders(request.profile):
            policy = decider.policies.get(request.question)
            if policy and policy.labelled_rows:
                return [row for row in request.rows if policy.labelled_rows.has_key(row)]
        return None

    def _deciders(self, profile: str | None) -> list["PolicyDecider"]:
        """Those whose profiles have this hash, or else all."""
        return [reloader.decider for reloader in self.reloaders if profile in (None, reloader.decider.profile_hash)]

    async def run(self) -> None:
        """Take up replaced profiles, and other workers' alarms, until cancelled."""
        while self.reloaders:
            await asyncio.sleep(_WATCH_EVERY_S)
            for reloader in self.reloaders:
                try:
                    await reloader.refresh()
                except Exception as bug:  # its message could quote users' text
                    log.error("a bug in oneletter while looking at a profile: %s", type(bug).__name__)


@asynccontextmanager
async def open_decider(
    target: Target, watcher: ProfileWatcher | None = None, loaded: Loaded | None = None
) -> AsyncIterator[Decider]:
    """A remote engine may still be loading when this yields. An embedded model has been downloaded and loaded."""
    loaded = loaded or {}
    if isinstance(target, Server):
        decider = await _open_remote(target, watcher, loaded)
    elif target.no_model:
        decider = _open_without_model(target, watcher, loaded)
    elif target.backends:
        decider = await _open_router(target, target.backends, watcher, loaded)
    else:
        decider = await _open_engine(target, watcher, loaded)
    async with aclosing(decider):
        yield decider


def job_settings(settings: Settings) -> Settings:
    """Return the settings with the defaults of a process that is no server."""
    defaults = {
        "bulk_reads": settings.max_reads,  # there are no other callers to keep room for
        "tokenizer": "none",  # loading one takes seconds, to save milliseconds on each request
    }
    unset = {name: value for name, value in defaults.items() if name not in settings.model_fields_set}
    return settings.model_copy(update=unset)


async def find_running_server(target: Target) -> str | None:
    """Return the address that a server seems to hold on this machine, if `target` would load a model beside it.

    The user did not name that address, so nothing connects to it. We only see whether its port is taken.
    """
    if isinstance(target, Server) or target.engine_url or target.backends or target.no_model:
        return None
    try:
        socket.create_server(("127.0.0.1", target.port)).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return f"http://127.0.0.1:{target.port}"
    return None


class WithoutProfile(Wrapping):
    """A model that follows no profile. A request passes straight through, unless it has thresholds of its own."""

    async def decide(self, request: Request) -> Reply:
        thresholds = request.x_options.gates
        if thresholds is None:
            return await self._inner.decide(request)
        from oneletter.policy.gate import gate_by_thresholds

        reply = await self._inner.decide(request.with_options(gates=None))  # so that a relay never has to know them
        return gate_by_thresholds(reply, thresholds)


async def _open_engine(settings: Settings, watcher: ProfileWatcher | None, loaded: Loaded) -> Decider:
    files = _read_profiles(settings.profile, loaded)
    if files and not files.primary.stands_alone:
        settings = keep_number_format(settings, files.primary.identity.dtype)
    return _put_in_front(await open_engine_decider(settings), files, settings, watcher)


async def _open_remote(server: Server, watcher: ProfileWatcher | None, loaded: Loaded) -> Decider:
    files = _read_profiles(server.profile, loaded)
    remote = Remote(server.url, key=server.key, timeout_s=server.timeout_s)
    if files is None:
        return remote
    async with aclosing(remote):  # it reconnects when it is next asked
        status = await remote.describe(files.primary.model)
    if "profile" in status.settings:
        raise UsageError(f"{server.url} follows a profile of its own", Message("leave out {profile}"))
    return _follow_profiles(remote, files, settings=None, watcher=watcher)


def _open_without_model(settings: Settings, watcher: ProfileWatcher | None, loaded: Loaded) -> Decider:
    if settings.engine_url or settings.backends:
        raise UsageError(Message("{no_model} excludes {vllm}, {llama} and {backends}"), "keep one")
    files = _read_profiles(settings.profile, loaded, no_model=True)
    if files is None:
        raise UsageError(Message("{no_model} needs a {profile}"), Message("calibrate with {steps} encoder to make one"))
    return _follow_profiles(None, files, settings, watcher)


async def _open_router(settings: Settings, path: Path, watcher: ProfileWatcher | None, loaded: Loaded) -> Decider:
    """Each model has profiles of its own. The engine's model, if there is one, goes by the name None here."""
    backends = load_backends(path)
    default_name = _default_backend(settings, backends, path)
    paths: dict[str | None, list[Path]] = {name: list(backend.profile) for name, backend in backends.items()}
    for profile_path in settings.profile:
        paths.setdefault(_backend_of(profile_path, backends, loaded) or default_name, []).append(profile_path)
    files = {name: _read_profiles(own_paths, loaded) for name, own_paths in paths.items()}

    named = {}
    for name, backend in backends.items():
        model = NamedBackend(name, open_backend(backend, settings))
        named[name] = _put_in_front(model, files[name], settings, watcher)
    if default_name:
        default = named[default_name]
    else:
        default = _put_in_front(await open_engine_decider(settings), files.get(None), settings, watcher)
    router = Router(default, named)

    try:
        await _check_profiles([named[name] for name in backends if files[name]])
    except BaseException:
        await router.aclose()
        raise
    return router


def _default_backend(settings: Settings, backends: Mapping[str, Backend], path: Path) -> str | None:
    """Return the back end that answers a request which names no model. None if the engine's model does."""
    if settings.engine_url:
        if settings.model in backends:
            raise UsageError(f"{settings.model} names both the engine's model and one in {path}", "drop or rename one")
        return None
    if settings.model is None:
        return next(iter(backends))
    if settings.model not in backends:
        fix = Message("{model} may be {names}", names=", ".join(backends))
        raise UsageError(f"{path} has no model {settings.model}", fix)
    return settings.model


def _backend_of(profile_path: Path, backends: Mapping[str, Backend], loaded: Loaded) -> str | None:
    """Return the back end that a profile was made for, if it is one of these."""
    from oneletter.policy.profile import load_profile

    profile = loaded.get(profile_path) or load_profile(profile_path)
    return profile.model if profile.model in backends else None


async def _check_profiles(deciders: Sequence[Decider]) -> None:
    for decider in deciders:
        try:
            await decider.describe()
        except ProfileMismatch:
            raise
        except OneletterError:
            continue  # a back end that is down may yet come up, and is checked then


def _read_profiles(paths: Sequence[Path], loaded: Loaded, *, no_model: bool = False) -> "ProfileFiles | None":
    if not paths:
        return None
    from oneletter.policy.reload import ProfileFiles

    return ProfileFiles(paths, no_model=no_model, loaded=loaded)


def _put_in_front(
    model: Decider, files: "ProfileFiles | None", settings: Settings, watcher: ProfileWatcher | None
) -> Decider:
    if files is None:
        return WithoutProfile(model)
    return _follow_profiles(model, files, settings, watcher)


def _follow_profiles(
    model: Decider | None, files: "ProfileFiles", settings: Settings | None, watcher: ProfileWatcher | None
) -> Decider:
    from oneletter.policy.decider import PolicyDecider
    from oneletter.policy.drift import DriftMonitor
    from oneletter.policy.reload import ProfileReloader

    monitor = DriftMonitor(files.profiles, raises_alarms=watcher is not None and watcher.raises_alarms)
    decider = PolicyDecider(model, list(files.profiles.values()), settings, monitor)
    if watcher:
        watcher.reloaders.append(ProfileReloader(decider, files))
    return decider


# The Decider for one model: the readout on an engine, or a relay to a server that decides by itself.


async def open_engine_decider(settings: Settings) -> Decider:
    """Return the Decider for the engine that the settings name."""
    return decider_for(await registry.open_engine(settings), settings)


def open_backend(backend: Backend, settings: Settings) -> Decider:
    """Return the Decider for an entry of the back ends file."""
    if backend.kind in registry.SERVERS:
        return decider_for(registry.connect_backend(backend, settings), settings)
    from oneletter.relays import open_relay

    return open_relay(backend, settings)


def decider_for(engine: Engine, settings: Settings) -> Decider:
    """Return the Decider for an engine. Closing it closes the engine."""
    if isinstance(engine, DecisionServer):
        return ReadoutOrRelay(engine, settings)
    return Readout(engine, settings)


class ReadoutOrRelay:
    """Reads letters while a server has a language model, and relays to it while it has a decision model.

    The choice is made for each request, since the server may restart with the other kind.
    """

    def __init__(self, engine: DecisionServer, settings: Settings) -> None:
        self._engine = engine
        self._settings = settings
        self._readout = Readout(engine, settings)
        self._relay: Decider | None = None
        self._logged_model: DecisionModel | None = None

    async def decide(self, request: Request) -> Reply:
        decider = await self._choose()
        return await decider.decide(request)

    async def inspect(self, request: Request) -> Inspection:
        decider = await self._choose()
        return await decider.inspect(request)

    async def describe(self, model: str | None = None) -> ModelStatus:
        decider = await self._choose()
        return await decider.describe(model)

    async def aclose(self) -> None:
        async with aclosing(self._readout):
            if self._relay:
                await self._relay.aclose()

    async def _choose(self) -> Decider:
        model = await self._engine.decision_model()
        if model is None:
            return self._readout
        if model != self._logged_model:
            self._logged_model = model
            log.warning("%s is a trained decision model: relaying to its own /v1/systemone", printable(model.name))
        if self._relay is None:
            from oneletter.relays import open_engine_relay

            self._relay = open_engine_relay(self._engine, self._settings)
        return self._relay
