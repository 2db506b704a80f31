"""The files that a calibration writes, and what it keeps of an earlier profile."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from oneletter.calibrate.page import is_our_report, write_report
from oneletter.calibrate.results import Result
from oneletter.errors import Message, UsageError
from oneletter.files import check_outputs, replacing
from oneletter.policy.drift import DriftMonitor, alarm_path
from oneletter.policy.profile import Profile, QuestionPolicy, load_profile, save_profile
from oneletter.tables.table import listed
from oneletter.tables.write import copy_beside


@dataclass(frozen=True)
class Saved:
    """What a profile's file holds after a calibration, and what the user must be told about it."""

    path: Path
    profile: Profile
    written: bool = True
    backup: Path | None = None
    """Where the earlier file is kept, if anything in it was replaced or dropped."""
    kept_certificates: frozenset[str] = frozenset()
    """The digests of the calibrated questions whose earlier certificate stays in place of the new result."""
    notes: list[str] = field(default_factory=list)

    def annotate(self, result: Result) -> Result:
        """The result with the file's profile, and with a note wherever an earlier certificate stays."""
        note = f"The earlier certificate stays in {self.path}, suspended if it was. This result does not replace it."
        questions = []
        for question in result.questions:
            if question.policy.digest in self.kept_certificates:
                questions.append(replace(question, notes=[note, *question.notes]))
            else:
                questions.append(question)
        return replace(result, profile=self.profile, questions=questions)


@dataclass(frozen=True)
class Written:
    """A calibration whose profile and report are on disk."""

    result: Result
    saved: Saved
    report: Path
    notes: list[str]
    """On the profile's file and on the report's."""

    @property
    def shown(self) -> Result:
        """The result as the user should see it."""
        return self.saved.annotate(self.result)

    @property
    def advice(self) -> str:
        path = self.saved.path
        if not self.saved.written:
            return f"Wrote {self.report}. {path} is unchanged."
        if not _certified(self.saved.profile):
            return (
                f"Wrote {path} and {self.report}. Nothing is certified yet. This profile gives answers and "
                "probabilities with no bound on their errors, and its gate is never `act`."
            )
        command = f"oneletter serve --profile {path}"
        if self.saved.profile.stands_alone:
            command += " --no-model"
        return f"Wrote {path} and {self.report}. Serve it with: {command}"


@dataclass(frozen=True)
class Outputs:
    """Where a calibration writes."""

    profile: Path
    reads: Path
    report: Path
    """The name that is wanted. If another kind of file has it, the report takes the next free one."""
    earlier: Profile | None
    """What the profile's file held when the calibration began."""

    @classmethod
    def checked(
        cls, profile: Path, reads: Path | None = None, report: Path | None = None, inputs: Sequence[Path] = ()
    ) -> Self:
        """Refuse, before any model time is spent, a path that cannot be written or that would cost the user a file.

        The first of `inputs` is the labelled table, after which the reads file is named.
        """
        if report and report.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot replace a run with a page
            raise UsageError(Message("{report} must name a file that ends in .html"))
        namesake = inputs[0] if inputs else profile
        reads = reads or profile.parent / f"{namesake.stem}.reads.jsonl"
        wanted_report = report or profile.parent / f"{profile.stem}.html"
        check_outputs([profile, reads, report or _free_report_path(wanted_report)], inputs)
        if report and not _is_free_for_report(report):
            raise UsageError(f"{report} exists and is not a calibration report", Message("give another {report}"))
        return cls(profile, reads, wanted_report, load_earlier(profile))

    def write(self, result: Result) -> Written:
        saved = update_profile(result.profile, self.profile)
        notes = list(saved.notes)
        report = _free_report_path(self.report)
        if report != self.report:
            notes.append(f"{self.report} is not a calibration report, so it is left alone, and the report is {report}.")
        if (saved.kept_certificates or not saved.written) and is_our_report(report):
            notes.append(f"The earlier report is kept as {copy_beside(report)}.")
        write_report(saved.annotate(result), report, saved.notes)
        return Written(result, saved, report, notes)


def load_earlier(path: Path) -> Profile | None:
    """The profile that is about to be replaced, if there is one. Any other file at that path is refused."""
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        return load_profile(path)
    except UsageError:
        cause = f"{path} exists and is not a profile that we can read"
        raise UsageError(cause, Message("give another {out}")) from None


def update_profile(new: Profile, path: Path) -> Saved:
    """Merge a new profile into the file as it is now, which another run may have changed meanwhile."""
    earlier = load_earlier(path)
    if earlier is None:
        save_profile(new, path)
        return Saved(path, new)

    merged = merge(new, earlier)
    uncertified = {policy.digest for policy in new.questions if not policy.certificate}
    kept_certificates = frozenset(uncertified & _certified(merged).keys())
    notes: list[str] = []
    if merged is earlier:
        if len(kept_certificates) < len(new.questions):
            template = (
                "This calibration certified nothing, and cannot be served beside the certificates in {path}: they were "
                "made with another model or encoder, or as a set. To keep its result, give another {out}."
            )
            notes.append(Message(template, path=path))
        return Saved(path, earlier, written=False, kept_certificates=kept_certificates, notes=notes)

    still_broken = _keep_failed_audits(merged, earlier, path)
    if still_broken:
        notes.append(
            f"Still suspended, since an audit found a certificate from these same rows broken: {listed(still_broken)}. "
            "Calibrate on new labels, or audit again."
        )
    backup = replace_profile(merged, path, earlier)
    notes += _describe_changes(new, earlier, merged, path)
    if backup:
        notes.append(f"The earlier profile is kept as {backup}. To restore it, copy it over {path}.")
    return Saved(path, merged, backup=backup, kept_certificates=kept_certificates, notes=notes)


def replace_profile(profile: Profile, path: Path, earlier: Profile | None) -> Path | None:
    """Write the profile. If that loses anything of `earlier`, first keep a copy of the file, and return its path."""
    backup = None
    if earlier and _loses_work(profile, earlier):
        backup = copy_beside(path)
        copy_alarms(earlier, path, backup)
    save_profile(profile, path)
    return backup


def copy_alarms(profile: Profile, source: Path, target: Path) -> None:
    """A certificate that is suspended at `source` stays suspended when it is served from `target`."""
    for policy in profile.questions:
        alarm = alarm_path(policy, source)
        copy = alarm_path(policy, target)
        if alarm.is_file() and not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            with replacing(copy) as draft:
                shutil.copyfile(alarm, draft)


def _keep_failed_audits(profile: Profile, earlier: Profile, path: Path) -> list[str]:
    """Suspend each new certificate that has the rows of one that failed an audit. Return their questions' ids.

    An alarm belongs to one policy, so any other setting would end it, with no new evidence.
    """
    before = _certified(earlier)
    on_same_rows = {
        digest
        for digest, policy in _certified(profile).items()
        if digest in before and policy.labelled_rows == before[digest].labelled_rows and policy != before[digest]
    }
    if not on_same_rows:
        return []
    failed = {alarm.digest for alarm in DriftMonitor({path: earlier}).alarms if alarm.cause == "audit"}
    if on_same_rows.isdisjoint(failed):
        return []
    return [alarm.question for alarm in DriftMonitor({path: profile}).suspend(on_same_rows & failed)]


def merge(new: Profile, earlier: Profile) -> Profile:
    """The profile to write: the new policies, and the earlier ones that can be served beside them.

    A policy with no certificate does not replace one that has a certificate. If the new profile certifies nothing and
    cannot be served beside every earlier certificate, the result is the earlier profile.
    """
    certified = _certified(earlier)
    uncertified = [policy for policy in new.questions if not policy.certificate]
    staying = [certified[policy.digest] for policy in uncertified if policy.digest in certified]
    if len(staying) == len(new.questions):
        return earlier
    if not all(_is_compatible(policy, earlier, _without(new, staying)) for policy in staying):
        staying = [policy for policy in staying if _is_compatible(policy, earlier, new)]

    base = _without(new, staying)
    calibrated = {policy.digest: policy for policy in (*new.questions, *staying)}
    others = [policy for policy in earlier.questions if policy.digest not in calibrated]
    others = [policy for policy in others if _is_compatible(policy, earlier, base)]
    kept = [*staying, *others]
    if not _certified(new) and any(policy not in kept for policy in certified.values()):
        return earlier

    changes: dict[str, object] = {"questions": (*calibrated.values(), *others)}
    if any(policy.uses_encoder for policy in kept):
        changes["encoder"] = base.encoder or earlier.encoder
    if base.stands_alone and any(policy.reads for policy in kept):
        changes |= {
            "model": earlier.model,
            "fingerprint": earlier.fingerprint,
            "wording": earlier.wording,
            "traits": earlier.traits,
        }
    merged = base.model_copy(update=changes)
    if not merged.temperatures and earlier.identity.matches(merged.identity):
        return merged.model_copy(update={"temperatures": earlier.temperatures})
    return merged


def _certified(profile: Profile) -> dict[str, QuestionPolicy]:
    """The policies that have a certificate, by their question's digest."""
    return {policy.digest: policy for policy in profile.questions if policy.certificate}


def _without(profile: Profile, policies: Sequence[QuestionPolicy]) -> Profile:
    """The profile less these questions. A joint model's questions are one set, which stays whole."""
    if profile.joint:
        return profile
    digests = {policy.digest for policy in policies}
    questions = tuple(policy for policy in profile.questions if policy.digest not in digests)
    encoder = profile.encoder if any(policy.uses_encoder for policy in questions) else None
    return profile.model_copy(update={"questions": questions, "encoder": encoder})


def _is_compatible(policy: QuestionPolicy, earlier: Profile, new: Profile) -> bool:
    """Whether a policy of the earlier profile would answer in the new one just as it did before."""
    other_encoder = new.encoder and earlier.encoder and new.encoder.fingerprint != earlier.encoder.fingerprint
    if policy.uses_encoder and other_encoder:
        return False
    same_model = earlier.identity.matches(new.identity)
    if new.joint:
        return earlier.joint and same_model and _digests(new) == _digests(earlier)
    if not policy.reads:
        return True
    return not earlier.joint and (same_model or new.stands_alone)


def _digests(profile: Profile) -> list[str]:
    return [policy.digest for policy in profile.questions]


def _loses_work(profile: Profile, earlier: Profile) -> bool:
    loses_policy = any(policy not in profile.questions for policy in earlier.questions)
    loses_temperature = not earlier.temperatures.items() <= profile.temperatures.items()
    return loses_policy or loses_temperature


def _describe_changes(new: Profile, earlier: Profile, merged: Profile, path: Path) -> list[str]:
    """Sentences on what became of the parts of the earlier profile that were not calibrated again."""
    new_ids = {policy.id for policy in new.questions}
    others = [policy for policy in earlier.questions if policy.digest not in _digests(new)]
    kept = [policy.id for policy in others if policy in merged.questions]
    dropped = [policy.id for policy in others if policy not in merged.questions]
    namesakes = [name for name in dict.fromkeys(kept) if name in new_ids]

    notes = []
    if earlier.temperatures and not merged.temperatures:
        notes.append(f"The temperatures of {path} were fitted to another model or prompt, and are left out.")
    unrelated = [name for name in kept if name not in new_ids]
    if unrelated:
        notes.append(f"Keeping the other questions of {path} as they were: {listed(unrelated)}.")
    if namesakes:
        notes.append(f"{path} also has {listed(namesakes)} with other wording or options. Every version is served.")
    if dropped:
        notes.append(
            f"Calibrate these again, since they were made with another model or encoder, or as a set: "
            f"{listed(dropped)}."
        )
    return notes


def _free_report_path(wanted: Path) -> Path:
    path = wanted
    number = 0
    while not _is_free_for_report(path):
        number += 1
        path = wanted.with_stem(f"{wanted.stem}.report-{number}")
    return path


def _is_free_for_report(path: Path) -> bool:
    return not os.path.lexists(path) or is_our_report(path)
