"""Ridge regression in blocks, against one plain solution for each group that is left out."""

import numpy as np
import pytest

from oneletter.calibrate import ridge as module
from oneletter.calibrate.ridge import ridge


def solve(x, y, penalty):
    return np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T @ y)


@pytest.mark.parametrize("width", [6, 80])
@pytest.mark.parametrize("block_rows", [1, 7, 1024])  # at 1, only some blocks choose the penalty
def test_each_row_is_predicted_as_if_its_group_were_left_out(width, block_rows, monkeypatch):
    monkeypatch.setattr(module, "_BLOCK_ROWS", block_rows)
    draw = np.random.default_rng(0)
    x = draw.normal(size=(43, width)).astype(np.float32)  # the last three are only learned from
    y = draw.normal(size=(43, 2)).astype(np.float32)
    groups = np.append(np.full(12, 99), draw.integers(15, size=28))
    (fit,) = ridge(lambda rows: x[rows], [y], 40, groups, [3])
    assert pytest.approx(solve(x, y, 3), abs=1e-4) == fit.weights.T
    for group in set(groups):
        left_out = np.flatnonzero(groups == group)
        weights = solve(np.delete(x, left_out, axis=0), np.delete(y, left_out, axis=0), 3)
        assert fit.left_out[left_out] == pytest.approx(x[left_out] @ weights, abs=1e-3)


def test_each_set_of_targets_gets_its_own_penalty_and_no_call_asks_for_every_row(monkeypatch):
    monkeypatch.setattr(module, "_BLOCK_ROWS", 20)
    draw = np.random.default_rng(0)
    x = draw.normal(size=(200, 60)).astype(np.float32)
    signal = x @ draw.normal(size=(60, 3)).astype(np.float32)
    noise = draw.normal(size=(200, 2)).astype(np.float32)

    def features(rows):
        assert len(rows) <= 20
        return x[rows]

    of_signal, of_noise = ridge(features, [signal, noise], 200, None, [0.1, 1000])
    assert pytest.approx(solve(x, signal, 0.1), abs=1e-3) == of_signal.weights.T
    assert pytest.approx(solve(x, noise, 1000), abs=1e-4) == of_noise.weights.T


@pytest.mark.parametrize(("rows", "width"), [(10, 769), (200, 769), (200, 40)])
def test_float32_is_precise_enough_for_many_copies_of_a_row(rows, width):
    draw = np.random.default_rng(0)
    groups = np.append(np.arange(rows), np.full(100, rows))
    x = (draw.normal(size=(rows + 1, width)) / np.sqrt(width))[groups]
    x[:, -1] = 1
    y = np.eye(2)[draw.integers(2, size=rows + 1)][groups]
    (fit,) = ridge(lambda block: x[block].astype(np.float32), [y], len(x), groups, [0.15])
    for group in (0, rows):
        kept = groups != group
        assert fit.left_out[~kept] == pytest.approx(x[~kept] @ solve(x[kept], y[kept], 0.15), abs=0.005)
