"""Putting a profile in front of a Decider."""

from pathlib import Path

from oneletter.decide.decider import Decider
from oneletter.decide.gates.alone import NoModel
from oneletter.decide.gates.following import Following
from oneletter.decide.gates.gated import Gated
from oneletter.decide.gates.profile import Profile, load_profile
from oneletter.decide.gates.watched import Watched
from oneletter.decide.keeper import Keeper
from oneletter.decide.worded import Worded
from oneletter.settings import Settings


class ProfileFile:
    """It is read at once, so that a bad one is found before a model is loaded."""

    def __init__(self, path: Path, *, alone: bool = False) -> None:
        self._path = path
        self._alone = alone
        self.profile = self._load()

    def before(self, inner: Decider | None, settings: Settings | None, keeper: Keeper | None) -> Decider:
        """With no `inner`, the profile answers alone. With a keeper, it follows its file and is watched."""

        def build(behind: Decider, profile: Profile) -> Decider:
            return Gated(Worded(NoModel(profile) if inner is None else behind, profile.fingerprint), profile, settings)

        behind = inner or NoModel(self.profile)
        if keeper is None:
            # A job keeps to a suspension that a server has left beside the file.
            return Watched(build(behind, self.profile), self.profile, self._path, raises_alarms=False)
        keeper.profiles.append(Following(behind, self._path, self.profile, self._load, build))
        return keeper.profiles[-1]

    def _load(self) -> Profile:
        profile = load_profile(self._path)
        return profile.model_copy(update={"temperatures": {}}) if self._alone else profile  # they correct a model
