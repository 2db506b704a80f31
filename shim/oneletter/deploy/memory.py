"""A Spark's one memory: how much of it the GPU may take, and when it is about to run out.

The thresholds are MiaAI Lab's, from its single-Spark recipe. Running out freezes the machine without a log line.
"""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from oneletter.deploy.schema import OnSpark

SPARK_TOTAL_GIB = 121.69
_AVAILABLE_FLOOR_GIB = 6
_FREE_FLOOR_GIB = 2
_TIGHT_GIB = 10
_SAMPLES_IN_A_ROW = 5


@dataclass(frozen=True)
class Memory:
    """In GiB."""

    total: float
    available: float
    free: float

    @property
    def low(self) -> bool:
        """Little that is free is normal while weights load, as long as the page cache can give it back."""
        return self.available < _AVAILABLE_FLOOR_GIB or (self.free < _FREE_FLOOR_GIB and self.available < _TIGHT_GIB)


def read_memory() -> Memory | None:
    """None off Linux. ONELETTER_MEMINFO names the host's file, for a watch that runs in a container."""
    try:
        lines = Path(os.environ.get("ONELETTER_MEMINFO", "/proc/meminfo")).read_text().splitlines()
        kib = {name: int(value.split()[0]) for name, value in (line.split(":") for line in lines)}
        return Memory(*(kib[name] / 2**20 for name in ("MemTotal", "MemAvailable", "MemFree")))
    except (OSError, KeyError, ValueError):
        return None


def safe_share(total_gib: float, rules: OnSpark) -> float:
    """The largest --gpu-memory-utilization that leaves the host its reserve."""
    return max(0, math.floor((total_gib - rules.reserve_gib) / total_gib * 1000) / 1000)


def first_shortage(samples: Iterable[Memory]) -> Memory | None:
    """The sample that completes a run of low ones, or None if the samples end first."""
    run = 0
    for sample in samples:
        run = run + 1 if sample.low else 0
        if run == _SAMPLES_IN_A_ROW:
            return sample
    return None
