"""The tables of docs/calibration.md, from the recorded runs. It needs no model and no data.

python -m benchmarks.calibration.score [TABLE ... | --write]
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.calibration.recorded import RECORDED, load
from oneletter.evaluate import stats
from oneletter.evaluate.blocks import Table, as_markdown, number, percent
from oneletter.evaluate.calibration.fitting import fit_correction
from oneletter.evaluate.calibration.policy import Answers
from oneletter.evaluate.calibration.procedure import Evidence, Goal, as_given, calibrate
from oneletter.evaluate.calibration.report import ece, figures
from oneletter.evaluate.recorded import fill
from oneletter.wire.reply import Step

PAGE = Path(__file__).parents[2] / "docs/calibration.md"
SPLITS = FOLDS = 3
PER_OUTCOME = 15  # with fewer rows, a third is too much to hold out
BOTH: tuple[Step, ...] = ("options-first", "read")

# Each is a set, the steps that its rows were read with, and the one to correct.
CORRECTED: list[tuple[str, tuple[Step, ...], Step]] = [
    ("banking26", ("options-first",), "options-first"),
    ("banking26", BOTH, "read"),
    ("banking26", BOTH, "options-first"),
    ("banking77", ("options-first",), "options-first"),
    ("nlupp", ("read",), "read"),
    ("vader", ("read",), "read"),
]
CALIBRATED: list[tuple[str, tuple[Step, ...], list[Goal]]] = [
    ("banking26", ("options-first",), [Goal(0.1), Goal(0.2)]),
    ("banking26", BOTH, [Goal(0.2), Goal(0.2, budget=0.33)]),
    ("banking77", ("options-first",), [Goal(0.2)]),
    ("nlupp", ("read",), [Goal(0.05), Goal(0.1)]),
    ("vader", ("read",), [Goal(0.4)]),
]


def held_out(evidence: Evidence, step: Step, count: int, seed: int) -> tuple[Answers, list[str]]:
    """Each of `count` folds, corrected by all that `calibrate` would choose and fit on the others."""
    reads, labels = evidence.steps[step], evidence.labels
    folds = np.empty_like(labels)
    folds[np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))] = np.arange(len(labels)) % count
    corrected, kinds = reads.probabilities.copy(), []
    for fold in range(count):
        correction = fit_correction(reads.probabilities[folds != fold], labels[folds != fold]).correction
        corrected[folds == fold] = correction.apply(reads.probabilities[folds == fold])
        kinds.append(str(correction.kind))
    return evidence.answers(reads.giving(corrected)), kinds


def corrections() -> Table:
    rows = []
    for name, steps, step in CORRECTED:
        evidence = load(name, *steps)
        raw = evidence.answers(evidence.steps[step])
        each_outcome = len(evidence.labels) // len(evidence.outcomes)
        folds, seeds = (FOLDS, SPLITS) if each_outcome >= PER_OUTCOME else (each_outcome, 1)
        splits = [held_out(evidence, step, folds, seed) for seed in range(seeds)]
        ((kind, _),) = Counter(kind for _, kinds in splits for kind in kinds).most_common(1)
        accuracy, error = np.mean([(each.accuracy, ece(each) or 0) for each, _ in splits], axis=0)
        change = f"{percent(raw.accuracy)} → {percent(accuracy)}", f"{number(ece(raw))} → {number(error)}"
        rows.append(
            (name, step, kind, len(raw.top), len(raw.top) * (folds - 1) // folds, number(raw.tokens.mean(), 0), *change)
        )
    return Table(("Set", "Step", "Mostly chosen", "Rows", "Fitted on", "Tokens a row", "Accuracy", "ECE"), rows, 3)


def layouts() -> Table:
    """Options-first against state-first on the same rows, uncorrected."""
    evidence = load("banking26", *BOTH)
    quick, plain = (evidence.answers(evidence.steps[step]) for step in BOTH)
    fixed, broken = int((plain.wrong & ~quick.wrong).sum()), int((quick.wrong & ~plain.wrong).sum())
    low, high = stats.paired_interval(fixed, broken, len(plain.top))
    rows = [
        (name, len(each.top), number(each.tokens.mean(), 1), percent(each.accuracy), *paired)
        for name, each, paired in (
            ("state-first", plain, ("", "", "", "")),
            (
                "options-first",
                quick,
                (fixed, broken, f"{low:+.1%} to {high:+.1%}", number(stats.mcnemar(fixed, broken))),
            ),
        )
    ]
    return Table(("Layout", "Rows", "Tokens a row", "Accuracy", "Fixed", "Broken", "95% interval", "p"), rows)


def policies() -> Table:
    rows = []
    for name, steps, goals in CALIBRATED:
        evidence = load(name, *steps)
        for goal in goals:
            found = figures(calibrate(evidence, goal))
            rows.append(
                (
                    f"{name}, {len(evidence.labels)} rows",
                    ", ".join(steps) + (f"; budget {goal.budget}" if goal.budget else ""),
                    ", then ".join(rung.step for rung in found.policy),
                    as_given(goal.max_error),
                    percent(found.automated) if found.certified else "none",
                    percent(found.wrong_among_automated),
                    f"{percent(found.accuracy_before)} → {percent(found.accuracy_after)}",
                    f"{found.tokens_before:.0f} → {found.tokens_after:.0f}",
                )
            )
    return Table(("Set", "Allowed", "Policy", "Bound", "Automated", "Wrong there", "Accuracy", "Tokens a row"), rows, 3)


def unseen() -> Table:
    """Rows that calibration never saw, as a server with the profile answered them."""
    rows = []
    for path in sorted(RECORDED.glob("*-unseen.jsonl")):
        served = [json.loads(line) for line in path.read_bytes().splitlines()]
        wrong = [row["answer"] != row["label"] for row in served if row["x_gate"] == "act" and row["x_certified"]]
        rows.append(
            (
                path.stem.removesuffix("-unseen"),
                as_given(served[0]["x_bound"]["max_error"]),
                len(served),
                percent(len(wrong) / len(served)),
                f"{sum(wrong)} of {len(wrong)} ({percent(stats.mean(wrong))})",
                percent(fmean(row["answer"] == row["label"] for row in served)),
                number(fmean(row["tokens"] for row in served), 0),
            )
        )
    return Table(("Set", "Bound", "Rows", "Automated", "Wrong there", "Accuracy", "Tokens a row"), rows)


def simulation() -> Table:
    rows = [
        (
            each["shape"],
            each["rows"],
            as_given(each["max_error"]),
            f"{each['broken']} of {each['draws']:,}",
            percent(each["certified"] / each["draws"]),
            percent(each["over_half"] / each["draws"]),
            percent(each["mean_share"]),
        )
        for each in json.loads((RECORDED / "simulation.json").read_bytes())
    ]
    return Table(("Shape", "Rows", "Bound", "Bound broken", "Certified", "Automating over half", "Mean share"), rows)


TABLES = {each.__name__: each for each in (corrections, layouts, policies, unseen, simulation)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Derive the tables of docs/calibration.md from the recorded runs.")
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"some of {', '.join(TABLES)}; default: all")
    parser.add_argument("--write", action="store_true", help="put them all into the page")
    given = parser.parse_args()
    if unknown := set(given.tables) - set(TABLES):
        parser.error(f"no such table: {', '.join(sorted(unknown))}")
    tables = {name: TABLES[name]() for name in TABLES if given.write or not given.tables or name in given.tables}
    print("\n\n".join(map(as_markdown, tables.values())))
    if given.write:
        PAGE.write_text(fill(PAGE.read_text(encoding="utf-8"), tables), encoding="utf-8")


if __name__ == "__main__":
    main()
