"""Other languages, a larger encoder and unfamiliar text, through `calibrate --steps encoder` and the served profile.

    python -m benchmarks.calibration.encoders [PART ...] --data DATA [--cache FOLDER]

`unfamiliar` uses only commands and the public API, so it also runs with an earlier release first on PYTHONPATH.
"""

import argparse
import contextlib
import csv
import json
import pickle
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np

import oneletter

Row = tuple[str, str]
"""A text and its label."""

ENGLISH = "Xenova/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LARGER = "sentence-transformers/all-mpnet-base-v2"
LANGUAGES = ("en", "de", "it", "ar", "zh")
CASES = Path(__file__).parents[2] / "tests/cases/certificates"
DRAWS = 3
HTML = (
    '<html><head><style>body {{font-family: Arial, sans-serif; color: #333333}}</style></head><body><table width="600" '
    'cellpadding="0" cellspacing="0"><tr><td style="padding: 20px; font-size: 14px">{}</td></tr></table></body></html>'
)


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def question_of(options: Sequence[str]) -> dict:
    return {"type": "choice", "instructions": "What is the intent?", "criteria": dict.fromkeys(sorted(set(options)))}


def answers(
    labelled: Sequence[Row], question: dict, texts: Sequence[str], *flags: str, in_process: bool = True
) -> list:
    """Calibrate on the labelled rows, and return the profile's answer to each text."""
    with tempfile.TemporaryDirectory() as name:
        table, questions, profile = (Path(name, file) for file in ("rows.csv", "questions.json", "profile.json"))
        questions.write_text(json.dumps({"label": question}), encoding="utf-8")
        with table.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *labelled])
        command = ["calibrate", table, "--column", "text", "--questions", questions, "--out", profile]
        command = [*map(str, command), "--steps", "encoder", "--max-error", "10%", "--no-suspend", *flags]
        if in_process:
            from oneletter import cli

            with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
                cli.main(command)
        else:
            subprocess.run([sys.executable, "-m", "oneletter", *command], stdout=sys.stderr, check=True)
        with oneletter.connect(profile=profile, no_model=True) as decider:
            return [decider.decide(text, {"label": question}).answers["label"] for text in texts]


def outcomes(given: Sequence, unseen: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
    """Which answers are `act`, and which are wrong."""
    acted = np.array([answer.x_gate == "act" for answer in given])
    return acted, np.array([answer.choice != label for answer, (_, label) in zip(given, unseen, strict=True)])


def xsid(data: Path, seed: int, weights: Sequence[float]) -> tuple[dict, list[Row], list[Row], np.ndarray]:
    """600 sentences in one language each, to label; and the other 200 in every language, with those languages."""
    rows = read(data / "xsid/intents.csv")
    sentences: dict[str, dict[str, Row]] = {}
    for row in rows:
        sentences.setdefault(row["sentence"], {})[row["language"]] = (row["text"], row["intent"])
    draw = random.Random(seed)
    shuffled = draw.sample(list(sentences.values()), len(sentences))
    labelled = [sentence[draw.choices(LANGUAGES, weights)[0]] for sentence in shuffled[:600]]
    unseen = [sentence[language] for sentence in shuffled[600:] for language in LANGUAGES]
    return question_of([row["intent"] for row in rows]), labelled, unseen, np.resize(LANGUAGES, len(unseen))


def by_language(acted: np.ndarray, wrong: np.ndarray, languages: np.ndarray) -> dict[str, str]:
    groups = {"all": np.ones_like(acted)} | {language: languages == language for language in LANGUAGES}
    return {
        name: f"{acted[rows].sum()} of {rows.sum()} act, {(acted & wrong)[rows].sum()} wrong"
        for name, rows in groups.items()
    }


def languages(data: Path) -> Iterator[dict]:
    """The five languages in equal shares, with no `--encoder`."""
    for seed in range(DRAWS):
        question, labelled, unseen, spoken = xsid(data, seed, [1] * 5)
        given = answers(labelled, question, [text for text, _ in unseen])
        yield {"draw": seed} | by_language(*outcomes(given, unseen), spoken)


def unfamiliar(data: Path) -> Iterator[dict]:
    """How many texts are gated `act`, with the English encoder."""
    question = json.loads((CASES / "gym.json").read_text(encoding="utf-8"))["team"]
    plain, footers = ([tuple(row.values()) for row in read(CASES / name)] for name in ("gym-plain.csv", "footer.csv"))
    off_topic, with_footer, negated = (
        [row["text"] for row in read(CASES / name)]
        for name in ("gym-plain-off-topic.csv", "footer-off-topic.csv", "negated.csv")
    )
    marked_up = [(HTML.format(text) if index % 2 else text, label) for index, (text, label) in enumerate(plain)]
    for name, labelled, traffic in (
        ("plain", plain, {"off topic": off_topic, "negated": negated}),
        ("half with a footer", footers, {"off topic, with it": with_footer, "negated": negated}),
        ("half in HTML", marked_up, {"off topic, in it": [HTML.format(text) for text in off_topic]}),
    ):
        traffic = traffic | {"the labelled rows": [text for text, _ in labelled]}
        texts = [text for part in traffic.values() for text in part]
        given = iter(answers(labelled, question, texts, "--encoder", ENGLISH, in_process=False))
        counts = {kind: [next(given).x_gate == "act" for _ in part] for kind, part in traffic.items()}
        yield {"labelled": name} | {kind: f"{sum(acted)} of {len(acted)}" for kind, acted in counts.items()}

    question, labelled, unseen, spoken = xsid(data, 0, [70, 7.5, 7.5, 7.5, 7.5])
    given = answers(labelled, question, [text for text, _ in unseen], "--encoder", ENGLISH, in_process=False)
    yield {"labelled": "xsid, 70% English"} | by_language(*outcomes(given, unseen), spoken)


def banking77(data: Path) -> tuple[dict, list[Row], list[Row]]:
    train, test = (
        [(row["text"].strip(), row["category"]) for row in read(data / f"banking77/{part}.csv")]
        for part in ("train", "test")
    )
    return question_of([label for _, label in train]), train, test


def without_and_with_unseen_words(
    described: dict, labelled: Sequence[Row], unseen: Sequence[Row], max_error: float
) -> tuple[float, float]:
    """The share of the unseen rows that is gated `act`, without the check for unseen words and with it."""
    from oneletter.calibrate.cascade_search import CalibrationConfig
    from oneletter.calibrate.certification import fit_and_certify
    from oneletter.calibrate.embeddings import QuestionEmbeddings
    from oneletter.calibrate.predictions import CalibrationData
    from oneletter.policy.encoder import CachingEncoder, load_encoder
    from oneletter.schemas.request import Choice

    question = Choice(**described)
    encoder = CachingEncoder(load_encoder(ENGLISH))

    def embedded(rows: Sequence[Row]) -> CalibrationData:
        texts = [text for text, _ in rows]
        labels = np.array([question.outcomes.index(label) for _, label in rows])
        embeddings = QuestionEmbeddings.of(encoder, question, texts, encoder.embed(texts))
        return CalibrationData(question.outcomes, labels, labels >= 0, {}, embeddings)

    def automated() -> float:
        fitting, traffic = embedded(labelled), embedded(unseen)  # anew, since they remember their text checks
        fit = fit_and_certify(fitting, CalibrationConfig(max_error))
        return float(fit.acts_on(fit.cascade.predict(traffic)).mean())

    with_check = automated()
    encoder.vocabulary.common_words = []
    return automated(), with_check


def unseen_words(data: Path) -> Iterator[dict]:
    """What the check for unseen words costs on banking77's test.csv, with 1,500 labels and a 5% bound."""
    question, train, test = banking77(data)
    for seed in range(DRAWS):
        without, with_check = without_and_with_unseen_words(
            question, random.Random(seed).sample(train, 1500), test, 0.05
        )
        yield {"draw": seed, "without": f"{without:.1%}", "with": f"{with_check:.1%}"}


def unseen_words_few(data: Path) -> Iterator[dict]:
    """The same with few labels: five intents of train.csv at a 10% bound, as means of ten draws."""
    question, train, _ = banking77(data)
    for labels in (120, 300):
        shares = []
        for seed in range(10):
            draw = random.Random(seed)
            intents = draw.sample(list(question["criteria"]), 5)
            rows = [row for row in train if row[1] in intents]
            draw.shuffle(rows)
            shares.append(without_and_with_unseen_words(question_of(intents), rows[:labels], rows[labels:][:250], 0.1))
        without, with_check = np.mean(shares, axis=0)
        yield {"labels": labels, "without": f"{without:.1%}", "with": f"{with_check:.1%}"}


def ten_labels(data: Path) -> Iterator[dict]:
    """Accuracy on all of banking77's test.csv, from ten labels an intent."""
    question, train, test = banking77(data)
    for encoder in (LARGER, ENGLISH):
        for seed in range(DRAWS):
            shuffled = random.Random(seed).sample(train, len(train))
            labelled = [row for name in question["criteria"] for row in [r for r in shuffled if r[1] == name][:10]]
            given = answers(labelled, question, [text for text, _ in test], "--encoder", encoder)
            acted, wrong = outcomes(given, test)
            yield {
                "encoder": encoder,
                "draw": seed,
                "accuracy": f"{1 - wrong.mean():.1%}",
                "act": f"{acted.mean():.1%}",
            }


def speed(data: Path) -> Iterator[dict]:
    """Each encoder's CPU time for a row, alone and in a table."""
    from oneletter.policy.encoder import load_encoder

    texts = [text for text, _ in random.Random(0).sample(banking77(data)[2], 256)]
    for name in (ENGLISH, MULTILINGUAL, LARGER):
        encoder = load_encoder(name)

        def milliseconds(batch: Sequence[str], encoder=encoder) -> float:
            started = time.process_time()
            encoder.embed(batch)
            return 1000 * (time.process_time() - started) / len(batch)

        in_table = milliseconds(texts)
        alone = fmean(milliseconds([text]) for text in texts[:30])
        yield {"encoder": name, "ms in a table": round(in_table, 1), "ms alone": round(alone, 1)}


@contextlib.contextmanager
def caching(folder: Path) -> Iterator[None]:
    """Embed a text once for each encoder, over all draws and runs."""
    from oneletter.policy.encoder import SentenceEncoder

    embed = SentenceEncoder.embed
    known: dict[Path, dict] = {}

    def cached(encoder: SentenceEncoder, states: Sequence[str]) -> np.ndarray:
        path = folder / f"{encoder.pin.fingerprint}.pickle"
        if path not in known:
            known[path] = pickle.loads(path.read_bytes()) if path.exists() else {}
        vectors = known[path]
        new = list(set(states) - vectors.keys())
        vectors.update(zip(new, embed(encoder, new), strict=True))
        if len(new) > 100:
            path.write_bytes(pickle.dumps(vectors))
        return np.array([vectors[state] for state in states], dtype=np.float32).reshape(-1, encoder.width)

    with mock.patch.object(SentenceEncoder, "embed", cached):
        yield


PARTS = {part.__name__: part for part in (unfamiliar, languages, unseen_words, unseen_words_few, ten_labels, speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; default: all")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the public data sets")
    parser.add_argument("--cache", type=Path, help="a folder in which to keep embeddings; `speed` does not use it")
    given = parser.parse_args()
    for name in given.parts or PARTS:
        with caching(given.cache) if given.cache and name != "speed" else contextlib.nullcontext():
            for line in PARTS[name](given.data):
                print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
