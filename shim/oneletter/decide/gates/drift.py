"""Noticing, with no labels, that traffic has left what was certified.

Each sign is a yes or no about one answer, with a known usual rate. A CUSUM adds up the evidence that the rate has
risen, and forgets any to the contrary. At the usual rate, the chance of an alarm in N answers is under N / e^limit.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

from oneletter.wire.alarms import AlarmCause, Usual

_LIMIT = math.log(100_000 / 0.005)  # two signs, and one false alarm in a hundred runs of 100,000 answers
_RISE = 0.2  # the alternative: this share of the answers that would not have shown the sign now do
_LEAST_RATE = 0.08  # real traffic comes in bursts, so a rare sign must not make each answer count for too much
_UNSURE_SHARE = 0.05
_REMEMBERED = 256


def usual_traffic(tops: Sequence[float], unfamiliar: int) -> Usual:
    """From the top probabilities of rows that were drawn at random, and never fitted to."""
    below = sorted(tops)[int(_UNSURE_SHARE * len(tops))] * (1 - 1e-6)  # rounding must not split equal answers
    return Usual(rows=len(tops), unsure_below=below, unsure=sum(top < below for top in tops), unfamiliar=unfamiliar)


class _Cusum:
    def __init__(self, seen: int, rows: int) -> None:
        # The usual rate is itself an estimate, so it is taken at about the top of its 95% interval.
        usual = min(max((seen + 2 + 2 * math.sqrt(seen + 1)) / (rows + 4), _LEAST_RATE), 1)
        self._up, self._down = math.log(1 + _RISE * (1 - usual) / usual), math.log(1 - _RISE)
        self._evidence = 0.0

    def passes_limit(self, shown: bool) -> bool:
        self._evidence = max(0, self._evidence + (self._up if shown else self._down))
        return self._evidence >= _LIMIT


class Drift:
    def __init__(self, usual: Usual) -> None:
        self._unsure_below = usual.unsure_below
        self._unsure, self._unfamiliar = _Cusum(usual.unsure, usual.rows), _Cusum(usual.unfamiliar, usual.rows)
        self._recent: OrderedDict[int, None] = OrderedDict()

    def see(self, state: int, top: float, unfamiliar: bool) -> AlarmCause | None:
        """`state` is a hash: a caller who keeps asking about one odd text is one odd text."""
        if state in self._recent:
            self._recent.move_to_end(state)
            return None
        self._recent[state] = None
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)
        if self._unfamiliar.passes_limit(unfamiliar):
            return "unfamiliar"
        return "unsure" if self._unsure.passes_limit(top < self._unsure_below) else None
