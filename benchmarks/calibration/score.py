"""The tables of docs/calibration.md, from the recorded runs. It needs no model and no data.

python -m benchmarks.calibration.score [corrections] [layouts] [policies] [unseen]
"""

import json
import sys
from collections import Counter
from statistics import fmean

import numpy as np

from benchmarks.calibration.recorded import RECORDED, load
from oneletter.evaluate import stats
from oneletter.evaluate.blocks import Table, as_markdown, number, percent
from oneletter.evaluate.calibration.fitting import fit_correction
from oneletter.evaluate.calibration.policy import Answers
from oneletter.evaluate.calibration.procedure import Evidence, Goal, as_given, calibrate
from oneletter.evaluate.calibration.report import ece, figures
from oneletter.wire.reply import Step

SPLITS = FOLDS = 3
BOTH: tuple[Step, ...] = ("options-first", "read")

# Each is a set, the steps that its rows were read with, and the one to correct.
CORRECTED: list[tuple[str, tuple[Step, ...], Step]] = [
    ("banking26", BOTH, "read"),
    ("banking26", BOTH, "options-first"),
    ("banking77", ("options-first",), "options-first"),
    ("nlupp", ("read",), "read"),
    ("vader", ("read",), "read"),
]
CALIBRATED: list[tuple[str, tuple[Step, ...], list[Goal]]] = [
    ("banking26", BOTH, [Goal(bound, budget=budget) for budget in (None, 0.33) for bound in (0.1, 0.2)]),
    ("banking26", ("options-first",), [Goal(0.1), Goal(0.2)]),
    ("banking77", ("options-first",), [Goal(0.1), Goal(0.2)]),
    ("nlupp", ("read",), [Goal(0.05), Goal(0.1)]),
    ("vader", ("read",), [Goal(0.2), Goal(0.4)]),
]


def held_out(evidence: Evidence, step: Step, seed: int) -> tuple[Answers, list[str]]:
    """Each third of the rows, corrected by all that `calibrate` would choose and fit on the other two."""
    reads, labels = evidence.steps[step], evidence.labels
    folds = np.empty_like(labels)
    folds[np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))] = np.arange(len(labels)) % FOLDS
    corrected, kinds = reads.probabilities.copy(), []
    for fold in range(FOLDS):
        correction = fit_correction(reads.probabilities[folds != fold], labels[folds != fold]).correction
        corrected[folds == fold] = correction.apply(reads.probabilities[folds == fold])
        kinds.append(str(correction.kind))
    return evidence.answers(reads.giving(corrected)), kinds


def corrections() -> Table:
    rows = []
    for name, steps, step in CORRECTED:
        evidence = load(name, *steps)
        raw = evidence.answers(evidence.steps[step])
        splits = [held_out(evidence, step, seed) for seed in range(SPLITS)]
        ((kind, _),) = Counter(kind for _, kinds in splits for kind in kinds).most_common(1)
        accuracy, error = np.mean([(each.accuracy, ece(each) or 0) for each, _ in splits], axis=0)
        change = f"{percent(raw.accuracy)} → {percent(accuracy)}", f"{number(ece(raw))} → {number(error)}"
        rows.append((name, step, kind, len(raw.top), number(raw.tokens.mean(), 0), *change))
    return Table(("Set", "Step", "Mostly chosen", "Rows", "Tokens a row", "Accuracy", "ECE"), rows, 3)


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


TABLES = {each.__name__: each for each in (corrections, layouts, policies, unseen)}

if __name__ == "__main__":
    if set(sys.argv[1:]) - set(TABLES):
        sys.exit(__doc__)
    for each in sys.argv[1:] or TABLES:
        print(as_markdown(TABLES[each]()), end="\n\n", flush=True)
