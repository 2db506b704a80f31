"""Replay recorded reads through ladders of steps, and find the cheapest. A person is the last and dearest step."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from oneletter.calibrate.certificate import Flags, cuts, expected_wrong
from oneletter.calibrate.fitting import Ints
from oneletter.decide.gates.correction import Floats
from oneletter.decide.gates.profile import LADDER
from oneletter.wire.reply import Step

Policy = tuple[tuple[Step, float], ...]
"""Steps in order, each with the top probability at which an answer stops there."""

_STOP_SHARES = np.array([0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5])
_NEVER_ACTS = -1.0


@dataclass(frozen=True)
class Reads:
    """What one step gave for one question, a row each."""

    probabilities: Floats
    tokens: Floats
    reads: Floats
    late: Flags
    """Where reasoning ran out of time."""

    def __getitem__(self, rows: Flags | Ints) -> "Reads":
        return Reads(self.probabilities[rows], self.tokens[rows], self.reads[rows], self.late[rows])

    def giving(self, probabilities: Floats) -> "Reads":
        return replace(self, probabilities=probabilities)


@dataclass(frozen=True)
class Answers:
    """How a policy did, a row each."""

    top: Floats
    wrong: Flags
    tokens: Floats
    reads: Floats
    late: Flags
    stage: Ints

    @classmethod
    def of(cls, reads: Reads, labels: Ints, outcomes: Sequence[str]) -> "Answers":
        by_name = np.array(sorted(range(len(outcomes)), key=outcomes.__getitem__))  # a tie goes as on the wire
        chosen = by_name[reads.probabilities[:, by_name].argmax(axis=1)]
        top = reads.probabilities.max(axis=1)
        return cls(top, chosen != labels, reads.tokens, reads.reads, reads.late, np.zeros_like(labels))

    @property
    def gating(self) -> Floats:
        """What is compared with the threshold for `act`."""
        return np.where(self.late, _NEVER_ACTS, self.top)

    @property
    def accuracy(self) -> float:
        return 1 - float(self.wrong.mean())


def replay(policy: Policy, steps: Mapping[Step, Answers]) -> Answers:
    """What `decide.gated` would answer."""
    so_far = steps[policy[0][0]]
    climbing = np.ones(len(so_far.top), dtype=np.bool_)
    for (_, stop), (step, _) in itertools.pairwise(policy):
        climbing &= so_far.top < stop
        further = steps[step]
        taken = climbing & ~further.late
        so_far = Answers(
            top=np.where(taken, further.top, so_far.top),
            wrong=np.where(taken, further.wrong, so_far.wrong),
            tokens=so_far.tokens + climbing * further.tokens,
            reads=so_far.reads + climbing * further.reads,
            late=so_far.late | (climbing & further.late),
            stage=so_far.stage + climbing,
        )
    return so_far


@dataclass(frozen=True)
class Forecast:
    """What the fitting rows suggest of a policy."""

    policy: Policy
    cost: float
    """Computed tokens, in plain reads."""
    automated: float
    accuracy: float


def forecast_policies(steps: Mapping[Step, Answers], allowed: Ints) -> list[Forecast]:
    """Every ladder of these steps in which most rows stop at the first, cheapest first."""
    unit = max(float(steps.get("read", next(iter(steps.values()))).tokens.mean()), 1.0)
    estimates = []
    for policy in _policies(steps):
        answers = replay(policy, steps)
        cost = float(answers.tokens.mean()) / unit
        estimates.append(Forecast(policy, cost, _automated(answers, allowed), answers.accuracy))
    return sorted(estimates, key=lambda estimate: (estimate.cost, len(estimate.policy)))


def cheapest(
    estimates: Sequence[Forecast], *, rows: int, min_accuracy: float, person_cost: float, budget: float | None
) -> Forecast:
    """The fewest tokens among the policies whose whole cost, people included, is within noise of the lowest."""
    affordable = [each for each in estimates if budget is None or each.cost <= budget] or estimates[:1]
    floor = min(min_accuracy, max(each.accuracy for each in affordable))
    accurate = [each for each in affordable if each.accuracy >= floor]

    def whole_cost(estimate: Forecast) -> float:
        return estimate.cost + person_cost * (1 - estimate.automated)

    best = min(accurate, key=whole_cost)
    noise = person_cost * (best.automated * (1 - best.automated) / rows) ** 0.5
    return next(each for each in accurate if whole_cost(each) <= whole_cost(best) + noise)


def _policies(steps: Mapping[Step, Answers]) -> Iterator[Policy]:
    order = [step for step in LADDER if step in steps]
    stops = {step: [float(cut) for cut in cuts(steps[step].top, _STOP_SHARES) if cut > 0] for step in order}
    for length in range(1, len(order) + 1):
        for ladder in itertools.combinations(order, length):
            if "reread" in ladder and "read" in order and "read" not in ladder:
                continue  # its cost was measured after the read, with the state in the engine's cache
            for chosen in itertools.product(*(stops[step] for step in ladder[:-1])):
                yield tuple(zip(ladder, (*chosen, 0.0), strict=True))


def _automated(answers: Answers, allowed: Ints) -> float:
    """The largest share that a certificate on `len(allowed) - 1` rows could be expected to cover."""
    gating = answers.gating
    order = np.argsort(-gating, kind="stable")[: (~answers.late).sum()]
    scale = (len(allowed) - 1) / len(gating)
    errors = expected_wrong(gating, answers.wrong)[order].cumsum() * scale
    counts = (np.arange(1, len(order) + 1) * scale).astype(np.int64)
    passing = np.flatnonzero(errors.round() <= allowed[counts])
    return float(passing[-1] + 1) / len(gating) if len(passing) else 0.0
