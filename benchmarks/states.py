"""What a table costs on Flash-Next: rows of one state and several questions, by the number of rows open at once.

python -m benchmarks.states --vllm URL [--llm2jev URL] [--rows N] [--at-once N ...]

The vLLM must have no other traffic, since tokens and forward passes are read from its /metrics.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.rig import NOUNS, Body, at_a_time, computed_tokens, fresh_state, post, print_table, timed
from oneletter.http import Http
from tests.support.servers import shim_process


@dataclass
class Workload:
    model: str
    rows: int
    state_tokens: int
    question_count: int

    @property
    def questions(self) -> Body:
        """Of about 100 tokens each."""
        criteria = {noun: f"the text is mostly about the {noun}" for noun in NOUNS[:7]}
        asks = (f"Part {index}: which of these does the text speak of most?" for index in range(self.question_count))
        return {f"q{i}": {"type": "choice", "instructions": text, "criteria": criteria} for i, text in enumerate(asks)}

    def bodies(self) -> list[Body]:
        """Their lengths vary by a cache step, since what is left over past the last step is paid for each time."""
        states = (fresh_state(self.state_tokens - 30 + row % 7 * 10) for row in range(self.rows))
        return [{"model": self.model, "state": state, "questions": self.questions} for state in states]

    async def send(self, url: str, at_once: int) -> None:
        async with aclosing(Http(url, timeout_s=3600)) as server:
            await at_a_time(at_once, partial(post, server), self.bodies())

    async def batch(self, target: list[str], at_once: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            rows = (json.dumps({"text": body["state"]}) + "\n" for body in self.bodies())
            Path(folder, "rows.jsonl").write_text("".join(rows))
            Path(folder, "questions.json").write_text(json.dumps(self.questions))
            command = [sys.executable, "-m", "oneletter", "batch", f"{folder}/rows.jsonl", "--column", "text", *target]
            command += ["--questions", f"{folder}/questions.json", "--out", f"{folder}/out.jsonl"]
            command += ["--concurrency", str(at_once)]
            done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)


async def forward_passes(vllm: Http) -> int:
    if (report := await vllm.get("/dry")).status == 200:  # a vLLM with a stand-in worker counts them exactly
        return int(report.json()["forward_passes"])
    families = text_string_to_metric_families((await vllm.get("/metrics")).body.decode())
    samples = (sample for family in families for sample in family.samples)
    return round(sum(sample.value for sample in samples if sample.name == "vllm:iteration_tokens_total_count"))


async def cost(vllm: Http, work: Awaitable[None], rows: int) -> list[str]:
    tokens, passes = await computed_tokens(vllm), await forward_passes(vllm)
    seconds, _ = await timed(work)
    await asyncio.sleep(0.2)  # vLLM counts a step just after it replies
    tokens, passes = await computed_tokens(vllm) - tokens, await forward_passes(vllm) - passes
    return [f"{tokens / rows:,.0f}", f"{passes / rows:.2f}", f"{seconds:.1f}"]


async def main(arguments: argparse.Namespace) -> None:
    with shim_process("--vllm", arguments.vllm) as shim:
        async with aclosing(Http(arguments.vllm, timeout_s=60)) as vllm, aclosing(Http(shim.url, timeout_s=60)) as ours:
            model = (await vllm.get("/v1/models")).json()["data"][0]["id"]
            table = Workload(model, arguments.rows, arguments.state_tokens, arguments.questions)
            sample = table.bodies()[:7]
            floor = sum([(await post(ours, body, "/inspect"))["input_tokens"] for body in sample]) / len(sample)
            print(f"{model}: the state once plus the questions is {floor:,.0f} tokens a row, in our wording\n")
            await post(ours, sample[0])
            ways: dict[str, Callable[[int], Awaitable[None]]] = {
                "batch --endpoint": partial(table.batch, ["--endpoint", shim.url]),
                "batch --vllm": partial(table.batch, ["--vllm", arguments.vllm]),
                "ordinary requests": partial(table.send, shim.url),
            }
            if (await vllm.post("/v1/systemone", sample[1])).status == 200:
                ways["vLLM's own route"] = partial(table.send, arguments.vllm)
            if arguments.llm2jev:
                ways["llm2jev"] = partial(table.send, arguments.llm2jev)
            results = []
            for name, way in ways.items():
                for at_once in arguments.at_once if arguments.only in name else ():
                    results.append([name, at_once, *await cost(vllm, way(at_once), table.rows)])
                    print(*results[-1], file=sys.stderr)
    print_table(["", "Rows at once", "Tokens a row", "Forward passes a row", "Seconds"], results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm", required=True, metavar="URL")
    parser.add_argument("--llm2jev", metavar="URL", help="an llm2jev in front of the same vLLM")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--at-once", type=int, nargs="+", default=[8, 64, 256])
    parser.add_argument("--state-tokens", type=int, default=700)
    parser.add_argument("--questions", type=int, default=4)
    parser.add_argument("--only", default="", metavar="TEXT", help="only the ways whose name holds this")
    asyncio.run(main(parser.parse_args()))
