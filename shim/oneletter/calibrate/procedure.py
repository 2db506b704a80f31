"""Calibrate one question from recorded reads. No model and no file is touched here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from oneletter.calibrate.certificate import Flags, certify, errors_allowed, plan_thresholds, rows_needed
from oneletter.calibrate.fitting import Fit, Ints, fit_correction
from oneletter.calibrate.policy import Answers, Forecast, Policy, Reads, cheapest, forecast_policies, replay
from oneletter.decide.gates.correction import Floats
from oneletter.decide.gates.profile import Certificate
from oneletter.wire.reply import Step


@dataclass(frozen=True)
class Goal:
    max_error: float
    holdout: float = 0.5
    """The share of the fair rows that is kept for the certificate."""
    person_cost: float = 5.0
    """How many plain reads it is worth to spare a person one row."""
    budget: float | None = None
    """The most computed tokens a row, in plain reads."""


@dataclass(frozen=True)
class Evidence:
    """Labelled rows, no two alike, in an order that has nothing to do with their labels or reads."""

    outcomes: tuple[str, ...]
    labels: Ints
    fair: Flags
    """False for a row that was picked for being unsure."""
    steps: Mapping[Step, Reads]

    def __getitem__(self, rows: Flags | Ints) -> "Evidence":
        steps = {step: reads[rows] for step, reads in self.steps.items()}
        return Evidence(self.outcomes, self.labels[rows], self.fair[rows], steps)

    def answers(self, reads: Reads) -> Answers:
        return Answers.of(reads, self.labels, self.outcomes)

    @property
    def baseline(self) -> Step:
        return "read" if "read" in self.steps else next(iter(self.steps))

    def uncorrected(self) -> Answers:
        return self.answers(self.steps[self.baseline])


@dataclass(frozen=True)
class Learned:
    """The corrections and the policy, with how they did in cross-validation."""

    fits: Mapping[Step, Fit]
    policy: Policy
    estimates: list[Forecast]
    answers: Answers
    rows: int

    def answer(self, evidence: Evidence) -> Answers:
        steps = {}
        for step, _ in self.policy:
            reads = evidence.steps[step]
            steps[step] = evidence.answers(reads.giving(_correct(self.fits[step], reads)))
        return replay(self.policy, steps)


@dataclass(frozen=True)
class Outcome:
    """`before` and `after` are on the certificate's rows, or cross-validated where there is no certificate."""

    learned: Learned
    baseline: Step
    before: Answers
    after: Answers
    certificate: Certificate | None = None
    shortfall: str | None = None
    """Why nothing is certified."""


def calibrate(evidence: Evidence, goal: Goal) -> Outcome:
    held = evidence.fair & (evidence.fair.cumsum() <= goal.holdout * evidence.fair.sum())
    shortfall = _too_little(evidence, int(held.sum()), goal)
    if shortfall is None:
        learned, test = _learn(evidence[~held], goal, int(held.sum())), evidence[held]
        allowed = errors_allowed(len(test.labels), goal.max_error)
        thresholds = plan_thresholds(learned.answers.gating, learned.answers.wrong, allowed, len(evidence.outcomes))
        after = learned.answer(test)
        if certificate := certify(thresholds, after.gating, after.wrong, goal.max_error):
            return Outcome(learned, evidence.baseline, test.uncorrected(), after, certificate)
        shortfall = _too_wrong(after.wrong[after.gating >= thresholds[0]], goal)
    learned = _learn(evidence, goal, int(held.sum()))  # nothing is certified, so no row needs keeping apart
    before = evidence[_telling(evidence)].uncorrected()
    return Outcome(learned, evidence.baseline, before, learned.answers, shortfall=shortfall)


def _telling(evidence: Evidence) -> Flags:
    """The rows that say most about real traffic."""
    return evidence.fair if evidence.fair.any() else ~evidence.fair


def _correct(fit: Fit, reads: Reads) -> Floats:
    return np.where(reads.late[:, None], reads.probabilities, fit.correction.apply(reads.probabilities))


def _learn(evidence: Evidence, goal: Goal, held: int) -> Learned:
    telling = _telling(evidence)
    sample = evidence[telling]
    fits, steps = {}, {}
    for step, reads in evidence.steps.items():
        fits[step] = fit_correction(reads.probabilities[~reads.late], evidence.labels[~reads.late])
        unseen = reads.probabilities.copy()
        unseen[~reads.late] = fits[step].unseen
        steps[step] = sample.answers(reads.giving(unseen)[telling])
    estimates = forecast_policies(steps, errors_allowed(held, goal.max_error))
    policy = cheapest(
        estimates,
        rows=len(sample.labels),
        min_accuracy=sample.uncorrected().accuracy,
        person_cost=goal.person_cost,
        budget=goal.budget,
    ).policy
    return Learned(fits, policy, estimates, replay(policy, steps), len(evidence.labels))


def _too_little(evidence: Evidence, held: int, goal: Goal) -> str | None:
    fair, needed = evidence.labels[evidence.fair], rows_needed(goal.max_error)
    need = (
        f"a bound of {as_given(goal.max_error)} needs at least {math.ceil(needed / goal.holdout)} distinct rows "
        f"({needed} held out, all right), and more if the model makes mistakes"
    )
    if not len(fair):
        return f"rows picked for review are not a fair sample; drawn at random, {need}"
    if len(set(fair.tolist())) == 1:
        return f"every row has the label {evidence.outcomes[fair[0]]!r}; with at least two labels among them, {need}"
    return f"there are {len(fair)} rows, and {need}" if held < needed else None


def _too_wrong(wrong: Flags, goal: Goal) -> str:
    return (
        f"{wrong.sum()} of the {len(wrong)} surest held-out answers were wrong, which does not show "
        f"{as_given(goal.max_error)} (that takes {rows_needed(goal.max_error)} with none wrong, and more with some); "
        "label more rows or accept more error"
    )


def as_given(share: float) -> str:
    """A bound as the user gave it: 5%, 2.5%."""
    return f"{100 * share:g}%"
