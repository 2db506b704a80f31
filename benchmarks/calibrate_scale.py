"""How `oneletter calibrate` grows with the table: 20 questions on 3,000 rows and on 30,000, without the embedding.

    python -m benchmarks.calibrate_scale --data DATA [--rows 3000 30000] [--questions 20] [--blank 0.01]

The rows are banking77's requests, mixed with tweets from the hate speech set. The labels follow from those sets' own.
The real command runs with `--steps encoder`, in a process of its own, with one BLAS thread. It loads the real encoder,
but finds the rows' vectors in a cache, which the first run fills. Whatever it still embeds is timed and taken off.
One choice has an option that no row has, so it is fitted apart from the others. With --blank, every question is.
"""

import argparse
import csv
import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.rig import Body, print_table
from oneletter.policy.encoder import DEFAULT_ENCODER, Encoder, Vectors, load_encoder, plain_text
from oneletter.schemas.request import Text

OTHER = "other"
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
EMBEDDING_SECONDS = "embedding-seconds"


@dataclass(frozen=True)
class Message:
    text: str
    intent: str = OTHER
    hateful: float = 0
    """The share of its raters who said so."""
    offensive: float = 0


Labelling = tuple[Body, Callable[[Message], str]]
"""A question, and the function that labels a message for it."""


def read_messages(data: Path) -> list[Message]:
    messages = []
    for name in ("train.csv", "test.csv"):
        with (data / "banking77" / name).open(encoding="utf-8", newline="") as file:
            messages += [Message(row["text"], row["category"].lower().strip("?")) for row in csv.DictReader(file)]
    with (data / "hate/labeled_data.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            raters = int(row["count"])
            offensive = 1 - int(row["neither"]) / raters
            messages.append(Message(row["tweet"], OTHER, int(row["hate_speech"]) / raters, offensive))
    random.Random(0).shuffle(messages)
    return messages


def choice(instructions: str, words: Sequence[str]) -> Labelling:
    """The label is the first of the words that the message's intent has."""
    question = {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys([*words, OTHER])}
    return question, lambda message: next((word for word in words if word in message.intent), OTHER)


def noul(instructions: str, is_yes: Callable[[Message], bool]) -> Labelling:
    return {"type": "noul", "instructions": instructions}, lambda message: "yes" if is_yes(message) else "no"


def about(word: str) -> Labelling:
    return noul(f"Is it about this: {word}?", lambda message: word in message.intent)


def score(instructions: str, levels: Sequence[str], share: Callable[[Message], float]) -> Labelling:
    question = {"type": "score", "instructions": instructions, "criteria": list(levels)}
    return question, lambda message: str(round(min(share(message), 1) * (len(levels) - 1)))


def labellings(messages: Sequence[Message]) -> dict[str, Labelling]:
    """Five choices of 3 to 78 options, three scores, and twelve nouls, of which some are seldom yes."""
    intents = sorted({message.intent for message in messages} - {OTHER}, key=lambda intent: (-len(intent), intent))
    products = ["top_up", "transfer", "cash", "exchange", "virtual", "card_payment", "card", "verify", "refund"]
    problems = ["pending", "declined", "failed", "not_recognised", "not_working", "charge", "wrong", "lost", "reverted"]
    return {
        "intent": choice("What do they want?", intents),
        "card": about("card"),
        "offence": score("How offensive is it?", ["not", "slightly", "rather", "very"], lambda it: it.offensive),
        "refund": about("refund"),
        "product": choice("Which product is it about?", products),
        "hateful": noul("Is it hateful?", lambda it: it.hateful > 0.5),
        "banking": noul("Is it about banking?", lambda it: it.intent != OTHER),
        "queue": choice("Which queue takes it?", [*problems, *products, "pin", "limit", "balance", "support"]),
        "abusive": noul("Is it abusive?", lambda it: it.offensive > 0.5),
        "hate": score("How hateful is it?", ["not", "somewhat", "very"], lambda it: it.hateful),
        "team": choice("Which team takes it?", ["card", "transfer", "top_up", "cash"]),
        "status": choice("What became of the payment?", ["pending", "declined"]),
        "length": score("How long is it?", ["bare", "brief", "plain", "full", "long"], lambda it: len(it.text) / 160),
        **{word: about(word) for word in ("transfer", "top_up", "cash", "charge", "pending", "exchange", "verify")},
    }


def write_inputs(folder: Path, messages: Sequence[Message], asked: dict[str, Labelling], blank: float) -> None:
    (folder / "questions.json").write_text(json.dumps({name: question for name, (question, _) in asked.items()}))
    chance = random.Random(0)
    with (folder / "labelled.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", *asked])
        for message in messages:
            labels = ["" if chance.random() < blank else label(message) for _, label in asked.values()]
            writer.writerow([message.text, *labels])


class CachedEncoder:
    """The real encoder, behind a file of its vectors. `seconds` is the CPU time that the real one has taken."""

    def __init__(self, encoder: Encoder, folder: Path) -> None:
        self.seconds = 0.0
        self._encoder = encoder
        folder.mkdir(parents=True, exist_ok=True)
        self._db = sqlite3.connect(folder / f"vectors-{encoder.pin.fingerprint}.sqlite", check_same_thread=False)
        self._db.execute("CREATE TABLE IF NOT EXISTS vectors (text TEXT PRIMARY KEY, vector BLOB)")

    def __getattr__(self, name: str) -> object:
        return getattr(self._encoder, name)

    def embed(self, states: Sequence[Text]) -> Vectors:
        texts = [plain_text(state) for state in states]
        new = [text for text in dict.fromkeys(texts) if self._find(text) is None]
        started = time.process_time()
        vectors = self._encoder.embed(new)
        self.seconds += time.process_time() - started
        with self._db:
            self._db.executemany(
                "INSERT INTO vectors VALUES (?, ?)", zip(new, map(np.ndarray.tobytes, vectors), strict=True)
            )
        found = [np.frombuffer(self._find(text)[0], dtype=np.float32) for text in texts]
        return np.array(found, dtype=np.float32).reshape(-1, self._encoder.width)

    def _find(self, text: str) -> tuple[bytes] | None:
        return self._db.execute("SELECT vector FROM vectors WHERE text = ?", (text,)).fetchone()


def fill_cache(messages: Sequence[Message], cache: Path) -> None:
    encoder = CachedEncoder(load_encoder(DEFAULT_ENCODER), cache)
    encoder.embed([message.text for message in messages])


def run_command(cache: Path) -> None:
    """In the child process: the command, as a user would type it."""
    from oneletter.calibrate import workflow
    from oneletter.cli import main

    encoder = CachedEncoder(load_encoder(DEFAULT_ENCODER), cache)
    workflow.choose_encoder = lambda *_: encoder
    arguments = ["calibrate", "labelled.csv", "--column", "text", "--questions", "questions.json"]
    arguments += ["--steps", "encoder", "--encoder", DEFAULT_ENCODER, "--max-error", "5%", "--random-sample"]
    try:
        main([*arguments, "--out", "profile.json", "--json"])
    finally:
        Path(EMBEDDING_SECONDS).write_text(str(encoder.seconds))


@dataclass(frozen=True)
class Run:
    rows: int
    cpu_s: float
    peak_mb: float
    longest_silence_s: float
    profile_mb: float
    questions: list[Body]

    def cells(self, first: "Run") -> list[object]:
        automated = np.mean([question["automated"] for question in self.questions])
        accuracy = np.mean([question["accuracy_after"] for question in self.questions])
        return [
            f"{self.rows:,}",
            f"{self.cpu_s:.0f} s",
            f"{self.cpu_s / first.cpu_s:.1f}x",
            f"{self.peak_mb:,.0f} MB",
            f"{self.longest_silence_s:.0f} s",
            f"{self.profile_mb:.1f} MB",
            f"{sum(question['certified'] for question in self.questions)} of {len(self.questions)}",
            f"{automated:.1%}",
            f"{accuracy:.1%}",
        ]


def measure(folder: Path, rows: int, cache: Path) -> Run:
    """Its stderr is a pipe, as in a log. The lines are passed on."""
    command = [sys.executable, "-m", "benchmarks.calibrate_scale", "--child", str(folder), "--cache", str(cache)]
    spoke_at = [time.monotonic()]
    with (folder / "result.json").open("w") as result:
        child = subprocess.Popen(command, env=os.environ | ONE_THREAD, stdout=result, stderr=subprocess.PIPE, text=True)
    with child.stderr:
        for line in child.stderr:
            spoke_at.append(time.monotonic())
            print(line, end="", file=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    spoke_at.append(time.monotonic())
    if child.returncode:
        sys.exit("the command failed")
    return Run(
        rows,
        cpu_s=usage.ru_utime + usage.ru_stime - float((folder / EMBEDDING_SECONDS).read_text()),
        peak_mb=usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6,
        longest_silence_s=max(later - earlier for earlier, later in pairwise(spoke_at)),
        profile_mb=(folder / "profile.json").stat().st_size / 1e6,
        questions=list(json.loads((folder / "result.json").read_text())["questions"].values()),
    )


def compare(data: Path, sizes: Sequence[int], questions: int, blank: float, cache: Path) -> None:
    messages = read_messages(data)
    asked = dict(list(labellings(messages).items())[:questions])
    with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts from its parent's, so this one stays small
        pool.submit(fill_cache, messages[: max(sizes)], cache).result()

    runs = []
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(Path(folder), messages[:rows], asked, blank)
            runs.append(measure(Path(folder), len(messages[:rows]), cache))
    header = ["Rows", "CPU", "Ratio", "Peak memory", "Longest silence", "Profile", "Certified", "Automated", "Accuracy"]
    print_table(header, [run.cells(runs[0]) for run in runs])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the folder that holds the public data sets")
    parser.add_argument("--rows", type=int, nargs="+", default=[3000, 30_000])
    parser.add_argument("--questions", type=int, default=20)
    parser.add_argument("--blank", type=float, default=0, help="the share of label cells to leave empty")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/oneletter-benchmarks")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        os.chdir(given.child)
        run_command(given.cache)
    elif given.data:
        compare(given.data, given.rows, given.questions, given.blank, given.cache.resolve())
    else:
        parser.error("give --data")
