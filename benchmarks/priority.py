"""How long one decision takes on an idle vLLM, during a bulk job that fills the queue, and beside 1,000 questions.

python -m benchmarks.priority --vllm URL [--samples 9] [FLAGS OF oneletter serve]
"""

import argparse
import asyncio
import random
import statistics
from contextlib import aclosing

from benchmarks.rig import Body, fresh_state, nouls, post, print_table, timed
from oneletter.http import Http
from tests.support.servers import shim_process

STATE_TOKENS, QUEUE, MAX_READS = 60, 64, 32


def decision(questions: int = 1, priority: str = "normal") -> Body:
    return {"state": fresh_state(STATE_TOKENS), "questions": nouls(questions), "x_options": {"priority": priority}}


async def singles(shim: Http, pause_s: float, samples: int) -> list[float]:
    """Each arrives at a random moment of whatever else is running."""
    times = []
    for _ in range(samples):
        await asyncio.sleep(random.uniform(pause_s, 3 * pause_s))
        times.append((await timed(post(shim, decision())))[0])
    return times


async def main(vllm: str, samples: int, flags: list[str]) -> None:
    refused = 0

    async def bulk() -> None:
        nonlocal refused
        while True:
            if (await shim.post("/v1/systemone", decision(priority="bulk"))).status == 429:
                refused += 1
                await asyncio.sleep(1)

    with shim_process("--vllm", vllm, "--max-queue", str(QUEUE), *flags) as server:
        async with aclosing(Http(server.url, timeout_s=3600)) as shim:
            await post(shim, decision())
            results = {"idle": await singles(shim, 0, samples)}
            idle = statistics.median(results["idle"])
            job = [asyncio.create_task(bulk()) for _ in range(QUEUE + MAX_READS)]  # more than it can hold
            results["during a bulk job"] = await singles(shim, idle, samples)
            for task in job:
                task.cancel()
    with shim_process("--vllm", vllm, *flags) as server:
        async with aclosing(Http(server.url, timeout_s=3600)) as shim:
            await post(shim, decision())
            large = asyncio.create_task(post(shim, decision(1000)))
            results["beside 1,000 ordinary questions"] = await singles(shim, 2 + idle, max(1, samples // 3))
            still_running = large.cancel()
    print_table(
        ["One decision", "Median seconds", "Times idle: median", "Times idle: worst"],
        [
            [
                name,
                f"{statistics.median(times):.2f}",
                f"{statistics.median(times) / idle:.1f}",
                f"{max(times) / idle:.1f}",
            ]
            for name, times in results.items()
        ],
    )
    print(f"The full queue refused {refused} bulk requests. The large request outlasted the singles: {still_running}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm", required=True, metavar="URL")
    parser.add_argument("--samples", type=int, default=9, help="and a third as many beside the large request")
    arguments, rest = parser.parse_known_args()
    asyncio.run(main(arguments.vllm, arguments.samples, rest))
