"""A wide read's time beside a plain one's, in paired turns, one request at a time.

python -m benchmarks.wide.speed --vllm URL [--turns 200]
"""

import argparse
import statistics
from contextlib import aclosing

import uvloop

from benchmarks.rig import fresh_state, post, print_table, timed
from oneletter.calibrate.wide_tokens import choose_wide_tokens
from oneletter.http import Http
from oneletter.schemas.reply import ModelStatus
from oneletter.schemas.request import Choice
from tests.support.servers import shim_process

QUESTION = Choice(instructions="Which team?", criteria=dict.fromkeys(["billing", "cards", "loans", "fraud"]))
STATE_TOKENS = (60, 700)
WARM_UP_TURNS = 5


async def decide(server: Http, state_tokens: int, options: dict[str, object]) -> float:
    body = {"state": fresh_state(state_tokens), "questions": {"team": QUESTION.model_dump()}, "x_options": options}
    seconds, reply = await timed(post(server, body))
    assert reply["usage"]["x_reads"] == 1
    return 1000 * seconds


async def main(url: str, count: int) -> None:
    rows = []
    async with aclosing(Http(url)) as server:
        status = ModelStatus.model_validate((await server.get("/health")).json())
        options = {"plain": {}, "wide": {"wide": choose_wide_tokens(QUESTION, status)}}
        for state_tokens in STATE_TOKENS:
            turns = []
            for turn in range(WARM_UP_TURNS + count):
                order = sorted(options, reverse=turn % 2 == 1)
                turns.append({kind: await decide(server, state_tokens, options[kind]) for kind in order})
            turns = turns[WARM_UP_TURNS:]
            medians = [f"{statistics.median(turn[kind] for turn in turns):.1f} ms" for kind in options]
            ratio = statistics.median(turn["wide"] / turn["plain"] for turn in turns)
            rows.append([state_tokens, *medians, f"{ratio:.2f}x"])
    print_table(["State, tokens", "Plain", "Wide", "Ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm", required=True, metavar="URL")
    parser.add_argument("--turns", type=int, default=200)
    given = parser.parse_args()
    with shim_process("--vllm", given.vllm) as shim:
        uvloop.run(main(shim.url, given.turns))
