"""Fitting and certifying, on invented models whose true error is known."""

import statistics
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.calibration import simulate
from oneletter.calibrate import risk_control
from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.certification import fit_and_certify
from oneletter.calibrate.predictions import CalibrationData, Predictions, Reads
from oneletter.calibrate.scaling import fit_correction, fit_temperature
from oneletter.policy.estimators import softmax

seeded = settings(derandomize=True, deadline=None, max_examples=40)


def first_rows(world, rows):
    return simulate.population(world(np.random.default_rng(0)))[np.arange(rows)]


@pytest.mark.parametrize(
    ("kind", "distort"),
    [
        ("none", lambda logits: logits),
        ("temperature", lambda logits: 3 * logits),
        ("bias", lambda logits: logits + np.array([3, 0, -2, 0])),
        ("matrix", lambda logits: logits[:, [1, 0, 2, 3]]),
    ],
)
def test_the_simplest_correction_that_undoes_the_fault_is_chosen(kind, distort):
    """Now and then a richer one wins by chance, and then it does no harm."""
    kinds = []
    for random in map(np.random.default_rng, range(7)):
        labels = random.integers(4, size=800)
        honest = simulate.honest(random, labels, 4, 1.5)
        seen = softmax(distort(honest))
        correction = fit_correction(seen[:400], labels[:400]).estimator
        assert np.abs(correction.predict_proba(seen[400:]) - softmax(honest[400:])).mean() < 0.04
        kinds.append(correction.kind)
    assert statistics.mode(kinds) == kind


def test_a_temperature_is_found_though_rows_are_padded():
    random = np.random.default_rng(0)
    labels = random.integers(3, size=4000)
    logits = np.column_stack([3 * simulate.honest(random, labels, 3, 1.5), np.full(4000, -np.inf)])
    assert fit_temperature(logits, labels, low=0.1, high=100) == pytest.approx(3, rel=0.1)


def test_cross_validation_does_not_flatter_a_model_that_knows_nothing():
    random = np.random.default_rng(0)
    labels = random.integers(20, size=200)
    fit = fit_correction(softmax(3 * random.normal(size=(200, 20))), labels)
    assert (fit.out_of_fold.argmax(axis=1) == labels).mean() < 0.12
    assert fit.out_of_fold.max() < 0.4


@seeded
@given(st.integers(1, 80), st.integers(1, 4), st.sampled_from([0, 1, 1000]), st.integers(0, 99))
def test_any_reads_give_a_usable_correction(rows, outcomes, sharpness, seed):
    random, ones = np.random.default_rng(seed), np.ones(rows)
    reads = Reads(softmax(sharpness * random.normal(size=(rows, outcomes))), ones * (seed % 2), ones, ones == 0)
    steps = {"options-first": reads, "read": reads}
    data = CalibrationData(tuple("abcd"[:outcomes]), random.integers(outcomes, size=rows), ones == 1, steps)
    fit = fit_and_certify(data, CalibrationConfig(0.3))
    assert (fit.certificate is None) == (fit.shortfall is not None)
    assert np.allclose(fit.cascade.stages[0].correction.predict_proba(reads.probabilities).sum(axis=1), 1)


def test_a_tie_is_judged_as_the_wire_breaks_it():
    tie = Reads(np.array([[0.5, 0.5]]), np.ones(1), np.ones(1), np.zeros(1, dtype=bool))
    assert Predictions.of(tie, np.array([1]), ("zebra", "ant")).accuracy == 1


def test_the_certificates_rows_have_no_say_in_the_cascade():
    data = first_rows(simulate.ladder, 600)
    first = fit_and_certify(data, CalibrationConfig(0.15))
    data.labels[:5] = (data.labels[:5] + 1) % 5
    second = fit_and_certify(data, CalibrationConfig(0.15))
    assert first.cascade.stages == second.cascade.stages
    assert first.cascade.estimates == second.cascade.estimates
    assert first.after.accuracy > second.after.accuracy
    assert (first.cascade.rows, first.certificate.bound.rows) == (300, 300)


def test_the_cascade_follows_the_price_of_a_person_and_the_budget():
    data = first_rows(simulate.ladder, 2000)
    free = fit_and_certify(data, CalibrationConfig(0.05, person_cost=0))
    dear = fit_and_certify(data, CalibrationConfig(0.05, person_cost=100))
    capped = fit_and_certify(data, CalibrationConfig(0.05, person_cost=100, budget=0.2))
    assert [stage.step for stage in dear.cascade.stages] == ["options-first", "read"]
    assert (dear.cascade.cross_validated.stage == 0).mean() >= 0.5
    assert dear.certificate.acted > capped.certificate.acted
    assert capped.cascade.cross_validated.tokens.mean() <= 0.2 * 180
    assert 0.2 * 180 < free.after.tokens.mean() <= dear.after.tokens.mean()
    assert free.cascade.cross_validated.accuracy >= data[np.arange(1000, 2000)].uncorrected().accuracy


READ_SHAPES = {shape.name: shape for shape in simulate.SHAPES if not shape.has_encoder}
ENCODER_SHAPES = [shape for shape in simulate.SHAPES if shape.has_encoder]
JUST_OVER = [shape for shape in ENCODER_SHAPES if "just_over" in shape.name] + [READ_SHAPES["needle_just_over"]]
DRAWS = 100
# A procedure that breaks its bound 5% of the time passes this with a chance of 99%. At 20% the chance is 0.6%.
MOST_BROKEN = 10

p_value = risk_control.p_value


def shape_name(shape):
    return shape.name


@pytest.mark.slow
def test_the_whole_procedure_keeps_its_bound_and_certifies_useful_shares():
    """200 draws in all. `python -m benchmarks.calibration.simulate` makes hundreds of each shape."""
    draws = {"easy": 40, "ladder": 15, "confused": 10, "rare": 20, "surely_wrong": 15, "just_over": 100}
    tallies = {name: simulate.simulate(READ_SHAPES[name], count) for name, count in draws.items()}
    assert sum(tally.broken for tally in tallies.values()) <= 15
    assert tallies.pop("just_over").broken <= 9
    assert all(tally.shares.mean() > 0.5 for tally in tallies.values())
    assert (tallies["easy"].shares > 0.5).mean() > 0.9


def test_the_simulation_catches_a_procedure_that_trusts_the_error_it_saw(monkeypatch):
    monkeypatch.setattr(risk_control, "p_value", lambda count: p_value(replace(count, bound=1.7 * count.bound)))
    assert simulate.simulate(READ_SHAPES["just_over"], 30).broken > 6


@pytest.mark.slow
@pytest.mark.parametrize("shape", JUST_OVER, ids=shape_name)
def test_a_bound_that_is_only_just_out_of_reach_is_seldom_certified(shape):
    assert simulate.simulate(shape, DRAWS).broken <= MOST_BROKEN


@pytest.mark.slow
@pytest.mark.parametrize("shape", JUST_OVER, ids=shape_name)
def test_that_check_fails_if_a_threshold_is_tested_at_even_odds(shape, monkeypatch):
    """The fault accepts a threshold whenever the error that was seen is about the bound."""
    monkeypatch.setattr(risk_control, "p_value", lambda count: p_value(count) / 10)
    assert simulate.simulate(shape, DRAWS).broken > MOST_BROKEN


@pytest.mark.slow
@pytest.mark.parametrize("shape", [shape for shape in ENCODER_SHAPES if shape not in JUST_OVER], ids=shape_name)
def test_the_encoder_and_a_match_automate_a_useful_share(shape):
    """The hardest shape automates about 0.41, so it takes this many draws to tell it from the floor."""
    assert simulate.simulate(shape, 20).shares.mean() > 0.4


def test_the_simulation_catches_a_match_that_is_not_tested(monkeypatch):
    monkeypatch.setattr(risk_control, "p_value", lambda count: 0)
    assert simulate.simulate(simulate.SHAPES[-1], 5).broken > 3
