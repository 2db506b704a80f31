"""The statistics behind every report. `Call`s are pairs of a top probability and whether the answer was right."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import NormalDist, fmean

Call = tuple[float, bool]
Interval = tuple[float, float]

BINS = 10
_Z = NormalDist().inv_cdf(0.975)


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that there are."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def percentile(values: Sequence[float], q: float) -> float:
    """By linear interpolation, as the harness does."""
    ordered = sorted(values)
    position = (len(ordered) - 1) * q
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def wilson(hits: int, n: int) -> Interval:
    """The 95% interval for a share."""
    centre, scale = hits + _Z**2 / 2, n + _Z**2
    half = _Z * math.sqrt(hits * (n - hits) / n + _Z**2 / 4)
    return 0.0 if hits == 0 else (centre - half) / scale, 1.0 if hits == n else (centre + half) / scale


@dataclass(frozen=True)
class Bin:
    lo: float
    hi: float
    n: int
    correct: int
    mean_confidence: float

    @property
    def accuracy(self) -> float:
        return self.correct / self.n


def reliability(calls: Iterable[Call]) -> list[Bin]:
    """Those of ten equal bins that are not empty."""
    bins: list[list[Call]] = [[] for _ in range(BINS)]
    for call in calls:
        bins[int(BINS * call[0]) if call[0] < 1 else -1].append(call)
    return [
        Bin(index / BINS, (index + 1) / BINS, len(held), sum([hit for _, hit in held]), fmean([p for p, _ in held]))
        for index, held in enumerate(bins)
        if held
    ]


def ece(bins: Sequence[Bin]) -> float | None:
    """Expected calibration error: the mean gap between stated probability and accuracy."""
    n = sum(each.n for each in bins)
    return math.fsum(each.n * abs(each.accuracy - each.mean_confidence) for each in bins) / n if n else None


@dataclass(frozen=True)
class Cut:
    """What accepting every answer with at least `threshold` gives."""

    threshold: float
    accepted: int
    wrong: int


def risk_coverage(calls: Iterable[Call]) -> list[Cut]:
    """From the surest answer down. No threshold can split answers with the same probability, so no cut does."""
    cuts, accepted, wrong = [], 0, 0
    for threshold, tied in groupby(sorted(calls, reverse=True), key=lambda call: call[0]):
        for _, hit in tied:
            accepted, wrong = accepted + 1, wrong + (not hit)
        cuts.append(Cut(threshold, accepted, wrong))
    return cuts


def auroc(calls: Sequence[Call]) -> float | None:
    """The chance that a true case has a higher value than a false one; a tie counts half."""
    cuts = [Cut(math.inf, 0, 0), *risk_coverage(calls)]
    false, true = cuts[-1].wrong, cuts[-1].accepted - cuts[-1].wrong
    area = sum((b.wrong - a.wrong) * (a.accepted - a.wrong + b.accepted - b.wrong) / 2 for a, b in pairwise(cuts))
    return area / (true * false) if true and false else None


def mcnemar(fixed: int, broken: int) -> float:
    """The exact two-sided p-value: how often a fair coin would split the changed items at least this unevenly."""
    from scipy.special import bdtr  # half a second to load, which `rescore` can do without

    return 1.0 if fixed == broken else min(1.0, 2 * float(bdtr(min(fixed, broken), fixed + broken, 0.5)))


def paired_interval(fixed: int, broken: int, n: int) -> Interval:
    """The 95% interval for a paired difference in accuracy (Bonett and Price's adjusted Wald interval)."""
    up, down = (fixed + 1) / (n + 2), (broken + 1) / (n + 2)
    half = _Z * math.sqrt((up + down - (up - down) ** 2) / (n + 2))
    return max(-1.0, up - down - half), min(1.0, up - down + half)
