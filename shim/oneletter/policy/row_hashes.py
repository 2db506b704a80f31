"""Recognising rows that a calibration used, without keeping their text."""

import base64
import hashlib
import json
from collections.abc import Iterable
from functools import lru_cache
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from oneletter.documents import normalize
from oneletter.files import digest
from oneletter.schemas.request import Probability, Text

_HASH_BYTES = 6  # a multiple of 3, so that each hash is a whole number of base64 characters
_HASH_CHARACTERS = 8


class RowHashes(BaseModel):
    """A set of states, as short keyed hashes.

    Whoever has the set can test a text that they guess. They cannot read a text out of it, or join two sets.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    key: str = Field(pattern=r"^[0-9a-f]{32}$")
    hashes: str = Field(description="Six bytes for each distinct state, sorted, in base64.")

    @classmethod
    def of(cls, states: Iterable[Text], question_digest: str) -> Self:
        return cls.of_keys(map(duplicate_key, states), question_digest)

    @classmethod
    def of_keys(cls, duplicate_keys: Iterable[str], question_digest: str) -> Self:
        """The set's key follows from the question and all the states, so that a rerun writes the same file."""
        row_keys = sorted(set(duplicate_keys))
        key = digest([question_digest, row_keys])
        return cls(key=key, hashes="".join(sorted(_keyed_hash(key, row_key) for row_key in row_keys)))

    @property
    def size(self) -> int:
        return len(self.hashes) // _HASH_CHARACTERS

    def has(self, state: Text) -> bool:
        """Whether the set has this state, apart from case, spacing and Unicode form."""
        return self.has_key(duplicate_key(state))

    def has_key(self, row_key: str) -> bool:
        """As `has`, given the state's `duplicate_key`."""
        return self.position(row_key) is not None

    def position(self, row_key: str) -> int | None:
        """The place among the hashes of the state that has this `duplicate_key`."""
        return _recently_unpacked(self.hashes).get(_keyed_hash(self.key, row_key))

    def positions(self, row_keys: Iterable[str]) -> list[int | None]:
        """As `position`, for a caller that asks once. Nothing is kept for later."""
        unpacked = _unpacked(self.hashes)
        return [unpacked.get(_keyed_hash(self.key, row_key)) for row_key in row_keys]


class OutOfFold(BaseModel):
    """For each of a set's rows, by position, the answer of a fit that left the row out. No label is among these."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    NOT_FITTED: ClassVar[int] = -1

    answers: tuple[int, ...] = Field(description="An outcome's index, or -1 for a row that no fit learned from.")
    probabilities: tuple[Probability, ...]

    def has_shape(self, rows: int, outcomes: int) -> bool:
        are_outcomes = all(self.NOT_FITTED <= answer < outcomes for answer in self.answers)
        return are_outcomes and len(self.answers) == len(self.probabilities) == rows


def duplicate_key(state: Text) -> str:
    """A hash that is the same for states that differ only in case, spacing or Unicode form."""
    return digest(_normalized(state))


def _normalized(value: object) -> object:
    if isinstance(value, dict):
        return sorted(json.dumps([name, _normalized(item)]) for name, item in value.items())
    if isinstance(value, list):
        return [_normalized(item) for item in value]
    return " ".join(normalize("NFKC", str(value)).casefold().split())


def _keyed_hash(key: str, row_key: str) -> str:
    hashed = hashlib.blake2b(row_key.encode(), key=key.encode(), digest_size=_HASH_BYTES)
    return base64.b64encode(hashed.digest()).decode()


def _unpacked(hashes: str) -> dict[str, int]:
    starts = range(0, len(hashes), _HASH_CHARACTERS)
    return {hashes[start : start + _HASH_CHARACTERS]: position for position, start in enumerate(starts)}


_recently_unpacked = lru_cache(maxsize=64)(_unpacked)
