"""Distillation, for `--match`: drawing a table's rows, asking the model about them, and making the student's profile.

`calibrate --match` writes that profile, for new rows. `batch --match` uses it at once, on the rest of the same table.
"""

import asyncio
import hashlib
import heapq
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from oneletter.batch.job import Item, Job
from oneletter.batch.results import result_without_asking
from oneletter.batch.rows import Concurrency, RowDecider
from oneletter.calibrate.collect import DEFAULT_STEPS, StepConfig
from oneletter.calibrate.dataset import Example
from oneletter.calibrate.embeddings import TableEmbeddings
from oneletter.calibrate.encoder_choice import Unreadable, choose_encoder
from oneletter.calibrate.groups import IdColumns, find_groups
from oneletter.calibrate.misses import rows_of
from oneletter.calibrate.reader import Query, Reader, open_reads, source_of
from oneletter.calibrate.scaling import Ints
from oneletter.calibrate.student import DistillResult, Draws, Sizes, Student, fewest_rows, fit_students
from oneletter.decide.protocol import Decider
from oneletter.decide.remote import Retrying
from oneletter.errors import Message, UsageError, printable
from oneletter.policy.cascade import ReadStage, Stage
from oneletter.policy.decider import PolicyDecider
from oneletter.policy.encoder import DEFAULT_ENCODER, EncoderPin, embed_all
from oneletter.policy.estimators import Floats
from oneletter.policy.profile import (
    Profile,
    QuestionPolicy,
    StateSchema,
    confirm_threshold,
    instructions_digest,
    question_digest,
)
from oneletter.progress import Progress
from oneletter.prompts.answers import softmax
from oneletter.report.blocks import as_percent
from oneletter.schemas.levels import level_words, outcome_names
from oneletter.schemas.reply import ModelStatus
from oneletter.schemas.request import Options, Question
from oneletter.schemas.tags import tag_of
from oneletter.store import PredictionStore, Source, scratch_database

_POOL = 20_000  # the rows among which the least sure are looked for
_NO_STUDENT = "null"

Distributions = Mapping[str, Sequence[float]]
"""The model's distribution on one row, for each question that it answered."""
AskModel = Callable[[list[Item]], Awaitable[list[Distributions]]]


@dataclass(frozen=True)
class DistilledProfile:
    profile: Profile
    agreement: float
    questions: Mapping[str, DistillResult]

    @property
    def lines(self) -> list[str]:
        levels = {policy.id: level_words(policy.question) for policy in self.profile.questions if policy.question}
        return [
            f"{printable(name)}: {self._summary(result, levels.get(name, {}))}"
            for name, result in self.questions.items()
        ]

    def _summary(self, result: DistillResult, levels: Mapping[str, str]) -> str:
        match = result.match
        share = as_percent(self.agreement)
        if result.shortfall:
            return f"the model answers every row, since the encoder could lose a rare answer: {result.shortfall}."
        if match is None:
            return f"the encoder did not show {share} agreement with the model, so the model answers every row."
        misses = ""
        for bound in match.agreement.miss_bounds or ():
            rows = rows_of([levels.get(option, option) for option in bound.options])
            misses += f", and it gives another answer to at most {as_percent(bound.max_miss)} of {rows}"
        return (
            f"the encoder took {match.answered:,} of {match.agreement.rows:,} held-out rows, and differed from the "
            f"model on {match.differed:,}. With {as_percent(match.agreement.confidence)} confidence, "
            f"at least {share} of its answers agree with the model{misses}. That does not say that either is right."
        )


@dataclass(frozen=True)
class Distillation:
    agreement: float
    encoder: str | None = None
    group: str | None = None
    """A column whose values link rows."""
    earlier_encoder: EncoderPin | None = None
    """That of the profile which the student is written into."""

    async def profile(
        self, job: Job, decider: Decider, steps: StepConfig, reads: Path, limits: Concurrency, progress: Progress
    ) -> DistilledProfile:
        """A profile for new rows. The student learns from the plain read, or the dearest step that `steps` chose."""
        if not steps.needs_model:
            fix = Message("leave out {steps}, or name the step to match")
            raise UsageError(Message("{match} learns from a model"), fix)
        if tuple(steps.steps) == DEFAULT_STEPS:
            steps = StepConfig(["read"])
        decider = Retrying(decider, limits.retry_for_s, progress, resumes=True)
        check_teacher(await decider.describe(job.model))

        with open_reads(reads) as store:
            reader = await Reader.connect(decider, store, job.model)
            queries = {}
            stages = {}
            for name in job.questions:
                step, query = steps.queries(name, job.questions, reader.source).popitem()
                queries[name] = query
                stages[name] = ReadStage(step=step, options=query.options)

            async def ask_model(items: list[Item]) -> list[Distributions]:
                examples = [Example(item.state, "", True, job.table.where(item.row)) for item in items]
                wanted = [(example, query) for query in queries.values() for example in examples]
                await reader.read(wanted, limits.concurrency, progress)
                return [_stored_distributions(store, example, queries) for example in examples]

            distilled = await self.learn(job, reader.source, stages, ask_model, progress, for_table=False)
        if distilled is None:
            cause = Message(
                "{match} {share} takes at least {rows} independent rows",
                share=as_percent(self.agreement),
                rows=fewest_rows(self.agreement),
            )
            raise UsageError(cause, "give more rows, or ask for less agreement")
        return distilled

    async def learn(
        self,
        job: Job,
        source: Source,
        read_stages: Mapping[str, ReadStage],
        ask_model: AskModel,
        progress: Progress,
        *,
        for_table: bool,
    ) -> DistilledProfile | None:
        """None if the table is too small. `read_stages` answer the rows that the student passes on."""
        with progress.steps("Drawing rows"):
            pool, distinct_rows = await asyncio.to_thread(_draw, job, b"learn", _POOL)
            # New rows have no copies in this table. Its own rest has, so a promise about that is tested on rows.
            if not for_table:
                independent = await asyncio.to_thread(_one_of_each_group, pool, IdColumns(job.table, self.group))
                distinct_rows = distinct_rows * len(independent) // max(len(pool), 1)
                pool = independent
        most_outcomes = max(len(question.outcomes) for question in job.questions.values())
        sizes = Sizes.of(distinct_rows, most_outcomes, self.agreement)
        if sizes is None:
            return None
        pool_states = [item.state for item in pool]
        encoder = await asyncio.to_thread(choose_encoder, self.encoder, pool_states, progress, self.earlier_encoder)
        unreadable = await asyncio.to_thread(Unreadable.of, encoder, pool_states)
        if unreadable.count:
            progress.say(Message("The encoder {problem}.", problem=unreadable.message))
        if for_table:
            to_test, _ = await asyncio.to_thread(_draw, job, b"test", sizes.most_asked)
        else:
            sizes = sizes.within(len(pool))
            to_test = sorted(pool, key=partial(_rank, b"test"))[: sizes.most_asked]
        items = list({item.key: item for item in (*pool, *to_test)}.values())
        positions = {item.key: index for index, item in enumerate(items)}
        draws = Draws(np.arange(len(pool)), np.array([positions[item.key] for item in to_test]), for_table)

        progress.say(
            f"The encoder learns from the model's answers to {sizes.first:,} random rows and then to the hardest, "
            f"and is tested on {sizes.held:,} more, or on up to {sizes.most_held:,} if an answer is rare."
        )
        states = [item.state for item in items]
        table = TableEmbeddings.of(encoder, states, await embed_all(encoder, states, progress))
        students = {}
        for name, question in job.questions.items():
            embedded = await asyncio.to_thread(table.for_question, question)
            students[name] = Student(question.outcomes, embedded, tuple(outcome_names(question).values()))

        async def teacher(rows: Ints) -> dict[str, Floats]:
            answers = await ask_model([items[row] for row in rows])
            targets = {}
            for name, student in students.items():
                no_answer = [0.0] * len(student.outcomes)
                targets[name] = np.array([distributions.get(name, no_answer) for distributions in answers])
            return targets

        with progress.steps("Teaching the encoder") as begin:
            results = await fit_students(students, draws, sizes, self.agreement, teacher, partial(begin, 0))

        schema = None if for_table else StateSchema.of(states, job.states.columns)
        policies = {  # two questions that differ only in their ids share a policy
            question_digest(question): _policy(name, question, results[name], read_stages[name], schema)
            for name, question in job.questions.items()
        }
        uses_encoder = any(policy.match for policy in policies.values())
        profile = Profile(
            model=source.model,
            fingerprint=source.fingerprint,
            wording=source.wording,
            traits=source.traits,
            joint=source.joint,
            encoder=encoder.pin if uses_encoder else None,
            questions=tuple(policies.values()),
        )
        return DistilledProfile(profile, self.agreement, results)


async def decide_matching(distillation: Distillation, rows: RowDecider) -> None:
    """Decide a batch run's rows with a student's help. The store keeps the model's answers, and then the student."""
    store = rows.checkpoint.store
    if store.has_predictions() and "match" not in store.facts:
        cause = Message("{path} is from a run without {match}", path=store.path)
        raise UsageError(cause, rows.checkpoint.or_restart("leave it out"))
    rows.checkpoint.require({"match": str(distillation.agreement), "encoder": distillation.encoder or DEFAULT_ENCODER})
    status = await rows.identify()
    check_teacher(status)
    if "profile" in status.settings:
        cause = Message("{match} needs the model's own answers, and a profile stands before it")
        raise UsageError(cause, "run without it")

    if "student" not in store.facts:
        store.set_fact("student", await _learn_for_table(distillation, rows, source_of(status)))
    student = None
    if store.facts["student"] != _NO_STUDENT:
        profile = Profile.model_validate_json(store.facts["student"])
        student = await asyncio.to_thread(PolicyDecider, rows.model, [profile])
    await rows.decide(rows.job.items(), student)


def check_teacher(status: ModelStatus) -> None:
    if status.read == "none":
        raise UsageError(Message("{match} learns from a model, and there is none"), Message("leave out {no_model}"))
    if status.engine == "systemone":  # any such server may itself be a relay, so no name or address would tell
        raise UsageError(
            f"{printable(status.model)} is relayed from another decision server, which may be hosted Jev, whose terms "
            "forbid learning from its answers",
            Message("point {match} at a model that you run"),
        )


async def _learn_for_table(distillation: Distillation, rows: RowDecider, source: Source) -> str:
    """The student's profile as JSON, or `_NO_STUDENT`."""

    async def ask_model(items: list[Item]) -> list[Distributions]:
        await rows.decide(items)
        return [rows.checkpoint.distributions(item) for item in items]

    stages = dict.fromkeys(rows.job.questions, ReadStage(step="read", options=Options()))  # as any batch asks
    distilled = await distillation.learn(rows.job, source, stages, ask_model, rows.progress, for_table=True)
    if distilled is None:
        needed = fewest_rows(distillation.agreement)
        rows.progress.say(Message("Too few rows for {match}: it takes {needed}.", needed=needed))
        return _NO_STUDENT
    for line in distilled.lines:
        rows.progress.say(line)
    if distilled.profile.encoder is None:
        return _NO_STUDENT
    return distilled.profile.model_dump_json()


def _stored_distributions(store: PredictionStore, example: Example, queries: Mapping[str, Query]) -> Distributions:
    distributions = {}
    for name, query in queries.items():
        prediction = store.get(example.key, query.key)
        if prediction and prediction.logprobs and not prediction.late:
            distributions[name] = softmax(prediction.logprobs)
    return distributions


def _policy(
    name: str, question: Question, result: DistillResult, read: ReadStage, schema: StateSchema | None
) -> QuestionPolicy:
    stages: tuple[Stage, ...] = (read,)
    if result.stage:
        stages = (result.stage, read)
    return QuestionPolicy(
        id=name,
        digest=question_digest(question),
        outcomes=question.outcomes,
        instructions=instructions_digest(question),
        question=question,
        tag_of=tag_of(question),
        state=schema,
        confirm=confirm_threshold(question),
        match=result.match,
        stages=stages,
    )


def _draw(job: Job, purpose: bytes, size: int) -> tuple[list[Item], int]:
    """The first rows in the order of a hash, which is the same on every run; and how many distinct rows there are."""
    with scratch_database() as db:
        db.execute("CREATE TABLE seen (key BLOB PRIMARY KEY) WITHOUT ROWID")

        def distinct_items() -> Iterator[Item]:
            for item in job.items():
                if result_without_asking(item.state):
                    continue
                is_new = db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (item.key,)).rowcount
                if is_new:
                    yield item

        drawn = heapq.nsmallest(size, distinct_items(), key=partial(_rank, purpose))
        return drawn, db.total_changes


def _one_of_each_group(items: Sequence[Item], ids: IdColumns) -> list[Item]:
    """A hash chooses each group's row, and another puts those rows in order."""
    by_lot = sorted(items, key=partial(_rank, b"group"))
    groups = find_groups((item.state, ids.of(item.row)) for item in by_lot)
    chosen = dict(zip(groups, by_lot, strict=True))
    return sorted(chosen.values(), key=partial(_rank, b"learn"))


def _rank(purpose: bytes, item: Item) -> bytes:
    return hashlib.sha256(purpose + item.key).digest()
