"""`oneletter replay`."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from oneletter.cli.flags import AsJson, Endpoint, Key, RetryFor, flag, stdout
from oneletter.decide.connect import DEFAULT_ENDPOINT, Server, open_decider
from oneletter.decide.retrying import RETRY_FOR_S
from oneletter.errors import EngineError, UsageError, printable
from oneletter.progress import Progress
from oneletter.replay import Change, Differences, Log, Replay, TopAnswer

app = typer.Typer()

_SHOWN = 20


@app.command()
def replay(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="A decision log, from `serve --record`.")],
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    model: Annotated[str | None, flag("NAME", "Ask this model, not the recorded one.")] = None,
    ids: Annotated[list[str] | None, flag("ID", "Only this request; repeatable.", "--id")] = None,
    tolerance: Annotated[float, flag("P", "List an answer whose probabilities moved by more than this.")] = 0.05,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if anything is listed or refused.")] = False,
    concurrency: Annotated[int, flag("N", "Requests in flight.", min=1, max=1024)] = 4,
    retry_for: RetryFor = RETRY_FOR_S,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Ask a decision log's requests again, and show what changed: answers, gates and probabilities."""
    if not 0 <= tolerance <= 1:
        raise UsageError("--tolerance is a probability, from 0 to 1")
    job = Replay(Log(log, ids or ()), model, tolerance)
    report = asyncio.run(_run(job, Server(endpoint, key), concurrency, retry_for))
    if as_json:
        print(report.model_dump_json(indent=2))
    else:
        stdout.print("\n".join(printable(line, limit=400) for line in _lines(report)))
    if report.stopped_by:
        raise EngineError(f"stopped with {report.not_asked} not asked: {report.stopped_by}")
    if not report.answers:
        raise EngineError(f"the server refused every request; the first: {printable(report.refusals[0].message)}")
    if check and (report.changes or report.refusals):
        raise typer.Exit(1)


async def _run(job: Replay, server: Server, concurrency: int, retry_for_s: float) -> Differences:
    async with open_decider(server) as decider:
        return await job.run(decider, concurrency, retry_for_s, Progress())


def _lines(report: Differences) -> Iterator[str]:
    yield f"Requests asked again: {report.requests}"
    for label, sources in (("Before", report.before), ("After", report.after)):
        for source in sources:
            share = f" ({source.requests} of them)" if len(sources) > 1 else ""
            yield f"{label}: {source.model}, fingerprint {source.fingerprint or 'unknown'}{share}"
    if moved := report.moved:
        yield f"Answers changed: {report.answers_changed} of {report.answers}"
        yield f"Gates changed: {report.gates_changed} of {report.answers}"
        yield (
            f"Probability moved: mean {moved.mean:.3f}, median {moved.median:.3f}, "
            f"95th percentile {moved.p95:.3f}, most {moved.most:.3f}"
        )
    if report.cut_lines:
        yield f"Lines cut short, and skipped: {', '.join(map(str, report.cut_lines))}"
    changes = list(map(_change, report.changes))
    refusals = [f"{each.id} refused with {each.status}: {each.message}" for each in report.refusals]
    for listed in filter(None, (changes, refusals)):
        yield from ("", *listed[:_SHOWN])
        if len(listed) > _SHOWN:
            yield f"and {len(listed) - _SHOWN} more; --json lists all"


def _change(change: Change) -> str:
    verdicts = f"{_verdict(change.before)} -> {_verdict(change.after)}"
    return f"{change.id} {printable(change.question, 60)}: {verdicts}, moved {change.moved:.3f}"


def _verdict(verdict: TopAnswer) -> str:
    gate = f" ({verdict.gate}{', certified' if verdict.certified else ''})" if verdict.gate else ""
    return f"{printable(verdict.answer, 60)} at {verdict.probability:.2f}{gate}"
