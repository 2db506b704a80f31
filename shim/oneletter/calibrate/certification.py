"""Certifying a cascade for one question. No model or file is touched.

1. Hold out some of the random rows, and choose a cascade on the others (`cascade_search`).
2. Test thresholds for `act` on the held-out rows, which had no part in that choice.
3. Fit the chosen stages again on all the rows, for the answers that are not `act`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from oneletter.calibrate.cascade_search import (
    CalibrationConfig,
    FittedCascade,
    fit_cascade,
    fit_route,
    representative_rows,
)
from oneletter.calibrate.holdout import MOST_SHARE, holdout_share, never_held_out
from oneletter.calibrate.misses import miss_targets
from oneletter.calibrate.outliers import OutlierFit
from oneletter.calibrate.predictions import SKIPPED, CalibrationData, Predictions
from oneletter.calibrate.ridge import OnStep, ignore_step
from oneletter.calibrate.risk_control import CONFIDENCE
from oneletter.calibrate.scaling import Ints
from oneletter.calibrate.shortfalls import why_failed, why_untestable
from oneletter.calibrate.thresholds import (
    as_thresholds,
    by_name,
    certify_steps,
    miss_bounds,
    plan_steps,
    reaches,
)
from oneletter.policy.cascade import EncoderStage, Mask, ReadStage, Stage
from oneletter.policy.drift import drift_baseline
from oneletter.policy.profile import Certificate
from oneletter.schemas.reply import Bound, DriftBaseline, Step


@dataclass(frozen=True)
class CertifiedFit:
    """A cascade, with its certificate or the reason why it has none.

    `before` and `after` are on the certificate's rows, where the refit's answers are cross-validated. Where there is no
    certificate, they are all cross-validated.
    """

    outcomes: tuple[str, ...]
    cascade: FittedCascade
    baseline: Step | None
    before: Predictions | None
    """The baseline step, uncorrected. None where no model was asked."""
    after: Predictions
    measured_rows: Ints
    """The indexes of the rows that `before` and `after` have, among all those that were given."""
    certificate: Certificate | None = None
    shortfall: str | None = None
    """Why nothing is certified."""
    refit: tuple[Stage, ...] | None = None
    """The cascade's stages, fitted on the held-out rows too."""
    unbounded: Sequence[str] = ()
    """The options that cross-validation shows to be mostly missed, and that have too few rows for a bound."""

    def acts_on(self, predictions: Predictions) -> Mask:
        """Which of the cascade's answers are gated `act`."""
        if self.certificate is None:
            return np.zeros(len(predictions.top), dtype=np.bool_)
        thresholds = [self.certificate.threshold(outcome) for outcome in self.outcomes]
        return reaches(predictions, as_thresholds(thresholds))

    def predict(self, data: CalibrationData) -> Predictions:
        """What the server would answer for these rows."""
        predictions = self.cascade.predict(data)
        if self.refit is None:
            return predictions
        by_stage = list(data.predict_stages(self.refit).values())
        return predictions.with_refit(by_stage, keep=self.acts_on(predictions))


@dataclass(frozen=True)
class Holdout:
    rows: Mask
    shortfall: str | None
    """Why no test is made on them, if none is."""


def fit_and_certify(
    data: CalibrationData, config: CalibrationConfig, holdout: Holdout | None = None, on_step: OnStep = ignore_step
) -> CertifiedFit:
    """Fit a cascade on some rows, and certify it on the others. `holdout` is from `choose_holdout`."""
    holdout = holdout or choose_holdout(data, config)
    held_out = holdout.rows
    test_rows = int(held_out.sum())
    shortfall = holdout.shortfall

    if shortfall is None:
        on_step("choosing a cascade")
        cascade = fit_cascade(data.without_groups_of(held_out), config, test_rows)
        on_step("testing it on the held-out rows")
        fit = _certify_cascade(cascade, data, held_out, config)
        if fit.certificate:
            on_step("fitting it on all the rows")
            return _as_served(fit, data, held_out)
        shortfall = fit.shortfall

    on_step("choosing a cascade with no certificate")
    fitting_rows = _rows_to_fit_uncertified(data, held_out)
    fitting = data[fitting_rows]
    cascade = fit_cascade(fitting, config, test_rows)
    representative = representative_rows(fitting)
    fit = CertifiedFit(
        data.outcomes,
        cascade,
        data.baseline,
        before=fitting[representative].uncorrected(),
        after=cascade.cross_validated,
        measured_rows=np.flatnonzero(fitting_rows)[representative],
        shortfall=shortfall,
    )
    if len(fitting.labels) < len(data.labels):
        fit, _ = _refit(fit, data, fitting_rows)
    return fit


def expect_fits(data: CalibrationData, holdout: Holdout) -> None:
    """Announce the probes that `fit_and_certify` will fit, so that a table's questions can share the work."""
    row_sets = [data.labels != SKIPPED]
    if holdout.shortfall is None or data.certifying is not None:
        row_sets.append(data.outside_groups_of(holdout.rows))
    for rows in row_sets:
        fitting = data.only(["encoder"])[rows]
        if fitting.embedded:
            fitting.embedded.expect_fit(fitting.one_hot, fitting.groups)


# The held-out rows


def choose_holdout(
    data: CalibrationData, config: CalibrationConfig, uncertifiable_reason: str | None = None
) -> Holdout:
    """The rows to test on. There is no test if they are too few, or if a reason against one is known beforehand."""
    held_out = _held_out_rows(data, config)
    return Holdout(held_out, uncertifiable_reason or _untestable(data, held_out, config))


def _held_out_rows(data: CalibrationData, config: CalibrationConfig) -> Mask:
    """The rows that were set aside for the certificate, or else the first of the random rows."""
    if data.certifying is not None:
        return data.certifying
    share = config.holdout or _default_share(data, config)
    return np.asarray(data.is_random & (data.is_random.cumsum() <= share * data.is_random.sum()))


def _default_share(data: CalibrationData, config: CalibrationConfig) -> float:
    labels = never_held_out(data.labels[data.is_random])
    if miss_targets(labels, data.outcomes, config.max_error, config.max_miss):
        return MOST_SHARE  # only a rare answer's own rows test its bound, and they are few
    return holdout_share(int(data.is_random.sum()), len(np.unique(labels)), config.max_error)


def _rows_to_fit_uncertified(data: CalibrationData, held_out: Mask) -> Mask:
    """With no certificate, the held-out rows join the fit, unless a later round will test on them again."""
    if data.certifying is None:
        return np.ones_like(held_out)
    return data.outside_groups_of(held_out)


def _untestable(data: CalibrationData, held_out: Mask, config: CalibrationConfig) -> str | None:
    fitting = data.without_groups_of(held_out)
    goal = config.goal(data.outcomes, fitting.labels[representative_rows(fitting)], int(held_out.sum()))
    return why_untestable(data, held_out, goal, config.holdout or MOST_SHARE)


# The test


def _certify_cascade(
    cascade: FittedCascade, data: CalibrationData, held_out: Mask, config: CalibrationConfig
) -> CertifiedFit:
    """Plan thresholds on the cascade's cross-validated predictions, and test them on the held-out rows."""
    test = data[held_out]
    goal, unbounded = config.final_goal(test.outcomes, cascade.cross_validated, len(test.labels))
    steps = plan_steps(cascade.cross_validated, goal)

    after = cascade.predict(test)
    passed = certify_steps(steps, after, goal)
    certificate = shortfall = None
    if passed:
        errors, *misses = passed.counts
        act, act_by_answer = by_name(passed.candidate, test.outcomes)
        certificate = Certificate(
            act=act,
            act_by_answer=act_by_answer,
            bound=Bound(max_error=config.max_error, confidence=CONFIDENCE, rows=len(test.labels)),
            miss_bounds=miss_bounds(goal, misses, test.outcomes),
            acted=errors.rows,
            wrong=errors.losses,
            usual=_drift_baseline(cascade, test, after),
            suspends=config.suspends,
        )
    else:
        shortfall = why_failed(after, steps[0], goal, test.names)
    return CertifiedFit(
        test.outcomes,
        cascade,
        test.baseline,
        test.uncorrected(),
        after,
        np.flatnonzero(held_out),
        certificate,
        shortfall,
        unbounded=[test.outcomes[label] for label in unbounded],
    )


def _drift_baseline(cascade: FittedCascade, test: CalibrationData, after: Predictions) -> DriftBaseline:
    first = cascade.stages[0]
    unfamiliar = 0
    if isinstance(first, EncoderStage) and test.embedded:
        unfamiliar = int(test.embedded.unfamiliar(first).sum())
    answers = [test.outcomes[index] for index in after.chosen]
    return drift_baseline(after.top.tolist(), unfamiliar, answers)


# The refit


def _refit(fit: CertifiedFit, data: CalibrationData, fitted_on: Mask) -> tuple[CertifiedFit, list[Predictions]]:
    """Add the fit on all the labelled rows. Also give each of its stages' cross-validated answers."""
    labelled = data.labels != SKIPPED
    outliers = _known_outliers(fit.cascade, data[labelled], fitted_on[labelled])
    fitted = fit_route(data[labelled], fit.cascade.route, outliers)

    stages, refit = [], []
    for stage, again in zip(fit.cascade.stages, fitted.stages, strict=True):
        shared: dict[str, object] = {}
        if isinstance(stage, ReadStage) and isinstance(again, ReadStage):
            # One read serves both fits, so it is wide if either has a probe.
            shared["options"] = again.options if again.probe else stage.options
        stages.append(stage.model_copy(update=shared))
        refit.append(again.model_copy(update=shared))

    cascade = replace(fit.cascade, stages=tuple(stages), out_of_fold=fitted.out_of_fold)
    return replace(fit, cascade=cascade, refit=tuple(refit)), fitted.by_stage


def _known_outliers(cascade: FittedCascade, data: CalibrationData, fitted_on: Mask) -> OutlierFit | None:
    """The certified fit alone says which texts are unfamiliar. Its own rows are judged out of fold."""
    first = cascade.stages[0]
    if not isinstance(first, EncoderStage):
        return None
    assert data.embedded is not None
    unfamiliar = np.empty_like(fitted_on)
    unfamiliar[fitted_on] = cascade.unfamiliar
    unfamiliar[~fitted_on] = data.embedded[~fitted_on].unfamiliar(first)
    return OutlierFit(first.familiar, first.text_check, unfamiliar)


def _as_served(certified: CertifiedFit, data: CalibrationData, held_out: Mask) -> CertifiedFit:
    """Add the refit, and make the figures and the drift monitor's baseline describe the answers that will be served.

    The refit has learned from the held-out rows, so its answers to them are the cross-validated ones. A skipped row has
    none, and keeps the certified fit's.
    """
    fit, cross_validated = _refit(certified, data, data.outside_groups_of(held_out))
    labelled = data.labels != SKIPPED
    places = labelled.cumsum()[held_out] - 1
    keep = fit.acts_on(fit.after) | ~labelled[held_out]
    served = fit.after.with_refit([predictions[places] for predictions in cross_validated], keep)

    assert fit.certificate is not None
    usual = _drift_baseline(fit.cascade, data[held_out], served)
    return replace(fit, after=served, certificate=fit.certificate.model_copy(update={"usual": usual}))
