"""A linear probe at its real size: a row's numbers are the same in any block, and are those of the plain formula."""

import hashlib

import numpy as np
import pytest

from oneletter.policy.encoder import unit
from oneletter.policy.estimators import LinearProbe, OutlierDetector, PackedMatrix, features, softmax

WIDTH, EXTRA, OUTCOMES = 384, 4096, 77


@pytest.fixture(scope="module")
def rows():
    return unit(np.random.default_rng(0).normal(0.3, size=(100, WIDTH)).astype(np.float32))


@pytest.fixture(scope="module")
def probe(rows):
    weights = np.random.default_rng(1).normal(size=(OUTCOMES, WIDTH + EXTRA))
    mean = PackedMatrix.of(rows.mean(axis=0, keepdims=True))
    return LinearProbe(mean=mean, weights=PackedMatrix.of(weights), bias=tuple(np.linspace(-1, 1, OUTCOMES)))


@pytest.mark.parametrize("size", [1, 3, 33])
def test_a_rows_numbers_do_not_depend_on_its_block(probe, rows, size):
    detector = OutlierDetector(centres=PackedMatrix.of(rows[:48]), least=0.5)
    blocks = [rows[start : start + size] for start in range(0, len(rows), size)]
    for predict in (probe.predict_proba, detector.score):
        assert np.array_equal(np.concatenate([predict(block) for block in blocks]), predict(rows))


def test_the_probabilities_are_those_of_the_formula_that_profiles_were_stored_for(probe, rows):
    stream = hashlib.shake_128(b"oneletter").digest(WIDTH * EXTRA // 8)
    signs = np.unpackbits(np.frombuffer(stream, dtype=np.uint8)).reshape(WIDTH, EXTRA) * 2.0 - 1
    directions = unit(rows.astype(np.float64) - probe.mean.array)
    sizes = (np.abs(directions @ signs) - 0.8) / (0.6 * np.sqrt(EXTRA / 2))
    expected = softmax(np.hstack([directions, sizes]) @ probe.weights.array.T + probe.bias)
    assert probe.predict_proba(rows) == pytest.approx(expected, rel=1e-4)


def test_a_width_need_not_be_a_multiple_of_eight(rows):
    narrow = unit(rows[:3, :13])
    mean = narrow.mean(axis=0, keepdims=True)
    assert np.array_equal(features(narrow[:1], mean, 50), features(narrow, mean, 50)[:1])


def test_no_rows_give_no_probabilities(probe, rows):
    assert probe.predict_proba(rows[:0]).shape == (0, OUTCOMES)
