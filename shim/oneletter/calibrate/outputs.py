"""The files that a calibration leaves: the profile, and beside it the reads and the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from oneletter.calibrate.job import Result
from oneletter.calibrate.report import write_report
from oneletter.decide.gates.profile import Profile, load_profile, save_profile
from oneletter.errors import UsageError
from oneletter.files import check_outputs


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

    def write(self, result: Result) -> None:
        save_profile(result.profile, self.profile)
        write_report(result, self.report)


def to_be_replaced(path: Path) -> Profile | None:
    try:
        return load_profile(path) if path.exists() and path.stat().st_size else None
    except UsageError:
        raise UsageError(f"{path} exists and is not a profile that we can read", "give another --out") from None
