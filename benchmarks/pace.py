"""Decisions at a GPU's pace: oneletter beside vLLM's own route and llm2jev, on the dry vLLM.

python -m benchmarks.pace --vllm URL [--llm2jev URL] [--turns N] WORK...

`one` is a choice on a 700-word state, one request at a time. `many` has 60-word states, and 16 requests in flight.
`four` is four choices on a 700-word state, one request at a time. Every state is new.
"""

import argparse
import random
import statistics
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import partial

import uvloop

from benchmarks.rig import NOUNS, Body, at_a_time, fresh_state, post, print_table, timed
from oneletter.http import Http
from tests.support.servers import shim_process

OWN_ROUTE = "vLLM's own route"
WORDS_A_SENTENCE = 9
WARM_UP_TURNS = 3


@dataclass(frozen=True)
class Work:
    title: str
    words: int
    questions: int
    in_flight: int = 1
    requests_a_turn: int = 1

    def body(self, model: str) -> Body:
        """States vary in length by a cache step, since what is left past the last step is computed again."""
        tokens = self.words * 10 // WORDS_A_SENTENCE
        tokens += random.randint(-tokens // 20, tokens // 20)
        criteria = {noun: f"the text is mostly about the {noun}" for noun in NOUNS[:4]}
        questions = {
            f"q{index}": {"type": "choice", "instructions": f"Part {index}: what is it about?", "criteria": criteria}
            for index in range(self.questions)
        }
        return {"model": model, "state": fresh_state(tokens), "questions": questions}


WORKS = {
    "one": Work("One question, 700 words", words=700, questions=1),
    "many": Work("One question, 60 words, 16 in flight", words=60, questions=1, in_flight=16, requests_a_turn=200),
    "four": Work("Four questions, 700 words", words=700, questions=4),
}


async def take_turns(work: Work, servers: dict[str, Http], model: str, turns: int) -> list[dict[str, float]]:
    """Return each server's seconds for a request, in each turn. The servers go in a new order every time."""
    results = []
    for _ in range(WARM_UP_TURNS + turns):
        turn = {}
        for name in random.sample(list(servers), len(servers)):
            bodies = [work.body(model) for _ in range(work.requests_a_turn)]
            seconds, _ = await timed(at_a_time(work.in_flight, partial(post, servers[name]), bodies))
            turn[name] = seconds / len(bodies)
        results.append(turn)
    return results[WARM_UP_TURNS:]


def quartiles(values: list[float], show: Callable[[float], str]) -> str:
    low, median, high = map(show, statistics.quantiles(values, n=4))
    return f"{median} ({low} to {high})"


def summary(work: Work, name: str, turns: list[dict[str, float]]) -> list[str]:
    seconds = statistics.median(turn[name] for turn in turns)
    ratios = [turn[name] / turn[OWN_ROUTE] for turn in turns]
    if work.in_flight > 1:
        rates = [1 / ratio for ratio in ratios]
        return [work.title, name, f"{1 / seconds:.0f} a second", quartiles(rates, "{:.2f}".format) + " of the rate"]
    return [work.title, name, f"{1000 * seconds:.1f} ms", quartiles(ratios, "{:.2f}".format) + " of the time"]


async def main(arguments: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        shim = stack.enter_context(shim_process("--vllm", arguments.vllm))
        without_copy = stack.enter_context(shim_process("--vllm", arguments.vllm, "--tokenizer", "none"))
        urls = {"oneletter": shim.url, "oneletter, `--tokenizer none`": without_copy.url, OWN_ROUTE: arguments.vllm}
        if arguments.llm2jev:
            urls["llm2jev"] = arguments.llm2jev
        servers = {name: await stack.enter_async_context(aclosing(Http(url))) for name, url in urls.items()}
        model = (await servers[OWN_ROUTE].get("/v1/models")).json()["data"][0]["id"]
        rows = []
        for key in arguments.work:
            work = WORKS[key]
            count = arguments.turns if work.in_flight == 1 else max(2, arguments.turns // 25)
            turns = await take_turns(work, servers, model, count)
            rows += [summary(work, name, turns) for name in servers]
    print_table(["Work", "Server", "Median", "Beside vLLM's own route (quartiles)"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="+", choices=WORKS)
    parser.add_argument("--vllm", required=True, metavar="URL")
    parser.add_argument("--llm2jev", metavar="URL", help="an llm2jev in front of the same vLLM")
    parser.add_argument("--turns", type=int, default=200)
    uvloop.run(main(parser.parse_args()))
