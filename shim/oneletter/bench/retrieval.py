"""A retrieval suite whose answers are known by construction: parcels lie in lockers, and lockers stand in cities.

Each item has a twin, its control, that differs by one digit: the record that the question needs is no longer there.
Every wrong option is the answer for a near match of the parcel or its locker, so skimming does not pay.
"""

import random
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from oneletter.bench.tasks import Task
from oneletter.errors import UsageError
from oneletter.jsonl import read_lines

MIN_SIZE, MAX_SIZE = 256, 131_072
SIZES = (MIN_SIZE, 1024, 4096, 16_384, 65_536, MAX_SIZE)
ABSENT = "not stated"
_SOURCE = "oneletter suite"
_CITIES = ("Accra", "Berlin", "Cairo", "Dublin", "Hanoi", "Lima", "Lisbon", "Madrid", "Osaka", "Oslo", "Perth", "Quito")


@dataclass
class _Names:
    """Parcel codes and locker numbers, none given out twice."""

    dice: random.Random
    used: set[str] = field(default_factory=set)

    def _take(self, name: str) -> bool:
        fresh = name not in self.used
        self.used.add(name)
        return fresh

    def locker(self, prefix: str = "") -> str:
        while not self._take(name := f"{prefix}{self.dice.randrange(10_000):04}"):
            pass
        return name

    def parcel(self) -> str:
        return self.locker("".join(self.dice.choices(string.ascii_uppercase, k=2)))

    def near(self, name: str) -> str:
        """`name` with one digit changed."""
        while True:
            at = len(name) - self.dice.randint(1, 4)
            if self._take(changed := name[:at] + self.dice.choice(string.digits) + name[at + 1 :]):
                return changed


def _lies(parcel: str, locker: str) -> str:
    return f"Parcel {parcel} is in locker {locker}.\n"


def _stands(locker: str, city: str) -> str:
    return f"Locker {locker} is in {city}.\n"


@dataclass(frozen=True)
class _Puzzle:
    question: str
    options: list[str]  # the right one first
    records: list[str]  # the one that the control changes first
    changed: str


def _one_hop(names: _Names) -> _Puzzle:
    parcel, lockers = names.parcel(), [names.locker() for _ in range(4)]
    records = [_lies(parcel, lockers[0]), *(_lies(names.near(parcel), locker) for locker in lockers[1:])]
    options = [f"locker {locker}" for locker in lockers]
    return _Puzzle(f"Which locker is parcel {parcel} in?", options, records, _lies(names.near(parcel), lockers[0]))


def _two_hop(names: _Names) -> _Puzzle:
    parcel, locker, cities = names.parcel(), names.locker(), names.dice.sample(_CITIES, 4)
    hops = [
        (_lies(parcel, locker), _lies(names.near(parcel), locker)),
        (_stands(locker, cities[0]), _stands(names.near(locker), cities[0])),
    ]
    names.dice.shuffle(hops)  # a control may lack either hop
    records = [hops[0][0], hops[1][0], _stands(names.near(locker), cities[1])]
    for city in cities[2:]:
        records += [_lies(names.near(parcel), other := names.locker()), _stands(other, city)]
    return _Puzzle(f"Which city is parcel {parcel} in?", cities, records, hops[0][1])


def _state(names: _Names, records: Sequence[str], size: int) -> str:
    """The records, scattered among others, and a rule that brings the text to exactly `size` characters."""
    lines, room = list(records), size - sum(map(len, records))
    while True:
        locker = names.locker()
        pair = [_lies(names.parcel(), locker), _stands(locker, names.dice.choice(_CITIES))]
        if (length := sum(map(len, pair))) > room:
            names.dice.shuffle(lines)
            return "".join(lines) + "-" * room
        lines += pair
        room -= length


def _twins(seed: int, size: int, family: str, index: int, *, abstain: bool) -> Iterator[Task]:
    name = f"retrieval-{seed}-{size}-{family}-{index}"
    names = _Names(random.Random(name))
    puzzle = _one_hop(names) if family == "one_hop" else _two_hop(names)
    state = _state(names, puzzle.records, size)
    criteria: dict[str, str | None] = dict.fromkeys(names.dice.sample(puzzle.options, len(puzzle.options)))
    criteria |= {ABSENT: "the records do not say"} if abstain else {}
    cases = {
        "present": (state, puzzle.options[0]),
        "missing": (state.replace(puzzle.records[0], puzzle.changed), ABSENT if abstain else None),
    }
    for evidence, (text, expected) in cases.items():
        yield Task(
            id=f"{name}-{evidence}",
            family=family,
            state=text,
            question={"type": "choice", "instructions": puzzle.question, "criteria": criteria},
            labels=list(criteria),
            expected=expected,
            split="public",
            provenance={"source": _SOURCE, "tags": {"size": size, "evidence": evidence}},
        )


def generate(sizes: Sequence[int] = SIZES, count: int = 2, seed: int = 0, *, abstain: bool = True) -> Iterator[Task]:
    """`count` one-hop and two-hop look-ups at each size, each with its control. An item depends on its id alone."""
    if not sizes or not all(MIN_SIZE <= size <= MAX_SIZE for size in sizes):
        raise UsageError(f"--sizes must be from {MIN_SIZE} to {MAX_SIZE} characters")
    for size in sorted(set(sizes)):
        for index in range(count):
            for family in ("one_hop", "two_hop"):
                yield from _twins(seed, size, family, index, abstain=abstain)


def made(path: Path) -> bool:
    """Whether the file holds nothing but generated items, which can be made again."""
    return all(f'"source": "{_SOURCE}"'.encode() in line.data for line in read_lines(path))
