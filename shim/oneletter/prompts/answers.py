"""From logprobs to a distribution, and from a distribution to TypeSafe's answer."""

import math
from collections.abc import Sequence

from oneletter.schemas.reply import Answer, ChoiceAnswer, Extras, NoulAnswer, ScoreAnswer
from oneletter.schemas.request import Choice, Noul, Question

_NO_EXTRAS = Extras()


def logsumexp(values: Sequence[float]) -> float:
    top = max(values)
    return top + math.log(math.fsum(math.exp(value - top) for value in values))


def softmax(logits: Sequence[float]) -> list[float]:
    top = max(logits)
    weights = [math.exp(logit - top) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def choice_confidence(probabilities: Sequence[float]) -> float:
    """Return 0 for a uniform distribution, and 1 for certainty."""
    n = len(probabilities)
    if n == 1:
        return 1.0
    return _clamp((n * max(probabilities) - 1) / (n - 1))


def score_confidence(probabilities: Sequence[float]) -> float:
    """Return 1 minus the spread around the most probable level, as a share of a uniform distribution's spread."""
    n = len(probabilities)
    if n == 1:
        return 1.0
    mode = max(range(n), key=probabilities.__getitem__)
    spread = math.fsum(p * abs(level - mode) for level, p in enumerate(probabilities))
    uniform_spread = sum(abs(level - (n - 1) / 2) for level in range(n)) / n
    return _clamp(1 - spread / uniform_spread)


def top_outcome(probabilities: dict[str, float]) -> str:
    """Return the most probable name. A tie goes to the one that sorts first, whatever order they were listed in."""
    top = max(probabilities.values())
    return min([name for name, probability in probabilities.items() if probability == top])


def top_probability(answer: Answer) -> float:
    """Return what a gate judges. An answer's probabilities leave out "none of these", so that share is taken off."""
    return max(answer.probabilities.values()) * (1 - (answer.x_none or 0))


def build_answer(question: Question, probabilities: Sequence[float], extras: Extras = _NO_EXTRAS) -> Answer:
    """Build the answer from probabilities in the order of `question.outcomes`. `extras` may be an earlier answer."""
    extra_fields = {name: value for name, value in vars(extras).items() if value is not None and name.startswith("x_")}
    if isinstance(question, Noul):
        return NoulAnswer(noul=probabilities[0], **extra_fields)
    by_outcome = dict(zip(question.outcomes, probabilities, strict=True))
    if isinstance(question, Choice):
        confidence = choice_confidence(probabilities)
        return ChoiceAnswer(
            choice=top_outcome(by_outcome), confidence=confidence, probabilities=by_outcome, **extra_fields
        )
    return ScoreAnswer(
        score=math.fsum(level * p for level, p in enumerate(probabilities)),
        confidence=score_confidence(probabilities),
        legend=dict(zip(question.outcomes, question.criteria, strict=True)),
        probabilities=by_outcome,
        **extra_fields,
    )


def _clamp(value: float) -> float:
    return min(1.0, max(0.0, value))
