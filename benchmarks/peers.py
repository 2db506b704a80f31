"""oneletter beside vLLM's own /v1/systemone and llm2jev: one vLLM, taking turns, on states that it has not seen.

python -m benchmarks.peers --vllm URL [--llm2jev URL]

The vLLM must have no other traffic, since computed tokens are read from its /metrics.
"""

import argparse
import asyncio
import random
import statistics
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial

from benchmarks.rig import NOUNS, VERBS, Body, at_a_time, computed_tokens, fresh_state, nouls, post, print_table, timed
from oneletter.http import Http
from tests.support.servers import shim_process

OURS, BARE = "oneletter", "bare request"
ROWS_AT_A_TIME = 8
LENGTH_CHANGES = [0, -60, 60, -30, 30]  # in tokens, from turn to turn


@dataclass
class Tally:
    seconds: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    right: list[bool] = field(default_factory=list)


@dataclass
class Contest:
    vllm: Http
    model: str
    servers: dict[str, Http]
    state_tokens: int
    row_count: int

    def body(self, state: str, questions: Body) -> Body:
        return {"model": self.model, "state": state, "questions": questions}

    async def measure(self, tally: Tally, work: Awaitable[object]) -> None:
        before = await computed_tokens(self.vllm)
        tally.seconds.append((await timed(work))[0])
        await asyncio.sleep(0.2)  # vLLM counts a step just after it replies
        tally.tokens.append(await computed_tokens(self.vllm) - before)

    async def one_state(self, name: str, turn: int, tally: Tally, questions: int) -> None:
        body = self.body(fresh_state(self.state_tokens + LENGTH_CHANGES[turn % len(LENGTH_CHANGES)]), nouls(questions))
        if name != BARE:
            return await self.measure(tally, post(self.servers[name], body))
        prompt = (await post(self.servers[OURS], body, "/inspect"))["questions"]["q0"]["prompt"]
        bare = {"model": self.model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "add_special_tokens": False}
        return await self.measure(tally, post(self.vllm, bare, "/v1/completions"))

    async def rows(self, name: str, turn: int, tally: Tally) -> None:
        """The question is new each turn, so whoever caches it pays for it once."""
        criteria = {
            f"{noun}_desk": f"the message reports a problem with the {noun}, or asks about it" for noun in NOUNS
        }
        asks = f"Batch {random.randrange(10**6)}: which desk should take this message?"
        question = {"desk": {"type": "choice", "instructions": asks, "criteria": criteria}}

        async def row(noun: str) -> None:
            body = self.body(f"{random.randrange(10**4)}: hello, my {noun} was {random.choice(VERBS)} today.", question)
            options = {"x_options": {"layout": "options-first"}} if name == OURS else {}
            reply = await post(self.servers[name], body | options)
            tally.right.append(reply["answers"]["desk"]["choice"] == f"{noun}_desk")

        await self.measure(tally, at_a_time(ROWS_AT_A_TIME, row, random.Random(turn).choices(NOUNS, k=self.row_count)))


async def run(title: str, names: list[str], turns: int, work: Callable[[str, int, Tally], Awaitable[None]]) -> None:
    tallies = {name: Tally() for name in names}
    for turn in range(turns):
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            await work(name, turn, tallies[name])
            print(f"{title}, turn {turn + 1}, {name}: {tallies[name].seconds[-1]:.2f} s", file=sys.stderr)
    ours, rows = tallies[OURS], []
    for name, tally in tallies.items():
        # Turn by turn, since the states' lengths and the machine's speed both vary between turns.
        ratios = [a / b for a, b in zip(ours.seconds, tally.seconds, strict=True)]
        versus = [f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"]
        versus.append(f"{sum(ours.tokens) / sum(tally.tokens):.3f}")
        figures = [f"{statistics.median(tally.seconds):.2f}", f"{statistics.fmean(tally.tokens):,.0f}"]
        right = [f"{sum(tally.right)} of {len(tally.right)}"] if tally.right else []
        rows.append([name, *figures, *(["", ""] if name == OURS else versus), *right])
    header = [title, "Seconds", "Tokens computed", "Our time / theirs", "Our tokens / theirs"]
    print_table(header + ["Right"] * bool(ours.right), rows)


async def main(arguments: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        shim = stack.enter_context(shim_process("--vllm", arguments.vllm, "--timeout", "3600"))
        urls = {OURS: shim.url, "vLLM's own route": arguments.vllm, "llm2jev": arguments.llm2jev}
        servers = {
            name: await stack.enter_async_context(aclosing(Http(url, timeout_s=3600)))
            for name, url in urls.items()
            if url
        }
        vllm = servers["vLLM's own route"]
        model = (await vllm.get("/v1/models")).json()["data"][0]["id"]
        contest = Contest(vllm, model, servers, arguments.state_tokens, arguments.rows)
        warm_up = contest.body(fresh_state(200), nouls(2))
        await post(servers[OURS], warm_up)
        for name in list(servers)[1:]:
            status = (await servers[name].post("/v1/systemone", warm_up)).status
            if status != 200:
                print(f"{name} answered {status}, and is left out\n")
                del servers[name]
        names = list(servers)
        print(f"{contest.model}\n")
        await run("One question", [*names, BARE], arguments.turns, partial(contest.one_state, questions=1))
        if arguments.one_question:
            return
        await run("16 nouls", names, arguments.turns, partial(contest.one_state, questions=16))
        await run(f"{arguments.rows} rows, ours options-first", names, arguments.row_turns, contest.rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm", required=True, metavar="URL")
    parser.add_argument("--llm2jev", metavar="URL", help="an llm2jev in front of the same vLLM")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--one-question", action="store_true", help="leave out the other two kinds of work")
    parser.add_argument("--state-tokens", type=int, default=750)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--row-turns", type=int, default=2)
    asyncio.run(main(parser.parse_args()))
