"""What is learned on top of the encoder: what calibration fits and what the server applies are these functions."""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from oneletter.decide.gates.correction import Floats, Weight, centred, normalised
from oneletter.decide.gates.encoder import Vectors


@dataclass(frozen=True)
class Packed:
    """A matrix as `ROWS:` and its little-endian float16 numbers in base64, a third of their size as JSON."""

    text: str

    @classmethod
    def of(cls, matrix: ArrayLike) -> Self:
        numbers = np.asarray(matrix).astype("<f2")
        return cls(f"{len(numbers)}:{base64.b64encode(numbers.tobytes()).decode()}")

    @cached_property
    def array(self) -> Vectors:
        rows, _, data = self.text.partition(":")
        numbers = np.frombuffer(base64.b64decode(data, validate=True), dtype="<f2")
        return numbers.reshape(int(rows), -1).astype(np.float32)

    @classmethod
    def _checked(cls, given: object) -> Self:
        packed = cls(given) if isinstance(given, str) else given
        if not isinstance(packed, cls) or not packed.array.size or not np.isfinite(packed.array).all():
            raise ValueError("not a matrix of finite numbers")
        return packed

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: object, _handler: GetCoreSchemaHandler) -> CoreSchema:
        as_text = core_schema.plain_serializer_function_ser_schema(lambda packed: packed.text)
        return core_schema.no_info_plain_validator_function(cls._checked, serialization=as_text)


class Head(BaseModel, frozen=True, extra="forbid"):
    """With e a state's embedding, the logits are weights @ e + bias."""

    weights: Packed
    bias: tuple[Weight, ...]

    def suits(self, outcomes: int) -> bool:
        return len(self.weights.array) == len(self.bias) == outcomes

    def apply(self, embeddings: Vectors) -> Floats:
        return normalised(embeddings @ self.weights.array.T + np.array(self.bias))


class Familiar(BaseModel, frozen=True, extra="forbid"):
    """Where the fitting rows lie. A head is sure of itself far from them too, and is then not to be believed."""

    centres: Packed
    least: Annotated[float, Field(gt=0, le=1, description="A text that scores below this is unfamiliar.")]

    def score(self, embeddings: Vectors) -> Vectors:
        """The cosine to the nearest centre."""
        return np.asarray((embeddings @ self.centres.array.T).max(axis=1))


class Blend(BaseModel, frozen=True, extra="forbid"):
    """Two opinions as one: the logits are a weighted sum of their centred logprobs, and a bias."""

    encoder: Weight
    letters: Weight
    bias: tuple[Weight, ...]

    def apply(self, encoder: Floats, letters: Floats) -> Floats:
        return normalised(self.encoder * centred(encoder) + self.letters * centred(letters) + np.array(self.bias))
