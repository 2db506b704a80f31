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
from oneletter.calibrate.predictions import SKIPPED, CalibrationData, Predictions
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


def fit_and_certify(
    data: CalibrationData, config: CalibrationConfig, uncertifiable_reason: str | None = None
) -> CertifiedFit:
    """Fit a cascade on some rows, and certify it on the others, unless a reason not to is known beforehand."""
    held_out = _held_out_rows(data, config)
    test_rows = int(held_out.sum())
    shortfall = uncertifiable_reason or _untestable(data, held_out, config)

    if shortfall is None:
        cascade = fit_cascade(data.without_groups_of(held_out), config, test_rows)
        fit = _certify_cascade(cascade, data, held_out, config)
        if fit.certificate:
            return _as_served(fit, data, held_out)
        shortfall = fit.shortfall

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
        fit, _ = _refit(fit, data)
    return fit


# The held-out rows


def rows_to_test(data: CalibrationData, config: CalibrationConfig) -> Mask | None:
    """The rows that `fit_and_certify` tests on, or None if they are too few for it to try."""
    held_out = _held_out_rows(data, config)
    if _untestable(data, held_out, config):
        return None
    return held_out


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
        unfamiliar = int(test.embedded.predict(first).unfamiliar.sum())
    answers = [test.outcomes[index] for index in after.chosen]
    return drift_baseline(after.top.tolist(), unfamiliar, answers)


# The refit


def _refit(fit: CertifiedFit, data: CalibrationData) -> tuple[CertifiedFit, list[Predictions]]:
    """Add the fit on all the labelled rows. Also give each of its stages' cross-validated answers."""
    fitted = fit_route(data[data.labels != SKIPPED], fit.cascade.route)

    stages, refit = [], []
    for stage, again in zip(fit.cascade.stages, fitted.stages, strict=True):
        shared: dict[str, object] = {}
        if isinstance(stage, EncoderStage):
            # The certified fit alone says which texts are unfamiliar.
            shared = {"familiar": stage.familiar, "text_check": stage.text_check}
        elif isinstance(again, ReadStage):
            # One read serves both fits, so it is wide if either has a probe.
            shared["options"] = again.options if again.probe else stage.options
        stages.append(stage.model_copy(update=shared))
        refit.append(again.model_copy(update=shared))

    cascade = replace(fit.cascade, stages=tuple(stages), out_of_fold=fitted.out_of_fold)
    return replace(fit, cascade=cascade, refit=tuple(refit)), fitted.by_stage


def _as_served(certified: CertifiedFit, data: CalibrationData, held_out: Mask) -> CertifiedFit:
    """Add the refit, and make the figures and the drift monitor's baseline describe the answers that will be served.

    The refit has learned from the held-out rows, so its answers to them are the cross-validated ones. A skipped row has
    none, and keeps the certified fit's.
    """
    fit, cross_validated = _refit(certified, data)
    labelled = data.labels != SKIPPED
    places = labelled.cumsum()[held_out] - 1
    keep = fit.acts_on(fit.after) | ~labelled[held_out]
    served = fit.after.with_refit([predictions[places] for predictions in cross_validated], keep)

    assert fit.certificate is not None
    usual = _drift_baseline(fit.cascade, data[held_out], served)
    return replace(fit, after=served, certificate=fit.certificate.model_copy(update={"usual": usual}))
