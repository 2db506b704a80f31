"""What the live checks ask, and a way to ask it under other settings than the shim's own."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from oneletter.decide.decider import Decider
from oneletter.http import Http, Response
from oneletter.wire.reply import Answer
from oneletter.wire.request import Noul, Options, Question, Request

REPEATS = 5
_SPREADS = 3
_SMALLEST = 1e-30


def asking(state: str, *questions: str | Question) -> Request:
    """A text stands for a yes/no question."""
    posed = [Noul(instructions=each) if isinstance(each, str) else each for each in questions]
    named = {f"q{number}": each for number, each in enumerate(posed)}
    return Request(state=state, questions=named, x_options=Options(raw=True))


_PAID = "Has the invoice been paid?"
WARM_UP = asking("The invoice was paid in full this morning.", _PAID)
OPPOSITE = asking("The invoice has not been paid. It is three weeks overdue.", _PAID)
BORDERLINE = asking("The meeting might move to Thursday, depending on the room.", "Will it be on Thursday?")


async def ask(decider: Decider, request: Request) -> Answer:
    return (await decider.decide(request)).answers["q0"]


def shares(answer: Answer) -> list[float]:
    """Each letter's probability before renormalising, so that a model that stops giving letters shows."""
    mass = 1 if answer.x_label_mass is None else answer.x_label_mass
    return [each * mass for each in answer.probabilities.values()]


def logprobs(answer: Answer) -> list[float]:
    return [math.log(max(each, _SMALLEST)) for each in shares(answer)]


def spread(reads: Sequence[Sequence[float]]) -> float:
    """How far repeated reads differ, on the letter where they differ most."""
    return float(max(max(letter) - min(letter) for letter in zip(*reads, strict=True)))


def distance(read: Sequence[float], repeats: Sequence[Sequence[float]]) -> float:
    """How far a read lies outside all that the repeats gave."""
    letters = zip(read, zip(*repeats, strict=True), strict=True)
    return float(max(max(0, min(seen) - value, value - max(seen)) for value, seen in letters))


def stands_apart(read: Sequence[float], repeats: Sequence[Sequence[float]], floor: float) -> bool:
    """Sound hardware varies too. The floor is for rounding that repeats exactly, and so is not in the spread."""
    return distance(read, repeats) > floor + _SPREADS * spread(repeats)


class Amending(Http):
    """A client of vLLM that can add fields to the readout's completions."""

    _fields: Mapping[str, object] = {}

    @contextmanager
    def adding(self, **fields: object) -> Iterator[None]:
        self._fields = fields
        try:
            yield
        finally:
            self._fields = {}

    async def post(self, path: str, body: object, **options: Any) -> Response:
        if path.endswith("/completions") and isinstance(body, dict):
            body = {**body, **self._fields}
        return await super().post(path, body, **options)
