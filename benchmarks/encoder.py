"""The default encoder through the real commands, beside a bare float32 onnxruntime loop on the same model.

    python -m benchmarks.encoder --data DATA [PART ...] [--rows 16000] [--turns 6]

batch     `batch --profile --no-model` on distinct banking rows, with 77 options. Its time includes its start.
decision  One such decision over HTTP. The bare encoder is also timed on one thread, which is all that ours takes.
wait      A short request behind four long states, and a burst of 200 long ones.
accuracy  Eight bits against float32 on banking77's test.csv, in several draws of labels. It is not run by default.
"""

import argparse
import asyncio
import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import aclosing
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.rig import Body, post, print_table, timed
from oneletter import runtime
from oneletter.http import Http
from oneletter.policy.encoder import DEFAULT_ENCODER, MAX_CHARACTERS
from rescore.samples import SETS
from tests.support.servers import shim_process

Rows = list[dict[str, str]]

LABELS, DRAWS = 1500, 3
BARE_BATCH = 32
DECISIONS = 500
LONG_STATES, WAITS, BURST = 4, 5, 200
BARE = "Bare float32 onnxruntime"
BARE_ON_ONE_THREAD = "The same on one thread"


class BareEncoder:
    """What a user would write: the float32 graph on every core, in padded batches of texts sorted by length."""

    def __init__(self, folder: Path, threads: int | None = None) -> None:
        runtime.switch_off_telemetry()
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or runtime.usable_cpus()
        # Threads that spin after a run would take the cores from the server, whose turn is next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(str(folder / "model.onnx"), options)
        described = json.loads((folder / "tokenizer.json").read_bytes())
        self._tokenizer = Tokenizer.from_str(json.dumps(described | {"padding": None}))

    def embed(self, texts: list[str]) -> np.ndarray:
        tokens = [encoding.ids for encoding in self._tokenizer.encode_batch(texts)]
        order = sorted(range(len(texts)), key=lambda row: len(tokens[row]))
        sums = []
        for start in range(0, len(order), BARE_BATCH):
            batch = [tokens[row] for row in order[start : start + BARE_BATCH]]
            ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch])
            mask = (ids != 0).astype(np.int64)
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            (hidden,) = self._session.run(None, feed)
            sums.append(np.einsum("btw,bt->bw", hidden, mask.astype(np.float32)))
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class Bench:
    """banking77, and a scratch folder in which to run the commands."""

    def __init__(self, data: Path, folder: Path) -> None:
        self.folder = folder
        self.train, self.test = (read_rows(data / f"banking77/{name}.csv") for name in ("train", "test"))
        random.Random(0).shuffle(self.test)  # it is sorted by intent, which would look like drift
        _, item = next(SETS["banking77"](data))
        self.questions = {"intent": item.question}
        (folder / "questions.json").write_text(json.dumps(self.questions), encoding="utf-8")
        self.float32 = folder / "float32"
        self.float32.mkdir()
        for file in ("tokenizer.json", "onnx/model.onnx"):
            (self.float32 / Path(file).name).symlink_to(hf_hub_download(DEFAULT_ENCODER, file))

    def profile(self, *, float32: bool = False, draw: int = 0) -> Path:
        """Calibrate on one draw of train.csv, unless that has been done."""
        out = self.folder / f"profile-{draw}-{float32}.json"
        if not out.exists():
            rows = random.Random(draw).sample(self.train, LABELS)
            labelled = [{"text": row["text"], "intent": row["category"]} for row in rows]
            encoder = self.float32 if float32 else DEFAULT_ENCODER
            self._run(
                "calibrate", labelled, "--steps", "encoder", "--max-error", "10%", "--encoder", encoder, "--out", out
            )
        return out

    def answer(self, profile: Path, rows: Rows) -> tuple[float, Rows]:
        """Return the seconds that a fresh run of `batch` takes, and its table."""
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "answered.csv")
            seconds = self._run("batch", rows, "--profile", profile, "--no-model", "--out", out)
            return seconds, read_rows(out)

    def request(self, text: str) -> Body:
        return {"state": text, "questions": self.questions}

    def _run(self, name: str, rows: Rows, *arguments: object) -> float:
        with (self.folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        command = [sys.executable, "-m", "oneletter", name, self.folder / "rows.csv", "--column", "text", *arguments]
        command += ["--questions", self.folder / "questions.json"]
        started = time.perf_counter()
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{name} failed: {done.stderr}")
        return time.perf_counter() - started


def read_rows(path: Path) -> Rows:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def distinct_rows(bench: Bench, count: int) -> Rows:
    """banking77 has 13,083 messages, so some come again after a greeting. Only those of test.csv keep their label."""
    texts = [row["text"] for row in bench.train]
    random.Random(0).shuffle(texts)
    labels = {row["text"].strip(): row["category"] for row in bench.test}
    for text in [*texts, *(f"Hello. {text}" for text in texts)]:
        labels.setdefault(text.strip(), "")
    if count > len(labels):
        sys.exit(f"there are only {len(labels):,} distinct rows")
    rows = [{"text": text, "category": label} for text, label in labels.items()][:count]
    return random.Random(0).sample(rows, count)


def is_right(answered: Rows) -> np.ndarray:
    return np.array([row["intent"] == row["category"] for row in answered if row["category"]])


def batch(bench: Bench, count: int, turns: int) -> None:
    rows, bare = distinct_rows(bench, count), BareEncoder(bench.float32)
    profiles = {"`batch`": bench.profile(), "`batch`, with a float32 profile": bench.profile(float32=True)}
    seconds, accuracy = {name: [] for name in (BARE, *profiles)}, {BARE: "-"}
    for _ in range(turns):
        started = time.perf_counter()
        bare.embed([row["text"] for row in rows])
        seconds[BARE].append(time.perf_counter() - started)
        for name, profile in profiles.items():
            taken, answered = bench.answer(profile, rows)
            seconds[name].append(taken)
            accuracy[name] = f"{is_right(answered).mean():.1%}"
    table = []
    for name, times in seconds.items():
        ratios = np.divide(seconds[BARE], times)
        against = f"{sum(seconds[BARE]) / sum(times):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
        table.append([name, f"{turns * count / sum(times):,.0f}", against, accuracy[name]])
    header = [f"{count:,} distinct rows", "Rows a second", "Against the bare loop (range of the turns)"]
    print_table([*header, "Right, on the rows of test.csv"], table)


async def decision(bench: Bench, count: int) -> None:
    """Each text goes to each bare encoder and then to each server, so that all meet the same load."""
    encoders = {BARE: BareEncoder(bench.float32), BARE_ON_ONE_THREAD: BareEncoder(bench.float32, threads=1)}
    with (
        shim_process("--profile", bench.profile(), "--no-model") as default,
        shim_process("--profile", bench.profile(float32=True), "--no-model") as float32,
    ):
        async with aclosing(Http(default.url)) as first, aclosing(Http(float32.url)) as second:
            servers = {"Over HTTP": first, "Over HTTP, with a float32 profile": second}
            seconds = {name: [] for name in (*encoders, *servers)}
            for row in bench.test[:count]:
                for name, encoder in encoders.items():
                    started = time.perf_counter()
                    encoder.embed([row["text"]])
                    seconds[name].append(time.perf_counter() - started)
                for name, server in servers.items():
                    taken, _ = await timed(post(server, bench.request(row["text"])))
                    seconds[name].append(taken)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    table = []
    for name, median in medians.items():
        ratios = [f"{median / medians[bare]:.2f}x" for bare in encoders]
        table.append([name, f"{1000 * median:.1f} ms", *ratios])
    print_table(["One decision", "Median", "Against the bare encoder", "Against it on one thread"], table)


async def wait(bench: Bench, count: int) -> None:
    def long_request() -> Body:
        return bench.request(" ".join(row["text"] for row in random.sample(bench.train, 1000))[:MAX_CHARACTERS])

    alone, behind, long = [], [], []
    with shim_process("--profile", bench.profile(), "--no-model") as process:
        async with aclosing(Http(process.url)) as server:
            await post(server, bench.request("The first request opens a connection."))
            for row in bench.test[:count]:
                short = bench.request(row["text"])
                alone.append((await timed(post(server, short)))[0])
                others = asyncio.gather(*(timed(post(server, long_request())) for _ in range(LONG_STATES)))
                await asyncio.sleep(random.uniform(0.1, 0.5))
                behind.append((await timed(post(server, short)))[0])
                long += [seconds for seconds, _ in await others]
            burst = await asyncio.gather(*(server.post("/v1/systemone", long_request()) for _ in range(BURST)))
    seconds = {
        "A short state, alone": alone,
        f"A short state, behind {LONG_STATES} of {MAX_CHARACTERS:,} characters": behind,
        "One of those long states": long,
    }
    print_table(
        ["Request", "Median", "Longest"],
        [
            [name, f"{1000 * statistics.median(times):,.0f} ms", f"{1000 * max(times):,.0f} ms"]
            for name, times in seconds.items()
        ],
    )
    print_table(
        [f"Status, of {BURST} long states at once", "Requests"],
        sorted(Counter(reply.status for reply in burst).items()),
    )


def accuracy(bench: Bench) -> None:
    table = []
    for draw in range(DRAWS):
        for name, float32 in (("Eight-bit", False), ("float32", True)):
            _, answered = bench.answer(bench.profile(float32=float32, draw=draw), bench.test)
            right = is_right(answered)
            acted = np.array([row["intent_gate"] == "act" for row in answered])
            table.append([draw + 1, name, *(f"{share.mean():.1%}" for share in (right, acted, ~right[acted]))])
    print_table(["Draw", "Graph", "Accuracy", "Automated", "Wrong there"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=["batch", "decision", "wait"])
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the public data sets")
    parser.add_argument("--rows", type=int, default=16_000)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--decisions", type=int, default=DECISIONS)
    parser.add_argument("--waits", type=int, default=WAITS)
    given = parser.parse_args()
    os.environ.pop("OMP_NUM_THREADS", None)  # the commands get every core, as the bare loop does
    parts = {
        "batch": lambda bench: batch(bench, given.rows, given.turns),
        "decision": lambda bench: asyncio.run(decision(bench, given.decisions)),
        "wait": lambda bench: asyncio.run(wait(bench, given.waits)),
        "accuracy": accuracy,
    }
    if not set(given.parts) <= parts.keys():
        parser.error(f"the parts are {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(given.data, Path(folder))
        for name in given.parts:
            parts[name](bench)


if __name__ == "__main__":
    main()
