"""A linear probe's features: an embedding's direction from the mean, and the sizes of random projections of that.

These random features let a linear probe bend, much as a kernel machine does, with no need to keep any embedding.
"""

import hashlib
import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from oneletter.policy.encoder import Vectors

# The mean and the standard deviation of |z|, for a standard normal z.
_HALF_NORMAL_MEAN = 0.8
_HALF_NORMAL_DEVIATION = 0.6

# float32 holds every multiple of this up to 8, and a random projection of a unit vector stays far below 8.
_GRID = 2.0**-21

_SIGNS_OF_EACH_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[None], axis=0).astype(np.float32) * 2 - 1


class Embeddings:
    """Vectors with their random projections. Those are most of a probe's work, and all probes can share them.

    The vectors are rounded to a grid, so that the projections are exact in whatever order they are added up.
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
            if len(self.vectors) == 1:
                self._projections[count] = _project_one(self.vectors[0], count)[None]
            else:
                self._projections[count] = self.vectors @ _random_signs(self.vectors.shape[1], count)
        return self._projections[count]


def _project_one(vector: Vectors, count: int) -> Vectors:
    """Sum each group of eight numbers under all 256 choices of signs, and look up those that each projection makes.

    This is the method of the Four Russians. It reads a quarter of the memory that a matrix product does, and starts
    none of BLAS's threads, which would spin for longer than a served decision takes.
    """
    groups = np.zeros((math.ceil(len(vector) / 8), 8), dtype=np.float32)
    groups.flat[: len(vector)] = vector
    sums = np.einsum("gn,nb->gb", groups, _SIGNS_OF_EACH_BYTE)
    return np.asarray(sums.take(_places_of_sums(len(vector), count)).sum(axis=0))


@cache
def _places_of_sums(width: int, count: int) -> NDArray[np.intp]:
    """For each group and projection, the place of its sum in a flat table that has 256 for each group."""
    sign_bytes = np.packbits(_random_bits(width, count), axis=0)
    return np.asarray(sign_bytes + 256 * np.arange(len(sign_bytes))[:, None])


@cache
def _random_signs(width: int, count: int) -> Vectors:
    return _random_bits(width, count).astype(np.float32) * 2 - 1


def _random_bits(width: int, count: int) -> NDArray[np.uint8]:
    """The signs are part of the profile's format, so they come from a hash, which no upgrade can change."""
    size = width * count
    stream = hashlib.shake_128(b"oneletter").digest(size // 8 + 1)
    return np.unpackbits(np.frombuffer(stream, dtype=np.uint8))[:size].reshape(width, count)
