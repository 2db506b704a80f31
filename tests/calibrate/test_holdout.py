"""Which rows are held out, and what becomes of them afterwards."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.certification import choose_holdout, fit_and_certify
from oneletter.calibrate.holdout import answers_for_power, holdout_share
from oneletter.calibrate.predictions import SKIPPED
from oneletter.calibrate.risk_control import RISK
from tests.calibrate.test_wide_probe import invent, with_wide


def chance_to_pass(answers, bound):
    errors = np.arange(answers + 1)
    return binom.pmf(errors, answers, bound / 2)[binom.cdf(errors, answers, bound) <= RISK].sum()


@pytest.mark.parametrize("bound", [0.02, 0.05, 0.2])
def test_half_the_bound_passes_four_times_in_five(bound):
    answers = answers_for_power(bound, most=3000)
    assert chance_to_pass(answers - 1, bound) < 0.8
    assert all(chance_to_pass(more, bound) >= 0.8 for more in range(answers, answers + 60, 3))


@pytest.mark.parametrize(
    ("rows", "options", "bound", "share"),
    [
        (0, 2, 0.1, 1 / 2),
        (300, 26, 0.1, 1 / 2),
        (1500, 77, 0.1, 1 / 3),
        (1500, 77, 0.05, 0.434),
        (1500, 77, 0.01, 1 / 2),
        (3000, 2, 0.05, 1 / 2),
        (20_000, 2, 0.05, 1 / 3),
    ],
)
def test_only_a_large_table_gives_less_than_half(rows, options, bound, share):
    assert holdout_share(rows, options, bound) == pytest.approx(share, abs=0.001)


@pytest.mark.parametrize("held_out_label", [0, 1, 2, 3])
def test_the_held_out_labels_have_no_say_in_their_number(held_out_label):
    """Counted over all the rows, label 0 there would make the others rare."""
    places = np.arange(6000)
    labels = np.where(places % 4, 0, 1 + places % 3)
    labels[:2000] = held_out_label
    assert choose_holdout(replace(invent(6000), labels=labels), CalibrationConfig(0.1)).rows.sum() == 2000


def test_a_given_share_and_a_samples_roles_stand():
    data = invent(6000)
    config = CalibrationConfig(0.1)
    assert choose_holdout(data, config).rows.sum() == 2000
    assert choose_holdout(data, replace(config, holdout=0.5)).rows.sum() == 3000
    certifying = np.arange(6000) % 2 == 0
    assert (choose_holdout(replace(data, certifying=certifying), config).rows == certifying).all()


@pytest.mark.parametrize(("bound", "is_certified"), [(0.3, True), (0.001, False)])
def test_the_refit_learns_from_a_samples_certifying_rows_and_not_from_its_skips(bound, is_certified):
    data = with_wide(invent(400, letter_skill=2), None)
    reads = data.steps["read"]
    certifying = np.arange(400) % 2 == 0
    labels = np.where(np.arange(400) % 40 == 0, SKIPPED, data.labels)
    steps = {"read": reads.with_probabilities(reads.probabilities**3 / (reads.probabilities**3).sum(1, keepdims=True))}
    data = replace(data, labels=labels, certifying=certifying, steps=steps)

    fit = fit_and_certify(data, CalibrationConfig(bound))
    on_all_labels = fit_and_certify(replace(data, certifying=None)[labels != SKIPPED], CalibrationConfig(0.001))
    assert (fit.certificate is not None) == is_certified
    assert fit.refit == on_all_labels.cascade.stages != fit.cascade.stages
