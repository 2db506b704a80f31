"""The queue of rows that wait for a label: who gets which, and what labelling, skipping and undoing do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from oneletter.annotate.leases import Assignment, Labeller, Leases, assignment_id
from oneletter.annotate.sample import Sample
from oneletter.annotate.sampling import SampledRow
from oneletter.annotate.store import Item
from oneletter.errors import UsageError
from oneletter.schemas.tags import TagSet, by_column
from oneletter.tables.cells import fold

_MAX_UNSAVED_ROWS = 100  # more than a team has open at once
_ANONYMOUS = Labeller()

Outcome = str | list[str] | None
"""An option, the tags that apply, or None for a skip."""


class Move(NamedTuple):
    """A label or a skip, which its labeller may undo."""

    assignment: Assignment
    labeller: Labeller
    earlier: dict[str, str]
    """The labels that some of its tags had before."""


class LabelQueue:
    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.leases = Leases()
        self.revision = 0
        """Counts the changes to the labels in this run."""
        self._by_column = by_column(sample.questions)
        self._history = [
            Move(assignment, Labeller(item.labellers.get(assignment.question, "")), {})
            for item in sample.items
            for assignment in self._assignments(item)
            if self.is_done(assignment)
        ]

    def is_done(self, assignment: Assignment) -> bool:
        return all(map(assignment.item.is_done, self._ids(assignment)))

    def next_assignment(
        self, preferred: Sequence[SampledRow] = (), labeller: Labeller = _ANONYMOUS
    ) -> Assignment | None:
        """Lease out the rest of the labeller's own row, or else the first open row that nobody has.

        If there is none, the sample grows by a row, which is one of the `preferred` if it can be.
        """
        assignment = self._first_free(labeller)
        if assignment is None:
            item = self.sample.grow(preferred)
            if item is None:
                return None
            assignment = Assignment(item, next(iter(self._by_column)))
        self._hand_out(assignment, labeller)
        return assignment

    def find(self, wanted: str, labeller: Labeller) -> Assignment | None:
        """The assignment with that id, whoever has it now.

        The last rows that were out before a restart are not in the file. They are the draw's next, and are taken again.
        """
        held = self.leases.held_by(labeller)
        if held and held.id == wanted:
            return held
        for item in reversed(self.sample.items):
            for assignment in self._assignments(item):
                if assignment.id == wanted:
                    return assignment
        for count, row in enumerate(self.sample.upcoming(_MAX_UNSAVED_ROWS), 1):
            if any(assignment_id(row.state, name, picked=False) == wanted for name in self._by_column):
                for _ in range(count):
                    self.sample.grow()
                    self._mark_waiting(self.sample.items[-1])
                return self.find(wanted, labeller)
        return None

    def renew(self, shown: str, labeller: Labeller) -> None:
        """Keep the labeller's lease. If it has lapsed, take it again on the assignment that their page shows."""
        assignment = self.leases.held_by(labeller) or self.find(shown, labeller)
        if assignment and not self.is_done(assignment):
            self._hand_out(assignment, labeller)

    def release(self, labeller: Labeller) -> None:
        """End a lease, so that its row goes to the next person."""
        self.leases.end(labeller)
        self.sample.shrink(keep={lease.assignment.item for lease in self.leases.of_others(labeller)})

    def record(self, assignment: Assignment, outcome: Outcome, labeller: Labeller = _ANONYMOUS) -> None:
        """Give a label, or skip with None. It is on disk when this returns."""
        item = assignment.item
        earlier = {name: item.labels[name] for name in self._ids(assignment) if name in item.labels}
        if outcome is None:
            skipped = [name for name in self._ids(assignment) if name not in earlier]
            self._update(assignment, earlier, skipped, labeller.name)
        else:
            self._update(assignment, self._as_labels(assignment.question, outcome), [], labeller.name)
        self._history.append(Move(assignment, labeller, earlier))
        self.leases.grant(labeller, assignment)

    def last_move(self, labeller: Labeller = _ANONYMOUS) -> Move | None:
        """The latest move of the labeller's own page, or else the latest under their name.

        The moves of another page that is in use are left out, since they may be a namesake's.
        """
        name = fold(labeller.name)
        under_name = [move for move in reversed(self._history) if fold(move.labeller.name) == name]
        other_tabs = {lease.labeller.tab for lease in self.leases.of_others(labeller)}
        own = [move for move in under_name if move.labeller.tab == labeller.tab]
        earlier = [move for move in under_name if move.labeller.tab not in other_tabs]
        return next(chain(own, earlier), None)

    def undo(self, labeller: Labeller = _ANONYMOUS) -> None:
        """Take back the labeller's last move, and give them that assignment again."""
        move = self.last_move(labeller)
        if move is None:
            return
        self._update(move.assignment, move.earlier, [], "")
        self._history.remove(move)
        self.leases.grant(labeller, move.assignment)

    def outcome_of(self, assignment: Assignment, labels: Mapping[str, str]) -> Outcome:
        """What these labels, which are by question id, say for the assignment."""
        question = self._by_column[assignment.question]
        if not isinstance(question, TagSet):
            return labels.get(assignment.question)
        if not any(name in labels for name in question.ids.values()):
            return None
        return [tag for tag, name in question.ids.items() if labels.get(name) == "yes"]

    def _assignments(self, item: Item) -> list[Assignment]:
        return [Assignment(item, name) for name in self._by_column]

    def _ids(self, assignment: Assignment) -> list[str]:
        """The ids of the questions that an assignment answers."""
        question = self._by_column[assignment.question]
        if isinstance(question, TagSet):
            return list(question.ids.values())
        return [assignment.question]

    def _as_labels(self, name: str, outcome: str | list[str]) -> dict[str, str]:
        question = self._by_column[name]
        if isinstance(question, TagSet):
            if isinstance(outcome, list) and set(outcome) <= question.ids.keys():
                return {tag_id: "yes" if tag in outcome else "no" for tag, tag_id in question.ids.items()}
        elif isinstance(outcome, str) and outcome in question.outcomes:
            return {name: outcome}
        raise UsageError(f"that is not one of the options of {name!r}", "reload the page")

    def _first_free(self, labeller: Labeller) -> Assignment | None:
        others = [lease.assignment for lease in self.leases.of_others(labeller)]
        held = self.leases.held_by(labeller)
        if held and not self.is_done(held):
            return held
        own = [option for option in self._assignments(held.item) if option not in others] if held else []
        out = {assignment.item for assignment in others}
        free = (option for item in self.sample.items if item not in out for option in self._assignments(item))
        return next((option for option in chain(own, free) if not self.is_done(option)), None)

    def _hand_out(self, assignment: Assignment, labeller: Labeller) -> None:
        self.leases.grant(labeller, assignment)
        self._mark_waiting(assignment.item)

    def _mark_waiting(self, item: Item) -> None:
        """Mark the row's open questions, so that no reader of the file takes them for skipped."""
        not_asked = [name for name in item.mark.waiting if name not in self.sample.questions]
        unanswered = [name for name in self.sample.questions if not item.is_done(name)]
        item.mark = replace(item.mark, waiting=(*not_asked, *unanswered))

    def _update(self, assignment: Assignment, labels: dict[str, str], skipped: Sequence[str], name: str) -> None:
        """Replace an assignment's answer, and save the sample. If saving fails, the item is as it was."""
        item, column = assignment
        ids = self._ids(assignment)
        before = item.labels, item.mark, item.labellers
        item.labels = {other: label for other, label in item.labels.items() if other not in ids} | labels
        item.mark = replace(item.mark, skipped=(*(other for other in item.mark.skipped if other not in ids), *skipped))
        item.labellers = {other: labeller for other, labeller in item.labellers.items() if other != column}
        if name:
            item.labellers[column] = name
        self._mark_waiting(item)
        for passed in self.sample.items[: item.mark.place - 1]:  # rows that were out before a restart have no mark yet
            if not passed.is_done(ids[0]):
                self._mark_waiting(passed)
        try:
            self.sample.save()
        except BaseException:
            item.labels, item.mark, item.labellers = before
            raise
        self.revision += 1
