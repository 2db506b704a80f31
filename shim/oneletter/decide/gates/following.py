"""A server's profile, which follows its file. A request ends under the profile that it began with."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from oneletter.decide.decider import Decider, Wrapping
from oneletter.decide.gates.profile import Profile
from oneletter.decide.gates.watched import Watched
from oneletter.errors import OneletterError, ProfileMismatch
from oneletter.wire.reply import Card, Inspection, Reply, Traits
from oneletter.wire.request import Request

log = logging.getLogger("oneletter")

Build = Callable[[Decider, Profile], Decider]


class _Borrowed(Wrapping):
    async def decide(self, request: Request) -> Reply:
        return await self._inner.decide(request)

    async def aclose(self) -> None:
        """The model outlives each profile."""


class Following(Wrapping):
    def __init__(self, inner: Decider, path: Path, profile: Profile, load: Callable[[], Profile], build: Build) -> None:
        super().__init__(inner)
        self._path = path
        self._load = load
        self._build = build
        self._stamp: object = None  # the file may have changed while the model loaded
        self.hash = profile.hash
        self._problem: str | None = None
        self._refused_for: tuple[str, Traits] | None = None
        self._busy: Counter[Watched] = Counter()
        self._retired: list[Watched] = []
        self.current = self._open(profile)

    async def decide(self, request: Request) -> Reply:
        current = self.current
        self._busy[current] += 1
        try:
            return await current.decide(request)
        finally:
            self._busy[current] -= 1

    async def inspect(self, request: Request) -> Inspection:
        return await self.current.inspect(request)

    async def describe(self, model: str | None = None) -> Card:
        return (await self.current.describe(model)).model_copy(update={"profile_problem": self._problem})

    async def aclose(self) -> None:
        for each in (*self._retired, self.current, self._inner):
            await each.aclose()

    async def refresh(self) -> None:
        self.current.refresh()
        for old in [each for each in self._retired if not self._busy[each]]:
            self._retired.remove(old)
            del self._busy[old]
            await old.aclose()
        stamp = _stamp(self._path)
        # A profile may be put in place before the engine is restarted with its model.
        if stamp == self._stamp and (not self._problem or await self._model() == self._refused_for):
            return
        try:
            settled = await self._take_up()
        except OneletterError as error:
            settled, self._refused_for = True, await self._model()
            self._problem = f"the earlier profile stays, since its file cannot be used: {error.message}"
            log.warning("%s", self._problem)
        if settled:
            self._stamp = stamp

    async def _take_up(self) -> bool:
        """False while the engine is away, and cannot say whether the new profile is its own."""
        profile = await asyncio.to_thread(self._load)
        if profile.hash != self.hash:
            fresh = await asyncio.to_thread(self._open, profile)  # it may load an encoder
            try:
                await fresh.describe()
            except OneletterError as error:
                await fresh.aclose()
                if isinstance(error, ProfileMismatch):
                    raise
                return False
            self._retired.append(self.current)
            self.current, self.hash = fresh, profile.hash
            log.info("took up the profile %s from %s", profile.hash, self._path)
        self._problem = None
        return True

    async def _model(self) -> tuple[str, Traits] | None:
        """All that a profile is bound to."""
        try:
            card = await self._inner.describe()
        except OneletterError:
            return None
        return card.fingerprint, card.traits

    def _open(self, profile: Profile) -> Watched:
        return Watched(self._build(_Borrowed(self._inner), profile), profile, self._path)


def _stamp(path: Path) -> object:
    try:
        found = path.stat()
    except OSError as error:
        return error.errno
    return found.st_ino, found.st_mtime_ns, found.st_size
