"""The files that a calibration leaves: the profile, and beside it the reads and the report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from oneletter.calibrate.job import Result
from oneletter.calibrate.keeping import with_earlier
from oneletter.calibrate.report import write_report
from oneletter.decide.gates.profile import Profile, load_profile, save_profile
from oneletter.errors import UsageError
from oneletter.files import check_outputs
from oneletter.progress import Progress
from oneletter.tables.edits import copy_beside
from oneletter.tables.table import listed


@dataclass(frozen=True)
class Outputs:
    profile: Path
    reads: Path
    report: Path
    earlier: Profile | None

    @classmethod
    def checked(cls, profile: Path, reads: Path | None, report: Path | None, inputs: Sequence[Path]) -> Self:
        """Refuse, before any model time is spent, a path that cannot be written or that would cost the user a file."""
        if report and report.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot replace a run with a page
            raise UsageError("--report must name a file that ends in .html")
        reads = reads or profile.parent / f"{(inputs[0] if inputs else profile).stem}.reads.jsonl"
        report = report or profile.parent / f"{profile.stem}.html"
        check_outputs([profile, reads, report], inputs)
        return cls(profile, reads, report, to_be_replaced(profile))

    def write(self, result: Result, progress: Progress) -> Result:
        """Gives the result with the profile as it was written."""
        result = replace(result, profile=update_profile(result.profile, self.profile, progress))
        write_report(result, self.report)
        return result

    def advice(self, result: Result) -> str:
        serve = f"oneletter serve --profile {self.profile}{' --no-model' if result.profile.stands_alone else ''}"
        return f"Wrote {self.profile} and {self.report}. Serve it with: {serve}"


def update_profile(profile: Profile, path: Path, progress: Progress) -> Profile:
    """Write it, with the other questions and the temperatures that the file has by now."""
    earlier = to_be_replaced(path)
    profile, kept, lost = with_earlier(profile, earlier)
    if earlier and earlier.temperatures and not profile.temperatures:
        if earlier.suits(profile.fingerprint, profile.traits):
            profile = profile.model_copy(update={"temperatures": earlier.temperatures})
        else:
            progress.say(f"The temperatures of {path} were fitted to another model or prompt, and are left out.")
    if kept:
        progress.say(f"Keeping the other questions of {path} as they were: {listed([each.id for each in kept])}.")
    if lost:
        progress.say(
            f"Calibrate these again, since they were made with another model or encoder, or as a set: "
            f"{listed([each.id for each in lost])}. The earlier profile is kept as {copy_beside(path)}."
        )
    save_profile(profile, path)
    return profile


def to_be_replaced(path: Path) -> Profile | None:
    try:
        return load_profile(path) if path.exists() and path.stat().st_size else None
    except UsageError:
        raise UsageError(f"{path} exists and is not a profile that we can read", "give another --out") from None
