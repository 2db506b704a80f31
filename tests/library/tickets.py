"""Tickets that the tiny encoder can read, and what `batch` makes of them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.commands import command
from tests.support.tiny_encoder import STRANGE, TOPICS, about

QUESTIONS = {"team": {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(TOPICS)}}


def labelled(numbers):
    return [{"text": about(TOPICS[n % 4], n, clear=0.9, words=7), "team": TOPICS[n % 4]} for n in numbers]


def tickets(usual, strange=0, more=()):
    """The usual texts are sorted, so no part of the table is a random sample."""
    texts = sorted(row["text"] for row in labelled(range(1000, 1000 + usual)))
    texts += [" ".join(STRANGE[number >> shift & 3] for shift in (0, 2, 4, 6)) for number in range(strange)]
    texts += more
    return pa.table({"id": pa.array(range(len(texts)), pa.int64()), "text": pa.array(texts, pa.string())})


def answered_by_batch(table, folder, *flags):
    pq.write_table(table, folder / "in.parquet")
    assert command("batch", folder / "in.parquet", "--out", folder / "batch.parquet", *flags) == 0
    return pq.read_table(folder / "batch.parquet")


def assert_same_rows(found, expected):
    """A probability's last place may depend on how many rows were multiplied at once."""
    assert found.column_names == expected.column_names
    for name in expected.column_names:
        values = expected[name].to_pylist()
        if pa.types.is_floating(expected[name].type):
            values = pytest.approx(values, abs=2e-6)
        assert found[name].to_pylist() == values, name
