"""What the encoder buys, beside TF-IDF and a plain head on the same encoder. It needs the public data and no model.

    python -m benchmarks.calibration.learning [PART ...] --data DATA [--cache FILE]

Each part is kept as runs/learning-PART.json, from which `benchmarks.calibration.score` makes the page's tables.
"""

import argparse
import contextlib
import csv
import io
import json
import pickle
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.calibration import recorded, rivals
from benchmarks.calibration.score import cross_validation_plan
from benchmarks.calibration.sets import example, rows_of
from oneletter import cli
from oneletter.calibrate.cascade_search import CalibrationConfig, fit_cascade
from oneletter.calibrate.certification import fit_and_certify
from oneletter.calibrate.embeddings import QuestionEmbeddings
from oneletter.calibrate.predictions import CalibrationData
from oneletter.calibrate.risk_control import LossCount, errors_allowed, fixed_sequence_test, plan_thresholds
from oneletter.calibrate.scaling import FOLDS, fit_correction, stratified_folds
from oneletter.calibrate.tries import risk_of_try
from oneletter.policy.encoder import DEFAULT_ENCODER, Encoder, SentenceEncoder, load_encoder
from oneletter.prompts.answers import build_answer, softmax
from oneletter.schemas.reply import Limits, ModelStatus, Reply
from oneletter.schemas.request import Question, parse_request
from rescore.samples import SETS, Item
from tests.support.servers import client, running_shim, shim_process

Table = list[dict[str, object]]
DRAWS = 5
OFF_TOPIC = 1000


class Bench:
    """The public data, the encoder, and a scratch folder in which to run our commands."""

    def __init__(self, data: Path, folder: Path) -> None:
        self.data, self.folder = data, folder
        self.encoder = load_encoder(DEFAULT_ENCODER)
        self.test = [item for _, item in SETS["banking77"](data)]
        with (data / "banking77/train.csv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        self.train = [replace(self.test[0], state=row["text"].strip(), expected=row["category"]) for row in rows]
        self.tweets = [item for _, item in SETS["vader"](data)]

    def embed(self, items: Sequence[Item]) -> CalibrationData:
        question = question_of(items)
        embedded = QuestionEmbeddings.of(self.encoder, question, texts(items), self.encoder.embed(texts(items)))
        labels = np.array([question.outcomes.index(str(item.expected)) for item in items])
        return CalibrationData(question.outcomes, labels, labels >= 0, {}, embedded)

    def command(self, name: str, items: Sequence[Item], *arguments: object) -> None:
        table, questions = self.folder / "rows.csv", self.folder / "questions.json"
        questions.write_text(json.dumps({"label": items[0].question}), encoding="utf-8")
        with table.open("w", encoding="utf-8", newline="") as file:
            header = ("text", "label" if name == "calibrate" else "truth")
            csv.writer(file).writerows([header, *((item.state, item.expected) for item in items)])
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            cli.main([name, *map(str, (table, "--column", "text", "--questions", questions, *arguments))])

    @contextlib.contextmanager
    def serving(self, items: Sequence[Item], *arguments: object) -> Iterator[Callable[[str], dict]]:
        profile = self.folder / "profile.json"
        profile.unlink(missing_ok=True)
        self.command("calibrate", items, "--steps", "encoder", "--out", profile, *arguments)
        with shim_process("--profile", profile, "--no-model") as server, client(server.url) as http:

            def ask(text: str) -> dict:
                body = {"state": text, "questions": {"label": items[0].question}}
                return http.post("/v1/systemone", json=body).json()["answers"]["label"]

            yield ask


def question_of(items: Sequence[Item]) -> Question:
    return parse_request({"state": "", "questions": {"q": items[0].question}}).questions["q"]


def texts(items: Sequence[Item]) -> list[str]:
    return [item.state.strip() for item in items]


def accuracies(
    train: CalibrationData, test: CalibrationData, train_texts: Sequence[str], test_texts: Sequence[str]
) -> dict[str, np.ndarray]:
    """Whether each method gets each test row right. Ours is the cascade that `--max-error 10%` would choose."""
    outcomes = len(train.outcomes)
    probabilities = {}
    if test.baseline:
        correction = fit_correction(train.steps[test.baseline].probabilities, train.labels).estimator
        probabilities["Letters alone"] = correction.predict_proba(test.steps[test.baseline].probabilities)
    probabilities["TF-IDF"] = rivals.tf_idf(train_texts, train.labels, outcomes, test_texts)
    probabilities["Plain head"] = rivals.plain_head(train.embedded, train.labels, outcomes, test.embedded.vectors)
    right = {name: predicted.argmax(axis=1) == test.labels for name, predicted in probabilities.items()}

    ours = fit_cascade(train, CalibrationConfig(0.1), len(train.labels)).predict(test)
    return right | {"oneletter": ~ours.wrong, "Rows that reach the model": ours.reads > 0}


def _means(parts: Sequence[dict[str, np.ndarray]]) -> dict[str, str]:
    return {name: f"{np.concatenate([part[name] for part in parts]).mean():.1%}" for name in parts[0]}


def recorded_rows(bench: Bench) -> Table:
    """Cross-validated on the folds of the table of corrections."""
    table: Table = []
    for name in ("banking26", "banking77", "nlupp", "vader"):
        if name == "vader":
            reads, source = recorded.load(name, "read"), bench.tweets
        else:
            reads, source = recorded.load(name, "options-first"), rows_of(name, bench.data)
        by_id = {item.id: item for item in source}
        items = [by_id[item_id] for item_id in recorded.ids(name)]
        embedded = bench.embed(items)
        assert embedded.outcomes == reads.outcomes
        data = replace(reads, embedded=embedded.embedded, plain_read=recorded.PLAIN_READS[name])

        words = np.array(texts(items))
        count, seeds = cross_validation_plan(data)
        parts = []
        for seed in range(seeds):
            folds = recorded.folds(data.labels, count, seed)
            for fold in range(count):
                train = folds != fold
                parts.append(accuracies(data[train], data[~train], words[train], words[~train]))
        table.append({"Set": name, "Rows": len(items)} | _means(parts))
    return table


def ten_labels(bench: Bench) -> Table:
    test, parts = bench.embed(bench.test), []
    for seed in range(DRAWS):
        shuffled = random.Random(seed).sample(bench.train, len(bench.train))
        items = [item for intent in test.outcomes for item in [i for i in shuffled if i.expected == intent][:10]]
        parts.append(accuracies(bench.embed(items), test, texts(items), texts(bench.test)))
        del parts[-1]["Rows that reach the model"]
    spread = sorted(part["oneletter"].mean() for part in parts)
    return [{"Draws": DRAWS} | _means(parts) | {"Its worst and best draw": f"{spread[0]:.1%}, {spread[-1]:.1%}"}]


def _gated(acted: np.ndarray, wrong: np.ndarray, off_topic: np.ndarray) -> dict[str, object]:
    there = f"{wrong[acted].mean():.1%}" if acted.any() else "-"
    return {"Automated": f"{acted.mean():.1%}", "Wrong there": there, "Off-topic acted on": f"{off_topic.mean():.1%}"}


def _plainly_gated(bench: Bench, items: Sequence[Item], unseen: Sequence[Item], bound: float, holdout: float) -> dict:
    """A plain head under our certificate, on the same split, with no check for unfamiliar texts."""
    data = bench.embed(sorted(items, key=lambda item: example(item).duplicate_key))
    outcomes = len(data.outcomes)
    cut = int(holdout * len(items))
    held_out = data[np.arange(cut)]
    train = data[np.arange(cut, len(items))]
    test = bench.embed(unseen)

    folds = stratified_folds(train.labels)
    out_of_fold = np.empty((len(train.labels), outcomes))
    for fold in range(FOLDS):
        out = folds == fold
        vectors = train.embedded.vectors[out]
        out_of_fold[out] = rivals.plain_head(train.embedded[~out], train.labels[~out], outcomes, vectors)
    wrong = out_of_fold.argmax(axis=1) != train.labels
    thresholds = plan_thresholds(out_of_fold.max(axis=1), wrong, errors_allowed(cut, bound), outcomes)

    tweets = bench.encoder.embed(texts(bench.tweets[:OFF_TOPIC]))
    vectors = np.concatenate([held_out.embedded.vectors, test.embedded.vectors, tweets])
    probabilities = rivals.plain_head(train.embedded, train.labels, outcomes, vectors)
    on_held_out, on_test, on_tweets = np.split(probabilities, [cut, cut + len(unseen)])

    def count_errors(threshold: float) -> list[LossCount]:
        errors = on_held_out.argmax(axis=1) != held_out.labels
        return [LossCount.of(loss=errors, subset=on_held_out.max(axis=1) >= threshold, bound=bound)]

    passed = fixed_sequence_test(thresholds, count_errors)
    act = passed.candidate if passed else np.inf
    return _gated(on_test.max(axis=1) >= act, on_test.argmax(axis=1) != test.labels, on_tweets.max(axis=1) >= act)


def served(bench: Bench) -> Table:
    """`calibrate --steps encoder`, and then rows that it never saw, sent to `serve --no-model`."""
    small, large = rows_of("banking26", bench.data), random.Random(0).sample(bench.train, 3000)
    table: Table = []
    for name, items, unseen, bound, holdout in (
        ("banking26", small[:286], small[312:], 0.1, 0.5),
        ("banking77", large, bench.test, 0.05, 0.25),
    ):
        with (
            bench.serving(items, "--max-error", bound, "--holdout", holdout) as ask,
            ThreadPoolExecutor(32) as pool,
        ):
            answers, tweets = (list(pool.map(ask, texts(part))) for part in (unseen, bench.tweets[:OFF_TOPIC]))
        acted, off_topic = (np.array([answer["x_gate"] == "act" for answer in part]) for part in (answers, tweets))
        wrong = np.array([answer["choice"] != item.expected for answer, item in zip(answers, unseen, strict=True)])
        work = f"{name}, {len(items):,} labels, {holdout:.0%} held out"
        size = {"Bound": f"{bound:.0%}", "Unseen rows": len(unseen)}
        table.append({"Work": work, "Method": "oneletter"} | size | _gated(acted, wrong, off_topic))
        table.append({"Work": "", "Method": "plain head"} | size | _plainly_gated(bench, items, unseen, bound, holdout))
    return table


def draws(bench: Bench) -> Table:
    """The share certified depends much on the draw. Replayed here, on all of test.csv, with no server."""
    test, table = bench.embed(bench.test), []
    for holdout in (0.25, 0.5):
        shares, errors = [], []
        for seed in range(2 * DRAWS):
            items = sorted(random.Random(seed).sample(bench.train, 3000), key=lambda item: example(item).duplicate_key)
            fit = fit_and_certify(bench.embed(items), CalibrationConfig(0.05, holdout, risk=risk_of_try(1)))
            answers = fit.cascade.predict(test)
            acted = fit.acts_on(answers)
            shares.append(acted.mean())
            errors.append(answers.wrong[acted].sum() / max(acted.sum(), 1))
        found = {
            "Automated, mean": fmean(shares),
            "Least": min(shares),
            "Most": max(shares),
            "Most wrong there": max(errors),
        }
        table.append({"Held out": f"{holdout:.0%}"} | {name: f"{share:.1%}" for name, share in found.items()})
    return table


class Oracle:
    """Stands in for a model that always gives the true label."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.labels = {item.state: item.expected for item in items}
        self.asked = 0

    async def describe(self, model: str | None = None) -> ModelStatus:
        limits = Limits(questions=1, options=255, levels=26)
        return ModelStatus(model="oracle", fingerprint="oracle", limits=limits, engine="stand-in", read="exact")

    async def decide(self, request) -> Reply:
        self.asked += 1
        ((name, question),) = request.questions.items()
        probabilities = softmax([12.0 * (outcome == self.labels[request.state]) for outcome in question.outcomes])
        return Reply(model="oracle", answers={name: build_answer(question, probabilities)}, x_fingerprint="oracle")


def match(bench: Bench) -> Table:
    oracle, out = Oracle(bench.train), bench.folder / "answered.csv"
    with running_shim(oracle, access_log=False) as url:
        bench.command("batch", bench.train, "--match", "95%", "--endpoint", url, "--out", out)
    with out.open(encoding="utf-8-sig", newline="") as file:
        agreed = [row["label"] == row["truth"] for row in csv.DictReader(file) if row["label_by"] == "encoder"]
    reached = f"{oracle.asked / len(bench.train):.1%}"
    return [
        {
            "Rows": len(bench.train),
            "Reached the model, samples included": reached,
            "The encoder's answers that agree": f"{fmean(agreed):.1%}",
        }
    ]


EMBED = SentenceEncoder.embed
PARTS = {part.__name__: part for part in (recorded_rows, ten_labels, served, draws, match)}


def main(parts: Mapping[str, Callable[[Bench], Table]] = PARTS, description: str | None = __doc__) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(parts)}; default: all")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the public data sets")
    parser.add_argument("--cache", type=Path, help="keeps this process's embeddings; a server always makes its own")
    given = parser.parse_args()
    known = pickle.loads(given.cache.read_bytes()) if given.cache and given.cache.exists() else {}

    def embed(encoder: Encoder, states: Sequence[str]) -> np.ndarray:
        new = list(set(states) - known.keys())
        known.update(zip(new, EMBED(encoder, new), strict=True))
        return np.array([known[state] for state in states], dtype=np.float32).reshape(-1, encoder.width)

    SentenceEncoder.embed = embed
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(given.data, Path(folder))
        for name in given.parts or parts:
            text = json.dumps(parts[name](bench), indent=2)
            (recorded.RECORDED / f"learning-{name}.json").write_text(text + "\n", encoding="utf-8")
            print(text, flush=True)
    if given.cache:
        given.cache.write_bytes(pickle.dumps(known))


if __name__ == "__main__":
    main()
