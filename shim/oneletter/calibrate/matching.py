"""`--match` on a table with no labels: drawing its rows, and the profile that comes of them."""

import asyncio
import hashlib
import heapq
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneletter.batch.asker import unaskable
from oneletter.batch.job import Item, Job
from oneletter.batch.run import Pace
from oneletter.calibrate.examples import Example
from oneletter.calibrate.fitting import Ints
from oneletter.calibrate.heads import Embedded, own_words
from oneletter.calibrate.journal import Source, open_reads
from oneletter.calibrate.match import Draws, Pupil, Sizes, Taught, fewest_rows, teach
from oneletter.calibrate.procedure import as_given
from oneletter.calibrate.reading import DEFAULT_STEPS, Allowance, identify, missing, queries, read_all
from oneletter.decide.decider import Decider
from oneletter.decide.gates.correction import Floats, normalised
from oneletter.decide.gates.embedder import embed_all
from oneletter.decide.gates.encoder import DEFAULT_ENCODER, Encoder
from oneletter.decide.gates.ladder import ReadStage
from oneletter.decide.gates.profile import Calibrated, Profile, question_digest
from oneletter.decide.gates.terms import StateForm, instructions_digest
from oneletter.decide.retrying import Retrying
from oneletter.errors import UsageError, printable
from oneletter.progress import SILENT, Progress
from oneletter.wire.reply import Card
from oneletter.wire.request import Question

_POOL = 20_000  # the rows among which the least sure are looked for

Distributions = Mapping[str, Sequence[float] | None]
Ask = Callable[[list[Item]], Awaitable[list[Distributions]]]


@dataclass(frozen=True)
class Matching:
    agreement: float
    encoder: str = DEFAULT_ENCODER

    async def profile(
        self, job: Job, decider: Decider, effort: Allowance, reads: Path, pace: Pace, progress: Progress
    ) -> "Matched":
        """The model to match is its plain read, or the dearest of the steps that `effort` chose."""
        if not effort.needs_model:
            raise UsageError("--match learns from a model", "leave out --steps, or name the step to match")
        decider = Retrying(decider, pace.retry_for_s, progress, resumes=True)
        check_teacher(await decider.describe(job.model))
        source = await identify(decider, job.model)
        if tuple(effort.steps) == DEFAULT_STEPS:
            effort = Allowance(["read"])
        last = {name: [*queries(name, job.questions, effort, source).items()][-1] for name in job.questions}
        asked = {name: {step: query} for name, (step, query) in last.items()}
        with open_reads(reads) as journal:
            journal.switch(source)

            def recalled(row: Example, name: str) -> list[float] | None:
                read = journal.reads[row.key, last[name][1].key]
                return normalised(np.array(read.logprobs)).tolist() if read.logprobs and not read.late else None

            async def ask(items: list[Item]) -> list[Distributions]:
                rows = [Example(item.state, "", True, job.table.where(item.row)) for item in items]
                work = missing(dict.fromkeys(asked, rows), asked, journal)
                await read_all(decider, work, journal, pace.concurrency, progress)
                return [{name: recalled(row, name) for name in asked} for row in rows]

            stages = {name: ReadStage(step=step, options=query.options) for name, (step, query) in last.items()}
            found = await self.learn(job, source, stages, ask, progress, for_table=False)
        if found is None:
            cause = f"--match {as_given(self.agreement)} takes at least {fewest_rows(self.agreement)} distinct rows"
            raise UsageError(cause, "give more rows, or ask for less agreement")
        return found

    async def learn(
        self, job: Job, source: Source, reads: Mapping[str, ReadStage], ask: Ask, progress: Progress, *, for_table: bool
    ) -> "Matched | None":
        pool, rows = await asyncio.to_thread(_draw, job, b"learn", _POOL)
        sizes = Sizes.of(rows, max(len(question.outcomes) for question in job.questions.values()), self.agreement)
        if sizes is None:
            return None
        encoder = await asyncio.to_thread(Encoder.load, self.encoder)
        tested, _ = await asyncio.to_thread(_draw, job, b"test", sizes.most_asked)
        items = list({item.key: item for item in (*pool, *tested)}.values())
        place = {item.key: index for index, item in enumerate(items)}
        draws = Draws(np.arange(len(pool)), np.array([place[item.key] for item in tested]), for_table)
        progress.say(
            f"The encoder learns from the model's answers to {sizes.first:,} random rows and then to the hardest, "
            f"and is tested on {sizes.held:,} more."
        )
        vectors = await embed_all(encoder, [item.state for item in items], progress)
        pupils = {}
        for name, question in job.questions.items():
            words = own_words(question)
            names = await embed_all(encoder, list(words.values()), SILENT)
            pupils[name] = Pupil(question.outcomes, Embedded(vectors, names, np.array(list(words), dtype=np.int64)))

        async def teacher(indexes: Ints) -> dict[str, Floats]:
            said = await ask([items[index] for index in indexes])
            return {
                name: np.array([each.get(name) or [0.0] * len(pupil.outcomes) for each in said])
                for name, pupil in pupils.items()
            }

        taught = await teach(pupils, draws, sizes, self.agreement, teacher)
        form = StateForm.of([item.state for item in items], job.states.columns)
        policies = {
            question_digest(question): _policy(name, question, taught[name], reads[name], None if for_table else form)
            for name, question in job.questions.items()
        }
        profile = Profile(
            model=source.model,
            fingerprint=source.fingerprint,
            traits=source.traits,
            joint=source.joint,
            encoder=encoder.pin if any(each.match for each in policies.values()) else None,
            questions=tuple(policies.values()),
        )
        return Matched(profile, self.agreement, taught)


@dataclass(frozen=True)
class Matched:
    profile: Profile
    agreement: float
    questions: Mapping[str, Taught]

    @property
    def lines(self) -> list[str]:
        return [f"{printable(name)}: {self._told(taught)}" for name, taught in self.questions.items()]

    def _told(self, taught: Taught) -> str:
        match, share = taught.match, as_given(self.agreement)
        if match is None:
            return f"the encoder did not show {share} agreement with the model, so the model answers every row."
        return (
            f"the encoder took {match.answered:,} of {match.agreement.rows:,} held-out rows, and differed from the "
            f"model on {match.differed:,}. With {as_given(match.agreement.confidence)} confidence, at least {share} of "
            "its answers agree with the model. That does not say that either is right."
        )


def _policy(name: str, question: Question, taught: Taught, read: ReadStage, form: StateForm | None) -> Calibrated:
    return Calibrated(
        id=name,
        digest=question_digest(question),
        outcomes=question.outcomes,
        instructions=instructions_digest(question),
        state=form,
        confirm=(1 + 1 / len(question.outcomes)) / 2,
        match=taught.match,
        stages=(taught.stage, read) if taught.stage else (read,),
    )


def check_teacher(card: Card) -> None:
    if card.read == "none":
        raise UsageError("--match learns from a model, and there is none", "leave out --no-model")
    if card.engine == "systemone":  # any such server may itself be a relay, so no name or address would tell
        raise UsageError(
            f"{printable(card.model)} is relayed from another decision server, which may be hosted Jev, whose terms "
            "forbid learning from its answers",
            "point --match at a model that you run",
        )


def _draw(job: Job, purpose: bytes, size: int) -> tuple[list[Item], int]:
    """The first rows in the order of a hash, which is the same on every run; and how many distinct rows there are."""
    seen: set[bytes] = set()

    def distinct() -> Iterator[Item]:
        for item in job.items():
            if item.key not in seen and not unaskable(item.state):
                seen.add(item.key)
                yield item

    return heapq.nsmallest(size, distinct(), key=lambda item: hashlib.sha256(purpose + item.key).digest()), len(seen)
