"""The calibration workflow, which the command, the library and the labelling page all run.

1. Read each question's labelled rows (`dataset`).
2. Collect the model's reads of them (`collect`), and embed them with the encoder.
3. Fit a cascade for each question (`cascade_search`), and certify its thresholds (`certification`).
4. Merge the new profile into the file, and write the report (`outputs`).
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from oneletter.batch.job import Job
from oneletter.batch.rows import Concurrency
from oneletter.calibrate.breakdown import ByColumn
from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.certification import CertifiedFit, fit_and_certify, rows_to_test
from oneletter.calibrate.collect import ReadCollector, Recalled, without_reads
from oneletter.calibrate.dataset import read_datasets
from oneletter.calibrate.distill import Distillation, DistilledProfile
from oneletter.calibrate.encoder_choice import Unreadable, choose_encoder
from oneletter.calibrate.linear_probe import QuestionEmbeddings
from oneletter.calibrate.options import CalibrationOptions, parse_max_miss
from oneletter.calibrate.out_of_fold import out_of_fold_answers
from oneletter.calibrate.outputs import Outputs, Saved, Written, update_profile
from oneletter.calibrate.predictions import CalibrationData
from oneletter.calibrate.results import QuestionResult, Result, question_notes
from oneletter.calibrate.tries import Try, TryLog, risk_of_try
from oneletter.decide.protocol import Decider
from oneletter.decide.remote import Retrying
from oneletter.errors import Message, SetupError, UsageError, printable
from oneletter.files import digest
from oneletter.policy.encoder import Encoder, EncoderPin, embed_all
from oneletter.policy.profile import Profile, QuestionPolicy, confirm_threshold, instructions_digest, question_digest
from oneletter.policy.row_hashes import RowHashes
from oneletter.progress import SILENT, Progress
from oneletter.schemas.request import Question
from oneletter.schemas.tags import tag_of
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
        encoder = await self._load_encoder(progress, earlier)
        options = self._options
        collector = ReadCollector(
            self._questions, self._datasets, reads, self._steps, options.model, options.concurrency
        )
        if self._steps.needs_model:
            await collector.collect(
                Retrying(decider, options.retry_for, progress, resumes=True),
                progress,
                self._config.budget,
                encoder=encoder is not None,
                fingerprint=self._fingerprint_to_keep(earlier),
            )
        embeddings, pin = None, None
        if encoder:
            embeddings = await self._embed(encoder, progress)
            pin = encoder.pin
        log = TryLog(folder or reads.parent)
        return await asyncio.to_thread(self._fit, log, collector, embeddings, pin, earlier, progress)

    async def _load_encoder(self, progress: Progress, earlier: Profile | None) -> Encoder | None:
        """If the default encoder cannot be had, the model's steps go on without it."""
        if "encoder" not in self._steps.steps:
            return None
        states = {example.key: example.state for dataset in self._datasets.values() for example in dataset.examples}
        pin = earlier.encoder if earlier else None
        try:
            return await asyncio.to_thread(choose_encoder, self._steps.encoder, list(states.values()), progress, pin)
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

    async def _embed(self, encoder: Encoder, progress: Progress) -> dict[str, QuestionEmbeddings]:
        """Each question's embeddings, in the order of its examples. A state is embedded once for all the questions."""
        examples = {name: dataset.examples for name, dataset in self._datasets.items()}
        states = {example.key: example.state for rows in examples.values() for example in rows}
        vectors = dict(zip(states, await embed_all(encoder, list(states.values()), progress), strict=True))

        embeddings = {}
        for name, question in self._questions.items():
            rows = [example.state for example in examples[name]]
            matrix = np.array([vectors[example.key] for example in examples[name]])
            embeddings[name] = await asyncio.to_thread(QuestionEmbeddings.of, encoder, question, rows, matrix)
        return embeddings

    def _fit(
        self,
        log: TryLog,
        collector: ReadCollector,
        embeddings: Mapping[str, QuestionEmbeddings] | None,
        pin: EncoderPin | None,
        earlier: Profile | None,
        progress: Progress,
    ) -> Result:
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
        results = []
        tries = []
        with progress.steps("Calibrating", len(self._questions)) as begin:
            for done, name in enumerate(self._questions):
                begin(done, printable(name))
                config, this_try = self._plan_test(name, recalled[name], log, models)
                results.append(self._fit_question(name, recalled[name], config))
                if this_try:
                    tries.append(this_try)
        log.record(tries)
        profile = _assemble_profile([result.policy for result in results], source, pin, earlier)
        return Result(profile, self._config, results, tries)

    def _plan_test(
        self, name: str, recalled: Recalled, log: TryLog, models: Sequence[str | None]
    ) -> tuple[CalibrationConfig, Try | None]:
        """The settings with this test's part of the risk, and the try to record if it tests a plain table."""
        dataset = self._datasets[name]
        asked = replace(self._config, max_miss=self._max_miss[name])
        if dataset.label_progress:  # a sample's rounds have their parts already
            filled = dataset.label_progress.filled
            return replace(asked, risk=filled.risk if filled else asked.risk), None

        question = question_digest(self._questions[name])
        rows = [(example.key, example.label, example.group, example.is_random) for example in dataset.examples]
        settings = [repr(replace(asked, suspends=True)), repr(replace(self._steps, encoder=""))]
        wide_steps = [step for step, reads in recalled.data.steps.items() if reads.wide is not None]
        inputs = digest([rows, settings, models, wide_steps])
        number = log.number_of(question, inputs, {example.duplicate_key for example in dataset.examples})
        config = replace(asked, risk=risk_of_try(number))
        if number > 1:
            dataset.notes.append(
                f"This is try {number} on these rows, so it may take only {config.risk:.2%} of the 5% chance of a "
                "false certificate. Fresh rows start anew, and a sample from `oneletter label` may grow."
            )

        held_out = rows_to_test(recalled.data, config)
        if held_out is None or dataset.uncertifiable_reason:
            return config, None
        states = [example.state for example in compress(recalled.examples, held_out)]
        return config, Try(question=question, inputs=inputs, number=number, certifying=RowHashes.of(states, question))

    def _fit_question(self, name: str, recalled: Recalled, config: CalibrationConfig) -> QuestionResult:
        question = self._questions[name]
        dataset = self._datasets[name]
        fit = fit_and_certify(recalled.data, config, dataset.uncertifiable_reason)
        fit, encoder_notes = _explain_unreadable_rows(fit, recalled.data)
        labelled_rows = RowHashes.of([example.state for example in dataset.examples], question_digest(question))
        policy = QuestionPolicy(
            id=name,
            digest=question_digest(question),
            outcomes=question.outcomes,
            confirm=confirm_threshold(question),
            certificate=fit.certificate,
            stages=fit.cascade.stages,
            refit=fit.refit,
            instructions=instructions_digest(question),
            question=question,
            tag_of=tag_of(question),
            state=dataset.state_schema,
            labelled_rows=labelled_rows,
            out_of_fold=out_of_fold_answers(recalled, fit.cascade.out_of_fold, labelled_rows),
        )
        by = None
        if self._by:
            places = [recalled.examples[row].where for row in fit.measured_rows]
            by = self._by.breakdown(places, fit.acts_on(fit.after), fit.after.wrong)
        return QuestionResult(policy, fit, [*encoder_notes, *question_notes(dataset, recalled, fit)], by)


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
    distillation = replace(distillation, group=options.group)
    distilled = await distillation.profile(job, decider, options.step_config(), outputs.reads, concurrency, progress)
    return distilled, update_profile(distilled.profile, outputs.profile)


def check_no_certificate_lost(questions: Mapping[str, Question], earlier: Profile | None, path: Path) -> None:
    """A distilled policy must not take the place of a certified one."""
    digests = {question_digest(question) for question in questions.values()}
    if earlier and any(policy.certificate and policy.digest in digests for policy in earlier.questions):
        cause = Message("{path} holds a certificate, which {match} would lose", path=path)
        raise UsageError(cause, Message("give another {out}"))


def _explain_unreadable_rows(fit: CertifiedFit, data: CalibrationData) -> tuple[CertifiedFit, list[str]]:
    """Give a note on rows that the encoder cannot read. Where more labels would not help, it becomes the shortfall."""
    if data.embedded is None or data.embedded.texts is None:
        return fit, []
    unreadable = Unreadable.of(data.embedded.texts.encoder, data.embedded.texts.texts)
    if unreadable.is_most and not data.steps and not fit.certificate:
        return replace(fit, shortfall=unreadable.message), []
    if unreadable.count:
        return fit, [Message("The encoder {problem}.", problem=unreadable.message)]
    return fit, []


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
