"""Certify a threshold: exact binomial tests, in an order that was fixed before the held-out rows were looked at.

Testing stops at the first failure. A false certificate then needs the first threshold that truly breaks the bound to
pass its test, which happens at most 5% of the time however many thresholds there are.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import bdtr, betaincinv

from oneletter.calibrate.fitting import Ints
from oneletter.decide.gates.correction import Floats
from oneletter.decide.gates.ladder import Flags
from oneletter.decide.gates.profile import Certificate
from oneletter.wire.reply import Bound

CONFIDENCE = 0.95
RISK = 1 - CONFIDENCE
_THRESHOLDS = 40
_ROUNDING = 1e-9
_QUANTILES = (np.arange(8) + 0.5) / 8
_DEVIATIONS = np.linspace(-1.5, 1.5, 5)


def rows_needed(max_error: float, risk: float = RISK) -> int:
    """The fewest answers that can show the bound, which they do only if none is wrong."""
    return math.ceil(math.log(risk) / math.log1p(-max_error))


def errors_allowed(rows: int, max_error: float, risk: float = RISK) -> Ints:
    """For 0 to `rows` answers, the most wrong ones that still show the bound; -1 where even none would not."""
    allowed = np.empty(rows + 1, dtype=np.int64)
    most = -1
    for count in range(rows + 1):
        if bdtr(most + 1, count, max_error) <= risk:
            most += 1
        allowed[count] = most
    return allowed


def cuts(top: Floats, shares: Floats) -> Floats:
    """Thresholds that about these shares of `top` reach, highest first.

    Each lies midway between two values: low-precision logits give many equal ones, which rounding must not split.
    """
    values = np.unique(top.round(12))
    between = np.append(0.0, (values[1:] + values[:-1]) / 2).clip(min=0)
    wanted = np.quantile(top, 1 - shares, method="higher").round(12)
    return np.unique(between[np.searchsorted(values, wanted)])[::-1]


def expected_wrong(top: Floats, wrong: Flags) -> Floats:
    """Half what was seen and half what the probability says: steadier than either on a few hundred rows."""
    return np.asarray((wrong + 1 - top.clip(min=0)) / 2)


def plan_thresholds(top: Floats, wrong: Flags, allowed: Ints, outcomes: int) -> list[float]:
    """The thresholds to test, planned on the fitting rows: from the one likeliest to pass, downward.

    The highest thresholds are skipped, since so few rows reach them that one error would fail the first test. The
    lowest lies midway between the least sure row and a blind guess: at 0, no drift could ever change a gate.
    """
    least_sure = top.min(initial=1, where=top > 0)
    lowest = (least_sure + 1 / outcomes) / 2 - _ROUNDING
    shares = np.arange(1, _THRESHOLDS + 1) / _THRESHOLDS
    thresholds = np.unique(cuts(top, shares).clip(min=lowest))[::-1]
    doubt = expected_wrong(top, wrong)
    chances = [_chance_to_pass(doubt[top >= each], len(top), allowed) for each in thresholds]
    first = int(np.argmax(chances))
    return [float(each) for each in thresholds[first:]]


def _chance_to_pass(doubt: Floats, rows: int, allowed: Ints) -> float:
    """For a threshold that `len(doubt)` of the fitting `rows` reached, each with that chance of being wrong.

    Neither its true error rate nor how many held-out rows will reach it is known, so this averages over both.
    """
    acted, errors = len(doubt), doubt.sum()
    rates = betaincinv(errors + 1, acted - errors + 1, _QUANTILES)

    held, share = len(allowed) - 1, acted / rows
    spread = held * np.sqrt(share * (1 - share) * (1 / rows + 1 / held))
    counts = (held * share + spread * _DEVIATIONS).clip(0, held).astype(np.int64)

    most = allowed[counts][:, None]  # a line for each count, and a column for each rate
    passing = bdtr(most.clip(min=0), counts[:, None], rates)
    return float(np.where(most < 0, 0, passing).mean())


def certify(
    thresholds: Sequence[float], top: Floats, wrong: Flags, max_error: float, risk: float = RISK
) -> Certificate | None:
    """The last threshold before the first that fails on the held-out rows. `risk` is this test's part of the 5%."""
    allowed = errors_allowed(len(top), max_error, risk)
    bound = Bound(max_error=max_error, confidence=CONFIDENCE, rows=len(top))
    certificate = None
    for threshold in thresholds:
        acted, errors = int((top >= threshold).sum()), int(wrong[top >= threshold].sum())
        if errors > allowed[acted]:
            break
        certificate = Certificate(act=threshold, bound=bound, acted=acted, wrong=errors)
    return certificate
