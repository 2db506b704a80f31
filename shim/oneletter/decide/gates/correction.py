"""A correction learned from labels: what calibration fits and what the server applies are this one function."""

from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, Field

Floats = NDArray[np.float64]
Weight = Annotated[float, Field(ge=-1e6, le=1e6)]
Temperature = Annotated[float, Field(ge=1e-3, le=1e3)]
Kind = Literal["none", "temperature", "bias", "matrix"]

# A yes/no answer carries only P(yes), so a smaller P(no) is lost to rounding; and a relay may send an exact 0.
FLOOR = 1e-13


def centred(probabilities: ArrayLike) -> Floats:
    """Log probabilities less their mean, along the last axis."""
    logs = np.log(np.maximum(np.asarray(probabilities, dtype=np.float64), FLOOR))
    return np.asarray(logs - logs.mean(axis=-1, keepdims=True))


def normalised(logits: Floats) -> Floats:
    """The softmax along the last axis."""
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


class Correction(BaseModel, frozen=True, extra="forbid"):
    """With x the centred logprobs of the outcomes, the corrected logits are x / temperature + bias + x @ matrix."""

    temperature: Temperature = 1.0
    bias: tuple[Weight, ...] | None = None
    matrix: tuple[tuple[Weight, ...], ...] | None = None

    @property
    def kind(self) -> Kind:
        if self.matrix is not None:
            return "matrix"
        if self.bias is not None:
            return "bias"
        return "none" if self.temperature == 1 else "temperature"

    def suits(self, outcomes: int) -> bool:
        parts = (self.bias, self.matrix, *(self.matrix or ()))
        return all(len(part) == outcomes for part in parts if part is not None)

    def apply(self, probabilities: ArrayLike) -> Floats:
        """Correct one distribution, or one a row."""
        if self.kind == "none":
            return np.asarray(probabilities, dtype=np.float64)
        x = centred(probabilities)
        logits = x / self.temperature
        if self.bias is not None:
            logits += self.bias
        if self.matrix is not None:
            logits += x @ np.array(self.matrix)
        return normalised(logits)
