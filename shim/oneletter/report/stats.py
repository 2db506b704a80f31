"""The statistics behind every report. They need no NumPy, so that `rescore` can run without it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from statistics import NormalDist, fmean
from typing import NamedTuple

Call = tuple[float, bool]
"""One answer: its top probability, and whether it was right."""
Interval = tuple[float, float]

BINS = 10
_TOP = itemgetter(0)
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Bin:
    """The `n` answers whose probability is from `lo` up to `hi`."""

    lo: float
    hi: float
    n: int
    correct: int
    mean_confidence: float

    @property
    def accuracy(self) -> float:
        return self.correct / self.n


class Cut(NamedTuple):
    """A point on the risk-coverage curve: the answers accepted so far, the last of them at `threshold`."""

    threshold: float
    accepted: int
    wrong: int

    @property
    def right(self) -> int:
        return self.accepted - self.wrong

    @property
    def risk(self) -> float:
        return self.wrong / self.accepted


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, if there are any."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def percentile(values: Sequence[float], q: float) -> float:
    """The quantile `q`, from 0 to 1. It interpolates linearly, as JevBench's harness does."""
    ordered = sorted(values)
    position = (len(ordered) - 1) * q
    below = ordered[math.floor(position)]
    above = ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def wilson(hits: int, n: int) -> Interval:
    """Wilson's 95% interval for a share."""
    centre = hits + _Z**2 / 2
    half_width = _Z * math.sqrt(hits * (n - hits) / n + _Z**2 / 4)
    scale = n + _Z**2
    low, high = 0.0, 1.0  # exact at the ends, where the formula has rounding error
    if hits > 0:
        low = (centre - half_width) / scale
    if hits < n:
        high = (centre + half_width) / scale
    return low, high


def reliability(calls: Iterable[Call]) -> list[Bin]:
    """The bins of a reliability diagram: ten of equal width, less those that are empty."""
    groups: list[list[Call]] = [[] for _ in range(BINS)]
    for top, right in calls:
        index = min(int(BINS * top), BINS - 1)
        groups[index].append((top, right))

    bins = []
    for index, group in enumerate(groups):
        if group:
            correct = sum(right for _, right in group)
            confidence = fmean([top for top, _ in group])
            bins.append(Bin(index / BINS, (index + 1) / BINS, len(group), correct, confidence))
    return bins


def ece(bins: Sequence[Bin]) -> float | None:
    """The expected calibration error: the mean gap between stated probability and accuracy."""
    answers = sum(group.n for group in bins)
    if not answers:
        return None
    return math.fsum(group.n * abs(group.accuracy - group.mean_confidence) for group in bins) / answers


def risk_coverage(*groups: Iterable[Call]) -> list[Cut]:
    """The risk-coverage curve, from the surest answer down. No cut splits answers that have the same probability.

    All of a group's answers are accepted before any of the next group's.
    """
    cuts = []
    accepted = wrong = 0
    for calls in groups:
        for threshold, tied in groupby(sorted(calls, key=_TOP, reverse=True), key=_TOP):
            for _, right in tied:
                accepted += 1
                wrong += not right
            cuts.append(Cut(threshold, accepted, wrong))
    return cuts


def auroc(calls: Sequence[Call]) -> float | None:
    """The chance that a true case has a higher value than a false one. A tie counts half."""
    cuts = [Cut(math.inf, 0, 0), *risk_coverage(calls)]
    pairs = cuts[-1].right * cuts[-1].wrong
    if not pairs:
        return None
    area = sum((lower.wrong - upper.wrong) * (upper.right + lower.right) / 2 for upper, lower in pairwise(cuts))
    return area / pairs


def mcnemar(fixed: int, broken: int) -> float:
    """McNemar's exact two-sided p-value: how often a fair coin splits the changed items at least this unevenly."""
    from scipy.special import bdtr  # half a second to load, which `rescore` can do without

    if fixed == broken:
        return 1.0
    one_sided = float(bdtr(min(fixed, broken), fixed + broken, 0.5))
    return min(1.0, 2 * one_sided)


def paired_interval(fixed: int, broken: int, n: int) -> Interval:
    """The 95% interval for a paired difference in accuracy (Bonett and Price's adjusted Wald interval)."""
    up = (fixed + 1) / (n + 2)
    down = (broken + 1) / (n + 2)
    half_width = _Z * math.sqrt((up + down - (up - down) ** 2) / (n + 2))
    return max(-1.0, up - down - half_width), min(1.0, up - down + half_width)
