"""The shim alone, against an engine that answers at once: added time, decisions a second, memory, and growth.

python -m benchmarks.overhead [--turns 7] [--decisions 1500]
"""

import argparse
import json
import statistics
import time
import tracemalloc
from contextlib import aclosing

import psutil
import uvloop

from benchmarks.rig import Body, at_a_time, fresh_state, instant_engine, nouls, post, print_table, timed
from oneletter.decide.factory import open_decider
from oneletter.decide.protocol import Decider
from oneletter.http import Http
from oneletter.schemas.request import parse_request
from oneletter.server.body import parse_json
from oneletter.server.run import tune_collector
from oneletter.settings import Settings
from tests.support.servers import free_port, shim_process

STATE_TOKENS = 100


def decision() -> Body:
    return {"state": fresh_state(STATE_TOKENS), "questions": nouls(1)}


async def added_time(shim: Http, engine: Http, decisions: int) -> None:
    prompt = (await post(shim, decision(), "/inspect"))["questions"]["q0"]["prompt"]
    tokens = (await post(engine, {"prompt": prompt}, "/tokenize"))["tokens"]
    bare = {"prompt": tokens, "max_tokens": 1, "logprobs": 0, "logprob_token_ids": [300, 301]}
    pairs = [
        ((await timed(post(shim, decision())))[0], (await timed(post(engine, bare, "/v1/completions")))[0])
        for _ in range(decisions)
    ]
    through, direct = (statistics.median(times) * 1000 for times in zip(*pairs, strict=True))
    print(
        f"Median {through:.2f} ms through the shim, {direct:.2f} ms for a bare read: {through - direct:.2f} ms added\n"
    )


async def throughput(shim: Http, process: psutil.Process, turns: int, decisions: int) -> None:
    runs: dict[int, list[tuple[float, float]]] = {16: [], 256: []}
    for _ in range(turns):
        for in_flight, results in runs.items():
            await at_a_time(in_flight, lambda _: post(shim, decision()), range(in_flight))  # opens the connections
            bodies, before = [decision() for _ in range(decisions)], sum(process.cpu_times()[:2])
            seconds, _ = await timed(at_a_time(in_flight, lambda body: post(shim, body), bodies))
            results.append((decisions / seconds, decisions / (sum(process.cpu_times()[:2]) - before)))
    print_table(
        ["In flight", "Decisions a second", "For each second of the shim's CPU"],
        [
            [n, *(round(statistics.median(rates)) for rates in zip(*results, strict=True))]
            for n, results in runs.items()
        ],
    )
    print(f"Resident memory: {process.memory_info().rss / 1e6:.0f} MB\n")


async def cost(decider: Decider, body: Body) -> tuple[float, float]:
    """CPU milliseconds and peak kilobytes, from a request's bytes to its reply's."""

    async def once() -> float:
        data, started = json.dumps(body).encode(), time.process_time()
        (await decider.decide(parse_request(parse_json(data)))).to_json()
        return time.process_time() - started

    seconds = statistics.median([await once() for _ in range(7)])
    tracemalloc.start()
    await once()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds * 1000, peak / 1000


async def growth(engine_url: str) -> None:
    def options(count: int) -> Body:
        return {"q": {"type": "choice", "criteria": {str(index): fresh_state(10) for index in range(count)}}}

    cases = {
        "State, 5,000 to 50,000 tokens": [{"state": fresh_state(n), "questions": nouls(1)} for n in (5000, 50000)],
        "Questions, 100 to 1,000": [decision() | {"questions": nouls(n)} for n in (100, 1000)],
        "Options, 25 to 250": [decision() | {"questions": options(n)} for n in (25, 250)],
    }
    rows = []
    async with open_decider(Settings(vllm=engine_url)) as decider:
        tune_collector()  # as the server does
        for name, bodies in cases.items():
            (small_ms, small_kb), (large_ms, large_kb) = [await cost(decider, body) for body in bodies]
            times = f"{small_ms:.1f} to {large_ms:.1f} ms, {large_ms / small_ms:.1f}x"
            rows.append([name, times, f"{small_kb:,.0f} to {large_kb:,.0f} kB, {large_kb / small_kb:.1f}x"])
    print_table(["Ten times the input", "CPU time", "Peak memory"], rows)


async def main(turns: int, decisions: int) -> None:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with instant_engine(port), shim_process("--vllm", url) as server:
        async with aclosing(Http(server.url)) as shim, aclosing(Http(url)) as engine:
            await added_time(shim, engine, decisions)
            await throughput(shim, psutil.Process(server.process.pid), turns, decisions)
        await growth(url)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--decisions", type=int, default=1500, help="in each turn")
    given = parser.parse_args()
    uvloop.run(main(given.turns, given.decisions))
