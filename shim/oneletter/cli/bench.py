"""The commands that measure: `bench`, `suite`, `rescore`, `compare` and `replay`."""

import asyncio
import json
import math
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from oneletter.bench import page, report, retrieval, runner
from oneletter.bench.compare import compare as compare_runs
from oneletter.bench.compare import sections as comparison_sections
from oneletter.bench.results import Method
from oneletter.bench.scoring import DEFAULT_PRICE, Assumptions, EndpointKind, load_run
from oneletter.bench.summary import summarise
from oneletter.bench.tasks import open_tasks, task_paths, tasks_by_id
from oneletter.cli.flags import AsJson, Columns, Endpoint, Key, RetryFor, flag, stdout, with_hints
from oneletter.decide.factory import DEFAULT_ENDPOINT, Server, open_decider
from oneletter.decide.remote import RETRY_FOR_S
from oneletter.errors import EngineError, InvalidRequest, UsageError, printable
from oneletter.files import replacing
from oneletter.progress import Progress, stderr
from oneletter.replay import Change, Log, Replay, Report, TopAnswer
from oneletter.report.blocks import as_text
from oneletter.schemas.request import Options, validate
from oneletter.tables.table import Hints

app = typer.Typer()
_STOPPED = 3  # the harness's exit status for a run that it gave up
_SIZES = ",".join(map(str, retrieval.SIZES))
_MORE_TASKS = {"allow_extra_args": True}  # a shell turns --tasks public/*.jsonl into extra arguments
_SHOWN = 20  # how many changes, and how many refusals, `replay` lists

Tasks = Annotated[list[str] | None, flag("FILES", "The run's tasks. The harness's own results need them.", "--tasks")]


def _parse_options(text: str | None) -> dict[str, Any]:
    try:
        given = json.loads(text or "{}")
        validate(Options.model_validate, given)
    except (ValueError, RecursionError):
        raise UsageError("""--options must be a JSON object, such as '{"reread": true}'""") from None
    except InvalidRequest as error:
        raise UsageError(f"--options: {error.message}") from None
    return dict(given)


@app.command(context_settings=_MORE_TASKS)
@with_hints
def bench(
    hints: Hints,
    context: typer.Context,
    tasks: Annotated[list[str], flag("FILES", "JevBench task files or a folder of them; or a labelled table.")],
    results: Annotated[Path, flag("FILE", "The rows to write. An unfinished run is resumed.")],
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    key: Key = None,
    model: Annotated[str | None, flag("NAME", "The model to ask for.")] = None,
    options: Annotated[str | None, flag("JSON", "Sent as each request's x_options.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Requests in flight.")] = 1,
    timeout: Annotated[
        float, typer.Option(min=0.001, max=86_400, help="Seconds to wait for one answer.")
    ] = runner.TIMEOUT_S,
    limit: Annotated[int | None, typer.Option(min=1, help="Go no further than this many items, for now.")] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Ask a finished run's failures again.")] = False,
    method: Annotated[
        Method, typer.Option(help="written and reasoned are baselines: --endpoint is then vLLM itself.")
    ] = "readout",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most that a baseline may write for one item.")] = 4096,
    raw_dir: Annotated[Path | None, flag("DIR", "Keep each request and reply here, text included.")] = None,
    hardware: Annotated[str | None, flag("TEXT", "The server's hardware, for the record.")] = None,
    questions: Annotated[Path | None, flag("FILE", "What to ask about each row of a labelled table.")] = None,
    column: Columns = None,
) -> None:
    """Ask a server every item of a task set, and record one row for each."""
    if options and method != "readout":
        raise UsageError("--options goes with --method readout only")
    files = task_paths([*tasks, *context.args])
    for written in filter(None, (results, raw_dir)):
        for folder in filter(Path.is_dir, files):
            if written.resolve().is_relative_to(folder.resolve()):
                raise UsageError(f"{written} is inside {folder}, which this run reads", "write it outside that folder")
    items, empty = open_tasks(files, questions, column or [], hints)
    if empty:
        stderr.print(f"Left out {empty} empty label cells.")
    plan = runner.BenchPlan(
        tasks=items,
        files=[*files, questions] if questions else files,
        endpoint=endpoint,
        results=results,
        key=key,
        model=model,
        method=method,
        options=_parse_options(options),
        max_tokens=max_tokens,
        concurrency=concurrency,
        timeout_s=timeout,
        limit=limit,
        retry_failed=retry_failed,
        raw_dir=raw_dir,
        hardware=hardware,
    )
    manifest = asyncio.run(runner.run(plan, Progress()))
    if manifest.stopped:
        why = printable(manifest.stopped.rstrip("."), 800)
        stderr.print(f"oneletter: stopped: {why}. Once that is fixed, the same command resumes the run.")
        raise typer.Exit(_STOPPED)
    counts = f"{manifest.n_refused} refused, {manifest.n_failed} failed"
    print(f"{manifest.n_attempted} of {manifest.n_planned} items have a row in {results} ({counts}).")
    stderr.print(f"Score them with: oneletter rescore {shlex.quote(str(results))}")


@app.command()
def suite(
    out: Annotated[Path | None, flag("FILE", "The task file to write; else stdout.")] = None,
    sizes: Annotated[str, flag("LIST", "State sizes, in characters.")] = _SIZES,
    count: Annotated[int, typer.Option(min=1, max=1000, help="Look-ups of each kind at each size.")] = 2,
    seed: Annotated[int, typer.Option(help="The same seed gives the same items.")] = 0,
    abstain: Annotated[
        bool, typer.Option(help='Offer "not stated" as an option. Without it, only x_none can notice an absence.')
    ] = True,
) -> None:
    """Make retrieval tasks whose answers are known by construction, to run with no download."""
    try:
        wanted = [int(size) for size in sizes.split(",")]
    except ValueError:
        raise UsageError("--sizes must be whole numbers with commas between, such as 256,1024") from None
    lines = (f"{task.to_line()}\n" for task in retrieval.generate(wanted, count, seed, abstain=abstain))
    if out is None:
        sys.stdout.writelines(lines)
        return
    if out.exists() and not retrieval.is_generated(out):
        raise UsageError(f"{out} exists and is not a suite", "give another --out")
    with replacing(out) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(lines)
    stderr.print(f"Wrote {out}. Run it with: oneletter bench --tasks {shlex.quote(str(out))} --results run.jsonl")


def _task_files(values: list[str] | None, context: typer.Context) -> list[str]:
    if context.args and not values:
        raise UsageError(f"{context.args[0]} is one file too many; task files go after --tasks")
    return [*(values or ()), *context.args]


@app.command(context_settings=_MORE_TASKS)
@with_hints
def rescore(
    hints: Hints,
    context: typer.Context,
    results: Annotated[Path, typer.Argument(help="Rows from oneletter bench, the JevBench harness or swanOne.")],
    tasks: Tasks = None,
    as_json: AsJson = False,
    html: Annotated[Path | None, flag("FILE", "Also write a report with charts.")] = None,
    endpoint_kind: Annotated[EndpointKind, typer.Option(help="How the Speed axis adjusts latency.")] = "gpu",
    price_in_per_m: Annotated[
        float | None, typer.Option(min=0, help=f"USD per million input tokens; else {DEFAULT_PRICE} is assumed.")
    ] = None,
    price_out_per_m: Annotated[float | None, typer.Option(min=0, help="USD per million output tokens.")] = None,
    cost_axis: Annotated[float | None, typer.Option(min=0, max=100, help="Assume this Cost axis instead.")] = None,
    questions: Annotated[Path | None, flag("FILE", "As for bench, where --tasks is a labelled table.")] = None,
    column: Columns = None,
) -> None:
    """Score a recorded run, with no model."""
    if html and html.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot replace a run with a page
        raise UsageError("--html must name a file that ends in .html")
    if not all(math.isfinite(value or 0) for value in (price_in_per_m, price_out_per_m, cost_axis)):
        raise UsageError("prices and --cost-axis must be finite numbers")
    known = None
    files = task_paths(_task_files(tasks, context))
    if files or questions:
        items, _ = open_tasks(files, questions, column or [], hints)
        known = {task.id: task for task in items}
    run = load_run(results, known)
    summary = summarise(run, Assumptions(endpoint_kind, price_in_per_m, price_out_per_m, cost_axis))
    if html:
        page.write_report(html, run, summary, known)
        stderr.print(f"Wrote {html}")
    if as_json:
        print(json.dumps(summary.to_json(), indent=2))
    else:
        print(as_text(report.sections(summary)))


@app.command(context_settings=_MORE_TASKS)
def compare(
    context: typer.Context,
    a: Annotated[Path, typer.Argument(help="The run before the change.")],
    b: Annotated[Path, typer.Argument(help="The run after it.")],
    tasks: Tasks = None,
    as_json: AsJson = False,
) -> None:
    """Pair two runs by item, and say whether the gap is more than noise."""
    known = tasks_by_id(_task_files(tasks, context))
    comparison = compare_runs(load_run(a, known), load_run(b, known))
    if as_json:
        print(json.dumps(comparison.to_json(), indent=2))
    else:
        print(as_text(comparison_sections(comparison)))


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
    report = asyncio.run(_run_replay(job, Server(endpoint, key), concurrency, retry_for))
    if as_json:
        print(report.model_dump_json(indent=2))
    else:
        stdout.print("\n".join(printable(line, limit=400) for line in _report_lines(report)))
    if report.stopped_by:
        raise EngineError(f"stopped with {report.not_asked} not asked: {report.stopped_by}")
    if not report.answers:
        raise EngineError(f"the server refused every request; the first: {printable(report.refusals[0].message)}")
    if check and (report.changes or report.refusals):
        raise typer.Exit(1)


async def _run_replay(job: Replay, server: Server, concurrency: int, retry_for_s: float) -> Report:
    async with open_decider(server) as decider:
        return await job.run(decider, concurrency, retry_for_s, Progress())


def _report_lines(report: Report) -> Iterator[str]:
    yield f"Requests asked again: {report.requests}"
    for label, sources in (("Before", report.before), ("After", report.after)):
        for source in sources:
            share = f" ({source.requests} of them)" if len(sources) > 1 else ""
            yield f"{label}: {source.model}, fingerprint {source.fingerprint or 'unknown'}{share}"
    moved = report.moved
    if moved:
        yield f"Answers changed: {report.answers_changed} of {report.answers}"
        yield f"Gates changed: {report.gates_changed} of {report.answers}"
        yield (
            f"Probability moved: mean {moved.mean:.3f}, median {moved.median:.3f}, "
            f"95th percentile {moved.p95:.3f}, most {moved.most:.3f}"
        )
    if report.cut_lines:
        yield f"Lines cut short, and skipped: {', '.join(map(str, report.cut_lines))}"
    changes = list(map(_describe_change, report.changes))
    refusals = [f"{refusal.id} refused with {refusal.status}: {refusal.message}" for refusal in report.refusals]
    for listed in filter(None, (changes, refusals)):
        yield from ("", *listed[:_SHOWN])
        if len(listed) > _SHOWN:
            yield f"and {len(listed) - _SHOWN} more; --json lists all"


def _describe_change(change: Change) -> str:
    answers = f"{_describe_answer(change.before)} -> {_describe_answer(change.after)}"
    return f"{change.id} {printable(change.question, 60)}: {answers}, moved {change.moved:.3f}"


def _describe_answer(top: TopAnswer) -> str:
    text = f"{printable(top.name, 60)} at {top.probability:.2f}"
    if top.gate and top.certified:
        return f"{text} ({top.gate}, certified)"
    if top.gate:
        return f"{text} ({top.gate})"
    return text
