"""How often the check of a table fires: on tables that should pass, and on tables that should not.

    python -m benchmarks.calibration.table_check DATA [CACHE.npy] > benchmarks/calibration/runs/table-check.json

The encoder's profiles are calibrated on banking77's train.csv. The model's are fitted to its recorded reads.
"""

import csv
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.calibration import recorded
from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.certification import CertifiedFit, fit_and_certify
from oneletter.calibrate.embeddings import QuestionEmbeddings
from oneletter.calibrate.predictions import CalibrationData, Predictions, Reads
from oneletter.calibrate.scaling import Ints, fit_correction
from oneletter.policy.cascade import Mask
from oneletter.policy.drift import drift_baseline
from oneletter.policy.encoder import DEFAULT_ENCODER, load_encoder
from oneletter.policy.table_check import SampledAnswer, check_table
from oneletter.schemas.reply import DriftBaseline
from oneletter.schemas.request import Choice

# By the number of intents
PROFILES = {10: 10, 77: 4}
TABLES_PER_PROFILE = {10: 10, 77: 25}
LABELS = {10: 400, 77: 1200}
MOST_UNLABELLED = 3000
READ_DRAWS = 10
Random = np.random.Generator


@dataclass(frozen=True)
class Trial:
    """One table under one profile. Without a certificate, it has no share of wrong `act` answers."""

    name: str
    differs: bool
    wrong_among_act: float | None = None


def differs(usual: DriftBaseline, outcomes: tuple[str, ...], answers: Predictions, rows: Ints) -> bool:
    sample = [
        SampledAnswer(outcomes[answers.chosen[row]], float(answers.top[row]), bool(answers.unfamiliar[row]))
        for row in rows
    ]
    return check_table(usual, sample).verdict == "differs"


class Banking:
    """The rows of train.csv and then of test.csv, embedded once."""

    def __init__(self, data: Path, cache: Path | None) -> None:
        train = _read(data / "banking77/train.csv")
        rows = train + _read(data / "banking77/test.csv")
        self.encoder = load_encoder(DEFAULT_ENCODER)
        self.texts = [row["text"].strip() for row in rows]
        self.intents = np.array([row["category"] for row in rows])
        self.is_test: Mask = np.arange(len(rows)) >= len(train)
        if cache and cache.exists():
            self.vectors = np.load(cache)
        else:
            self.vectors = self.encoder.embed(self.texts)
            if cache:
                np.save(cache, self.vectors)

    def under(self, outcomes: tuple[str, ...]) -> CalibrationData:
        """Every row. One whose intent is not among the outcomes has a label that no answer equals."""
        question = Choice(criteria=dict.fromkeys(outcomes))
        positions = {outcome: index for index, outcome in enumerate(outcomes)}
        labels = np.array([positions.get(intent, -1) for intent in self.intents])
        embedded = QuestionEmbeddings.of(self.encoder, question, self.texts, self.vectors)
        return CalibrationData(outcomes, labels, np.ones(len(labels), dtype=np.bool_), {}, embedded)


def _read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def encoder_trials(banking: Banking, intents: int, random: Random) -> Iterator[Trial]:
    outcomes = tuple(random.choice(np.unique(banking.intents), intents, replace=False).tolist())
    data = banking.under(outcomes)
    known = data.labels >= 0
    pool = random.permutation(np.flatnonzero(known & ~banking.is_test))
    labelled, unused, _ = np.split(pool, [LABELS[intents], LABELS[intents] + MOST_UNLABELLED])
    fit = fit_and_certify(data[labelled], CalibrationConfig(max_error=0.1))
    if fit.certificate is None:
        return

    # From here on, the rows are the unlabelled ones and then test.csv.
    rows = np.concatenate([unused, np.flatnonzero(banking.is_test)])
    data, known, is_test = data[rows], known[rows], banking.is_test[rows]
    unused = np.arange(len(unused))
    answers = fit.predict(data)

    tables = [
        ("the same source", random.choice(unused, len(unused) * 3 // 4, False))
        for _ in range(TABLES_PER_PROFILE[intents])
    ]
    tables.append(("test.csv, known intents", np.flatnonzero(known & is_test)))
    for _ in range(TABLES_PER_PROFILE[intents]):
        some = random.choice(intents, 3 * intents // 10, replace=False)
        tables.append(("three in ten of the known intents", unused[np.isin(data.labels[unused], some)]))
    if not known.all():
        tables.append(("test.csv, all 77 intents", np.flatnonzero(is_test)))
        unknown = random.permutation(np.flatnonzero(~known))
        for share in (0.1, 0.2, 0.3):
            added = unknown[: round(len(unused) * share / (1 - share))]
            tables.append((f"{share:.0%} unknown intents", np.concatenate([unused, added])))
    for name, rows in tables:
        yield _trial(f"encoder, {intents} intents: {name}", fit, answers, rows)


def _trial(name: str, fit: CertifiedFit, answers: Predictions, rows: Ints) -> Trial:
    assert fit.certificate is not None
    wrong = answers.wrong[rows][fit.acts_on(answers)[rows]]
    return Trial(name, differs(fit.certificate.usual, fit.outcomes, answers, rows), float(wrong.mean()))


def read_trials(data: CalibrationData, intents: int, random: Random) -> Iterator[Trial]:
    """The reads were made with 77 options. For fewer, the others' letters are dropped, which a new read only resembles.

    The rows are too few for a certificate, so the reference is from cross-validation.
    """
    kept = random.choice(len(data.outcomes), intents, replace=False)
    outcomes = tuple(data.outcomes[index] for index in kept)
    reads: Reads = data.steps["options-first"]
    letters = reads.probabilities[:, kept] / reads.probabilities[:, kept].sum(axis=1, keepdims=True)
    positions = np.full(len(data.outcomes), -1)
    positions[kept] = np.arange(intents)
    labels = positions[data.labels]

    known = random.permutation(np.flatnonzero(labels >= 0))
    labelled = known[: len(labels) // 2]
    scaling = fit_correction(letters[labelled], labels[labelled])
    chosen = [outcomes[index] for index in scaling.out_of_fold.argmax(axis=1)]
    usual = drift_baseline(scaling.out_of_fold.max(axis=1).tolist(), 0, chosen)
    answers = Predictions.of(reads.with_probabilities(scaling.estimator.predict_proba(letters)), labels, outcomes)
    others = np.setdiff1d(np.arange(len(labels)), labelled)
    name = "the same source" if intents == len(data.outcomes) else "unknown intents"
    yield Trial(f"reads, {intents} intents: {name}", differs(usual, outcomes, answers, others))


def main(data: Path, cache: Path | None = None) -> None:
    banking = Banking(data, cache)
    reads = recorded.load("banking77", "options-first")
    trials = defaultdict(list)
    for intents in LABELS:
        for seed in range(PROFILES[intents]):
            for trial in encoder_trials(banking, intents, np.random.default_rng(seed)):
                trials[trial.name].append(trial)
            print(f"{intents} intents, profile {seed}", file=sys.stderr)
        for seed in range(READ_DRAWS):
            for trial in read_trials(reads, intents, np.random.default_rng(seed)):
                trials[trial.name].append(trial)

    results = {}
    for name, tried in trials.items():
        results[name] = {"tables": len(tried), "differ": sum(trial.differs for trial in tried)}
        errors = [trial.wrong_among_act for trial in tried if trial.wrong_among_act is not None]
        if errors:
            results[name]["wrong_among_act_unchecked"] = round(float(np.mean(errors)), 3)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
