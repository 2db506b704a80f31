"""One call to an engine that answers at once, by each way of making it: the caller's CPU time.

python -m benchmarks.transports
"""

import statistics
import time
from contextlib import AsyncExitStack, aclosing

import aiohttp
import httpx
import uvloop

from benchmarks.rig import at_a_time, instant_engine, print_table
from oneletter.http import Http, new_transport
from tests.support.servers import free_port

CALLS, TURNS, IN_FLIGHT = 300, 3, (16, 256)
BODY = b'{"prompt": "The parcel arrived smashed."}'


async def main() -> None:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    async with AsyncExitStack() as stack:
        stack.enter_context(instant_engine(port))
        enter, unlimited = stack.enter_async_context, httpx.Limits(max_connections=None)
        pooled = await enter(httpx.AsyncClient(base_url=url, trust_env=False, limits=unlimited, timeout=60))
        client = await enter(httpx.AsyncClient(base_url=url, trust_env=False, transport=new_transport(), timeout=60))
        ours = await enter(aclosing(Http(url)))
        session = await enter(aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)))

        async def bare(_: int) -> None:
            async with session.post("/tokenize", data=BODY) as reply:
                await reply.read()

        ways = {
            "httpx's client and its own pool": lambda _: pooled.post("/tokenize", content=BODY),
            "httpx's client over aiohttp": lambda _: client.post("/tokenize", content=BODY),
            "httpx's transport over aiohttp (ours)": lambda _: ours.post("/tokenize", BODY),
            "aiohttp alone": bare,
        }
        spent: dict[tuple[str, int], list[float]] = {(name, count): [] for name in ways for count in IN_FLIGHT}
        for _ in range(TURNS):
            for (name, count), times in spent.items():
                await at_a_time(count, ways[name], range(count))  # opens the connections
                started = time.process_time()
                await at_a_time(count, ways[name], range(CALLS))
                times.append((time.process_time() - started) / CALLS * 1000)
    rows = [[name, *(f"{statistics.median(spent[name, count]):.2f}" for count in IN_FLIGHT)] for name in ways]
    print_table(["CPU ms a call", *(f"{count} in flight" for count in IN_FLIGHT)], rows)


if __name__ == "__main__":
    uvloop.run(main())
