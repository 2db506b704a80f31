"""The recorded reads, as the evidence that `oneletter calibrate` works on."""

import gzip
import json
from pathlib import Path

import numpy as np

from oneletter.decide.correction import normalised
from oneletter.evaluate.calibration.policy import Reads
from oneletter.evaluate.calibration.procedure import Evidence
from oneletter.wire.reply import Step

RECORDED = Path(__file__).with_name("runs")


def load(name: str, *steps: Step) -> Evidence:
    """The rows that were read with all of these steps."""
    header, *rows = map(json.loads, gzip.decompress((RECORDED / f"{name}.jsonl.gz").read_bytes()).splitlines())
    rows = sorted((row for row in rows if all(step in row for step in steps)), key=lambda row: row["place"])
    ones = np.ones(len(rows))
    reads = {
        step: Reads(
            probabilities=normalised(np.array([row[step]["logprobs"] for row in rows])),
            tokens=np.array([row[step]["tokens"] for row in rows]),
            reads=ones,
            late=ones == 0,
        )
        for step in steps
    }
    labels = np.array([header["outcomes"].index(row["label"]) for row in rows])
    return Evidence(tuple(header["outcomes"]), labels, ones == 1, reads)
