"""This checkout's shim beside another's, in alternating turns on an engine that answers at once.

python -m benchmarks.beside OTHER/.venv/bin/oneletter
"""

import statistics
import sys
from contextlib import AsyncExitStack, aclosing

import psutil
import uvloop

from benchmarks.overhead import decision
from benchmarks.rig import at_a_time, instant_engine, post, print_table, timed
from oneletter.http import Http
from tests.support.servers import free_port, shim_process

DECISIONS, TURNS, IN_FLIGHT = 1000, 5, (16, 256)


async def turn(shim: Http, process: psutil.Process, in_flight: int) -> tuple[float, float]:
    await at_a_time(in_flight, lambda _: post(shim, decision()), range(in_flight))  # opens the connections
    bodies, before = [decision() for _ in range(DECISIONS)], sum(process.cpu_times()[:2])
    seconds, _ = await timed(at_a_time(in_flight, lambda body: post(shim, body), bodies))
    return DECISIONS / seconds, DECISIONS / (sum(process.cpu_times()[:2]) - before)


async def main(other: str) -> None:
    port, rows = free_port(), []
    async with AsyncExitStack() as stack:
        stack.enter_context(instant_engine(port))
        shims = []
        for launch in ({}, {"command": (other, "serve"), "env": {"PYTHONPATH": ""}}):
            server = stack.enter_context(shim_process("--vllm", f"http://127.0.0.1:{port}", **launch))
            client = await stack.enter_async_context(aclosing(Http(server.url)))
            shims.append((client, psutil.Process(server.process.pid)))
        for in_flight in IN_FLIGHT:
            turns = [[await turn(*shim, in_flight) for shim in shims] for _ in range(TURNS)]
            for index, what in enumerate(("Decisions a second", "For each second of the shim's CPU")):
                ours, theirs = ([pair[side][index] for pair in turns] for side in (0, 1))
                ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
                rows.append([what, in_flight, *(round(statistics.median(x)) for x in (ours, theirs)), f"{ratio:.2f}x"])
    print_table(["", "In flight", "This checkout", "The other", "Ratio"], rows)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
