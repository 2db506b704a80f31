"""Risk control: the statistics behind a certificate and an audit.

- The fixed-sequence test chooses a threshold whose risk is within a bound. It is Learn-then-Test (Angelopoulos, Bates,
  Candès, Jordan and Lei, 2021, arXiv:2110.01052), with exact binomial p-values.
- Alpha spending (Lan and DeMets, 1983) lets a user test again as a sample grows.
- The confidence sequence (Robbins, 1970) lets a user audit again as labels arrive.

A parameter named `risk` is the chance of a false certificate, which the papers call delta or alpha.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Generic, Literal, TypeVar

import numpy as np
from scipy.optimize import brentq
from scipy.special import bdtr, betaincinv, betaln, xlog1py, xlogy

from oneletter.calibrate.scaling import Ints
from oneletter.policy.cascade import Mask
from oneletter.policy.estimators import Floats
from oneletter.tables.layouts import Mark

CONFIDENCE = 0.95
RISK = 1 - CONFIDENCE
_ROUNDING = 1e-9

Candidate = TypeVar("Candidate")


# The fixed-sequence test


@dataclass(frozen=True)
class LossCount:
    """The held-out evidence for one claim: that at most the share `bound` of some kind of row has a loss."""

    bound: float
    rows: int
    losses: int
    remaining: int = 0
    """If the claim is also about the untested rest of a finite table, how many rows of this kind are left in it."""

    @classmethod
    def of(cls, *, loss: Mask, subset: Mask, bound: float, remaining: int = 0) -> "LossCount":
        """Count the rows of `subset`, and those among them that have a loss."""
        return cls(bound, int(subset.sum()), int(loss[subset].sum()), remaining)


@dataclass(frozen=True)
class Passed(Generic[Candidate]):
    """A candidate that passed the test, with the evidence for each of its bounds."""

    candidate: Candidate
    counts: Sequence[LossCount]


def fixed_sequence_test(
    candidates: Iterable[Candidate], count_losses: Callable[[Candidate], Sequence[LossCount]], risk: float = RISK
) -> Passed[Candidate] | None:
    """Test the candidates in order, and return the last one before the first failure.

    The order must be chosen without the held-out rows. `count_losses` gives one count for each bound, and a candidate
    must pass them all.

    A false result needs the first candidate that truly breaks a bound to pass that bound's test. The chance of that is
    at most `risk`, however many candidates and bounds there are, so `risk` is not divided among them.
    """
    passed = None
    for candidate in candidates:
        counts = count_losses(candidate)
        if not all(p_value(count) <= risk for count in counts):
            break
        passed = Passed(candidate, counts)
    return passed


def p_value(count: LossCount) -> float:
    """The chance of seeing so few losses if the bound were only just broken."""
    on_new_rows = float(bdtr(count.losses, count.rows, count.bound))
    if not count.remaining:
        return on_new_rows

    from scipy.stats import hypergeom  # slow to load, and only distilling needs it

    # A lucky sample leaves more than its share of the losses in the rest of a small table.
    fewest_to_break = math.floor(count.bound * count.remaining + _ROUNDING) + 1
    table_rows = count.rows + count.remaining
    table_losses = count.losses + fewest_to_break
    on_the_table = float(hypergeom.cdf(count.losses, table_rows, table_losses, count.rows))
    return max(on_new_rows, on_the_table)


# Planning the test, on the fitting rows alone

_THRESHOLDS = 40
_RATE_QUANTILES = (np.arange(8) + 0.5) / 8
_COUNT_DEVIATIONS = np.linspace(-1.5, 1.5, 5)


def rows_needed(max_error: float, risk: float = RISK) -> int:
    """The fewest answers that can pass the test. So few pass only if none is wrong."""
    return math.ceil(math.log(risk) / math.log1p(-max_error))


@lru_cache(maxsize=16)
def errors_allowed(rows: int, max_error: float, risk: float = RISK) -> Ints:
    """For each number of answers from 0 to `rows`, the most errors that pass the test, or -1 if nothing passes."""
    allowed = np.empty(rows + 1, dtype=np.int64)
    most = -1
    for count in range(rows + 1):
        if bdtr(most + 1, count, max_error) <= risk:
            most += 1
        allowed[count] = most
    allowed.flags.writeable = False  # callers share it
    return allowed


def plan_thresholds(scores: Floats, wrong: Mask, allowed: Ints, outcomes: int) -> list[float]:
    """The thresholds to test, from the one that is likeliest to pass, downward. `allowed` is from `errors_allowed`.

    The highest thresholds are skipped, since so few rows reach them that one error would fail the first test.
    """
    thresholds = candidate_thresholds(scores, outcomes)
    errors = expected_wrong(scores, wrong)
    chances = [chance_to_pass(errors[scores >= threshold], len(scores), allowed) for threshold in thresholds]
    first = int(np.argmax(chances))
    return [float(threshold) for threshold in thresholds[first:]]


def candidate_thresholds(scores: Floats, outcomes: int) -> Floats:
    """Thresholds that even steps of the rows reach, highest first.

    The lowest lies midway between the least sure row and a blind guess: at 0, no drift could ever change a gate.
    """
    least_sure = scores.min(initial=1, where=scores > 0)
    lowest = (least_sure + 1 / outcomes) / 2 - _ROUNDING
    shares = np.arange(1, _THRESHOLDS + 1) / _THRESHOLDS
    return np.unique(quantile_thresholds(scores, shares).clip(min=lowest))[::-1]


def quantile_thresholds(scores: Floats, shares: Floats) -> Floats:
    """Thresholds that about these shares of the scores reach, highest first.

    Each lies midway between two scores. Low-precision logits give many equal scores, which rounding must not split.
    """
    values = np.unique(scores.round(12))
    midpoints = np.append(0.0, (values[1:] + values[:-1]) / 2).clip(min=0)
    quantiles = np.quantile(scores, 1 - shares, method="higher").round(12)
    return np.unique(midpoints[np.searchsorted(values, quantiles)])[::-1]


def expected_wrong(scores: Floats, wrong: Mask) -> Floats:
    """Each row's chance of being wrong: the mean of what happened and what its probability says.

    On a few hundred rows, that is steadier than either.
    """
    return np.asarray((wrong + 1 - scores.clip(min=0)) / 2)


def chance_to_pass(row_errors: Floats, fitting_rows: int, allowed: Ints) -> float:
    """The chance that a threshold passes, given the expected error of each fitting row that reached it.

    Neither its true error rate nor how many held-out rows will reach it is known, so this averages over both.
    """
    acted = len(row_errors)
    errors = row_errors.sum()
    rates = betaincinv(errors + 1, acted - errors + 1, _RATE_QUANTILES)

    held_out = len(allowed) - 1
    share = acted / fitting_rows
    deviation = held_out * np.sqrt(share * (1 - share) * (1 / fitting_rows + 1 / held_out))
    counts = (held_out * share + deviation * _COUNT_DEVIATIONS).clip(0, held_out).astype(np.int64)

    most_errors = allowed[counts][:, None]  # a line for each count, and a column for each rate
    chances = bdtr(most_errors.clip(min=0), counts[:, None], rates)
    return float(np.where(most_errors < 0, 0, chances).mean())


# Alpha spending

_FIRST_ROUND_ROWS = 100
_FIRST_ROUND_SHARES = (0.2, 0.25, 0.25)  # of RISK; each later round takes half of what is left


@dataclass(frozen=True)
class Round:
    """One test of a growing sample."""

    rows: int
    """How many certifying rows it tests on."""
    risk: float
    is_last: bool = False
    """Whether it takes all the risk that is left."""


def alpha_spending(most: int | None = None, first: int = _FIRST_ROUND_ROWS) -> Iterator[Round]:
    """The sizes at which a growing sample is tested, each with its own part of the chance of a false certificate.

    A test uses nothing that was labelled after its last certifying row, so between two sizes every calibration is the
    same one. However often a user calibrates, the chance that any certificate is false is within the sum of the parts.

    If the table ends after `most` certifying rows, the last test is on those, and takes all the risk that is left.
    """
    risk_left = RISK
    for number in itertools.count():
        rows = first * 2**number
        if most is not None and rows >= most:
            yield Round(most, risk_left, is_last=True)
            return
        risk = risk_left / 2
        if number < len(_FIRST_ROUND_SHARES):
            risk = RISK * _FIRST_ROUND_SHARES[number]
        risk_left -= risk
        yield Round(rows, risk)


@dataclass(frozen=True)
class LabelProgress:
    """How far the labelling of one question has come through the rounds of `alpha_spending`.

    The test at a table's last row spends all the risk. If the table then grows, a second series of rounds tests the new
    rows alone, with a risk of its own. Its first round is no smaller than the test that it replaces.
    """

    certifying: int
    """How many certifying rows of the latest series are labelled or skipped."""
    filled: Round | None
    """The largest round that has all its rows."""
    until: int | None
    """The place in the sample of that round's last row."""
    ahead: Round | None
    """The next round, if there is one."""
    since: int = 0
    """The place in the sample after which the certifying rows of `filled` start."""
    first: int = _FIRST_ROUND_ROWS
    """The size of the latest series' first round."""

    @classmethod
    def of(cls, reached: Sequence[Mark]) -> "LabelProgress":
        places = sorted(mark.place for mark in reached if mark.purpose == "certify")
        end = min((mark.place for mark in reached if mark.last), default=None)
        if end is None:
            return cls._of_series(places)

        earlier = [place for place in places if place <= end]
        closed = cls._of_series(earlier, most=len(earlier))
        if not any(mark.place > end and mark.purpose != "picked" for mark in reached):
            return closed
        grown = cls._of_series(places[len(earlier) :], first=max(len(earlier), _FIRST_ROUND_ROWS))
        if grown.filled:
            return replace(grown, since=end)
        return replace(grown, filled=closed.filled, until=closed.until)

    @classmethod
    def _of_series(
        cls, places: Sequence[int], most: int | None = None, first: int = _FIRST_ROUND_ROWS
    ) -> "LabelProgress":
        filled = ahead = until = None
        for test in alpha_spending(most, first):
            if test.rows > len(places):
                ahead = test
                break
            filled = test
        if filled and filled.rows:
            until = places[filled.rows - 1]
        return cls(len(places), filled, until, ahead, first=first)

    def certifies(self, mark: Mark) -> bool:
        """Whether a row that is used is one to test on. Those of an earlier series are learned from."""
        return mark.purpose == "certify" and mark.place > self.since

    def labels_to(self, test: Round) -> int:
        """How many more labels fill a round. Every other row that is drawn is a certifying one."""
        return 2 * (test.rows - self.certifying)

    def uses(self, mark: Mark) -> bool:
        """Whether calibration may use this row now. Before the first round, it looks at no certifying row."""
        if self.until:
            return mark.place <= self.until
        return mark.purpose != "certify"


# The confidence sequence

AuditVerdict = Literal["holds", "broken", "undecided"]

_MOST_ANSWERS = 1_000_000
_EDGE = 1e-12


def confidence_sequence(wrong: float, answers: int, bound: float) -> tuple[float, float]:
    """An interval for the error rate that stays valid however often it is looked at.

    It is Robbins's beta-binomial mixture. At the true rate, the mixture's likelihood ratio is a martingale, so the
    chance that it ever reaches 20 is at most 5%. The interval is the rates at which it has not.

    The mixture is centred on `bound`, which was fixed before these labels, and the interval is tightest near it.
    """
    prior_wrong = 0.5
    prior_right = 0.5 * (1 - bound) / bound
    log_mixture = betaln(wrong + prior_wrong, answers - wrong + prior_right) - betaln(prior_wrong, prior_right)

    def excess(rate: float) -> float:
        """Positive at a rate that the evidence rules out."""
        log_ratio = log_mixture - xlogy(wrong, rate) - xlog1py(answers - wrong, -rate)
        return float(log_ratio + math.log(RISK))

    observed = wrong / max(answers, 1)
    low, high = 0.0, 1.0
    if wrong and excess(_EDGE) > 0:
        low = float(brentq(excess, _EDGE, observed))
    if wrong < answers and excess(1 - _EDGE) > 0:
        high = float(brentq(excess, observed, 1 - _EDGE))
    return low, high


def audit_verdict(wrong: float, answers: int, bound: float) -> AuditVerdict:
    """Whether the confidence sequence lies under the bound, over it, or across it."""
    low, high = confidence_sequence(wrong, answers, bound)
    if high <= bound:
        return "holds"
    if low > bound:
        return "broken"
    return "undecided"


def answers_needed(wrong: int, answers: int, bound: float) -> int | None:
    """About how many answers in all would give a verdict at this error rate. None if it is too near the bound."""
    rate = wrong / max(answers, 1)
    needed = answers + 1
    while audit_verdict(rate * needed, needed, bound) == "undecided":
        needed = math.ceil(needed * 1.03)
        if needed > _MOST_ANSWERS:
            return None
    return needed
