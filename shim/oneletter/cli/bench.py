"""`oneletter bench` and `oneletter suite`."""

import asyncio
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from oneletter.cli.common import DEFAULT_ENDPOINT, Endpoint, Key, progress, stderr
from oneletter.evaluate import harness, runner
from oneletter.evaluate.journal import Journal
from oneletter.evaluate.rows import Method
from oneletter.evaluate.tasks import read_tasks, task_paths
from oneletter.wire.errors import InvalidRequest, UsageError
from oneletter.wire.request import Options, validate

app = typer.Typer()
_STOPPED = 3  # the harness's exit status for a run that it gave up


def _options(text: str | None) -> dict[str, Any]:
    try:
        given = json.loads(text or "{}")
        validate(Options.model_validate, given)
    except (ValueError, RecursionError):
        raise UsageError("""--options must be a JSON object, such as '{"reread": true}'""") from None
    except InvalidRequest as error:
        raise UsageError(f"--options: {error.message}") from None
    return dict(given)


@app.command()
def bench(
    tasks: Annotated[
        list[str], typer.Option(metavar="FILES", help="JevBench task files (commas between them) or their folder.")
    ],
    results: Annotated[Path, typer.Option(metavar="FILE", help="The rows to write. An unfinished run is resumed.")],
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    key: Key = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The model to ask for.")] = None,
    options: Annotated[str | None, typer.Option(metavar="JSON", help="Sent as each request's x_options.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Requests in flight.")] = 1,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds to wait for one answer.")] = harness.TIMEOUT_S,
    limit: Annotated[int | None, typer.Option(min=1, help="Go no further than this many items, for now.")] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Ask a finished run's failures again.")] = False,
    method: Annotated[
        Method, typer.Option(help="written and reasoned are baselines: --endpoint is then vLLM itself.")
    ] = "readout",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most that a baseline may write for one item.")] = 4096,
    raw_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep each request and reply here, text included.")
    ] = None,
    hardware: Annotated[str | None, typer.Option(metavar="TEXT", help="The server's hardware, for the record.")] = None,
) -> None:
    """Ask a server every item of a task set, and record one row for each."""
    if options and method != "readout":
        raise UsageError("--options goes with --method readout only")
    files = task_paths(tasks)
    plan = runner.Plan(
        tasks=read_tasks(files),
        files=files,
        endpoint=endpoint,
        results=results,
        key=key,
        model=model,
        method=method,
        options=_options(options),
        max_tokens=max_tokens,
        concurrency=concurrency,
        timeout_s=timeout,
        limit=limit,
        retry_failed=retry_failed,
        raw_dir=raw_dir,
        hardware=hardware,
    )
    with progress() as bar:
        job = bar.add_task("items", total=len(plan.tasks))

        def show(journal: Journal) -> None:
            bar.update(job, completed=len(journal.done))

        manifest = asyncio.run(runner.run(plan, show))
    if manifest.stopped:
        stderr.print(f"oneletter: stopped: {manifest.stopped}. Once that is fixed, the same command resumes the run.")
        raise typer.Exit(_STOPPED)
