"""`oneletter batch`."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Self

import typer
from rich.progress import ProgressColumn, Task
from rich.text import Text

from oneletter.batch.connect import in_process, to_server
from oneletter.batch.estimate import Estimate, estimate
from oneletter.batch.job import Job
from oneletter.batch.output import Output, Summary
from oneletter.batch.run import Pace, run
from oneletter.cli import tables
from oneletter.cli.common import AsJson, Key, QuestionsFile, progress, stderr, stdout
from oneletter.errors import UsageError
from oneletter.tables.table import Hints, listed
from oneletter.wire.questions import read_questions

app = typer.Typer()

_LOG_EVERY_S = 30
_MISFITS_SHOWN = 20


@app.command()
def batch(
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="A CSV, TSV, xlsx or JSON Lines file.")],
    questions: QuestionsFile,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The table to write: .csv, .tsv, .xlsx or .jsonl.")
    ] = None,
    column: tables.Columns = None,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="The server to ask. Without it, this process does the deciding.")
    ] = None,
    api_key: Key = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The model to ask for, or to load.")] = None,
    vllm: Annotated[str | None, typer.Option(metavar="URL", help="Without --endpoint: the vLLM to read from.")] = None,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Without --endpoint: a profile from `calibrate`.")
    ] = None,
    review: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the rows that need a person, least sure first.")
    ] = None,
    review_below: Annotated[
        float, typer.Option(metavar="P", min=0, max=1, help="An answer with no gate needs a person below this.")
    ] = Output.review_below,
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Put this before the name of each new column.")] = "",
    no_formula_guard: Annotated[
        bool, typer.Option("--no-formula-guard", help="In CSV and TSV, put no apostrophe before text such as =1+1.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Count the tokens and list the rows that will not fit; decide nothing.")
    ] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Forget an unfinished run to the same --out.")] = False,
    concurrency: Annotated[
        int, typer.Option(metavar="N", min=1, max=1024, help="The most rows in flight.")
    ] = Pace.concurrency,
    retry_for: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long an outage may last before the run stops.")
    ] = Pace.retry_for_s,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", min=0.1, help="How long to wait for one reply.")] = 600,
    encoding: tables.Encoding = None,
    delimiter: tables.Delimiter = None,
    header_row: tables.HeaderRow = None,
    sheet: tables.Sheet = None,
    no_quotes: tables.NoQuotes = False,
    as_json: AsJson = False,
) -> None:
    """Add the answers to your questions to every row of a table. If it stops, the same command resumes."""
    if endpoint is not None and (vllm or profile):
        raise UsageError("--vllm and --profile are for a run without --endpoint; a server uses its own")
    if out is None and not dry_run:
        raise UsageError("name the table to write with --out, or give --dry-run")
    hints = Hints(encoding, delimiter, header_row, sheet, no_quotes)
    job = Job.open(table, hints, column or [], read_questions(questions), model)
    output = Output(out, prefix, review, review_below, not no_formula_guard) if out else None
    if output:
        output.check(job, also_read=[questions, profile] if profile else [questions])
    connect = in_process(vllm, model, profile, timeout) if endpoint is None else to_server(endpoint, api_key, timeout)
    pace = Pace(concurrency, retry_for)
    if (job.table.header_row or 1) > 1:
        stderr.print(f"Taking row {job.table.header_row} as the header: {listed(job.table.columns)}.")

    if dry_run or not output:
        with _Bar("Counting") as bar:
            found = estimate(job, output, connect, pace, bar)
        stdout.print(json.dumps(asdict(found)) if as_json else _estimate_text(job, found))
        return
    try:
        with _Bar("Deciding") as bar:
            summary = run(job, output, connect, pace, bar, restart=restart)
    except KeyboardInterrupt:
        stderr.print("oneletter: interrupted; the same command resumes")
        raise typer.Exit(130) from None
    stdout.print(json.dumps(asdict(summary)) if as_json else _summary_text(output, summary))
    if summary.errors == summary.rows:
        raise typer.Exit(1)


def _estimate_text(job: Job, found: Estimate) -> str:
    lines = [
        f"{found.rows:,} rows, {found.distinct:,} distinct: {found.input_tokens:,} input tokens.",
        f"Rows that will not fit, or are empty: {len(found.misfits):,}.",
        *(f"{job.table.path}:{misfit.row}: {misfit.reason}" for misfit in found.misfits[:_MISFITS_SHOWN]),
    ]
    return "\n".join([*lines, "--json lists them all."] if len(found.misfits) > _MISFITS_SHOWN else lines)


def _summary_text(output: Output, summary: Summary) -> str:
    lines = [f"Wrote {output.path}: {summary.rows:,} rows, {summary.distinct:,} distinct."]
    if summary.errors:
        lines.append(f"Not decided: {summary.errors:,}. The last column says why.")
    if summary.retryable:
        lines.append(f"The server failed on {summary.retryable:,} of those; the same command asks about them again.")
    if output.review:
        lines.append(f"Wrote {output.review}: {summary.for_review:,} for a person to look at.")
    return "\n".join(lines)


class _Rate(ProgressColumn):
    def render(self, task: Task) -> Text:
        speed = task.finished_speed or task.speed
        return Text(f"{speed:,.{0 if speed >= 100 else 2}f} rows/s" if speed else "")


class _Bar:
    """Progress with a rate and an estimate: a bar on a terminal, and a line now and then in a log."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._progress = progress()
        self._progress.columns = (*self._progress.columns, _Rate())
        self._logged = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress.tasks:
            self._progress.stop()

    def start(self, done: int, total: int) -> None:
        self._task = self._progress.add_task(self._description, completed=done, total=total)
        self._progress.start()

    def advance(self) -> None:
        self._progress.advance(self._task)
        if time.monotonic() - self._logged > _LOG_EVERY_S:
            self._logged = time.monotonic()
            if not stderr.is_terminal:
                stderr.print(self._progress.get_renderable())

    def say(self, message: str) -> None:
        stderr.print(message)
