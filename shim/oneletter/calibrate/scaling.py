"""Temperature, bias and matrix scaling of a model's probabilities (Guo, Pleiss, Sun and Weinberger, 2017).

Each is fitted to the labels by log loss, and cross-validation chooses among them. The other estimators share this
module's folds, its comparison of losses and its `Fit`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

from oneletter.policy.estimators import FLOOR, Correction, Floats, Kind, centred_logprobs, softmax

Ints = NDArray[np.int64]
Fitted = TypeVar("Fitted")

FOLDS = 5
MIN_ROWS = 2 * FOLDS
DIGITS = 5
"""Fitted numbers are rounded before they are tested, so that what is certified is what the profile stores."""

_MATRIX_PENALTIES = (1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0)
_BIAS_PENALTY = 0.1  # a prior of about ±3 logits, which only keeps an outcome with no rows finite
_MAX_LOG_TEMPERATURE = 6.0
_STACK_BOUNDS = ((0, 4), (0, 4), (-2, 0))  # the base rates are not cross-validated, so they may only be taken off


@dataclass(frozen=True)
class Fit(Generic[Fitted]):
    """What every `fit_...` of an estimator returns."""

    estimator: Fitted
    """Fitted on all the rows."""
    out_of_fold: Floats
    """Each row's probabilities from an estimator of the same kind that was fitted without that row."""


def fit_correction(
    probabilities: Floats, labels: Ints, richest: Kind = "matrix", groups: Ints | None = None
) -> Fit[Correction]:
    """Fit the simplest correction that no richer one clearly beats in cross-validation."""
    best = Fit(Correction(), probabilities)
    outcomes = probabilities.shape[1]
    if len(labels) < MIN_ROWS or outcomes < 2 or richest == "none":
        return best

    problem = _ScalingProblem(probabilities, labels, groups)
    candidates = [problem.fit("temperature")]
    if richest != "temperature" and len(np.unique(labels)) > 1:  # one class would teach a bias to always say it
        candidates.append(problem.fit("bias"))
        if richest == "matrix" and outcomes > 2:  # for two outcomes, a matrix is only a temperature
            candidates.append(_fit_matrix(problem, labels))

    for candidate in candidates:
        if clearly_lower(log_losses(candidate.out_of_fold, labels), than=log_losses(best.out_of_fold, labels)):
            best = candidate
    return best


def fit_temperature(
    logits: Floats, labels: Ints, *, low: float, high: float, prior: float | None = None, tolerance: float = 1e-5
) -> float:
    """The temperature from `low` to `high` that gives the least log loss. Short rows may be padded with -inf.

    A `prior` temperature keeps a few rows from moving the result far. `tolerance` is relative.
    """
    rows = np.arange(len(labels))

    def loss(log_sharpness: float) -> float:
        logprobs = log_softmax(math.exp(log_sharpness) * logits, axis=1)
        total = -float(logprobs[rows, labels].sum())
        if prior is not None:
            total += (log_sharpness + math.log(prior)) ** 2 / 2
        return total

    bounds = (-math.log(high), -math.log(low))
    result = minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": tolerance})
    return math.exp(-result.x)


def stack(logits: Sequence[Floats], labels: Ints, groups: Ints | None, prior: Floats, deviation: float) -> Fit[Floats]:
    """Fit the weights of a sum of two cross-validated sets of logits and the base rates (Wolpert, 1992).

    The weights have the least log loss under a normal prior, which keeps a few rows from moving them far.
    """
    inputs = np.stack(np.broadcast_arrays(*logits), axis=2)
    one_hot = np.eye(inputs.shape[1])[labels]

    def fit(rows: NDArray[np.bool_]) -> Floats:
        x, y = inputs[rows], one_hot[rows]

        def loss_and_gradient(weights: Floats) -> tuple[float, Floats]:
            logprobs = log_softmax(x @ weights, axis=1)
            offset = (weights - prior) / deviation
            loss = offset @ offset / 2 - (y * logprobs).sum()
            return float(loss), np.tensordot(np.exp(logprobs) - y, x) + offset / deviation

        return np.asarray(minimize(loss_and_gradient, prior, jac=True, method="L-BFGS-B", bounds=_STACK_BOUNDS).x)

    folds = stratified_folds(labels, groups)
    out_of_fold = np.empty_like(one_hot)
    for fold in range(FOLDS):
        train = folds != fold
        out_of_fold[~train] = softmax(inputs[~train] @ fit(train))
    return Fit(fit(np.ones(len(labels), dtype=np.bool_)).round(DIGITS), out_of_fold)


def log_base_rates(labels: Ints, outcomes: int) -> Floats:
    """How common each label is, as centred logprobs."""
    return centred_logprobs(np.bincount(labels, minlength=outcomes) + 1)


def stratified_folds(labels: Ints, groups: Ints | None = None) -> Ints:
    """Each row's fold, with every label spread evenly over the folds. A group goes where its first row does."""
    if groups is not None:
        _, first_rows, row_groups = np.unique(groups, return_index=True, return_inverse=True)
        return stratified_folds(labels[first_rows])[row_groups]
    folds = np.empty(len(labels), dtype=np.int64)
    folds[np.argsort(labels, kind="stable")] = np.arange(len(labels)) % FOLDS
    return folds


def group_members(groups: Ints | None) -> list[Ints]:
    """The rows of each group that has more than one."""
    if groups is None:
        return []
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    return [order[start : start + size] for start, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True)]


def log_losses(probabilities: Floats, labels: Ints) -> Floats:
    """Each row's log loss."""
    of_label = probabilities[np.arange(len(labels)), labels]
    return np.asarray(-np.log(np.maximum(of_label, FLOOR)))


def clearly_lower(losses: Floats, than: Floats) -> bool:
    """Whether the mean paired gain is more than its standard error."""
    gains = than - losses
    return bool(gains.mean() > gains.std(ddof=1) / np.sqrt(len(gains)))


def _fit_matrix(problem: "_ScalingProblem", labels: Ints) -> Fit[Correction]:
    """Lower the penalty on the matrix for as long as that helps."""
    best = problem.fit("matrix", _MATRIX_PENALTIES[0])
    for penalty in _MATRIX_PENALTIES[1:]:
        fit = problem.fit("matrix", penalty)
        if log_losses(fit.out_of_fold, labels).mean() > log_losses(best.out_of_fold, labels).mean():
            break
        best = fit
    return best


class _ScalingProblem:
    """One model for each fold and a last one for all the rows, solved together as a single problem.

    `x` is the centred logprobs, and a sharpness is the inverse of a temperature.
    """

    def __init__(self, probabilities: Floats, labels: Ints, groups: Ints | None) -> None:
        self._one_hot = np.eye(probabilities.shape[1])[labels]
        self._x = centred_logprobs(probabilities)
        self._mean = self._x.mean(axis=0)
        self._folds = stratified_folds(labels, groups)
        trains_on = self._folds != np.arange(FOLDS + 1)[:, None]
        self._trains_on = trains_on.astype(np.float64)[:, :, None]  # 1 where a model learns from a row

    def fit(self, kind: Kind, penalty: float = 0.0) -> Fit[Correction]:
        x = self._x
        if kind != "temperature":
            x = x - self._mean
        basis, penalties = self._basis(kind, x, penalty)
        inputs = np.column_stack([np.ones(len(x)), x]) @ basis
        sharpness, weights = self._solve(x, inputs, penalties)

        logits = sharpness[:, None, None] * x + inputs @ weights
        out_of_fold = softmax(logits[self._folds, np.arange(len(x))])
        return Fit(self._correction(kind, float(sharpness[-1]), basis @ weights[-1]), out_of_fold)

    def _basis(self, kind: Kind, x: Floats, penalty: float) -> tuple[Floats, Floats]:
        """Directions in [1, x] for the bias and the matrix, and the penalty on each.

        They are the principal axes, scaled to about equal curvature. That only makes the solver quicker.
        """
        rows, outcomes = x.shape
        eigenvalues, axes = np.linalg.eigh(x.T @ x)
        basis = np.eye(outcomes + 1)
        basis[1:, 1:] = axes
        penalties = np.append(_BIAS_PENALTY, np.full(outcomes, penalty))
        curvature = np.append(rows, np.abs(eigenvalues)) / (3 * outcomes) + penalties

        used = {"temperature": 0, "bias": 1, "matrix": outcomes + 1}[kind]
        return basis[:, :used] / np.sqrt(curvature[:used]), penalties[:used] / curvature[:used]

    def _solve(self, x: Floats, inputs: Floats, penalties: Floats) -> tuple[Floats, Floats]:
        """Each model's sharpness, and its weights on `inputs`."""
        models = FOLDS + 1
        shape = (models, inputs.shape[1], x.shape[1])
        step_size = 1 / np.sqrt(len(x))

        def unpack(parameters: Floats) -> tuple[Floats, Floats]:
            log_sharpness = np.clip(parameters[:models] * step_size, -_MAX_LOG_TEMPERATURE, _MAX_LOG_TEMPERATURE)
            return log_sharpness, parameters[models:].reshape(shape)

        def loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
            log_sharpness, weights = unpack(parameters)
            scaled = np.exp(log_sharpness)[:, None, None] * x
            logits = scaled + inputs @ weights
            logits -= logits.max(axis=2, keepdims=True)
            odds = np.exp(logits)
            total = odds.sum(axis=2, keepdims=True)
            shrinkage = penalties[:, None] * weights

            loss = (self._trains_on * np.log(total)).sum() - (self._trains_on * self._one_hot * logits).sum()
            loss += (log_sharpness @ log_sharpness + (shrinkage * weights).sum()) / 2

            by_logit = self._trains_on * (odds / total - self._one_hot)
            by_sharpness = ((by_logit * scaled).sum(axis=(1, 2)) + log_sharpness) * step_size
            by_weight = inputs.T @ by_logit + shrinkage
            return float(loss), np.concatenate([by_sharpness, by_weight.ravel()])

        start = np.zeros(models + math.prod(shape))
        result = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": 300, "ftol": 1e-6})
        log_sharpness, weights = unpack(result.x)
        return np.exp(log_sharpness), weights

    def _correction(self, kind: Kind, sharpness: float, weights: Floats) -> Correction:
        temperature = round(1 / sharpness, DIGITS)
        if kind == "temperature":
            return Correction(temperature=temperature)
        matrix = weights[1:]
        bias = weights[0] - sharpness * self._mean - self._mean @ matrix  # undoes the subtraction of the mean
        if kind == "bias":
            return Correction(temperature=temperature, bias=bias.round(DIGITS).tolist())
        return Correction(
            temperature=temperature, bias=bias.round(DIGITS).tolist(), matrix=matrix.round(DIGITS).tolist()
        )
