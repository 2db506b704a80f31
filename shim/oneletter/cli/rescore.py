"""`oneletter rescore` and `oneletter compare`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from oneletter.bench import compare as pairing
from oneletter.bench import report
from oneletter.bench.board import DEFAULT_PRICE, Assumptions, EndpointKind
from oneletter.bench.items import load_run
from oneletter.bench.summary import summarise
from oneletter.bench.tasks import open_tasks, task_paths, tasks_by_id
from oneletter.cli.flags import AsJson, Columns, flag, with_hints
from oneletter.errors import UsageError
from oneletter.progress import stderr
from oneletter.report.blocks import as_text
from oneletter.tables.table import Hints

app = typer.Typer()
_MORE_TASKS = {"allow_extra_args": True}  # what a shell makes of --tasks public/*.jsonl

Tasks = Annotated[list[str] | None, flag("FILES", "The run's tasks. The harness's own results need them.", "--tasks")]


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
    if (files := task_paths(_task_files(tasks, context))) or questions:
        items, _ = open_tasks(files, questions, column or [], hints)
        known = {task.id: task for task in items}
    run = load_run(results, known)
    summary = summarise(run, Assumptions(endpoint_kind, price_in_per_m, price_out_per_m, cost_axis))
    if html:
        from oneletter.bench.mistakes import write_report  # loads matplotlib

        write_report(html, run, summary, known)
        stderr.print(f"Wrote {html}")
    print(json.dumps(summary.to_json(), indent=2) if as_json else as_text(report.sections(summary)))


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
    comparison = pairing.compare(load_run(a, known), load_run(b, known))
    print(json.dumps(comparison.to_json(), indent=2) if as_json else as_text(pairing.sections(comparison)))
