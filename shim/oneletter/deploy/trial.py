"""How right and how quick a deployment is, on text that is made up here."""

import random
import time
from dataclasses import dataclass, field
from statistics import median

from oneletter.bench import retrieval
from oneletter.concurrency import for_each
from oneletter.decide.decider import Decider
from oneletter.deploy.doctor.probes import asking
from oneletter.errors import InvalidRequest
from oneletter.progress import Progress
from oneletter.report.blocks import Grid, Section, number, percent
from oneletter.wire.reply import Usage
from oneletter.wire.request import parse_request

_THINGS = ("parcel", "invoice", "refund", "order", "payment", "contract", "ticket", "receipt")
_DEEDS = ("delayed", "changed", "cancelled", "approved", "replaced", "checked", "lost")
_TOKENS_A_SENTENCE = 10


@dataclass(frozen=True)
class Workload:
    state_tokens: int
    questions: int
    requests: int
    at_once: int = 1


_WORKLOADS = (
    Workload(100, 1, 10),
    Workload(750, 1, 10),
    Workload(750, 16, 5),
    Workload(8000, 1, 3),
    Workload(700, 4, 64, at_once=32),
)


@dataclass(frozen=True)
class Speed:
    workload: Workload
    median_s: float
    slowest_s: float
    questions_a_second: float
    input_tokens: float
    computed_tokens: float | None
    """Like `input_tokens`, for one request."""


@dataclass
class Tally:
    """The retrieval suite's items of one size."""

    characters: int
    right: int = 0
    wrong: int = 0
    refused: int = 0
    """As too long for the context."""


@dataclass
class Trial:
    """It fills as it runs, so that a crash leaves what was measured before it."""

    retrieval: list[Tally] = field(default_factory=list)
    speed: list[Speed] = field(default_factory=list)

    async def run(self, decider: Decider, progress: Progress) -> None:
        await self._retrieve(decider, progress)
        with progress.counting("Speed", len(_WORKLOADS)) as advance:
            for workload in _WORKLOADS:
                try:
                    self.speed.append(await _timed(decider, workload))
                except InvalidRequest:
                    progress.say(f"Left out of the speed table: states of {workload.state_tokens:,} tokens")
                advance()

    async def _retrieve(self, decider: Decider, progress: Progress) -> None:
        """The items of `oneletter suite`."""
        items = [(size, task) for size in retrieval.SIZES for task in retrieval.generate([size])]
        with progress.counting("Retrieval", len(items)) as advance:
            for size, task in items:
                if not self.retrieval or self.retrieval[-1].characters != size:
                    self.retrieval.append(Tally(size))
                tally = self.retrieval[-1]
                body = {"state": task.state, "questions": {"q": task.question}, "x_options": {"raw": True}}
                request = parse_request(body)
                try:
                    found = (await decider.decide(request)).answers["q"].probabilities
                except InvalidRequest:
                    tally.refused += 1
                else:
                    right = max(found, key=found.__getitem__) == task.expected
                    tally.right += right
                    tally.wrong += not right
                advance()

    @property
    def accuracy(self) -> float | None:
        """Of the items that fit the context."""
        answered = sum(each.right + each.wrong for each in self.retrieval)
        return sum(each.right for each in self.retrieval) / answered if answered else None

    def sections(self) -> list[Section]:
        tallies = [(f"{each.characters:,}", each.right, each.wrong, each.refused) for each in self.retrieval]
        retrieved = Grid(("Characters", "Right", "Wrong", "Too long"), tallies, 0)
        header = ("State", "Questions", "At once", "Median s", "Slowest s", "Questions/s", "Tokens in", "Computed")
        return [
            Section(f"Retrieval: {percent(self.accuracy)} right", [retrieved]),
            Section("Speed", [Grid(header, [_row(each) for each in self.speed], 0)]),
        ]


def _row(speed: Speed) -> list[object]:
    work = speed.workload
    times = [number(speed.median_s), number(speed.slowest_s), number(speed.questions_a_second, 1)]
    tokens = [number(speed.input_tokens, 0), number(speed.computed_tokens, 0)]
    return [work.state_tokens, work.questions, work.at_once, *times, *tokens]


def _fresh_state(tokens: int) -> str:
    """Unseeded, so that a second run finds nothing in the engine's cache."""
    sentences = (
        f"The {random.choice(_THINGS)} was {random.choice(_DEEDS)} after the {random.choice(_THINGS)} last week."
        for _ in range(tokens // _TOKENS_A_SENTENCE)
    )
    return f"{random.randrange(10**6)}. {' '.join(sentences)}"


async def _timed(decider: Decider, workload: Workload) -> Speed:
    questions = [f"Was the {_THINGS[day % len(_THINGS)]} lost on day {day}?" for day in range(workload.questions)]
    requests = [asking(_fresh_state(workload.state_tokens), *questions) for _ in range(workload.requests + 1)]
    await decider.decide(requests.pop())  # a new shape of batch may compile a kernel
    seconds, usages = [], []

    async def work(index: int) -> None:
        began = time.perf_counter()
        usages.append((await decider.decide(requests[index])).usage)
        seconds.append(time.perf_counter() - began)

    started = time.perf_counter()
    await for_each(range(len(requests)), work, workload.at_once)
    rate = len(requests) * len(questions) / (time.perf_counter() - started)
    total = sum(usages, Usage())
    computed = None if total.x_computed_tokens is None else total.x_computed_tokens / len(requests)
    return Speed(workload, median(seconds), max(seconds), rate, total.input_tokens / len(requests), computed)
