"""Run the whole calibration on invented models whose true error is known, and count the broken bounds.

    python -m benchmarks.calibration.simulate [DRAWS_PER_SHAPE] > benchmarks/calibration/runs/simulation.json

A draw labels a few hundred rows from a population, calibrates on them, and then measures the certified policy on the
whole population. Rows are drawn with replacement, so that measurement is the exact truth.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from oneletter.calibrate.fitting import Ints
from oneletter.calibrate.policy import Reads
from oneletter.calibrate.procedure import Evidence, Goal, calibrate
from oneletter.decide.gates.correction import Floats, normalised
from oneletter.wire.reply import Step

POPULATION = 5000

Random = np.random.Generator
World = tuple[Ints, dict[Step, Floats]]
"""Labels, and each step's logits."""


def honest(random: Random, labels: Ints, outcomes: int, skill: float) -> Floats:
    """Logits that are exactly calibrated where the labels are uniform."""
    return skill * (skill * np.eye(outcomes)[labels] + random.normal(size=(len(labels), outcomes)))


def easy(random: Random) -> World:
    """Two outcomes, 92% right, and three times too sure."""
    labels = random.integers(2, size=POPULATION)
    return labels, {"read": 3 * honest(random, labels, 2, 2.0)}


def ladder(random: Random) -> World:
    """Five outcomes. The cheap step is weaker and has favourite letters."""
    labels = random.integers(5, size=POPULATION)
    cheap = 2 * honest(random, labels, 5, 2.0) + np.array([3, 0, 0, -2, 1])
    return labels, {"options-first": cheap, "read": 1.5 * honest(random, labels, 5, 2.8)}


def confused(random: Random) -> World:
    """Six outcomes, of which the model swaps two: only a matrix puts that right."""
    labels = random.integers(6, size=POPULATION)
    return labels, {"read": honest(random, labels, 6, 2.5)[:, [1, 0, 2, 3, 4, 5]]}


def rare(random: Random) -> World:
    """One row in seven is a yes, and the model's logits are coarse, so that many are equal."""
    labels = (random.random(POPULATION) > 1 / 7).astype(np.int64)
    return labels, {"read": honest(random, labels, 2, 1.5).round()}


def surely_wrong(random: Random) -> World:
    """The model's surest answers are wrong more often than its middling ones."""
    labels = random.integers(3, size=POPULATION)
    logits = honest(random, labels, 3, 2.8)
    fooled = random.random(POPULATION) < 0.03
    logits[fooled] = 20 * np.eye(3)[(labels[fooled] + 1) % 3]
    return labels, {"read": logits}


def just_over(random: Random) -> World:
    """About 11.5% wrong at every level of confidence: the hardest case for a 10% bound."""
    said = random.integers(2, size=POPULATION)
    labels = np.where(np.arange(POPULATION) < 0.115 * POPULATION, 1 - said, said)
    return labels, {"read": np.eye(2)[said] * random.uniform(1, 6, size=(POPULATION, 1))}


@dataclass(frozen=True)
class Shape:
    world: Callable[[Random], World]
    rows: int
    max_error: float


SHAPES = (
    Shape(easy, 300, 0.10),
    Shape(ladder, 300, 0.10),
    Shape(confused, 300, 0.15),
    Shape(rare, 600, 0.05),
    Shape(surely_wrong, 400, 0.10),
    Shape(just_over, 300, 0.10),
)


@dataclass(frozen=True)
class Tally:
    draws: int
    broken: int
    shares: Floats
    """The true share automated in each draw: 0 where nothing was certified."""


def population(world: World) -> Evidence:
    labels, logits = world
    ones = np.ones(len(labels))
    steps = {
        step: Reads(normalised(each), ones * (25 if step == "options-first" else 180), ones, ones == 0)
        for step, each in logits.items()
    }
    outcomes = tuple("abcdef"[: next(iter(logits.values())).shape[1]])
    return Evidence(outcomes, labels, ones == 1, steps)


def simulate(shape: Shape, draws: int, seed: int = 0) -> Tally:
    random = np.random.default_rng(seed)
    everyone = population(shape.world(random))
    broken, shares = 0, np.zeros(draws)
    for draw in range(draws):
        outcome = calibrate(everyone[random.integers(POPULATION, size=shape.rows)], Goal(shape.max_error))
        if outcome.certificate is not None:
            truth = outcome.learned.answer(everyone)
            acted = truth.gating >= outcome.certificate.act
            broken += bool(truth.wrong[acted].mean() > shape.max_error)
            shares[draw] = acted.mean()
    return Tally(draws, broken, shares)


def main(draws: int = 1000) -> None:
    found = []
    for shape in SHAPES:
        tally = simulate(shape, draws)
        found.append(
            {
                "shape": shape.world.__name__,
                "rows": shape.rows,
                "max_error": shape.max_error,
                "draws": draws,
                "broken": tally.broken,
                "certified": int((tally.shares > 0).sum()),
                "over_half": int((tally.shares > 0.5).sum()),
                "mean_share": round(float(tally.shares.mean()), 4),
            }
        )
        print(found[-1], file=sys.stderr)
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
