import itertools

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from oneletter.report import stats

quick = settings(max_examples=50, derandomize=True, deadline=None)
some_calls = st.lists(st.tuples(st.sampled_from([0.1, 0.5, 0.55, 0.9, 1.0]), st.booleans()), min_size=1, max_size=30)


@quick
@given(st.integers(0, 300), st.integers(1, 300))
def test_the_interval_and_the_test_agree_with_scipy(a, b):
    reference = scipy.stats.binomtest(a, a + b)
    assert stats.wilson(a, a + b) == approx(tuple(reference.proportion_ci(method="wilson")))
    assert stats.mcnemar(a, b) == stats.mcnemar(b, a) == approx(reference.pvalue)


@quick
@given(st.lists(st.floats(0, 1e3), min_size=1), st.floats(0, 1))
def test_percentiles_agree_with_numpy(values, q):
    assert stats.percentile(values, q) == approx(np.quantile(values, q), abs=1e-9)


@quick
@given(some_calls)
def test_each_cut_is_what_its_threshold_accepts(calls):
    cuts = stats.risk_coverage(calls)
    assert [cut.threshold for cut in cuts] == sorted({p for p, _ in calls}, reverse=True)
    for cut in cuts:
        accepted = [hit for p, hit in calls if p >= cut.threshold]
        assert (cut.accepted, cut.wrong) == (len(accepted), accepted.count(False))


@quick
@given(some_calls)
def test_auroc_counts_the_pairs_in_the_right_order(calls):
    pairs = [(p > q) + (p == q) / 2 for (p, x), (q, y) in itertools.product(calls, calls) if x and not y]
    assert stats.auroc(calls) == (approx(np.mean(pairs)) if pairs else None)


def test_certainty_falls_in_the_last_bin():
    (only,) = stats.reliability([(1.0, False), (0.9, True)])
    assert (only.lo, only.n, stats.ece([only])) == (0.9, 2, approx(0.45))


@pytest.mark.parametrize(("n", "up", "down"), [(24, 0.2, 0.05), (231, 0.04, 0.02), (100, 0.1, 0.1)])
def test_the_paired_interval_covers_the_true_difference(n, up, down):
    draws = np.random.default_rng(0).multinomial(n, [up, down, 1 - up - down], 4000).tolist()
    intervals = [stats.paired_interval(fixed, broken, n) for fixed, broken, _ in draws]
    assert 0.94 < np.mean([low <= up - down <= high for low, high in intervals]) < 0.98
