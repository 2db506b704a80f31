"""An interval for an error rate that stays valid however often it is looked at as labels are added.

It is Robbins's beta-binomial mixture. At the true rate, the mixture's likelihood ratio is a martingale, so the chance
that it ever reaches 20 is at most 5%. The interval is the rates at which it has not.
"""

import math
from typing import Literal

from scipy.optimize import brentq
from scipy.special import betaln, xlog1py, xlogy

from oneletter.calibrate.certificate import CONFIDENCE

AuditVerdict = Literal["holds", "broken", "undecided"]

_MOST_ANSWERS = 1_000_000
_EDGE = 1e-12


def error_interval(wrong: float, answers: int, bound: float) -> tuple[float, float]:
    """The mixture is centred on `bound`, which was fixed before these labels, and is tightest near it."""
    a, b = 0.5, 0.5 * (1 - bound) / bound
    mixture = betaln(wrong + a, answers - wrong + b) - betaln(a, b)

    def excess(rate: float) -> float:
        return float(mixture - xlogy(wrong, rate) - xlog1py(answers - wrong, -rate) + math.log(1 - CONFIDENCE))

    seen = wrong / max(answers, 1)
    low = brentq(excess, _EDGE, seen) if excess(_EDGE) > 0 and wrong else 0.0
    high = brentq(excess, seen, 1 - _EDGE) if excess(1 - _EDGE) > 0 and wrong < answers else 1.0
    return float(low), float(high)


def verdict_on(wrong: float, answers: int, bound: float) -> AuditVerdict:
    low, high = error_interval(wrong, answers, bound)
    return "holds" if high <= bound else "broken" if low > bound else "undecided"


def answers_needed(wrong: int, answers: int, bound: float) -> int | None:
    """About how many in all would give a verdict, if the error stays as it is. None where it is too near the bound."""
    rate, needed = wrong / max(answers, 1), answers + 1
    while verdict_on(rate * needed, needed, bound) == "undecided":
        needed = math.ceil(needed * 1.03)
        if needed > _MOST_ANSWERS:
            return None
    return needed
