"""Large and many requests against a fresh shim each: its peak memory, and how long a small decision takes meanwhile.

python -m benchmarks.stress [--other OTHER/.venv/bin/oneletter] [CASE ...]
"""

import argparse
import asyncio
import base64
import gzip
import io
import json
import random
import re
import statistics
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path

import uvloop
from PIL import Image

from benchmarks.rig import Body, at_a_time, fresh_state, instant_engine, nouls, post, print_table, timed
from oneletter.http import Http
from oneletter.server.body import MAX_BODY_BYTES
from tests.support.servers import free_port, shim_process


@dataclass(frozen=True)
class Load:
    body: Body
    count: int = 1
    at_once: int = 1
    path: str = "/v1/systemone"
    headers: dict[str, str] = field(default_factory=dict)


def asking(state: object, questions: int = 1, **more: object) -> Body:
    return {"state": state, "questions": nouls(questions), **more}


def twelve_zipped(state: object) -> Load:
    return Load(asking(state), 12, 12, headers={"Content-Encoding": "gzip"})


def evaluating(evidence: str, count: int) -> Load:
    body = {"evidence": evidence, "answer": 'It says "the parcel was lost" 12 times.', "rubrics": []}
    return Load(body, count, count, "/v1/evaluate")


def reread(path: str) -> Load:
    choices = ({"type": "choice", "criteria": {str(n): fresh_state(100) for n in range(26)}} for _ in range(100))
    return Load({"state": "Hello.", "questions": dict(enumerate(choices)), "x_options": {"reread": 16}}, path=path)


def image() -> Load:
    file = io.BytesIO()
    Image.frombytes("RGB", (2000, 2000), random.randbytes(12_000_000)).save(file, "PNG", compress_level=0)
    return Load(asking("Look.", 20, images=[f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"]))


WORDS = (MAX_BODY_BYTES - 1000) // 5
CASES: dict[str, Callable[[], Load]] = {
    "idle": lambda: Load(asking("Hello.")),
    "refused": lambda: Load(asking("word " * 1_000_000), 40),
    "gzip": lambda: twelve_zipped("word " * WORDS),
    "gzip-emoji": lambda: twelve_zipped("🙂" + "word " * WORDS),
    "gzip-values": lambda: twelve_zipped([{"a": []}] * 480_000),
    "unknown-keys": lambda: Load(asking("Hello.", x_options=dict.fromkeys(map(str, range(500_000))))),
    "unknown-fields": lambda: Load(dict.fromkeys(map(str, range(500_000))), path="/v1/score"),
    "inspect-reread": lambda: reread("/inspect"),
    "decide-reread": lambda: reread("/v1/systemone"),
    "image": image,
    "marks": lambda: evaluating("a" + "\u0301" * 40_000 + "\u0316" * 40_000, 1),
    "evaluates": lambda: evaluating(fresh_state(170_000)[:999_000], 10),
    "inspections": lambda: Load(asking(fresh_state(5000), 50), 200, 200, "/inspect"),
}


async def measure(load: Load, engine_url: str, launch: Body) -> list[object]:
    data = json.dumps(load.body).encode()
    data = gzip.compress(data, 1) if load.headers else data
    with shim_process("--vllm", engine_url, **launch) as server:
        async with aclosing(Http(server.url, spare_bytes=64 << 20)) as shim:

            async def send(_: object) -> int:
                return (await shim.post(load.path, data, headers=load.headers)).status

            await post(shim, asking("Hello."))
            sending, waits = asyncio.create_task(at_a_time(load.at_once, send, range(load.count))), []
            while not sending.done():
                waits.append((await timed(shim.post("/v1/systemone", asking(fresh_state(100)))))[0])
                await asyncio.sleep(0.05)
        peak_kb = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0]
    statuses = ", ".join(f"{count} x {status}" for status, count in sorted(Counter(sending.result()).items()))
    return [statuses, round(int(peak_kb) * 1.024 / 1000), f"{statistics.median(waits):.3f}", f"{max(waits):.2f}"]


async def main(cases: list[str], other: str | None) -> None:
    launch = {"command": (other, "serve"), "env": {"PYTHONPATH": ""}} if other else {}
    port = free_port()
    with instant_engine(port):
        rows = [[name, *await measure(CASES[name](), f"http://127.0.0.1:{port}", launch)] for name in cases]
    print_table(["Case", "Statuses", "Peak MB", "A small decision, median s", "Slowest s"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--other", help="measure this oneletter instead")
    arguments = parser.parse_args()
    uvloop.run(main(arguments.cases or list(CASES), arguments.other))
