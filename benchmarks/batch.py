"""The memory and pace of `oneletter batch`, against a stub server that does no work.

    python -m benchmarks.batch [--rows 500000] [--paced-rows 10000] [--slot-seconds 0.1]

Two runs of the real command, on distinct tickets with five questions each. In the first the stub answers at once, so
the time and memory are the command's own. In the second it is an engine with a fixed number of slots, each of which
takes a fixed time for a row, and the figure is how full the command keeps them.
"""

import argparse
import asyncio
import csv
import json
import random
import resource
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import uvloop
from aiohttp import web

from benchmarks.rig import print_table
from oneletter.prompts.answers import build_answer
from oneletter.schemas.reply import Extras, Limits, ModelStatus, Reply
from oneletter.schemas.request import parse_request

SLOTS = 32
QUESTIONS = {
    "team": {"type": "choice", "criteria": dict.fromkeys(["billing", "shipping", "technical", "other"])},
    "language": {"type": "choice", "criteria": dict.fromkeys(["English", "German", "French"])},
    "urgent": {"type": "noul", "instructions": "Is it urgent?"},
    "refund": {"type": "noul", "instructions": "Do they ask for a refund?"},
    "mood": {"type": "score", "criteria": ["calm", "annoyed", "furious"]},
}
WORDS = ["parcel", "late", "invoice,", "charged", "twice", "please", "help", '"urgent"', "café", "login", "fails\n"]


def write_tickets(path: Path, rows: int) -> None:
    chance = random.Random(0)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "opened", "text"])
        for number in range(rows):
            writer.writerow([f"{number:09}", "2026-03-01", f"Order {number}: {' '.join(chance.choices(WORDS, k=40))}"])


def fixed_reply() -> bytes:
    answers = {
        name: build_answer(question, [1 / len(question.outcomes)] * len(question.outcomes), Extras())
        for name, question in parse_request({"state": "", "questions": QUESTIONS}).questions.items()
    }
    return Reply(model="stub", answers=answers, x_fingerprint="stub").to_json()


@dataclass
class Stub:
    slot_s: float
    requests: int = 0
    busy_s: float = 0
    first: float = 0
    last: float = 0
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(SLOTS))
    reply: bytes = field(default_factory=fixed_reply)

    async def decide(self, http: web.Request) -> web.Response:
        await http.read()
        self.requests += 1
        self.first = self.first or time.monotonic()
        if self.slot_s:
            async with self.slots:
                began = time.monotonic()
                await asyncio.sleep(self.slot_s)
                self.busy_s += time.monotonic() - began
        self.last = time.monotonic()
        return web.Response(body=self.reply)

    async def health(self, _: web.Request) -> web.Response:
        limits = Limits(questions=5, options=4, levels=3)
        card = ModelStatus(model="stub", fingerprint="stub", limits=limits, engine="stub", read="exact")
        return web.Response(body=card.to_json())


async def run_batch(stub: Stub, rows: int) -> list[str]:
    """Run the command, and check that every row came back answered and in order. Return the size and the seconds."""
    app = web.Application()
    app.add_routes([web.post("/v1/systemone", stub.decide), web.get("/health", stub.health)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tickets(folder / "in.csv", rows)
        (folder / "questions.json").write_text(json.dumps(QUESTIONS))
        command = ["batch", "in.csv", "--column", "text", "--questions", "questions.json", "--out", "out.csv"]
        command += ["--review", "review.csv", "--endpoint", f"http://127.0.0.1:{runner.addresses[0][1]}"]
        began = time.monotonic()
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "oneletter", *command, cwd=folder, stdout=sys.stderr
        )
        if await process.wait():
            sys.exit("the command failed")
        seconds = time.monotonic() - began
        with (folder / "out.csv").open(encoding="utf-8", newline="") as file:
            good = sum(row["id"] == f"{n:09}" and not row["error"] for n, row in enumerate(csv.DictReader(file)))
        if not good == stub.requests == rows:
            sys.exit(f"{rows} rows made {stub.requests} requests and {good} good rows")
        input_mb = (folder / "in.csv").stat().st_size / 1e6
    await runner.cleanup()
    return [f"{rows:,} ({input_mb:.0f} MB)", f"{seconds:.0f}"]


async def measure(rows: int, paced_rows: int, slot_s: float) -> None:
    at_once = await run_batch(Stub(0), rows)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)  # so far, that one process
    peak_mb = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    cost = f"{peak_mb:.0f} MB at peak; {1000 * (used.ru_utime + used.ru_stime) / rows:.2f} ms of CPU a row"

    stub = Stub(slot_s)
    paced = await run_batch(stub, paced_rows)
    busy = stub.busy_s / (SLOTS * (stub.last - stub.first))
    print_table(
        ["The stub", "Rows", "Seconds", "Result"],
        [["Answers at once", *at_once, cost], [f"Has {SLOTS} slots of {slot_s} s", *paced, f"Slots {busy:.0%} busy"]],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--paced-rows", type=int, default=10_000)
    parser.add_argument("--slot-seconds", type=float, default=0.1)
    arguments = parser.parse_args()
    uvloop.run(measure(arguments.rows, arguments.paced_rows, arguments.slot_seconds))
