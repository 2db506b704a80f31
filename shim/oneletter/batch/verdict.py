"""What is kept of a reply: enough to fill a row's new cells."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pydantic_core import from_json, to_json

from oneletter.letters.answers import top_outcome
from oneletter.wire.reply import Answer, Gate, Reply


class Ruling(NamedTuple):
    answer: str | int
    """An option's name, yes or no, or a score's most probable level."""
    probability: float
    gate: Gate | None

    @classmethod
    def of(cls, answer: Answer) -> "Ruling":
        probabilities = answer.probabilities
        top = answer.choice if answer.type == "choice" else top_outcome(probabilities)
        return cls(int(top) if answer.type == "score" else top, round(probabilities[top], 6), answer.x_gate)


class Verdict(NamedTuple):
    """A decision for each question, in order, or the reason why there is none."""

    decisions: tuple[Ruling, ...] = ()
    error: str | None = None
    retry: bool = False
    """The server failed, not the row, so the next run asks again."""

    @classmethod
    def of(cls, reply: Reply, ids: Iterable[str]) -> "Verdict":
        return cls(tuple(Ruling.of(reply.answers[name]) for name in ids))

    @classmethod
    def from_json(cls, data: bytes) -> "Verdict":
        decisions, error, retry = from_json(data)
        return cls(tuple(Ruling(*each) for each in decisions), error, retry)

    def spelt(self, levels: Sequence[Mapping[int, str]]) -> "Verdict":
        """With a name in place of each level that has one. `levels` has an entry for each question."""
        if self.error or not any(levels):
            return self
        decisions = (
            each._replace(answer=names.get(each.answer, each.answer)) if isinstance(each.answer, int) else each
            for each, names in zip(self.decisions, levels, strict=True)
        )
        return self._replace(decisions=tuple(decisions))

    def to_json(self) -> bytes:
        return to_json(self)


BLANK = Verdict(error="nothing to decide: the state is empty")
NOT_TEXT = Verdict(error="the state holds half of a surrogate pair, which is not text")
