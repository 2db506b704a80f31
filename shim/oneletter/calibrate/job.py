"""A whole calibration: read what is missing, calibrate each question, and assemble the profile."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from oneletter.calibrate.examples import Sample
from oneletter.calibrate.journal import ReadsFile, Source, open_reads
from oneletter.calibrate.procedure import Evidence, Goal, Outcome, calibrate
from oneletter.calibrate.reading import Allowance, Query, identify, missing, queries, read_all, recall
from oneletter.decide.decider import Decider
from oneletter.decide.gates.profile import Calibrated, Profile, Stage, question_digest
from oneletter.decide.retrying import RETRY_FOR_S, Retrying
from oneletter.errors import EngineError, SetupError, UsageError, printable
from oneletter.progress import SILENT, Progress
from oneletter.wire.reply import Step
from oneletter.wire.request import Question

_NAMED = 5


@dataclass(frozen=True)
class Lesson:
    """What was learned about one question."""

    calibrated: Calibrated
    outcome: Outcome
    notes: list[str]


@dataclass(frozen=True)
class Result:
    profile: Profile
    goal: Goal
    findings: list[Lesson]


@dataclass(frozen=True)
class Calibration:
    questions: Mapping[str, Question]
    samples: Mapping[str, Sample]
    reads: Path
    effort: Allowance = Allowance()  # noqa: RUF009 - frozen
    model: str | None = None
    concurrency: int = 8
    retry_for_s: float = RETRY_FOR_S

    def __post_init__(self) -> None:
        first: dict[str, str] = {}
        for name, question in self.questions.items():
            if (twin := first.setdefault(question_digest(question), name)) != name:
                raise UsageError(f"the questions {twin!r} and {name!r} are the same but for their ids", "drop one")

    async def run(self, decider: Decider, goal: Goal, progress: Progress, earlier: Profile | None = None) -> Result:
        await self.read(Retrying(decider, self.retry_for_s, progress, resumes=True), progress)
        return await asyncio.to_thread(self.fit, goal, earlier)

    async def read(self, decider: Decider, progress: Progress = SILENT) -> None:
        """Make the reads that the file lacks. If it lacks none, the server need not be there."""
        examples = {name: sample.examples for name, sample in self.samples.items()}
        with open_reads(self.reads) as journal:
            try:
                source = await identify(decider, self.model)
            except (EngineError, SetupError):
                known = journal.source
                if not known or self.model not in (None, known.model) or missing(examples, self._asked(known), journal):
                    raise
                progress.say(f"The server is not answering; {self.reads} holds every read that is needed.")
                return
            journal.switch(source)
            work = missing(examples, self._asked(source), journal, too_long=True)
            await read_all(decider, work, journal, self.concurrency, progress)

    def fit(self, goal: Goal, earlier: Profile | None = None) -> Result:
        """Calibrate from the reads file alone. An earlier profile for the same model hands on its temperatures."""
        with open_reads(self.reads) as journal:
            source = journal.source
            assert source is not None
            asked = self._asked(source)
            findings = [self._finding(name, asked, journal, goal) for name in asked]
        profile = Profile(
            model=source.model,
            fingerprint=source.fingerprint,
            joint=source.joint,
            temperatures=earlier.temperatures if earlier and earlier.fingerprint == source.fingerprint else {},
            questions=tuple(finding.calibrated for finding in findings),
        )
        return Result(profile, goal, findings)

    def _asked(self, source: Source) -> dict[str, dict[Step, Query]]:
        return {name: queries(name, self.questions, self.effort, source) for name in self.questions}

    def _finding(self, name: str, every: Mapping[str, Mapping[Step, Query]], journal: ReadsFile, goal: Goal) -> Lesson:
        question, sample, asked = self.questions[name], self.samples[name], every[name]
        sharing = [steps["read"] for steps in every.values() if "read" in steps]
        evidence, too_long = recall(question, sample.examples, asked, journal, sharing)
        outcome = calibrate(evidence, goal)
        stages = tuple(
            Stage(step=step, options=asked[step].options, correction=outcome.learned.fits[step].correction, stop=stop)
            for step, stop in outcome.learned.policy
        )
        calibrated = Calibrated(
            id=name,
            digest=question_digest(question),
            outcomes=question.outcomes,
            confirm=(1 + 1 / len(question.outcomes)) / 2,  # halfway from a blind guess to certainty
            certificate=outcome.certificate,
            stages=stages,
        )
        return Lesson(calibrated, outcome, _notes(sample, evidence, [example.where for example in too_long]))


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(map(printable, names[:_NAMED])) + more


def _notes(sample: Sample, evidence: Evidence, too_long: list[str]) -> list[str]:
    seen, picked = set(evidence.labels.tolist()), int((~evidence.fair).sum())
    unseen = [outcome for index, outcome in enumerate(evidence.outcomes) if index not in seen]
    late = sum(int(reads.late.sum()) for reads in evidence.steps.values())
    notes = {
        f"Repeated rows, each counted once: {sample.duplicates}. The bound is on distinct texts.": sample.duplicates,
        f"Repeats with another label, where the first label stands: {_some(sample.conflicts)}.": sample.conflicts,
        f"Rows picked for review, which fed the correction and not the certificate: {picked}.": picked,
        f"Left out as too long for the model: {_some(too_long)}.": too_long,
        f"No row is labelled {_some(unseen)}; a correction learns to avoid what it never sees.": unseen,
        f"Rows on which reasoning ran out of time: {late}.": late,
    }
    return [note for note, applies in notes.items() if applies]
