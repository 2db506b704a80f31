"""What a certificate was earned on, and words for how a request departs from that."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, Field

from oneletter.files import digest
from oneletter.tables.cells import fold
from oneletter.tables.table import listed
from oneletter.wire.reply import Answer
from oneletter.wire.request import Question, Text


class StateForm(BaseModel, frozen=True, extra="forbid"):
    """How the labelled rows became states: the text of one column, or an object of several."""

    column: str | None = None
    fields: tuple[str, ...] = ()
    optional: tuple[str, ...] = Field(default=(), description="Those of `fields` that some rows lacked.")

    @classmethod
    def of(cls, states: Sequence[Text], columns: Sequence[str]) -> Self | None:
        """None for a column that holds objects: their keys are the user's data, which a profile never has."""
        if len(columns) == 1:
            return cls(column=columns[0].strip()) if all(isinstance(each, str) for each in states) else None
        fields = tuple(dict.fromkeys(key for state in states for key in state))
        return cls(fields=fields, optional=tuple(key for key in fields if any(key not in each for each in states)))

    def departure(self, state: Text) -> str | None:
        """It names none of the state's own keys, since this is printed and logged."""
        if self.column is not None:
            how = None if isinstance(state, str) else "is not a plain text"
            return how and f"it was calibrated on the text of the column {listed([self.column])}, and this state {how}"
        how = self._misfit(list(map(fold, state))) if isinstance(state, dict) else "is not an object of those"
        return how and f"it was calibrated on the fields {listed(self.fields)}, and this state {how}"

    def _misfit(self, keys: Sequence[str]) -> str | None:
        required = {fold(key): key for key in self.fields if key not in self.optional}
        if lacking := [key for folded, key in required.items() if folded not in keys]:
            return f"lacks {listed(lacking)}"
        if set(keys) - set(map(fold, self.fields)):
            return "has others too"
        in_order = list(dict.fromkeys(key for key in keys if key in required)) == list(required)
        return None if in_order else "has them in another order"


def instructions_digest(question: Question) -> str:
    return digest([question.type, question.instructions])[:16]


def rewording(question: Question, outcomes: Sequence[str], instructions: str | None) -> str:
    """How a question differs from the one that a profile has under the same id, with those outcomes and that digest."""
    changes = []
    if added := [each for each in question.outcomes if each not in outcomes]:
        changes.append(f"adds {listed(added)}")
    if dropped := [each for each in outcomes if each not in question.outcomes]:
        changes.append(f"drops {listed(dropped)}")
    if not changes and tuple(outcomes) != question.outcomes:
        changes.append("has its options in another order")
    if instructions not in (None, instructions_digest(question)):
        changes.append("has other instructions")
    other = "describes an option differently" if instructions else "is worded differently"
    return f"the question is not the one that was calibrated: it {' and '.join(changes) or other}"


def uncertified(answer: Answer, why: str) -> Answer:
    """The same answer, with no promise made of it."""
    marks = {"x_certified": False, "x_bound": None, "x_agreement": None, "x_uncertified": why}
    return answer.model_copy(update=marks | ({"x_gate": "confirm"} if answer.x_gate == "act" else {}))
