"""The embedded engine in eight bits, beside another checkout's in another format, in alternating turns.

python -m benchmarks.formats OTHER/.venv/bin/oneletter [--dtype float32] [--model NAME] [--turns N]

Memory is the peak resident size since the process began, on Linux.
"""

import argparse
import asyncio
import re
import statistics
from contextlib import AsyncExitStack, aclosing
from pathlib import Path

import psutil

from benchmarks.rig import fresh_state, nouls, post, print_table, timed
from oneletter.http import Http
from oneletter.settings import DEFAULT_MODEL
from tests.support.servers import shim_process

STATES = {"A short question": 20, "A 700-token state": 700}


async def turn(shim: Http, process: psutil.Process, state: str) -> tuple[float, float]:
    before = sum(process.cpu_times()[:2])
    seconds, _ = await timed(post(shim, {"state": state, "questions": nouls(1)}))
    return seconds, sum(process.cpu_times()[:2]) - before


def peak_gb(process: psutil.Process) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024 / 1e9


async def main(other: str, dtype: str, model: str, turns: int) -> None:
    rows, shims = [], []
    async with AsyncExitStack() as stack:
        for kind, launch in (("int8", {}), (dtype, {"command": (other, "serve"), "env": {"PYTHONPATH": ""}})):
            server = stack.enter_context(shim_process("--model", model, "--dtype", kind, "--device", "cpu", **launch))
            client = await stack.enter_async_context(aclosing(Http(server.url, timeout_s=1800)))
            shims.append((client, psutil.Process(server.process.pid)))
            await turn(*shims[-1], "A warm-up.")
        for name, tokens in STATES.items():
            states = [fresh_state(tokens) for _ in range(turns * (3 if tokens < 100 else 1))]
            times = [[await turn(*shim, state) for shim in shims] for state in states]
            for index, what in enumerate(("seconds", "CPU seconds")):
                ours, theirs = ([pair[side][index] for pair in times] for side in (0, 1))
                ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
                rows.append(
                    [f"{name}, {what}", *(f"{statistics.median(x):.2f}" for x in (ours, theirs)), f"{ratio:.2f}x"]
                )
        ours_gb, theirs_gb = (peak_gb(process) for _, process in shims)
        rows.append(["Peak memory, GB", f"{ours_gb:.2f}", f"{theirs_gb:.2f}", f"{ours_gb / theirs_gb:.2f}x"])
    print_table(["", "int8", f"The other, in {dtype}", "Ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    asyncio.run(main(given.other, given.dtype, given.model, given.turns))
