"""Ask the model about each example once for each step, and recall what it said."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from oneletter.calibrate.examples import Example
from oneletter.calibrate.journal import Read, ReadsFile, Source
from oneletter.calibrate.policy import Reads
from oneletter.calibrate.procedure import Evidence
from oneletter.concurrency import for_each
from oneletter.decide.decider import Decider
from oneletter.decide.gates.correction import normalised
from oneletter.decide.gates.profile import LADDER, question_digest
from oneletter.errors import ContextOverflow, InvalidRequest, SetupError, Unanswerable, UsageError
from oneletter.files import digest
from oneletter.progress import Progress
from oneletter.wire.reply import Reply, Step
from oneletter.wire.request import Choice, Options, Question, Reason, Request

DEFAULT_STEPS: tuple[Step, ...] = ("options-first", "read", "reread")
_SMALLEST = 1e-300


@dataclass(frozen=True)
class Allowance:
    """The steps that a policy may use, each pinned down."""

    steps: Sequence[Step] = DEFAULT_STEPS
    orders: int = 4
    reason_tokens: int = 512
    reason_deadline_s: float = 120

    def options(self, question: Question, source: Source) -> dict[Step, Options]:
        """Those that apply to this question and model. Where none does, the plain read."""
        if source.relayed or source.joint:
            return {"read": Options(raw=True)}
        reason = Reason(max_tokens=self.reason_tokens, deadline_s=self.reason_deadline_s)
        known: dict[Step, Options] = {
            "options-first": Options(raw=True, layout="options-first"),
            "read": Options(raw=True, layout="state-first"),
            "reread": Options(raw=True, layout="state-first", reread=self.orders),
            "reason": Options(raw=True, layout="state-first", reason=reason),
        }
        usable = [step for step in LADDER if step in self.steps and (step != "reread" or isinstance(question, Choice))]
        return {step: known[step] for step in usable or ["read"]}


@dataclass(frozen=True)
class Query:
    """One question, sent with one step's options."""

    name: str
    questions: Mapping[str, Question]
    """All that the request holds: the question alone, unless the model answers jointly."""
    options: Options

    @cached_property
    def key(self) -> str:
        digests = {name: question_digest(question) for name, question in self.questions.items()}
        sent = digest(list(digests.values()))
        return digest([digests[self.name], sent, self.options.model_dump(exclude_defaults=True)])[:16]


def queries(name: str, questions: Mapping[str, Question], effort: Allowance, source: Source) -> dict[Step, Query]:
    sent = questions if source.joint else {name: questions[name]}
    steps = effort.options(questions[name], source)
    return {step: Query(name, sent, options) for step, options in steps.items()}


async def identify(decider: Decider, model: str | None) -> Source:
    card = await decider.describe(model)
    return Source(model=card.model, fingerprint=card.fingerprint, joint=card.joint, relayed=card.read == "relayed")


Work = list[list[tuple[Example, Query]]]
"""For each state, the reads to make in turn: a later one finds the state in the engine's cache, as in serving."""


def missing(
    examples: Mapping[str, list[Example]],
    asked: Mapping[str, Mapping[Step, Query]],
    journal: ReadsFile,
    *,
    too_long: bool = False,
) -> Work:
    """With `too_long`, also the reads that were refused as that."""
    work: dict[str, list[tuple[Example, Query]]] = {}
    for name, steps in asked.items():
        for example in examples[name]:
            key = example.key
            for query in steps.values():
                if (key, query.key) not in journal.reads or (too_long and not journal.answered((key, query.key))):
                    work.setdefault(key, []).append((example, query))
    return list(work.values())


async def read_all(decider: Decider, work: Work, journal: ReadsFile, concurrency: int, progress: Progress) -> None:
    async def read_row(row: list[tuple[Example, Query]]) -> None:
        for example, query in row:
            if not journal.answered((example.key, query.key)):
                await _read(decider, example, query, journal)
            advance()

    with progress.counting("Reading", sum(map(len, work))) as advance:
        await for_each(work[:1], read_row, 1)  # alone, so that the options are cached before the rest arrive
        await for_each(work[1:], read_row, concurrency)


async def _read(decider: Decider, example: Example, query: Query, journal: ReadsFile) -> None:
    assert journal.source is not None
    options = query.options.model_copy(update={"priority": "bulk"})
    request = Request(
        state=example.state, model=journal.source.model, questions=dict(query.questions), x_options=options
    )
    try:
        reply = await decider.decide(request)
    except Unanswerable as error:
        raise Unanswerable(f"{example.where}: {error.cause}", error.fix) from None
    except InvalidRequest as error:
        if not any(problem.type == ContextOverflow.kind for problem in error.problems):
            raise UsageError(f"{example.where}: {error.message}") from None
        if (example.key, query.key) not in journal.reads:
            journal.add(Read(row=example.key, asked=query.key, logprobs=None))
        return
    if reply.x_fingerprint not in (None, journal.source.fingerprint):
        raise SetupError("the server changed its model or prompt during the run", "run the command again")
    for name in query.questions:
        journal.add(_recorded(example, replace(query, name=name), reply))


def _recorded(example: Example, query: Query, reply: Reply) -> Read:
    answer, usage, sharing = reply.answers[query.name], reply.usage, len(query.questions)
    named, mass = answer.probabilities, answer.x_label_mass or 1.0
    computed = usage.input_tokens if usage.x_computed_tokens is None else usage.x_computed_tokens
    return Read(
        row=example.key,
        asked=query.key,
        logprobs=[math.log(max(named[each] * mass, _SMALLEST)) for each in query.questions[query.name].outcomes],
        tokens=(computed + (usage.x_reasoning_tokens or 0)) / sharing,
        cached=(usage.x_cached_tokens or 0) / sharing,
        reads=(usage.x_reads or sharing) / sharing,
        late=answer.x_reason == "deadline",
    )


def recall(
    question: Question,
    examples: Sequence[Example],
    asked: Mapping[Step, Query],
    journal: ReadsFile,
    sharing: Sequence[Query] = (),
) -> tuple[Evidence, list[Example]]:
    """The evidence, and the examples left out of it because the server refuses them as too long.

    `sharing` are the reads, of this question and of others, that have one state's tokens in common.
    """
    kept: list[tuple[Example, list[Read]]] = []
    too_long = []
    for example in examples:
        reads = [_fairly_priced(example.key, query, sharing, journal) for query in asked.values()]
        if any(read.logprobs is None for read in reads):
            too_long.append(example)
        elif any(len(read.logprobs or ()) != len(question.outcomes) for read in reads):
            raise UsageError(f"{journal.path} is damaged", "delete it to read the rows again")
        else:
            kept.append((example, reads))
    if not kept:
        raise UsageError("every row is too long for the model's context", "shorten the rows or the question")
    labels = np.array([question.outcomes.index(example.label) for example, _ in kept])
    fair = np.array([example.fair for example, _ in kept])
    steps = {step: _stacked([reads[index] for _, reads in kept]) for index, step in enumerate(asked)}
    return Evidence(question.outcomes, labels, fair, steps), too_long


def _fairly_priced(row: str, query: Query, sharing: Sequence[Query], journal: ReadsFile) -> Read:
    """Whichever question came first paid for the state. Spread that, or it alone would shun the plain read."""
    read = journal.reads[row, query.key]
    if query not in sharing:
        return read
    others = [each for other in sharing if (each := journal.reads.get((row, other.key))) and each.logprobs]
    spared = read.cached - fmean(each.cached for each in others or [read])
    return read.model_copy(update={"tokens": max(read.tokens + spared, 0)})


def _stacked(reads: Sequence[Read]) -> Reads:
    return Reads(
        probabilities=normalised(np.array([read.logprobs for read in reads])),
        tokens=np.array([read.tokens for read in reads], dtype=np.float64),
        reads=np.array([read.reads for read in reads], dtype=np.float64),
        late=np.array([read.late for read in reads]),
    )
