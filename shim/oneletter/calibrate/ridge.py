"""Ridge regression, with each row's leave-one-out prediction in closed form (Rifkin and Lippert, 2007).

One eigendecomposition serves every penalty and every set of targets. So regressions on the same rows are solved
together, for little more than the cost of one. Features are asked for a block of rows at a time: those of a large
table would not fit in memory.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from scipy.linalg.blas import ssyrk

from oneletter.calibrate.scaling import Ints, group_members
from oneletter.policy.encoder import Vectors
from oneletter.policy.estimators import Floats

Features = Callable[[Ints], Vectors]
"""Gives the features of the rows that have these indexes."""
OnStep = Callable[[str], None]
"""Is told of each step as it begins. It may raise, which ends the work."""

_BLOCK_ROWS = 512
_BLOCKS_FOR_PENALTY = 10


class RidgeFit(NamedTuple):
    weights: Vectors
    """A line for each column of the targets."""
    left_out: Vectors
    """Each row's prediction from a fit without the row and its group."""


def ignore_step(_: str) -> None:
    """The `OnStep` of work that nobody watches."""


def ridge(
    features: Features,
    targets: Sequence[NDArray[np.floating | np.bool_]],
    rows: int,
    groups: Ints | None,
    penalties: Sequence[float],
    on_step: OnStep = ignore_step,
) -> list[RidgeFit]:
    """Fit one regression for each set of targets. Each gets the penalty that gives it the least leave-one-out error.

    The targets may have more than `rows` rows. Those that follow are learned from, and not predicted.
    """
    y = np.concatenate(targets, axis=1, dtype=np.float32)
    edges = np.cumsum([0, *(target.shape[1] for target in targets)])
    spans = [slice(start, end) for start, end in pairwise(edges)]
    if groups is None:
        groups = np.arange(rows)
    blocks = _blocks_of_whole_groups(groups)

    width = features(np.arange(1)).shape[1]
    components: _Components
    if len(y) <= width:
        components = _FromRows(features, y)
    else:
        components = _FromColumns(features, y, width, on_step)

    on_step("choosing the penalty")
    stride = math.ceil(len(blocks) / _BLOCKS_FOR_PENALTY)
    sample = np.concatenate(blocks[::stride])
    sample_errors = np.concatenate(
        [_errors_at_each(penalties, components, y, block, groups) for block in blocks[::stride]], axis=1
    )
    chosen = np.empty(y.shape[1], dtype=np.float32)
    predictions = np.empty((rows, y.shape[1]), dtype=np.float32)
    for span in spans:
        best = np.square(sample_errors[:, :, span]).sum(axis=(1, 2), dtype=np.float64).argmin()
        chosen[span] = penalties[best]
        predictions[sample, span] = y[sample, span] - sample_errors[best, :, span]
    del sample_errors

    others = [block for index, block in enumerate(blocks) if index % stride]
    for done, block in enumerate(others):
        on_step(f"cross-validating, {done / len(others):.0%}")
        left_out = _LeaveOneOut(components, block, groups)
        for penalty in np.unique(chosen).tolist():
            columns = np.flatnonzero(chosen == penalty)
            cells = np.ix_(block, columns)
            predictions[cells] = y[cells] - left_out.errors(y[cells], components.projected[:, columns], penalty)

    weights = components.weights(chosen)
    return [RidgeFit(weights[span], predictions[:, span]) for span in spans]


def _blocks_of_whole_groups(groups: Ints) -> list[Ints]:
    order = np.argsort(groups, kind="stable")
    in_order = groups[order]
    starts = np.unique(np.searchsorted(in_order, in_order[::_BLOCK_ROWS]))
    return np.split(order, starts[1:])


class _FromRows:
    """The features' principal components, from the Gram matrix of the rows. That is the smaller in a small table."""

    def __init__(self, features: Features, y: Vectors) -> None:
        self._x = features(np.arange(len(y)))
        self.eigenvalues, self._axes = _eigenvectors((self._x @ self._x.T).T)
        self._on_axes = self._axes.T @ y
        self.projected = np.sqrt(self.eigenvalues)[:, None] * self._on_axes
        """Each component's product with each column of the targets."""

    def scores(self, rows: Ints) -> Vectors:
        """The rows' coordinates on the components."""
        return np.asarray(self._axes[rows] * np.sqrt(self.eigenvalues))

    def weights(self, penalties: Vectors) -> Vectors:
        """Each column's weights on the features, at its own penalty."""
        dual = self._axes @ (self._on_axes / (self.eigenvalues[:, None] + penalties))
        return np.asarray(dual.T @ self._x)


class _FromColumns:
    """The same from the Gram matrix of the columns, whose size does not grow with the table."""

    def __init__(self, features: Features, y: Vectors, width: int, on_step: OnStep) -> None:
        self._features = features
        gram = np.zeros((width, width), dtype=np.float32, order="F")
        products = np.zeros((width, y.shape[1]), dtype=np.float32)
        for start in range(0, len(y), _BLOCK_ROWS):
            on_step(f"fitting, {start / len(y):.0%}")
            block = np.arange(start, min(start + _BLOCK_ROWS, len(y)))
            x = features(block)
            gram = ssyrk(1.0, x.T, beta=1.0, c=gram, lower=True, overwrite_c=True)
            products += x.T @ y[block]
        on_step("solving")
        self.eigenvalues, self._axes = _eigenvectors(gram)
        self.projected = self._axes.T @ products

    def scores(self, rows: Ints) -> Vectors:
        return np.asarray(self._features(rows) @ self._axes)

    def weights(self, penalties: Vectors) -> Vectors:
        return np.asarray((self.projected / (self.eigenvalues[:, None] + penalties)).T @ self._axes.T)


_Components = _FromRows | _FromColumns


def _eigenvectors(gram: Vectors) -> tuple[Vectors, Vectors]:
    """The eigenvalues and the eigenvectors of a matrix's lower triangle, which is overwritten."""
    eigenvalues, axes = eigh(gram, driver="evd", overwrite_a=True)
    return eigenvalues.clip(min=0), np.asarray(axes, dtype=np.float32)


class _LeaveOneOut:
    """One block's errors, under fits that leave out each row in turn with its group."""

    def __init__(self, components: _Components, block: Ints, groups: Ints) -> None:
        self._eigenvalues = components.eigenvalues
        self._scores = components.scores(block)
        self._squares = np.square(self._scores)
        self._members = group_members(groups[block])

    def errors(self, y: Vectors, projected: Vectors, penalty: float) -> Vectors:
        inverse = 1 / (self._eigenvalues + penalty)
        residuals = np.asarray(y - self._scores @ (inverse[:, None] * projected), dtype=np.float32)
        leverage = self._squares @ inverse
        errors: Vectors = residuals / (1 - leverage)[:, None]
        scale = np.sqrt(inverse)
        for group in self._members:
            errors[group] = _errors_without_group(self._scores[group] * scale, residuals[group])
        return errors


def _errors_at_each(
    penalties: Sequence[float], components: _Components, y: Vectors, block: Ints, groups: Ints
) -> Vectors:
    """One block's leave-one-out errors, by penalty, row and column."""
    left_out = _LeaveOneOut(components, block, groups)
    return np.array([left_out.errors(y[block], components.projected, penalty) for penalty in penalties])


def _errors_without_group(factor: Vectors, residuals: Vectors) -> Floats:
    """A group's errors under a fit to the other rows. Its block of the hat matrix is `factor @ factor.T`."""
    block = factor.astype(np.float64)
    rows, rank = block.shape
    if rows <= rank:
        return np.asarray(np.linalg.solve(np.eye(rows) - block @ block.T, residuals))
    # The Woodbury identity gives the same from a smaller system.
    return np.asarray(residuals + block @ np.linalg.solve(np.eye(rank) - block.T @ block, block.T @ residuals))
