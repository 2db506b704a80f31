"""A long run on loopback with callers who hang up, callers who dawdle, and an engine that is killed and restarted.

python -m benchmarks.soak [--requests 100000]

It fails if a reply is not its caller's own, if a status is unexpected, or if memory or sockets have grown.
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
from collections import Counter

import psutil
import uvloop

from benchmarks.rig import Body, at_a_time, instant_engine, print_table
from oneletter.http import Http
from tests.support.servers import free_port, shim_process

IN_FLIGHT, ROUNDS = 32, 10
ODD_SHARE = 0.02  # each of hang-ups and slow senders
OPTIONS = {"type": "choice", "criteria": dict.fromkeys(map(str, range(10)))}
MEMORY_SLACK = 1.1


def ticket(number: int) -> Body:
    return {"state": f"Ticket {number}", "questions": {str(number): OPTIONS}}


def judge(number: int, status: int, body: bytes) -> str:
    """The engine's pick follows from the state, so a read that went astray shows, as does a reply."""
    if status != 200:
        return str(status)
    picks = {name: answer["choice"] for name, answer in json.loads(body)["answers"].items()}
    return "answered" if picks == {str(number): str(number % 10)} else "WRONG CALLER"


async def by_hand(port: int, number: int, *, hang_up: bool) -> str:
    body = json.dumps(ticket(number)).encode()
    data = (
        b"POST /v1/systemone HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body) + body
    )
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        if hang_up:  # partway through the request, or while it is being decided
            writer.write(data[: random.choice([random.randrange(len(data)), len(data)])])
            await asyncio.sleep(random.uniform(0, 0.02))
            return "hung up"
        for start in range(0, len(data), 40):
            writer.write(data[start : start + 40])
            await asyncio.sleep(0.03)
        head, _, reply = (await reader.read()).partition(b"\r\n\r\n")
        return judge(number, int(head.split()[1]), reply)


async def call(shim: Http, number: int) -> str:
    if (lot := random.random()) < 2 * ODD_SHARE:
        return await by_hand(int(shim.url.rpartition(":")[2]), number, hang_up=lot < ODD_SHARE)
    response = await shim.post("/v1/systemone", ticket(number))
    if response.status == 502:
        await asyncio.sleep(0.5)  # as the SDKs do
    return judge(number, response.status, response.body)


async def soak(requests: int) -> None:
    port, size = free_port(), requests // ROUNDS
    outcomes: Counter[str] = Counter()
    rows = []
    with contextlib.ExitStack() as engines, shim_process("--vllm", f"http://127.0.0.1:{port}") as server:
        process, engine = psutil.Process(server.process.pid), engines.enter_context(instant_engine(port))

        async def step(number: int) -> str:
            nonlocal engine
            if number % size == size // 2:
                engine.kill()
                await asyncio.sleep(0.2)
                engine = await asyncio.to_thread(engines.enter_context, instant_engine(port))
            return await call(shim, number)

        async with contextlib.aclosing(Http(server.url)) as shim:
            for start in range(0, size * ROUNDS, size):
                outcomes.update(await at_a_time(IN_FLIGHT, step, range(start, start + size)))
                rows.append([start + size, round(process.memory_info().rss / 1e6, 1), len(process.net_connections())])
    print_table(["Requests", "Resident MB", "Open sockets"], rows)
    print(dict(outcomes))
    if set(outcomes) - {"answered", "hung up", "502"} or not outcomes["answered"]:
        sys.exit("failed: an unexpected outcome")
    if rows[-1][1] > rows[1][1] * MEMORY_SLACK or rows[-1][2] > 3 * IN_FLIGHT + 1:
        sys.exit("failed: memory or sockets have grown")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=100_000)
    uvloop.run(soak(parser.parse_args().requests))
