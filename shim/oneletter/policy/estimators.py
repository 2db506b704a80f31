"""The estimators of a cascade's stages, as a profile stores them. `calibrate` fits them; serving needs only NumPy."""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from oneletter.policy.encoder import Vectors
from oneletter.policy.random_features import Embeddings

Floats = NDArray[np.float64]
Weight = Annotated[float, Field(ge=-1e6, le=1e6)]
Temperature = Annotated[float, Field(ge=1e-3, le=1e3)]
Kind = Literal["none", "temperature", "bias", "matrix"]

# A yes/no answer carries only P(yes), so a smaller P(no) is lost to rounding; and a relay may send an exact 0.
FLOOR = 1e-13

_ROWS_PROJECTED_AT_ONCE = 1024
_ROWS_IN_CACHE = 32  # the features of this many rows stay in the CPU's cache between the steps that make them


@dataclass(frozen=True)
class PackedMatrix:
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
    def _validate(cls, value: object) -> Self:
        if isinstance(value, str):
            value = cls(value)
        if not isinstance(value, cls) or not value.array.size or not np.isfinite(value.array).all():
            raise ValueError("not a matrix of finite numbers")
        return value

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: object, _handler: GetCoreSchemaHandler) -> CoreSchema:
        as_text = core_schema.plain_serializer_function_ser_schema(lambda packed: packed.text)
        return core_schema.no_info_plain_validator_function(cls._validate, serialization=as_text)


class Correction(BaseModel, frozen=True, extra="forbid"):
    """Temperature, bias or matrix scaling of a read's probabilities.

    With x the centred logprobs of the outcomes, the corrected logits are x / temperature + bias + x @ matrix.
    """

    temperature: Temperature = 1.0
    bias: tuple[Weight, ...] | None = None
    matrix: tuple[tuple[Weight, ...], ...] | None = None

    @property
    def kind(self) -> Kind:
        if self.matrix is not None:
            return "matrix"
        if self.bias is not None:
            return "bias"
        if self.temperature != 1:
            return "temperature"
        return "none"

    def has_shape(self, outcomes: int) -> bool:
        if self.bias is not None and len(self.bias) != outcomes:
            return False
        if self.matrix is None:
            return True
        return len(self.matrix) == outcomes and all(len(row) == outcomes for row in self.matrix)

    def predict_proba(self, probabilities: ArrayLike) -> Floats:
        """Correct one distribution, or each row of a matrix of them."""
        if self.kind == "none":
            return np.asarray(probabilities, dtype=np.float64)
        logprobs = centred_logprobs(probabilities)
        logits = logprobs / self.temperature
        if self.bias is not None:
            logits += self.bias
        if self.matrix is not None:
            logits += logprobs @ np.array(self.matrix)
        return softmax(logits)


class LinearProbe(BaseModel, frozen=True, extra="forbid"):
    """A classifier of embeddings. With f the `features` of an embedding, the logits are weights @ f + bias."""

    mean: PackedMatrix
    weights: PackedMatrix
    bias: tuple[Weight, ...]

    def has_shape(self, outcomes: int, width: int) -> bool:
        rows, columns = self.weights.array.shape
        return rows == len(self.bias) == outcomes and self.mean.array.shape == (1, width) and columns > width

    @cached_property
    def _mean(self) -> Embeddings:
        return Embeddings(self.mean.array)

    def predict_proba(self, embeddings: Vectors | Embeddings) -> Floats:
        """Pass `Embeddings` where several probes get the same rows."""
        if not isinstance(embeddings, Embeddings):
            blocks = np.array_split(embeddings, len(embeddings) // _ROWS_PROJECTED_AT_ONCE + 1)
            return np.concatenate([self.predict_proba(Embeddings(block)) for block in blocks])
        starts = range(0, len(embeddings.vectors) or 1, _ROWS_IN_CACHE)
        return np.concatenate([self.predict_rows(embeddings, slice(row, row + _ROWS_IN_CACHE)) for row in starts])

    def predict_rows(self, embeddings: Embeddings, rows: slice) -> Floats:
        """Return `predict_proba` of only these rows."""
        weights = self.weights.array
        extra = weights.shape[1] - self.mean.array.shape[1]
        return softmax(_dot_products(embeddings.features(self._mean, extra, rows), weights) + np.array(self.bias))


class WideProbe(BaseModel, frozen=True, extra="forbid"):
    """Adds what a wide read shows to what the letters say.

    With f the read's `wide_features`, the logits are weights @ f + bias, plus `letters` times the centred logprobs.
    """

    mean: PackedMatrix
    weights: PackedMatrix
    letters: Weight
    bias: tuple[Weight, ...]

    def has_shape(self, outcomes: int, tokens: int) -> bool:
        shapes = (self.mean.array.shape, self.weights.array.shape, len(self.bias))
        return shapes == ((1, tokens), (outcomes, tokens), outcomes)

    def predict_proba(self, letters: Floats, wide: Floats) -> Floats:
        """A row that has no logprob at all keeps the letters' probabilities."""
        logits = _dot_products(wide_features(wide, self.mean.array), self.weights.array) + np.array(self.bias)
        probed = softmax(logits + self.letters * centred_logprobs(letters))
        return np.where(np.isfinite(wide).any(axis=1, keepdims=True), probed, letters)


class OutlierDetector(BaseModel, frozen=True, extra="forbid"):
    """The cluster centres of the fitting rows. A probe is confident far from them too, and is then not believed."""

    centres: PackedMatrix
    least: Annotated[float, Field(gt=0, le=1, description="A text that scores below this is unfamiliar.")]

    def score(self, embeddings: Vectors) -> Vectors:
        """Return each row's cosine to the nearest centre."""
        return np.asarray(_dot_products(embeddings, self.centres.array).max(axis=1))

    def predict(self, embeddings: Vectors) -> NDArray[np.bool_]:
        """Return which rows are outliers."""
        return self.score(embeddings) < self.least


class Ensemble(BaseModel, frozen=True, extra="forbid"):
    """Joins the encoder's distribution to a read's. The logits are a weighted sum of centred logprobs, plus a bias."""

    encoder: Weight
    letters: Weight
    bias: tuple[Weight, ...]

    def predict_proba(self, encoder: Floats, letters: Floats) -> Floats:
        logits = self.encoder * centred_logprobs(encoder) + self.letters * centred_logprobs(letters)
        return softmax(logits + np.array(self.bias))


def centred_logprobs(probabilities: ArrayLike) -> Floats:
    """Return the log probabilities less their mean, along the last axis."""
    logs = np.log(np.maximum(np.asarray(probabilities, dtype=np.float64), FLOOR))
    return np.asarray(logs - logs.mean(axis=-1, keepdims=True))


def softmax(logits: Floats) -> Floats:
    """Return the softmax along the last axis."""
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def features(embeddings: Vectors, mean: Vectors, extra: int) -> Vectors:
    """Return a linear probe's features, with `extra` random ones."""
    return Embeddings(embeddings).features(Embeddings(mean), extra)


def wide_features(wide: Floats, mean: Vectors) -> Vectors:
    """Return how far each logprob is from its token's mean. One that is missing (NaN) counts as 0.

    Each row is then centred, because some engines give its logprobs only up to a constant.
    """
    is_known = np.isfinite(wide)
    offsets = np.where(is_known, wide - mean, 0)
    shifts = offsets.sum(axis=1, keepdims=True) / np.maximum(is_known.sum(axis=1, keepdims=True), 1)
    return np.where(is_known, offsets - shifts, 0).astype(np.float32)


def _dot_products(rows: Vectors, others: Vectors) -> Vectors:
    """Return `rows @ others.T`, one product at a time. A matrix product would round a row by its place in the block."""
    return np.asarray(np.vecdot(rows[:, None], others))
