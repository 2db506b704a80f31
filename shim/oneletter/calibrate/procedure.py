"""Calibrate one question from recorded reads. No model and no file is touched here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from oneletter.calibrate.certificate import RISK, certify, errors_allowed, plan_thresholds, rows_needed
from oneletter.calibrate.fitting import MIN_ROWS, Fit, Ints, fit_correction
from oneletter.calibrate.heads import Embedded, fit_blend, fit_encoder
from oneletter.calibrate.policy import Answers, Forecast, Policy, Reads, cheapest, forecast_policies, replay
from oneletter.decide.gates.correction import Floats
from oneletter.decide.gates.drift import usual_traffic
from oneletter.decide.gates.ladder import EncoderStage, Flags, Hunch, ReadStage, Stage
from oneletter.decide.gates.profile import Certificate
from oneletter.wire.reply import ReadStep, Step
from oneletter.wire.request import Options

SKIPPED = -1
"""The label of a row that its labeller passed over. No answer equals it, so any answer is wrong."""


@dataclass(frozen=True)
class Goal:
    max_error: float
    holdout: float = 0.5
    """The share of the fair rows that is kept for the certificate."""
    person_cost: float = 5.0
    """How many plain reads it is worth to spare a person one row."""
    budget: float | None = None
    """The most computed tokens a row, in plain reads."""
    risk: float = RISK
    """The chance of a false certificate that this test may take."""
    suspends: bool = True
    """Whether the server's alarm turns `act` into `confirm`."""


@dataclass(frozen=True)
class Evidence:
    """Labelled rows, no two alike, in an order that has nothing to do with their labels or reads."""

    outcomes: tuple[str, ...]
    labels: Ints
    fair: Flags
    """False for a row that was picked for being unsure."""
    steps: Mapping[ReadStep, Reads]
    embedded: Embedded | None = None
    options: Mapping[ReadStep, Options] = field(default_factory=dict)
    """What each step was read with."""
    plain_read: float | None = None
    """Its price in tokens, where it is known without that step's reads."""
    certifying: Flags | None = None
    """The rows to test on, where they were fixed before they were labelled. Such a row's label may be SKIPPED."""

    def __getitem__(self, rows: Flags | Ints) -> "Evidence":
        steps = {step: reads[rows] for step, reads in self.steps.items()}
        embedded = self.embedded[rows] if self.embedded else None
        certifying = None if self.certifying is None else self.certifying[rows]
        labels, fair = self.labels[rows], self.fair[rows]
        return replace(self, labels=labels, fair=fair, steps=steps, embedded=embedded, certifying=certifying)

    def answers(self, reads: Reads) -> Answers:
        return Answers.of(reads, self.labels, self.outcomes)

    def guesses(self, hunch: Hunch) -> Answers:
        free = np.zeros(len(self.labels))
        return replace(self.answers(Reads(hunch.probabilities, free, free, free > 0)), unfamiliar=hunch.unfamiliar)

    @property
    def baseline(self) -> ReadStep | None:
        return "read" if "read" in self.steps else next(iter(self.steps), None)

    def uncorrected(self) -> Answers | None:
        return self.answers(self.steps[self.baseline]) if self.baseline else None


@dataclass(frozen=True)
class Learned:
    """The stages of the policy, with how they did in cross-validation."""

    fits: Mapping[Step, Fit]
    stages: tuple[Stage, ...]
    estimates: list[Forecast]
    answers: Answers
    rows: int

    @property
    def policy(self) -> Policy:
        return tuple((stage.step, stage.stop) for stage in self.stages)

    def answer(self, evidence: Evidence) -> Answers:
        steps: dict[Step, Answers] = {}
        hunch = None
        for stage in self.stages:
            if isinstance(stage, EncoderStage):
                assert evidence.embedded is not None
                hunch = stage.judge(evidence.embedded.vectors)
                steps[stage.step] = evidence.guesses(hunch)
            else:
                reads = evidence.steps[stage.step]
                steps[stage.step] = evidence.answers(_unless_late(reads, stage.judge(reads.probabilities, hunch)))
        return replay(self.policy, steps)


@dataclass(frozen=True)
class Outcome:
    """`before` and `after` are on the certificate's rows, or cross-validated where there is no certificate."""

    outcomes: tuple[str, ...]
    learned: Learned
    baseline: Step | None
    before: Answers | None
    """None where no model was asked."""
    after: Answers
    certificate: Certificate | None = None
    shortfall: str | None = None
    """Why nothing is certified."""


def calibrate(evidence: Evidence, goal: Goal, barred: str | None = None) -> Outcome:
    """`barred` is a reason, known beforehand, why these rows can certify nothing."""
    held = evidence.certifying
    if held is None:
        held = evidence.fair & (evidence.fair.cumsum() <= goal.holdout * evidence.fair.sum())
    shortfall = barred or _too_little(evidence, int(held.sum()), goal)
    if shortfall is None:
        learned, test = learn(evidence[~held], goal, int(held.sum())), evidence[held]
        allowed = errors_allowed(len(test.labels), goal.max_error, goal.risk)
        thresholds = plan_thresholds(learned.answers.gating, learned.answers.wrong, allowed, len(evidence.outcomes))
        after = learned.answer(test)
        if certificate := certify(thresholds, after.gating, after.wrong, goal.max_error, goal.risk):
            usual = usual_traffic(after.top.tolist(), _unfamiliar(learned.stages[0], test))
            certificate = certificate.model_copy(update={"usual": usual, "suspends": goal.suspends})
            return Outcome(evidence.outcomes, learned, evidence.baseline, test.uncorrected(), after, certificate)
        shortfall = _too_wrong(after.wrong[after.gating >= thresholds[0]], goal)
    if evidence.certifying is not None:  # they are to be tested on again, among more
        evidence = evidence[~held]
    learned = learn(evidence, goal, int(held.sum()))
    before = evidence[_telling(evidence)].uncorrected()
    return Outcome(evidence.outcomes, learned, evidence.baseline, before, learned.answers, shortfall=shortfall)


def _unfamiliar(first: Stage, evidence: Evidence) -> int:
    if isinstance(first, EncoderStage) and evidence.embedded:
        return int(first.judge(evidence.embedded.vectors).unfamiliar.sum())
    return 0


def _telling(evidence: Evidence) -> Flags:
    """The rows that say most about real traffic."""
    return evidence.fair if evidence.fair.any() else ~evidence.fair


def _unless_late(reads: Reads, corrected: Floats) -> Reads:
    return reads.giving(np.where(reads.late[:, None], reads.probabilities, corrected))


def learn(evidence: Evidence, goal: Goal, held: int) -> Learned:
    """Fit every step and choose a ladder, from these rows alone, for a certificate on `held` others."""
    telling = _telling(evidence)
    sample, labels = evidence[telling], evidence.labels
    stages: dict[Step, Stage] = {}
    fits: dict[Step, Fit] = {}
    alone: dict[Step, Answers] = {}
    joined: dict[Step, Answers] = {}
    hunch = None
    # From a few rows, or from one label, a head would learn only to always say the same.
    if evidence.embedded and (not evidence.steps or (len(labels) >= MIN_ROWS and len(set(labels.tolist())) > 1)):
        stages["encoder"], hunch = fit_encoder(evidence.embedded, np.eye(len(evidence.outcomes))[labels])
        joined["encoder"] = sample.guesses(Hunch(hunch.probabilities[telling], hunch.unfamiliar[telling]))
    for step, reads in evidence.steps.items():
        done = ~reads.late
        fits[step] = fit_correction(reads.probabilities[done], labels[done])
        unseen, blend = reads.probabilities.copy(), None
        unseen[done] = fits[step].unseen
        alone[step] = sample.answers(reads.giving(unseen)[telling])
        if hunch:
            both = done & ~hunch.unfamiliar
            blend, unseen[both] = fit_blend(hunch.probabilities[both], unseen[both], labels[both])
            joined[step] = sample.answers(reads.giving(unseen)[telling])
        options = evidence.options.get(step, Options())
        stages[step] = ReadStage(step=step, options=options, correction=fits[step].correction, blend=blend)
    before = sample.uncorrected()
    plain_read = evidence.plain_read or (float(before.tokens.mean()) if before else 0)
    estimates = forecast_policies(alone, joined, errors_allowed(held, goal.max_error, goal.risk), plain_read)
    policy = cheapest(
        estimates,
        rows=len(sample.labels),
        min_accuracy=before.accuracy if before else 0,
        person_cost=goal.person_cost,
        budget=goal.budget,
    ).policy
    encoded = policy[0][0] == "encoder"
    unused = {} if encoded else {"blend": None}
    chosen = tuple(stages[step].model_copy(update={"stop": stop, **unused}) for step, stop in policy)
    return Learned(fits, chosen, estimates, replay(policy, joined if encoded else alone), len(labels))


def _too_little(evidence: Evidence, held: int, goal: Goal) -> str | None:
    fair = evidence.labels[evidence.fair & (evidence.labels != SKIPPED)]
    needed = rows_needed(goal.max_error, goal.risk)
    in_all = math.ceil(needed / goal.holdout) if evidence.certifying is None else 2 * needed
    need = (
        f"a bound of {as_given(goal.max_error)} needs at least {in_all} distinct rows "
        f"({needed} held out, all right), and more if the model makes mistakes"
    )
    if not len(fair):
        return f"rows picked for review are not a fair sample; drawn at random, {need}"
    if len(set(fair.tolist())) == 1:
        return f"every row has the label {evidence.outcomes[fair[0]]!r}; with at least two labels among them, {need}"
    return f"there are {evidence.fair.sum()} rows, and {need}" if held < needed else None


def _too_wrong(wrong: Flags, goal: Goal) -> str:
    needed = rows_needed(goal.max_error, goal.risk)
    return (
        f"{wrong.sum()} of the {len(wrong)} surest held-out answers were wrong, which does not show "
        f"{as_given(goal.max_error)} (that takes {needed} with none wrong, and more with some); "
        "label more rows or accept more error"
    )


def as_given(share: float) -> str:
    """A bound as the user gave it: 5%, 2.5%."""
    return f"{100 * share:g}%"
