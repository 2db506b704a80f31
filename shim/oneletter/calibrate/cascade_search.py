"""Finding the cheapest good cascade for one question, on the fitting rows alone. No model or file is touched.

1. Cross-validation: fit a stage for each step, and predict each fitting row without it.
2. Candidates: list the routes through those stages, and estimate each one's cost, coverage and accuracy.
3. Choice: take the cheapest that is accurate enough.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from oneletter.calibrate.embeddings import fit_encoder
from oneletter.calibrate.linear_probe import fit_blend
from oneletter.calibrate.misses import miss_targets
from oneletter.calibrate.outliers import OutlierFit
from oneletter.calibrate.predictions import CalibrationData, Predictions, Reads, Route, run_cascade
from oneletter.calibrate.risk_control import RISK, quantile_thresholds
from oneletter.calibrate.scaling import MIN_ROWS, Ints, fit_correction
from oneletter.calibrate.thresholds import (
    Goal,
    expected_coverage,
    protect_lost,
)
from oneletter.calibrate.wide_probe import fit_wide_probe
from oneletter.policy.cascade import STEP_ORDER, EncoderPrediction, Mask, ReadStage, Stage
from oneletter.schemas.reply import ReadStep, Step
from oneletter.schemas.request import Options

# The shares of rows that may stop at a stage. The encoder costs nothing, so it is worth having for a few rows.
_READ_STOP_SHARES = np.array([0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5])
_ENCODER_STOP_SHARES = np.array([1, *_READ_STOP_SHARES, 0.35, 0.2])
_ENCODER_ALONE: Route = (("encoder", 0.0),)

# Where the encoder is a candidate, the most accuracy that the choice may give up.
_SLACK_TO_BEST_SINGLE_STAGE = 0.01
_SLACK_TO_BEST_CASCADE = 0.02
_MOST_CHANGED = 0.02  # the share of answers that stopping at the encoder may change


@dataclass(frozen=True)
class CalibrationConfig:
    """What the user asks of a calibration."""

    max_error: float
    holdout: float | None = None
    """The share of the random rows that is kept for the certificate. None leaves it to `holdout_share`."""
    person_cost: float = 5.0
    """How many plain reads it is worth to spare a person one row."""
    budget: float | None = None
    """The most computed tokens for a row, in plain reads."""
    risk: float = RISK
    """The chance of a false certificate that this test may take."""
    suspends: bool = True
    """Whether the server's alarm turns `act` into `confirm`."""
    max_miss: Mapping[str, float] = field(default_factory=dict)
    """For some of the question's options, the share of their rows that may be gated `act` as something else."""

    def goal(self, outcomes: Sequence[str], fitting_labels: Ints, test_rows: int) -> Goal:
        """The bounds that follow from the request and from how common each label is."""
        misses = miss_targets(fitting_labels, outcomes, self.max_error, self.max_miss)
        return Goal(len(outcomes), self.max_error, test_rows, self.risk, misses)

    def final_goal(
        self, outcomes: Sequence[str], cross_validated: Predictions, test_rows: int
    ) -> tuple[Goal, list[int]]:
        """With a bound for each option that would be mostly missed. Also those that have too few rows for one."""
        goal = self.goal(outcomes, cross_validated.labels, test_rows)
        return protect_lost(cross_validated, goal, exempt=[outcomes.index(option) for option in self.max_miss])


@dataclass(frozen=True)
class CascadeEstimate:
    """How one candidate did in cross-validation."""

    route: Route
    cost: float
    """Computed tokens for a row, in plain reads."""
    automated: float
    accuracy: float
    changed: float
    """The share of its answers that would differ if the encoder passed every row on to the same reads."""


@dataclass(frozen=True)
class FittedCascade:
    """The chosen stages, with what cross-validation showed."""

    stages: tuple[Stage, ...]
    cross_validated: Predictions
    """Its out-of-fold answers on the representative rows."""
    rows: int
    """How many rows it was fitted on."""
    estimates: list[CascadeEstimate]
    """Every candidate, cheapest first."""
    out_of_fold: Predictions
    """Its out-of-fold answers on every row that it learned from. Where there is a refit, these are the refit's."""
    unfamiliar: Mask | None
    """Which of the rows that it was fitted on are unfamiliar to the encoder, out of fold. None if it has no encoder."""

    @property
    def route(self) -> Route:
        return tuple((stage.step, stage.stop) for stage in self.stages)

    def predict(self, data: CalibrationData) -> Predictions:
        """What these stages answer for these rows."""
        return run_cascade(self.route, data.predict_stages(self.stages))


def fit_cascade(data: CalibrationData, config: CalibrationConfig, test_rows: int) -> FittedCascade:
    """Fit and choose a cascade on these rows alone, for a certificate on `test_rows` others."""
    on_every_row = _cross_validate(data)
    fitted = on_every_row[representative_rows(data)]
    baseline = data[representative_rows(data)].uncorrected()
    plain_read = data.plain_read or 0.0
    baseline_accuracy = 0.0
    if baseline:
        plain_read = plain_read or float(baseline.tokens.mean())
        baseline_accuracy = baseline.accuracy

    goal = config.goal(data.outcomes, data.labels[representative_rows(data)], test_rows)
    estimates = _estimate_candidates(fitted, goal, plain_read)
    route = _choose(estimates, config, baseline_accuracy, rows=int(representative_rows(data).sum()))
    out_of_fold = on_every_row.predict(route)
    unfamiliar = None
    if _starts_with_encoder(route):
        unfamiliar = on_every_row.with_encoder["encoder"].unfamiliar
    stages = fitted.stages_of(route)
    return FittedCascade(stages, fitted.predict(route), len(data.labels), estimates, out_of_fold, unfamiliar)


@dataclass(frozen=True)
class RouteFit:
    """A route's stages, with the out-of-fold answers of each one and of the whole route."""

    stages: tuple[Stage, ...]
    by_stage: list[Predictions]
    out_of_fold: Predictions


def fit_route(data: CalibrationData, route: Route, outliers: OutlierFit | None) -> RouteFit:
    """Fit the stages of a route that is already chosen. The encoder's stage keeps the checks in `outliers`."""
    steps = [step for step, _ in route]
    fitted = _cross_validate(data.only(steps), outliers)
    by_stage = [fitted.predictions_for(route)[step] for step in steps]
    return RouteFit(fitted.stages_of(route), by_stage, fitted.predict(route))


# 1. Cross-validation


@dataclass
class _FittedSteps:
    """A stage for every step, with its out-of-fold predictions."""

    stages: dict[Step, Stage] = field(default_factory=dict)
    without_encoder: dict[Step, Predictions] = field(default_factory=dict)
    with_encoder: dict[Step, Predictions] = field(default_factory=dict)
    """The encoder's predictions, and each read's after it is blended with them."""

    def __getitem__(self, rows: Mask) -> "_FittedSteps":
        return _FittedSteps(
            self.stages,
            {step: predictions[rows] for step, predictions in self.without_encoder.items()},
            {step: predictions[rows] for step, predictions in self.with_encoder.items()},
        )

    def predictions_for(self, route: Route) -> dict[Step, Predictions]:
        if _starts_with_encoder(route):
            return self.with_encoder
        return self.without_encoder

    def predict(self, route: Route) -> Predictions:
        return run_cascade(route, self.predictions_for(route))

    def stages_of(self, route: Route) -> tuple[Stage, ...]:
        stages = [self.stages[step].model_copy(update={"stop": stop}) for step, stop in route]
        if not _starts_with_encoder(route):
            stages = [stage.model_copy(update={"blend": None}) for stage in stages]
        return tuple(stages)


def _cross_validate(data: CalibrationData, outliers: OutlierFit | None = None) -> _FittedSteps:
    fitted = _FittedSteps()
    from_encoder = None
    # From a few rows, or from one label, a probe would only learn to always say the same.
    can_learn = len(data.labels) >= MIN_ROWS and len(np.unique(data.labels)) > 1
    if data.embedded and (can_learn or not data.steps):
        fitted.stages["encoder"], from_encoder = fit_encoder(data.embedded, data.one_hot, data.groups, outliers)
        fitted.with_encoder["encoder"] = data.encoder_predictions(from_encoder)

    for step in data.steps:
        fitted.stages[step], corrected, blended = _fit_read_stage(data, step, from_encoder)
        fitted.without_encoder[step] = data.read_predictions(corrected)
        if from_encoder:
            fitted.with_encoder[step] = data.read_predictions(blended)
    return fitted


def _fit_read_stage(
    data: CalibrationData, step: ReadStep, from_encoder: EncoderPrediction | None
) -> tuple[ReadStage, Reads, Reads]:
    """Fit one read's stage. Also give its out-of-fold reads without the encoder, and blended with it."""
    reads = data.steps[step]
    answered = ~reads.late
    scaling = fit_correction(reads.probabilities[answered], data.labels[answered], groups=data.groups_at(answered))
    corrected = reads.probabilities.copy()
    corrected[answered] = scaling.out_of_fold

    options = data.options.get(step, Options())
    probe = None
    if reads.wide is not None:
        probing = fit_wide_probe(
            scaling.out_of_fold, reads.wide[answered], data.labels[answered], data.groups_at(answered)
        )
        if probing:
            probe = probing.estimator
            corrected[answered] = probing.out_of_fold
            options = options.model_copy(update={"wide": data.wide_tokens})

    blend = None
    blended = corrected.copy()
    if from_encoder:
        rows = answered & ~from_encoder.unfamiliar
        stacking = fit_blend(from_encoder.probabilities[rows], corrected[rows], data.labels[rows], data.groups_at(rows))
        if stacking:
            blend = stacking.estimator
            blended[rows] = stacking.out_of_fold

    stage = ReadStage(step=step, options=options, correction=scaling.estimator, probe=probe, blend=blend)
    return stage, reads.with_probabilities(corrected), reads.with_probabilities(blended)


def representative_rows(data: CalibrationData) -> Mask:
    """The rows that say most about real traffic: the random ones, or all of them if none is random."""
    if data.is_random.any():
        return data.is_random
    return np.ones_like(data.is_random)


def _starts_with_encoder(route: Route) -> bool:
    return route[0][0] == "encoder"


# 2. Candidates


def _estimate_candidates(fitted: _FittedSteps, goal: Goal, plain_read: float) -> list[CascadeEstimate]:
    """Every route worth trying, cheapest first."""
    estimates = []
    for route in _candidate_routes(fitted):
        predictions = fitted.predict(route)
        cost = float(predictions.tokens.mean()) / max(plain_read, 1.0)
        changed = 0.0
        if "encoder" in fitted.stages and route != _ENCODER_ALONE:
            unhurried = fitted.predict((("encoder", 1.0), *_reads_of(route)))
            changed = float((predictions.chosen != unhurried.chosen).mean())
        automated = expected_coverage(predictions, goal)
        estimates.append(CascadeEstimate(route, cost, automated, predictions.accuracy, changed))
    return sorted(estimates, key=lambda estimate: (estimate.cost, len(estimate.route)))


def _candidate_routes(fitted: _FittedSteps) -> Iterator[Route]:
    yield from _routes_of_reads(fitted.without_encoder)
    if "encoder" not in fitted.with_encoder:
        return
    yield _ENCODER_ALONE
    after_encoder = list(_routes_of_reads({step: fitted.with_encoder[step] for step in fitted.without_encoder}))
    stops = quantile_thresholds(fitted.with_encoder["encoder"].top, _ENCODER_STOP_SHARES)
    for stop in (1.0, *stops):
        for rest in after_encoder:
            yield (("encoder", float(stop)), *rest)


def _routes_of_reads(predictions: Mapping[Step, Predictions]) -> Iterator[Route]:
    """The routes through these reads on which most rows stop at the first."""
    available = [step for step in STEP_ORDER if step in predictions]
    stops = {}
    for step in available:
        thresholds = quantile_thresholds(predictions[step].top, _READ_STOP_SHARES)
        stops[step] = [float(threshold) for threshold in thresholds if threshold > 0]

    for length in range(1, len(available) + 1):
        for steps in itertools.combinations(available, length):
            if "reread" in steps and "read" in available and "read" not in steps:
                continue  # a reread is priced as following the read, with the state in the engine's cache
            for early_stops in itertools.product(*(stops[step] for step in steps[:-1])):
                yield tuple(zip(steps, (*early_stops, 0.0), strict=True))


# 3. Choice


def _choose(
    estimates: Sequence[CascadeEstimate], config: CalibrationConfig, baseline_accuracy: float, rows: int
) -> Route:
    """The route with the fewest tokens among those whose total cost, people included, is within noise of the lowest."""
    affordable = [estimate for estimate in estimates if config.budget is None or estimate.cost <= config.budget]
    candidates = _accurate_enough(_without_hasty_stops(affordable or estimates[:1]), baseline_accuracy)
    if any(_starts_with_encoder(estimate.route) and len(estimate.route) > 1 for estimate in candidates):
        # Where there is a model, an unfamiliar text should reach it, though the fitting rows hold few to show that.
        candidates = [estimate for estimate in candidates if estimate.route != _ENCODER_ALONE]

    def total_cost(estimate: CascadeEstimate) -> float:
        return estimate.cost + config.person_cost * (1 - estimate.automated)

    best = min(candidates, key=total_cost)
    standard_error = (best.automated * (1 - best.automated) / rows) ** 0.5
    limit = total_cost(best) + config.person_cost * standard_error
    return next(estimate.route for estimate in candidates if total_cost(estimate) <= limit)


def _accurate_enough(estimates: Sequence[CascadeEstimate], baseline_accuracy: float) -> list[CascadeEstimate]:
    """Those that are as accurate as the baseline, or the most accurate ones if none is."""
    best = max(estimate.accuracy for estimate in estimates)
    floor = min(baseline_accuracy, best)
    if any(_starts_with_encoder(estimate.route) for estimate in estimates):
        # The encoder is free, so it would win on cost wherever little can be certified, however often it is wrong.
        best_single_stage = max((estimate.accuracy for estimate in estimates if len(estimate.route) == 1), default=0)
        floor = max(floor, best_single_stage - _SLACK_TO_BEST_SINGLE_STAGE, best - _SLACK_TO_BEST_CASCADE)
    return [estimate for estimate in estimates if estimate.accuracy >= floor]


def _without_hasty_stops(estimates: Sequence[CascadeEstimate]) -> list[CascadeEstimate]:
    """Of the routes that have the same reads, keep those that answer almost as if both stages saw every row.

    Counting changed answers needs no labels, so on a few hundred rows it is far steadier than comparing accuracy.
    """
    fewest: dict[Route, float] = {}
    for estimate in estimates:
        reads = _reads_of(estimate.route)
        fewest[reads] = min(fewest.get(reads, 1), estimate.changed)
    return [estimate for estimate in estimates if estimate.changed <= fewest[_reads_of(estimate.route)] + _MOST_CHANGED]


def _reads_of(route: Route) -> Route:
    return tuple((step, stop) for step, stop in route if step != "encoder")
