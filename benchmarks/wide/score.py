"""What the wide read buys, from the recorded reads. It needs the public data and the encoders, and no language model.

    python -m benchmarks.wide.score [PART ...] --data DATA --release CHECKOUT

CHECKOUT is a checkout of release 0.1 (commit 5fea372). Each part rewrites its tables in docs/accuracy.md.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.calibration import rivals
from benchmarks.wide.sets import LANGUAGES, RUNS, SIX_SETS, question_of, rows_of
from benchmarks.wide.tables import Table, keep
from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.certification import fit_and_certify
from oneletter.calibrate.embeddings import QuestionEmbeddings
from oneletter.calibrate.encoder_choice import choose_encoder
from oneletter.calibrate.predictions import CalibrationData, Reads
from oneletter.calibrate.scaling import Ints, fit_correction
from oneletter.policy.encoder import CachingEncoder
from oneletter.policy.estimators import softmax
from oneletter.progress import SILENT
from rescore.samples import Item

STEP = "options-first"
LABELS = (300, 50)
SPLITS = 10
MAX_ERROR = 0.1
NOISE = 0.2
NOISY_SPLITS = 20

Split = tuple[Ints, Ints]


@cache
def recorded(name: str, data: Path) -> tuple[list[Item], CalibrationData]:
    """Return a set's rows and their reads, as `calibrate` recalls them."""
    recorded_as = "xsid-labelled" if name == "xsid" else name
    run = np.load(RUNS / f"{recorded_as}.npz")
    places = {item_id: place for place, item_id in enumerate(run["ids"])}
    items = [item for item in rows_of(name, data) if item.id in places]
    rows = [places[item.id] for item in items]
    outcomes = question_of(items).outcomes
    labels = np.array([outcomes.index(str(item.expected)) for item in items])
    ones = np.ones(len(items))
    letters = softmax(run["letters"][rows].astype(np.float64))
    reads = Reads(letters, run["price"] * ones, ones, ones == 0, run["wide"][rows].astype(np.float64))
    tokens = tuple(run["wide_tokens"].tolist())
    price = float(run["plain_price"])
    return items, CalibrationData(outcomes, labels, ones == 1, {STEP: reads}, plain_read=price, wide_tokens=tokens)


@cache
def embedded(name: str, data: Path) -> tuple[list[Item], CalibrationData]:
    """The same, with the embeddings of the encoder that `calibrate` chooses for them."""
    items, reads = recorded(name, data)
    texts = [item.state for item in items]
    encoder = CachingEncoder(choose_encoder(None, texts, SILENT))
    embeddings = QuestionEmbeddings.of(encoder, question_of(items), texts, encoder.embed(texts))
    return items, replace(reads, embedded=embeddings)


def split(rows: int, labels: int, seed: int) -> Split:
    """Return the labelled rows and the scored ones. Those are the same whatever the number of labels."""
    order = np.random.default_rng(seed).permutation(rows)
    return order[:labels], order[max(LABELS) :]


def letters_only(data: CalibrationData) -> CalibrationData:
    return replace(data, steps={STEP: replace(data.steps[STEP], wide=None)}, wide_tokens=())


def baseline_accuracies(items: list[Item], data: CalibrationData, labelled: Ints, scored: Ints) -> dict[str, float]:
    """Each is fitted on all the labels, with none held out."""
    train, test = data[labelled], data[scored]
    texts = np.array([item.state for item in items])
    outcomes = len(data.outcomes)
    letters = test.steps[STEP].probabilities
    correction = fit_correction(train.steps[STEP].probabilities, train.labels).estimator
    probabilities = {
        "Raw letters": letters,
        "Scaled letters": correction.predict_proba(letters),
        "TF-IDF": rivals.tf_idf(texts[labelled], train.labels, outcomes, texts[scored]),
        "Plain head": rivals.plain_head(train.embedded, train.labels, outcomes, test.embedded.vectors),
    }
    return {name: float(np.mean(found.argmax(axis=1) == test.labels)) for name, found in probabilities.items()}


def our_accuracies(data: CalibrationData, labelled: Ints, scored: Ints) -> dict[str, float]:
    config = CalibrationConfig(MAX_ERROR)
    narrow = letters_only(data)
    without = fit_and_certify(narrow[labelled], config).predict(narrow[scored])
    ours = fit_and_certify(data[labelled], config).predict(data[scored])
    return {"--no-wide": without.accuracy, "oneletter": ours.accuracy, "Reach the model": float(ours.reads.mean())}


def release_accuracies(items: list[Item], data: CalibrationData, splits: list[Split], release: Path) -> list[float]:
    job = {
        "question": items[0].question,
        "texts": [item.state for item in items],
        "labels": data.labels.tolist(),
        "letters": data.steps[STEP].probabilities.tolist(),
        "price": data.steps[STEP].tokens[0],
        "plain_price": data.plain_read,
        "splits": [(labelled.tolist(), scored.tolist()) for labelled, scored in splits],
        "max_error": MAX_ERROR,
    }
    command = [sys.executable, "-P", Path(__file__).with_name("release.py")]
    environment = os.environ | {"PYTHONPATH": str(release / "shim"), "ORT_DISABLE_TELEMETRY": "1"}
    return json.loads(subprocess.check_output(command, input=json.dumps(job), env=environment, text=True))


def six_sets(data: Path, release: Path) -> None:
    """Accuracy on all the scored rows, as a server with the profile would answer them."""
    means: dict[int, dict[str, dict[str, float]]] = {labels: {} for labels in LABELS}
    for name in SIX_SETS:
        items, reads = embedded(name, data)
        splits = [split(len(items), labels, seed) for labels in LABELS for seed in range(SPLITS)]
        found: dict[int, list[dict[str, float]]] = {labels: [] for labels in LABELS}
        for rows, before in zip(splits, release_accuracies(items, reads, splits, release), strict=True):
            scores = baseline_accuracies(items, reads, *rows) | {"0.1": before} | our_accuracies(reads, *rows)
            found[len(rows[0])].append(scores)
        for labels in LABELS:
            means[labels][name] = _mean_of(found[labels])
    for labels, by_set in means.items():
        by_set["Mean"] = _mean_of(list(by_set.values()))
        keep(str(labels), [{"Set": name} | _as_percents(scores) for name, scores in by_set.items()])


def languages(data: Path, _release: Path) -> None:
    """Which labels are held out moves the certificate, so this replays the five languages over several draws."""
    _, labelled = embedded("xsid-labelled", data)
    items, unseen = embedded("xsid-unseen", data)
    spoken = np.array([item.provenance["language"] for item in items])
    table: Table = []
    for name, prepare in (("--no-wide", letters_only), ("oneletter", lambda reads: reads)):
        draws = []
        for seed in range(SPLITS):
            order = np.random.default_rng(seed).permutation(len(labelled.labels))
            fit = fit_and_certify(prepare(labelled)[order], CalibrationConfig(0.05))
            answers = fit.predict(prepare(unseen))
            acted = fit.acts_on(fit.cascade.predict(prepare(unseen)))
            errors = [_error(answers.wrong, acted & (spoken == language)) for language in LANGUAGES]
            draws.append((acted.mean(), _error(answers.wrong, acted), max(errors), answers.accuracy))
        automated, wrong, worst, accuracy = np.array(draws).T
        shares = {
            "Accuracy": accuracy.mean(),
            "Automated": automated.mean(),
            "Least automated": automated.min(),
            "Most wrong there": wrong.max(),
            "In any one language": worst.max(),
        }
        table.append({"Method": name} | _as_percents(shares))
    keep("languages", table)


def noise(data: Path, _release: Path) -> None:
    """With no encoder, so that every answer rests on the noisy reads."""
    table: Table = []
    for bound in (0.1, 0.2):
        counts: dict[str, list[tuple[int, int, int]]] = {"None": [], "In serving": [], "In both": []}
        for name in SIX_SETS:
            _, clean = recorded(name, data)
            for seed in range(NOISY_SPLITS):
                labelled, scored = split(len(clean.labels), max(LABELS), seed)
                noisy = _with_noise(clean, seed)
                clean_fit = fit_and_certify(clean[labelled], CalibrationConfig(bound))
                noisy_fit = fit_and_certify(noisy[labelled], CalibrationConfig(bound))
                cases = ((clean_fit, clean), (clean_fit, noisy), (noisy_fit, noisy))
                for found, (fit, served) in zip(counts.values(), cases, strict=True):
                    answers = fit.cascade.predict(served[scored])
                    acted = fit.acts_on(answers)
                    found.append((len(scored), int(acted.sum()), int(answers.wrong[acted].sum())))
        table += [_noise_row(where, bound, found) for where, found in counts.items()]
    keep("noise", table)


def _with_noise(data: CalibrationData, seed: int) -> CalibrationData:
    random = np.random.default_rng([seed, 1])
    reads = data.steps[STEP]
    letters = softmax(random.normal(np.log(reads.probabilities), NOISE))
    return replace(data, steps={STEP: replace(reads, probabilities=letters, wide=random.normal(reads.wide, NOISE))})


def _noise_row(where: str, bound: float, counts: list[tuple[int, int, int]]) -> dict[str, object]:
    rows, acted, wrong = np.array(counts).T
    return {
        "Noise": where,
        "Bound": f"{bound:.0%}",
        "Certified": f"{(acted > 0).sum()} of {len(counts)}",
        "Automated": f"{acted.sum() / rows.sum():.1%}",
        "Wrong there": f"{wrong.sum() / acted.sum():.1%}",
        "Splits over the bound": int((wrong > bound * acted).sum()),
    }


def _error(wrong: np.ndarray, acted: np.ndarray) -> float:
    return float(wrong[acted].sum() / max(acted.sum(), 1))


def _mean_of(scores: list[dict[str, float]]) -> dict[str, float]:
    return {method: fmean(score[method] for score in scores) for method in scores[0]}


def _as_percents(scores: dict[str, float]) -> dict[str, object]:
    return {method: f"{score:.1%}" for method, score in scores.items()}


PARTS = {part.__name__: part for part in (six_sets, languages, noise)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; default: all")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the public data sets")
    parser.add_argument("--release", type=Path, required=True, metavar="CHECKOUT")
    given = parser.parse_args()
    for name in given.parts or PARTS:
        PARTS[name](given.data, given.release)


if __name__ == "__main__":
    main()
