"""The calibration workflow, which the command, the library and the labelling page all run.

1. Read each question's labelled rows (`dataset`).
2. Collect the model's reads of them (`collect`), and embed them with the encoder.
3. Fit a cascade for each question, and certify its thresholds (`fitting`).
4. Merge the new profile into the file, and write the report (`outputs`).
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from oneletter.batch.job import Job
from oneletter.batch.rows import Concurrency
from oneletter.calibrate.breakdown import ByColumn
from oneletter.calibrate.collect import ReadCollector, without_reads
from oneletter.calibrate.dataset import read_datasets
from oneletter.calibrate.distill import Distillation, DistilledProfile
from oneletter.calibrate.encoder_choice import choose_encoder
from oneletter.calibrate.fitting import EmbeddedStates, QuestionTask, StepReporter, fit_questions, plan_test
from oneletter.calibrate.options import CalibrationOptions, parse_max_miss
from oneletter.calibrate.outputs import Outputs, Saved, Written, update_profile
from oneletter.calibrate.results import Result
from oneletter.calibrate.tries import TryLog
from oneletter.decide.protocol import Decider
from oneletter.decide.remote import Retrying
from oneletter.errors import Message, SetupError, UsageError
from oneletter.policy.encoder import Encoder, EncoderPin, embed_all
from oneletter.policy.profile import Profile, QuestionPolicy, question_digest
from oneletter.progress import SILENT, Progress
from oneletter.schemas.request import Question, Text
from oneletter.store import Source
from oneletter.tables.table import Table


class Calibration:
    """A calibration on labelled rows. Making one reads the tables, so they may change while it runs."""

    def __init__(
        self,
        table: Table,
        questions: Mapping[str, Question],
        options: CalibrationOptions,
        reviews: Sequence[Table] = (),
        progress: Progress = SILENT,
    ) -> None:
        self.is_writing = False
        """Whether `run` has begun to write. From then on, cancelling it does not keep the files as they were."""
        self._questions = questions
        self._options = options
        self._config = options.config()
        self._max_miss = parse_max_miss(options.max_miss, questions)
        self._steps = options.step_config()
        with progress.steps("Reading the labels"):
            self._datasets = read_datasets(
                table, reviews, questions, options.columns, group=options.group, random_sample=options.random_sample
            )
        self._by = ByColumn(table, options.by) if options.by else None
        _refuse_identical_questions(questions)

    async def run(self, decider: Decider, outputs: Outputs, progress: Progress) -> Written:
        """Learn a profile, and write it with its report. A run that is stopped writes neither."""
        result = await self.learn(decider, outputs.reads, progress, outputs.earlier, outputs.profile.parent)
        self.is_writing = True
        with progress.steps("Writing the profile and the report"):
            return await asyncio.to_thread(outputs.write, result)

    async def learn(
        self,
        decider: Decider,
        reads: Path,
        progress: Progress,
        earlier: Profile | None = None,
        folder: Path | None = None,
    ) -> Result:
        """Learn a profile that can stand beside the `earlier` one. Only the reads and the tries are written.

        The tries are counted in `folder`, or else beside the reads.
        With the encoder as the only step, `decider` is never called and there is no reads file.
        """
        states = {example.key: example.state for dataset in self._datasets.values() for example in dataset.examples}
        encoder = await self._load_encoder(list(states.values()), progress, earlier)
        options = self._options
        collector = ReadCollector(
            self._questions, self._datasets, reads, self._steps, options.model, options.concurrency
        )
        if self._steps.needs_model:
            with progress.steps("Finding the reads that are needed"):
                await collector.collect(
                    Retrying(decider, options.retry_for, progress, resumes=True),
                    progress,
                    self._config.budget,
                    encoder=encoder is not None,
                    fingerprint=self._fingerprint_to_keep(earlier),
                )
        embedded = None
        if encoder:
            embedded = EmbeddedStates(encoder, states, await embed_all(encoder, list(states.values()), progress))
        log = TryLog(folder or reads.parent)
        with progress.steps("Calibrating", len(self._questions)) as begin, closing(StepReporter(begin)) as reporter:
            return await asyncio.to_thread(self._fit, log, collector, embedded, earlier, reporter)

    async def _load_encoder(
        self, states: Sequence[Text], progress: Progress, earlier: Profile | None
    ) -> Encoder | None:
        """If the default encoder cannot be had, the model's steps go on without it."""
        if "encoder" not in self._steps.steps:
            return None
        pin = earlier.encoder if earlier else None
        try:
            return await asyncio.to_thread(choose_encoder, self._steps.encoder, states, progress, pin)
        except SetupError as error:
            if not self._steps.needs_model or self._steps.encoder:
                raise
            progress.say(Message("Going on without the encoder step: {problem}.", problem=error.message))
            return None

    def _fingerprint_to_keep(self, earlier: Profile | None) -> str | None:
        """A profile has one prompt wording for all its questions. What stays of the earlier profile fixes it."""
        if earlier is None:
            return None
        digests = {question_digest(question) for question in self._questions.values()}
        staying = [policy for policy in earlier.questions if policy.digest not in digests]
        if earlier.temperatures or any(policy.reads for policy in staying):
            return earlier.fingerprint
        return None

    def _fit(
        self,
        log: TryLog,
        collector: ReadCollector,
        embedded: EmbeddedStates | None,
        earlier: Profile | None,
        reporter: StepReporter,
    ) -> Result:
        reporter.step("gathering each question's rows")
        embeddings, pin = None, None
        if embedded:
            embeddings = embedded.by_question(self._questions, self._datasets, reporter.step)
            pin = embedded.encoder.pin
        if self._steps.needs_model:
            source, recalled = collector.recall(self._config.budget, embeddings)
        else:
            assert embeddings is not None and pin is not None
            source = _source_without_reads(pin, earlier)
            recalled = {
                name: without_reads(question, self._datasets[name], embeddings[name])
                for name, question in self._questions.items()
            }

        models = [source.fingerprint, pin.fingerprint if pin else None]
        reporter.step("setting rows aside for the tests")
        plans = []
        for name, question in self._questions.items():
            asked = replace(self._config, max_miss=self._max_miss[name])
            task = QuestionTask(name, question, self._datasets[name], recalled[name])
            plans.append(plan_test(task, asked, self._steps, log, models))
        results = fit_questions(plans, self._by, reporter)

        tries = [plan.this_try for plan in plans if plan.this_try]
        log.record(tries)
        profile = _assemble_profile([result.policy for result in results], source, pin, earlier)
        return Result(profile, self._config, results, tries)


async def distill_profile(
    distillation: Distillation,
    job: Job,
    options: CalibrationOptions,
    decider: Decider,
    outputs: Outputs,
    progress: Progress,
) -> tuple[DistilledProfile, Saved]:
    """The workflow for rows with no labels: teach the encoder the model's answers, and write the profile."""
    check_no_certificate_lost(job.questions, outputs.earlier, outputs.profile)
    concurrency = Concurrency(options.concurrency, options.retry_for)
    earlier_encoder = outputs.earlier.encoder if outputs.earlier else None
    distillation = replace(distillation, group=options.group, earlier_encoder=earlier_encoder)
    distilled = await distillation.profile(job, decider, options.step_config(), outputs.reads, concurrency, progress)
    return distilled, update_profile(distilled.profile, outputs.profile)


def check_no_certificate_lost(questions: Mapping[str, Question], earlier: Profile | None, path: Path) -> None:
    """A distilled policy must not take the place of a certified one."""
    digests = {question_digest(question) for question in questions.values()}
    if earlier and any(policy.certificate and policy.digest in digests for policy in earlier.questions):
        cause = Message("{path} holds a certificate, which {match} would lose", path=path)
        raise UsageError(cause, Message("give another {out}"))


def _refuse_identical_questions(questions: Mapping[str, Question]) -> None:
    """A profile finds a question's policy by its digest, so two with one digest could not be told apart."""
    names_by_digest: dict[str, str] = {}
    for name, question in questions.items():
        first = names_by_digest.setdefault(question_digest(question), name)
        if first != name:
            raise UsageError(f"the questions {first!r} and {name!r} are the same but for their ids", "drop one")


def _source_without_reads(pin: EncoderPin, earlier: Profile | None) -> Source:
    """What a profile that asks no model names as its model: the encoder, unless earlier temperatures need theirs."""
    if earlier and earlier.temperatures:
        return Source(
            model=earlier.model, fingerprint=earlier.fingerprint, wording=earlier.wording, traits=earlier.traits
        )
    return Source(model=pin.name, fingerprint=pin.fingerprint)


def _assemble_profile(
    policies: Sequence[QuestionPolicy], source: Source, pin: EncoderPin | None, earlier: Profile | None
) -> Profile:
    """An earlier profile for the same model hands on its temperatures."""
    temperatures = {}
    if earlier and earlier.identity.matches(source.identity):
        temperatures = earlier.temperatures
    starts_with_encoder = any(policy.stages[0].step == "encoder" for policy in policies)
    return Profile(
        model=source.model,
        fingerprint=source.fingerprint,
        wording=source.wording,
        traits=source.traits,
        joint=source.joint and any(policy.reads for policy in policies),
        encoder=pin if starts_with_encoder else None,
        temperatures=temperatures,
        questions=tuple(policies),
    )
