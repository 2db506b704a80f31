"""`oneletter calibrate` and `oneletter temperatures`."""

import asyncio
import json
import math
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from oneletter.calibrate.examples import read_samples
from oneletter.calibrate.job import Calibration, check_outputs
from oneletter.calibrate.procedure import Goal
from oneletter.calibrate.reading import DEFAULT_STEPS, Allowance
from oneletter.calibrate.report import figures, summary, write_report
from oneletter.calibrate.temperatures import (
    fit_temperatures,
    read_run,
    temperatures_section,
    with_temperatures,
)
from oneletter.cli import tables
from oneletter.cli.common import DEFAULT_ENDPOINT, AsJson, Endpoint, Key, QuestionsFile, progress, stderr, stdout
from oneletter.decide.gates.profile import LADDER, load_profile, save_profile
from oneletter.decide.remote import Remote
from oneletter.errors import UsageError
from oneletter.report.blocks import as_text
from oneletter.tables.table import Hints
from oneletter.wire.questions import read_questions
from oneletter.wire.reply import Step
from oneletter.wire.request import MAX_ORDERS

app = typer.Typer()

Out = Annotated[Path, typer.Option("--out", metavar="PROFILE", help="The profile to write.")]


def _share(flag: str, text: str, most: float) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = 0
    if not 1e-6 <= share <= most:
        raise UsageError(f"{flag} must be a share above 0 and up to {most:g}, such as 0.2 or 20%")
    return share


def _finite(option: typer.CallbackParam, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise UsageError(f"{option.opts[0]} must be a number")
    return value


def _steps(text: str) -> Sequence[Step]:
    names = {name.strip().lower() for name in text.split(",")} - {"person"}
    if not names or names - set(LADDER):
        raise UsageError(f"--steps takes some of {', '.join(LADDER)}, with commas between them")
    return [step for step in LADDER if step in names]


async def _read(job: Calibration, server: Remote) -> None:
    async with aclosing(server):
        with progress() as bar:
            task = bar.add_task("Reading", visible=False)
            online = await job.read(server, lambda done, of: bar.update(task, completed=done, total=of, visible=True))
    if not online:
        stderr.print(f"The server is not answering; {job.reads} holds every read that is needed.")


@app.command()
def calibrate(
    labelled: Annotated[
        Path, typer.Argument(help="A table of rows drawn at random, with a column of labels under each question's id.")
    ],
    questions_file: QuestionsFile,
    max_error: Annotated[
        str, typer.Option(metavar="E", help="The share of automated answers that may be wrong: 0.05 or 5%.")
    ],
    out: Out,
    column: tables.Columns = None,
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    key: Key = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model, where the server routes to several.")
    ] = None,
    review: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="More labelled rows, for the correction only. Repeatable.")
    ] = None,
    steps: Annotated[
        str, typer.Option(metavar="LIST", help="What a policy may use; add reason to allow it.")
    ] = ",".join(DEFAULT_STEPS),
    person_cost: Annotated[
        float,
        typer.Option(
            metavar="READS", callback=_finite, min=0, help="The plain reads that it is worth to spare a person one row."
        ),
    ] = Goal.person_cost,
    budget: Annotated[
        float | None,
        typer.Option(metavar="READS", callback=_finite, min=0, help="The most tokens a row, in plain reads."),
    ] = None,
    holdout: Annotated[str, typer.Option(metavar="SHARE", help="The share of rows kept for the certificate.")] = str(
        Goal.holdout
    ),
    orders: Annotated[
        int, typer.Option(metavar="N", min=2, max=MAX_ORDERS, help="The most orders in a reread.")
    ] = Allowance.orders,
    reason_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, max=32768, help="The budget for reasoning.")
    ] = Allowance.reason_tokens,
    reason_deadline: Annotated[
        float,
        typer.Option(metavar="SECONDS", callback=_finite, min=0.001, max=3600, help="The deadline for reasoning."),
    ] = Allowance.reason_deadline_s,
    reads: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where reads are kept. Default: TABLE.reads.jsonl beside the profile."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The HTML report. Default: beside the profile.")
    ] = None,
    concurrency: Annotated[
        int, typer.Option(metavar="N", min=1, max=1024, help="Requests in flight.")
    ] = Calibration.concurrency,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", callback=_finite, min=1, help="How long to wait for one reply.")
    ] = 600,
    encoding: tables.Encoding = None,
    delimiter: tables.Delimiter = None,
    header_row: tables.HeaderRow = None,
    sheet: tables.Sheet = None,
    no_quotes: tables.NoQuotes = False,
    as_json: AsJson = False,
) -> None:
    """Learn a correction and a policy from labelled rows, and certify the error.

    The same command resumes. Once the rows are read, another --max-error needs no model.
    """
    goal = Goal(_share("--max-error", max_error, 0.5), _share("--holdout", holdout, 0.9), person_cost, budget)
    effort = Allowance(_steps(steps), orders, reason_tokens, reason_deadline)
    if report and report.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot replace a run with a page
        raise UsageError("--report must name a file that ends in .html")
    reads = reads or out.parent / f"{labelled.stem}.reads.jsonl"
    report = report or out.parent / f"{out.stem}.html"
    earlier = check_outputs(out, [reads, report], inputs=[labelled, questions_file, *(review or [])])
    questions = read_questions(questions_file)
    hints = Hints(encoding, delimiter, header_row, sheet, no_quotes)
    job = Calibration(
        questions,
        read_samples(labelled, review or [], questions, column or [], hints),
        reads,
        effort,
        model,
        concurrency,
    )
    asyncio.run(_read(job, Remote(endpoint, key=key, timeout_s=timeout)))
    result = job.fit(goal, earlier)
    save_profile(result.profile, out)
    write_report(result, report)
    if as_json:
        found = {f.calibrated.id: asdict(figures(f.outcome)) | {"notes": f.notes} for f in result.findings}
        print(json.dumps({"max_error": goal.max_error, "profile": str(out), "report": str(report), "questions": found}))
    else:
        stdout.print(as_text([summary(finding, goal.max_error) for finding in result.findings]))
    stderr.print(f"Wrote {out} and {report}. Serve it with: oneletter serve --profile {out}")


@app.command()
def temperatures(
    results: Annotated[Path, typer.Argument(help="A run of `oneletter bench`.")],
    out: Out,
    base: Annotated[Path | None, typer.Option(metavar="PROFILE", help="A profile whose questions to keep.")] = None,
    as_json: AsJson = False,
) -> None:
    """Fit a temperature for each type of question to a benchmark run, and write them as a profile."""
    earlier = check_outputs(out, [], inputs=[results])
    if base is None and earlier and earlier.questions:
        raise UsageError(f"{out} holds calibrated questions", f"keep them with --base {out}, or give another --out")
    empty, rows = read_run(results)
    fitted = fit_temperatures(rows)
    save_profile(with_temperatures(load_profile(base) if base else empty, empty, fitted), out)
    if as_json:
        print(json.dumps({kind: asdict(each) for kind, each in fitted.items()}))
    else:
        stdout.print(as_text([temperatures_section(fitted)]))
    stderr.print(f"Wrote {out}.")
