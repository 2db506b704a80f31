"""Who is working on what. A lease keeps a row for one open page, and lapses if that page stops renewing it."""

import time
from collections.abc import Callable
from typing import NamedTuple

from oneletter.annotate.sampling import match_key
from oneletter.annotate.store import Item
from oneletter.files import digest
from oneletter.schemas.request import Text

LEASE_S = 30


class Labeller(NamedTuple):
    """A person at one open page."""

    name: str = ""
    tab: str = ""
    """An id that the page made up when it loaded."""


class Assignment(NamedTuple):
    """One question to answer about one row. All the tags of a question are one assignment."""

    item: Item
    question: str
    """The name of its column."""

    @property
    def id(self) -> str:
        return assignment_id(self.item.state, self.question, picked=self.item.mark.purpose == "picked")


class Lease(NamedTuple):
    labeller: Labeller
    assignment: Assignment
    expires_at: float


class Leases:
    """At most one lease for each tab."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._by_tab: dict[str, Lease] = {}

    def grant(self, labeller: Labeller, assignment: Assignment) -> None:
        self._by_tab[labeller.tab] = Lease(labeller, assignment, self._clock() + LEASE_S)

    def end(self, labeller: Labeller) -> None:
        self._by_tab.pop(labeller.tab, None)

    def held_by(self, labeller: Labeller) -> Assignment | None:
        return next((lease.assignment for lease in self._live() if lease.labeller.tab == labeller.tab), None)

    def of_others(self, labeller: Labeller) -> list[Lease]:
        return [lease for lease in self._live() if lease.labeller.tab != labeller.tab]

    def _live(self) -> list[Lease]:
        now = self._clock()
        self._by_tab = {tab: lease for tab, lease in self._by_tab.items() if lease.expires_at > now}
        return list(self._by_tab.values())


def assignment_id(state: Text, question: str, *, picked: bool) -> str:
    """This is the same in every run, so that a page can go on after a restart."""
    return digest([match_key(state), question, picked])
