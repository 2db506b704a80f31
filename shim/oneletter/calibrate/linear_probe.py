"""Fitting the estimators that use the encoder: a linear probe, and a blend with the model."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oneletter.calibrate.ridge import OnStep, RidgeFit, ridge
from oneletter.calibrate.scaling import (
    DIGITS,
    MIN_ROWS,
    Fit,
    Ints,
    clearly_lower,
    fit_temperature,
    log_base_rates,
    log_losses,
    stack,
)
from oneletter.policy.encoder import Vectors
from oneletter.policy.estimators import (
    Ensemble,
    Floats,
    LinearProbe,
    PackedMatrix,
    centred_logprobs,
    features,
    softmax,
)

Targets = NDArray[np.float64 | np.bool_]
"""A whole distribution for each row. That of a label is true for one outcome."""

# The prior on a blend's weights: of the encoder, the model and the base rates.
_BLEND_PRIOR = np.array([0.5, 0.8, -0.3])
_BLEND_DEVIATION = 0.3

_RIDGE_PENALTIES = (0.15, 0.4, 1, 3, 10, 30)
_RANDOM_FEATURES_PER_DIMENSION = 12
_MAX_RANDOM_FEATURES = 4096

# With over this many rows, and this many for each option, the options' descriptions teach next to nothing.
_ENOUGH_ROWS = 1000
_ENOUGH_ROWS_PER_OPTION = 10


# The linear probe


@dataclass(frozen=True, eq=False)
class ProbeTask:
    """What one probe learns from. An option's description counts as one more row."""

    rows: Ints
    """Indexes into the table's embeddings."""
    groups: Ints
    targets: Targets
    names: Vectors
    """The embeddings of the descriptions."""
    named: Ints
    """The outcome that each of `names` stands for."""
    places: Ints
    """Where each row that was given is among `rows`."""

    @classmethod
    def of(cls, rows: Ints, groups: Ints | None, targets: Targets, names: Vectors, named: Ints) -> "ProbeTask":
        """Questions on the same rows get the same inputs: each group is sorted, and needless descriptions go."""
        if groups is None:
            groups = np.arange(len(rows))
        counts = np.bincount(targets.argmax(axis=1), minlength=targets.shape[1])
        if len(rows) > _ENOUGH_ROWS and (counts[named] >= _ENOUGH_ROWS_PER_OPTION).all():
            names, named = names[:0], named[:0]
        order = np.lexsort((rows, groups))
        return cls(rows[order], groups[order], targets[order], names, named, places=np.argsort(order))

    def has_inputs_of(self, other: "ProbeTask") -> bool:
        same_rows = np.array_equal(self.rows, other.rows) and np.array_equal(self.groups, other.groups)
        return same_rows and np.array_equal(self.names, other.names)

    def equals(self, other: "ProbeTask") -> bool:
        same_targets = np.array_equal(self.targets, other.targets) and np.array_equal(self.named, other.named)
        return same_targets and self.has_inputs_of(other)


@dataclass(frozen=True)
class _Regression:
    mean: PackedMatrix
    fit: RidgeFit


class ProbeFitter:
    """Fits probes on one table's embeddings: a ridge regression, and a temperature on its leave-one-out predictions.

    On banking intents, ridge was a point more accurate than a logistic regression, and it is several times quicker.
    Nearly all its cost depends on the inputs alone, so each fit also solves the expected tasks that have its inputs.
    That changes no result.
    """

    def __init__(self, vectors: Vectors, on_step: OnStep) -> None:
        self._vectors = vectors
        self._on_step = on_step
        self._expected: list[ProbeTask] = []
        self._solved: dict[ProbeTask, _Regression] = {}

    def expect(self, task: ProbeTask) -> None:
        """Note that `fit` may be given this task later."""
        self._expected.append(task)

    def fit(self, task: ProbeTask) -> Fit[LinearProbe]:
        regression = self._regression(task)
        logits = regression.fit.left_out.astype(np.float64)

        # The temperature makes a probability the chance of being the target's top outcome, which a threshold needs.
        labels = task.targets.argmax(axis=1)
        sharpness = 1 / fit_temperature(
            logits, labels, low=math.exp(-5), high=math.exp(2), prior=math.exp(-2), tolerance=0.01
        )
        weights = sharpness * regression.fit.weights
        bias = weights[:, -1].astype(np.float64).round(DIGITS).tolist()
        probe = LinearProbe(mean=regression.mean, weights=PackedMatrix.of(weights[:, :-1]), bias=bias)
        return Fit(probe, softmax(sharpness * logits[task.places]))

    def _regression(self, task: ProbeTask) -> _Regression:
        for solved in self._solved:
            if solved.equals(task):
                return self._solved.pop(solved)

        itself = next((expected for expected in self._expected if expected.equals(task)), None)
        waiting = [expected for expected in self._expected if expected is not itself]
        alike = [expected for expected in waiting if expected.has_inputs_of(task)]
        self._expected = [expected for expected in waiting if expected not in alike]
        regression, *others = self._solve([task, *alike])
        self._solved.update(zip(alike, others, strict=True))
        return regression

    def _solve(self, tasks: list[ProbeTask]) -> list[_Regression]:
        """The tasks have the same inputs."""
        first = tasks[0]
        vectors = self._embeddings(first, np.arange(len(first.rows) + len(first.names)))
        usable = np.asarray(vectors.any(axis=1, keepdims=True))  # a row past the encoder's limit has nothing to teach
        mean = PackedMatrix.of(vectors.sum(axis=0, keepdims=True) / max(int(usable.sum()), 1))
        random_features = min(_RANDOM_FEATURES_PER_DIMENSION * vectors.shape[1], _MAX_RANDOM_FEATURES)
        del vectors  # a large table's copy would add to the peak of memory, which comes next

        def with_intercept(rows: Ints) -> Vectors:
            x = features(self._embeddings(first, rows), mean.array, random_features)
            return np.asarray(np.concatenate([x, np.ones_like(x[:, :1])], axis=1) * usable[rows])

        targets = []
        for task in tasks:
            described = np.eye(task.targets.shape[1], dtype=np.bool_)[task.named]
            targets.append(np.concatenate([task.targets, described]) * usable)
        fits = ridge(with_intercept, targets, len(first.rows), first.groups, _RIDGE_PENALTIES, self._on_step)
        return [_Regression(mean, fit) for fit in fits]

    def _embeddings(self, task: ProbeTask, rows: Ints) -> Vectors:
        """The descriptions are numbered after the task's own rows."""
        is_name = rows >= len(task.rows)
        vectors = np.empty((len(rows), self._vectors.shape[1]), dtype=np.float32)
        vectors[~is_name] = self._vectors[task.rows[rows[~is_name]]]
        vectors[is_name] = task.names[rows[is_name] - len(task.rows)]
        return vectors


# The blend


def fit_blend(encoder: Floats, letters: Floats, labels: Ints, groups: Ints | None = None) -> Fit[Ensemble] | None:
    """Stack the probe's probabilities with the model's. None if the model's alone are clearly better.

    Both inputs come cross-validated, and only three weights are fitted. One regression on the embedding and the
    letters side by side is swamped by whichever is the weaker.
    """
    rows, outcomes = letters.shape
    if rows < MIN_ROWS:
        return None
    # Each input already knows how common the labels are, and their sum would count that twice.
    base_rates = log_base_rates(labels, outcomes)
    stacked = stack(
        [centred_logprobs(encoder), centred_logprobs(letters), base_rates],
        labels,
        groups,
        _BLEND_PRIOR,
        _BLEND_DEVIATION,
    )
    if clearly_lower(log_losses(letters, labels), than=log_losses(stacked.out_of_fold, labels)):
        return None

    of_encoder, of_letters, of_base_rates = stacked.estimator
    bias = (of_base_rates * base_rates).round(DIGITS).tolist()
    return Fit(Ensemble(encoder=of_encoder, letters=of_letters, bias=bias), stacked.out_of_fold)
