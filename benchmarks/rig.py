"""What the speed benchmarks share: texts that no engine has seen, a client, and an engine that answers at once."""

import asyncio
import contextlib
import random
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from prometheus_client.parser import text_string_to_metric_families

from oneletter.http import Http
from tests.support.servers import eventually, listens

T = TypeVar("T")
Body = dict[str, Any]

NOUNS = """parcel invoice refund account password courier warehouse order payment card address coupon warranty battery
screen printer contract meeting ticket manager customer supplier receipt discount schedule report""".split()  # noqa: SIM905
VERBS = ["delayed", "changed", "cancelled", "approved", "mentioned", "replaced", "checked", "lost"]
TOKENS_A_SENTENCE = 10


def fresh_state(tokens: int) -> str:
    """Unseeded on purpose: a second run must not find its states in the engine's cache."""
    sentences = (
        f"The {random.choice(NOUNS)} was {random.choice(VERBS)} after the {random.choice(NOUNS)} last week."
        for _ in range(tokens // TOKENS_A_SENTENCE)
    )
    return f"{random.randrange(10**6)}. {' '.join(sentences)}"


def nouls(count: int) -> Body:
    asks = (f"Was the {NOUNS[i % len(NOUNS)]} {VERBS[i % len(VERBS)]} on day {i}?" for i in range(count))
    return {f"q{index}": {"type": "noul", "instructions": text} for index, text in enumerate(asks)}


async def post(server: Http, body: Body, path: str = "/v1/systemone") -> Any:
    response = await server.post(path, body)
    if response.status != 200:
        sys.exit(f"{server.url}{path} answered {response.status}: {response.body[:300]!r}")
    return response.json()


async def timed(work: Awaitable[T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = await work
    return time.perf_counter() - started, result


async def at_a_time(count: int, work: Callable[[Any], Awaitable[T]], items: Iterable[Any]) -> list[T]:
    """The results, in the order in which they came."""
    queue, results = iter(items), []

    async def worker() -> None:
        for item in queue:
            results.append(await work(item))

    await asyncio.gather(*(worker() for _ in range(count)))
    return results


async def computed_tokens(vllm: Http) -> int:
    """The prompt tokens that vLLM has had to compute so far."""
    totals = {"vllm:prefix_cache_queries_total": 0.0, "vllm:prefix_cache_hits_total": 0.0}
    for family in text_string_to_metric_families((await vllm.get("/metrics")).body.decode()):
        for sample in family.samples:
            if sample.name in totals:
                totals[sample.name] += sample.value
    queried, found = totals.values()
    return round(queried - found)


@contextlib.contextmanager
def instant_engine(port: int) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([sys.executable, "-m", "benchmarks.instant", str(port)]) as process:
        try:
            eventually(lambda: listens(port))
            yield process
        finally:
            process.kill()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
