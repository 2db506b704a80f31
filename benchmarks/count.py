"""The time and memory of `oneletter count --by month`, on a large answered table.

    python -m benchmarks.count [--rows 1000000]

The table is a CSV file of distinct texts, each of 14 random words, with the answers to one yes/no question. A tenth of
the rows are spam, and a tenth of the answers are wrong. The sample has 400 labels, in the format of `oneletter label`.
"""

import argparse
import csv
import json
import random
import resource
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.rig import print_table
from oneletter.tables.layouts import DRAWN

LABELS, WORDS_A_TEXT, VOCABULARY = 400, 14, 20_000
QUESTIONS = {"spam": {"type": "noul", "instructions": "Is it spam?"}}
ANSWERS = {True: "yes", False: "no"}


def write_inputs(folder: Path, rows: int) -> int:
    """Return how many rows are truly spam."""
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(VOCABULARY)]
    places = {number: place for place, number in enumerate(chance.sample(range(rows), LABELS), start=1)}
    sample, spam = {}, 0
    with (folder / "answered.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["month", "text", "spam", "spam_probability", "error"])
        for number in range(rows):
            month, text = f"2026-{number % 12 + 1:02}", " ".join(chance.choices(words, k=WORDS_A_TEXT))
            is_spam, is_wrong = chance.random() < 0.1, chance.random() < 0.1
            spam += is_spam
            table.writerow([month, text, ANSWERS[is_spam != is_wrong], 0.9, ""])
            if number in places:
                sample[places[number]] = [month, text, ANSWERS[is_spam], f"{places[number]} fit"]
    with (folder / "sample.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["month", "text", "spam", DRAWN], *(sample[place] for place in sorted(sample))])
    (folder / "questions.json").write_text(json.dumps(QUESTIONS))
    return spam


def main(rows: int) -> None:
    command = [sys.executable, "-m", "oneletter", "count", "answered.csv", "--labels", "sample.csv", "--column", "text"]
    command += ["--questions", "questions.json", "--by", "month", "--json"]
    with tempfile.TemporaryDirectory() as folder:
        spam = write_inputs(Path(folder), rows)
        began = time.monotonic()
        printed = subprocess.check_output(command, cwd=folder)
        seconds = time.monotonic() - began
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    counted = json.loads(printed)["questions"]["spam"]
    if (counted["rows"], counted["labels"]) != (rows, LABELS):
        sys.exit(f"it counted {counted['rows']:,} rows, with {counted['labels']} labels")
    yes = counted["options"]["yes"]
    estimate = f"{yes['count']:,.0f} ({yes['low']:,.0f} to {yes['high']:,.0f})"
    cost = [f"{seconds:.0f}", f"{used.ru_utime + used.ru_stime:.0f}", f"{used.ru_maxrss * 1024 / 1e6:,.0f}"]
    print_table(
        ["Rows", "Seconds", "CPU seconds", "Peak MB", "Truly spam", "Its estimate"],
        [[f"{rows:,}", *cost, f"{spam:,}", estimate]],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    main(parser.parse_args().rows)
