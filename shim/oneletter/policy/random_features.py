"""A linear probe's features: an embedding's direction from the mean, and the sizes of random projections of that.

These random features let a linear probe bend, much as a kernel machine does, with no need to keep any embedding.
"""

import hashlib
import math
from functools import cache

import numpy as np

from oneletter.policy.encoder import Vectors

# The mean and the standard deviation of |z|, for a standard normal z.
_HALF_NORMAL_MEAN = 0.8
_HALF_NORMAL_DEVIATION = 0.6

# float32 holds every multiple of this up to 8, and a random projection of a unit vector stays far below 8.
_GRID = 2.0**-21


class Embeddings:
    """Vectors with their random projections. Those are most of a probe's work, and all probes can share them.

    The vectors are rounded to a grid, so that the projections are exact in whatever order BLAS adds them up.
    A row then gets the same numbers in any block.
    """

    def __init__(self, vectors: Vectors) -> None:
        self.vectors = (np.round(vectors / _GRID) * _GRID).astype(np.float32)
        self._projections: dict[int, Vectors] = {}

    def features(self, mean: "Embeddings", extra: int, rows: slice = slice(None)) -> Vectors:
        """Return each row's direction from the mean, and the absolute values of `extra` random projections of it."""
        offsets = self.vectors[rows] - mean.vectors
        lengths = np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True), 1e-12)
        deviation = _HALF_NORMAL_DEVIATION * math.sqrt(extra / 2)

        sizes = self._project(extra)[rows] - mean._project(extra)
        np.abs(sizes, out=sizes)
        sizes *= 1 / (lengths * deviation)
        sizes -= _HALF_NORMAL_MEAN / deviation
        return np.concatenate([offsets / lengths, sizes], axis=1)

    def _project(self, count: int) -> Vectors:
        if count not in self._projections:
            signs = _random_signs(self.vectors.shape[1], count)
            if len(self.vectors) == 1:
                # A matrix product would start BLAS's threads, which spin for longer than a served decision takes.
                self._projections[count] = np.vecdot(self.vectors[:, None], signs)
            else:
                self._projections[count] = self.vectors @ signs.T
        return self._projections[count]


@cache
def _random_signs(width: int, count: int) -> Vectors:
    """One row for each projection. The signs are part of the profile's format, so they come from a hash."""
    size = width * count
    stream = hashlib.shake_128(b"oneletter").digest(size // 8 + 1)
    bits = np.unpackbits(np.frombuffer(stream, dtype=np.uint8))[:size].reshape(width, count)
    return np.ascontiguousarray(bits.T).astype(np.float32) * 2 - 1
