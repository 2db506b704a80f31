"""Whether the probabilities given to one question's answers mean what they state."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from oneletter.errors import printable
from oneletter.report.stats import Bin, Call, ece, reliability

TRUST_TITLE = "Can the probabilities be trusted?"
MIN_ANSWERS = 30

_YES = "Yes"
_TOO_FEW = "Too few answers to tell"
_GOOD_ECE = 0.05
_DOMINANT_SHARE = 0.8


class _Split(NamedTuple):
    commonest: str
    common: list[Call]
    others: list[Call]


def verdict(calls: Sequence[Call], answers: Sequence[str] = ()) -> str:
    """The answer in a few words. `answers` has what each call answered."""
    split = _split_if_misleading(calls, answers)
    if split:
        return f"{_judge(reliability(split.common))}, where it answers “{split.commonest}”"
    return _judge(reliability(calls))


def trust(calls: Sequence[Call], answers: Sequence[str] = ()) -> str:
    """The verdict, with the figures behind it."""
    split = _split_if_misleading(calls, answers)
    if split:
        return (
            f"Where it answers “{split.commonest}”? {_describe(split.common)} "
            f"Where it answers anything else? {_describe(split.others)}"
        )
    return _describe(calls)


def _split_if_misleading(calls: Sequence[Call], answers: Sequence[str]) -> _Split | None:
    """One very common answer can earn a yes that the others have not earned. It is then judged apart from them."""
    if not answers:
        return None
    commonest, count = Counter(answers).most_common(1)[0]
    if count < _DOMINANT_SHARE * len(answers) or _judge(reliability(calls)) != _YES:
        return None
    others = [call for call, answer in zip(calls, answers, strict=True) if answer != commonest]
    if _judge(reliability(others)) == _YES:
        return None
    common = [call for call, answer in zip(calls, answers, strict=True) if answer == commonest]
    return _Split(printable(commonest, 40), common, others)


def _describe(calls: Sequence[Call]) -> str:
    bins = reliability(calls)
    gap = ece(bins)
    if gap is None or len(calls) < MIN_ANSWERS:
        return f"{_TOO_FEW}: there are {len(calls)}, and it takes at least {MIN_ANSWERS}."

    answer = _judge(bins)
    if answer == _YES:
        answer += ", on rows like these"
    elif answer == _TOO_FEW:
        answer += ": chance alone could explain the gap"
    confidence, accuracy = _averages(bins)
    return (
        f"{answer}. Over {len(calls):,} answers the probability given averaged {confidence:.1%}, "
        f"and {accuracy:.1%} were right. "
        f"Among answers of like probability, the two were {100 * gap:.1f} points apart on average."
    )


def _judge(bins: Sequence[Bin]) -> str:
    gap = ece(bins)
    if gap is None or sum(group.n for group in bins) < MIN_ANSWERS:
        return _TOO_FEW
    if gap <= _GOOD_ECE:
        return _YES
    if gap <= _ece_by_chance(bins):
        return _TOO_FEW

    confidence, accuracy = _averages(bins)
    if abs(confidence - accuracy) < gap / 2:
        return "No: some are too high, and others too low"
    if confidence > accuracy:
        return "No: they are too high"
    return "No: they are too low"


def _averages(bins: Sequence[Bin]) -> tuple[float, float]:
    """The mean probability given, and the accuracy."""
    answers = sum(group.n for group in bins)
    confidence = math.fsum(group.n * group.mean_confidence for group in bins) / answers
    return confidence, sum(group.correct for group in bins) / answers


def _ece_by_chance(bins: Sequence[Bin]) -> float:
    """The ECE that perfect probabilities would seldom exceed on so few answers: its mean and two deviations."""
    variances = [group.n * group.mean_confidence * (1 - group.mean_confidence) for group in bins]
    mean = sum(math.sqrt(2 / math.pi * variance) for variance in variances)
    deviation = math.sqrt((1 - 2 / math.pi) * sum(variances))
    return (mean + 2 * deviation) / sum(group.n for group in bins)
