"""Asking a choice in several option orders, and pooling what comes back."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

from oneletter.letters.answers import logsumexp, softmax

# A pooled lead of 2 in log odds (about 7 to 1), with every order agreeing, ends a reread.
CLEAR_LEAD = 2.0


def plan_orders(names: Sequence[str], most: int) -> list[list[int]]:
    """Up to `most` distinct orders, as indexes into `names`. They depend on the names, not on how they were listed.

    Each evenly spaced rotation is followed by its reverse, so that every pair cancels a bias that grows with position.
    """
    base = sorted(range(len(names)), key=names.__getitem__)
    turns = min(len(base), math.ceil(most / 2))
    orders: list[list[int]] = []
    for turn in range(turns):
        shift = turn * len(base) // turns
        rotated = base[shift:] + base[:shift]
        for order in (rotated, rotated[::-1]):
            if order not in orders:
                orders.append(order)
    return orders[:most]


def pool(reads: Sequence[Sequence[float]]) -> list[float]:
    """The mean, in log space, of several reads' normalised logprobs."""
    totals = [logsumexp(read) for read in reads]
    return [fmean(value - total for value, total in zip(row, totals, strict=True)) for row in zip(*reads, strict=True)]


def is_clear(reads: Sequence[Sequence[float]]) -> bool:
    winners = {max(range(len(read)), key=read.__getitem__) for read in reads}
    ranked = sorted(pool(reads), reverse=True)
    return len(reads) > 1 and len(winners) == 1 and ranked[0] - ranked[1] >= CLEAR_LEAD


def disagreement(reads: Sequence[Sequence[float]]) -> float:
    """The mean total variation distance between two reads: 0 where all agree, 1 where none overlap."""
    pairs = list(combinations(map(softmax, reads), 2))
    return fmean(math.fsum(abs(p - q) for p, q in zip(a, b, strict=True)) / 2 for a, b in pairs) if pairs else 0.0
