"""Replay recorded reads through ladders of steps, and find the cheapest. A person is the last and dearest step."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from oneletter.calibrate.certificate import cuts, expected_wrong
from oneletter.calibrate.fitting import Ints
from oneletter.decide.gates.correction import Floats
from oneletter.decide.gates.ladder import LADDER, Climb, Flags, gating
from oneletter.wire.reply import Step

Policy = tuple[tuple[Step, float], ...]
"""Steps in order, each with the top probability at which an answer stops there."""

_STOP_SHARES = np.array([0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5])
_ENCODER_SHARES = np.array([1, *_STOP_SHARES, 0.35, 0.2])  # it costs nothing, so it is worth having for a few rows
_ENCODER_ALONE: Policy = (("encoder", 0.0),)
_BELOW_ONE_SOURCE = 0.01
_BELOW_ANY = 0.02


@dataclass(frozen=True)
class Reads:
    """What one step gave for one question, a row each."""

    probabilities: Floats
    tokens: Floats
    reads: Floats
    late: Flags
    """Where the step gave no answer: reasoning ran out of time, or the row is too long for the model."""

    def __getitem__(self, rows: Flags | Ints) -> "Reads":
        return Reads(self.probabilities[rows], self.tokens[rows], self.reads[rows], self.late[rows])

    def giving(self, probabilities: Floats) -> "Reads":
        return replace(self, probabilities=probabilities)


def most_probable(probabilities: Floats, outcomes: Sequence[str]) -> Ints:
    by_name = np.array(sorted(range(len(outcomes)), key=outcomes.__getitem__))  # a tie goes as on the wire
    return np.asarray(by_name[probabilities[:, by_name].argmax(axis=1)])


@dataclass(frozen=True)
class Answers:
    """How a policy did, a row each."""

    top: Floats
    chosen: Ints
    labels: Ints
    tokens: Floats
    reads: Floats
    late: Flags
    stage: Ints
    unfamiliar: Flags
    """Where the answer is the encoder's, on a text unlike those it learned from."""

    @classmethod
    def of(cls, reads: Reads, labels: Ints, outcomes: Sequence[str]) -> "Answers":
        chosen = most_probable(reads.probabilities, outcomes)
        top = reads.probabilities.max(axis=1)
        first, familiar = np.zeros_like(labels), np.zeros(len(labels), dtype=np.bool_)
        return cls(top, chosen, labels, reads.tokens, reads.reads, reads.late, first, familiar)

    @property
    def wrong(self) -> Flags:
        return np.asarray(self.chosen != self.labels)

    @property
    def gating(self) -> Floats:
        return gating(self.top, self.late, self.unfamiliar)

    @property
    def accuracy(self) -> float:
        return 1 - float(self.wrong.mean())


def replay(policy: Policy, steps: Mapping[Step, Answers]) -> Answers:
    """What the server would answer, given what each step says of every row."""
    first = steps[policy[0][0]]
    climb = Climb(len(first.top))
    chosen, tokens, reads = first.chosen, np.zeros(len(first.top)), np.zeros(len(first.top))
    for step, stop in policy:
        said = steps[step]
        tokens, reads = tokens + climb.climbing * said.tokens, reads + climb.climbing * said.reads
        chosen = np.where(climb.take(stop, said.top, said.late, said.unfamiliar), said.chosen, chosen)
    return Answers(climb.top, chosen, first.labels, tokens, reads, climb.late, climb.stage, climb.unfamiliar)


@dataclass(frozen=True)
class Forecast:
    """What the fitting rows suggest of a policy."""

    policy: Policy
    cost: float
    """Computed tokens, in plain reads."""
    automated: float
    accuracy: float


def forecast_policies(
    alone: Mapping[Step, Answers], joined: Mapping[Step, Answers], allowed: Ints, plain_read: float
) -> list[Forecast]:
    """Every ladder worth trying, cheapest first. `joined` has the encoder, and each read as it is after the encoder."""
    unit = max(plain_read, 1.0)
    estimates = []
    for policy in _policies(alone, joined):
        answers = replay(policy, joined if policy[0][0] == "encoder" else alone)
        cost = float(answers.tokens.mean()) / unit
        estimates.append(Forecast(policy, cost, automated(answers, allowed), answers.accuracy))
    return sorted(estimates, key=lambda estimate: (estimate.cost, len(estimate.policy)))


def cheapest(
    estimates: Sequence[Forecast], *, rows: int, min_accuracy: float, person_cost: float, budget: float | None
) -> Forecast:
    """The fewest tokens among the policies whose whole cost, people included, is within noise of the lowest."""
    affordable = [each for each in estimates if budget is None or each.cost <= budget] or estimates[:1]
    best_accuracy = max(each.accuracy for each in affordable)
    floor = min(min_accuracy, best_accuracy)
    if any(each.policy[0][0] == "encoder" for each in affordable):
        # It is free, so it would win on cost wherever little can be certified, however often it is wrong.
        one_source = max((each.accuracy for each in affordable if len(each.policy) == 1), default=0)
        floor = max(floor, one_source - _BELOW_ONE_SOURCE, best_accuracy - _BELOW_ANY)
    accurate = [each for each in affordable if each.accuracy >= floor]
    if any(each.policy[0][0] == "encoder" and len(each.policy) > 1 for each in accurate):
        # Where there is a model, an unfamiliar text should reach it, though the fitting rows hold few to show that.
        accurate = [each for each in accurate if each.policy != _ENCODER_ALONE]

    def whole_cost(estimate: Forecast) -> float:
        return estimate.cost + person_cost * (1 - estimate.automated)

    best = min(accurate, key=whole_cost)
    noise = person_cost * (best.automated * (1 - best.automated) / rows) ** 0.5
    return next(each for each in accurate if whole_cost(each) <= whole_cost(best) + noise)


def _policies(alone: Mapping[Step, Answers], joined: Mapping[Step, Answers]) -> Iterator[Policy]:
    yield from _of_reads(alone)
    if "encoder" in joined:
        yield _ENCODER_ALONE
        behind = list(_of_reads({step: joined[step] for step in alone}))
        for stop in (1.0, *map(float, cuts(joined["encoder"].top, _ENCODER_SHARES))):
            yield from ((("encoder", stop), *rest) for rest in behind)


def _of_reads(steps: Mapping[Step, Answers]) -> Iterator[Policy]:
    """Those in which most rows stop at the first."""
    order = [step for step in LADDER if step in steps]
    stops = {step: [float(cut) for cut in cuts(steps[step].top, _STOP_SHARES) if cut > 0] for step in order}
    for length in range(1, len(order) + 1):
        for ladder in itertools.combinations(order, length):
            if "reread" in ladder and "read" in order and "read" not in ladder:
                continue  # it is priced as following the read, with the state in the engine's cache
            for chosen in itertools.product(*(stops[step] for step in ladder[:-1])):
                yield tuple(zip(ladder, (*chosen, 0.0), strict=True))


def automated(answers: Answers, allowed: Ints) -> float:
    """The largest share that a certificate on `len(allowed) - 1` rows could be expected to cover."""
    top = answers.gating
    order = np.argsort(-top, kind="stable")[: (top > 0).sum()]
    scale = (len(allowed) - 1) / len(top)
    errors = expected_wrong(top, answers.wrong)[order].cumsum() * scale
    counts = (np.arange(1, len(order) + 1) * scale).astype(np.int64)
    passing = np.flatnonzero(errors.round() <= allowed[counts])
    return float(passing[-1] + 1) / len(top) if len(passing) else 0.0
