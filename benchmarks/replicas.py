"""Two vLLMs behind nginx, with the shipped configuration: where states are computed, and what a dead replica costs.

python -m benchmarks.replicas URL URL --kill PID

PID is the second vLLM's process. It and its children are killed in the middle of the second run.
"""

import argparse
import asyncio
from collections import Counter
from contextlib import aclosing

import psutil

from benchmarks.rig import at_a_time, computed_tokens, fresh_state, nouls, post, print_table
from oneletter.http import Http
from tests.support.router import router
from tests.support.servers import shim_process

STATE_TOKENS, QUESTIONS = 300, 4


async def placement(shim: Http, replicas: list[Http], states: int) -> None:
    for _ in range(8):  # until each worker has probed, and each replica holds the system turn
        await post(shim, {"state": fresh_state(10), "questions": nouls(1)})
    rows = []
    for _ in range(states):
        before = [await computed_tokens(replica) for replica in replicas]
        usage = (await post(shim, {"state": fresh_state(STATE_TOKENS), "questions": nouls(QUESTIONS)}))["usage"]
        await asyncio.sleep(0.2)
        spent = [await computed_tokens(replica) - was for replica, was in zip(replicas, before, strict=True)]
        rows.append([usage["input_tokens"], usage["x_computed_tokens"] + usage["x_cached_tokens"], *spent])
    print_table(["With the state once", "With it for each read", "Computed on the first", "On the second"], rows)


async def failover(shim: Http, victim: psutil.Process, requests: int) -> None:
    async def ask(number: int) -> int:
        if number == requests // 2:
            for process in [*victim.children(recursive=True), victim]:
                process.kill()
        return (await shim.post("/v1/systemone", {"state": fresh_state(30), "questions": nouls(2)})).status

    print(f"Statuses with a replica killed midway: {dict(Counter(await at_a_time(6, ask, range(requests))))}")


async def main(urls: list[str], victim: psutil.Process, states: int, requests: int) -> None:
    with router(urls) as url, shim_process("--vllm", url, "--workers", "2") as server:
        async with aclosing(Http(server.url)) as shim, aclosing(Http(urls[0])) as one, aclosing(Http(urls[1])) as other:
            await placement(shim, [one, other], states)
            await failover(shim, victim, requests)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("urls", nargs=2, metavar="URL")
    parser.add_argument("--kill", type=int, required=True, metavar="PID")
    parser.add_argument("--states", type=int, default=6)
    parser.add_argument("--requests", type=int, default=24, help="in the run with the kill")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.urls, psutil.Process(arguments.kill), arguments.states, arguments.requests))
