"""The commands that learn from labels: `label`, `calibrate`, `temperatures` and `audit`."""

import asyncio
import contextlib
import json
import math
import os
import sys
import webbrowser
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from oneletter.annotate.api import AnnotationApi, Config
from oneletter.annotate.app import serve_page
from oneletter.annotate.sample import Sample
from oneletter.annotate.sampling import MAX_ROWS, open_source
from oneletter.batch.job import Job
from oneletter.calibrate.audit import CONCURRENCY, Audit, clear_alarms, open_keeper
from oneletter.calibrate.audit_report import AuditResult
from oneletter.calibrate.collect import DEFAULT_STEPS
from oneletter.calibrate.distill import DistilledProfile
from oneletter.calibrate.options import CalibrationOptions, parse_match, parse_max_error, parse_max_miss
from oneletter.calibrate.outputs import Outputs, Saved, Written
from oneletter.calibrate.report import figures, summaries
from oneletter.calibrate.temperatures import temperatures_section, write_temperatures
from oneletter.calibrate.workflow import Calibration, distill_profile
from oneletter.cli.flags import (
    AsJson,
    Columns,
    Endpoint,
    Group,
    Key,
    ProfileQuestionsFile,
    QuestionsFile,
    RetryFor,
    flag,
    stdout,
    with_hints,
)
from oneletter.decide.factory import DEFAULT_ENDPOINT, ProfileWatcher, Server, Target, job_settings, open_decider
from oneletter.decide.protocol import Decider
from oneletter.decide.questions import profile_questions
from oneletter.decide.remote import RETRY_FOR_S
from oneletter.errors import UsageError, printable
from oneletter.files import check_outputs, locked
from oneletter.progress import Progress, stderr
from oneletter.report.blocks import as_text
from oneletter.schemas.questions_file import read_questions
from oneletter.schemas.request import MAX_ORDERS
from oneletter.schemas.tags import by_column
from oneletter.settings import load_settings
from oneletter.tables.read import open_table
from oneletter.tables.table import Hints

app = typer.Typer()

T = TypeVar("T")
Out = Annotated[Path, flag("PROFILE", "The profile to write.", "--out")]
Model = Annotated[str | None, flag("NAME", "The model, where the server routes to several.")]
By = Annotated[str | None, flag("COLUMN", "Also report automation and error for each value of this column.")]
EncoderName = Annotated[
    str | None,
    flag("NAME", "A sentence encoder's Hub name or folder. Default: by the rows' language.", envvar="SHIM_ENCODER"),
]
MaxMiss = Annotated[
    list[str] | None,
    flag("[ID.]OPTION=SHARE", "The share of an option's rows that may be automated as something else. Repeatable."),
]

_WORKBOOK_ROWS = 400
_DEFAULTS = CalibrationOptions()


def _finite(option: typer.CallbackParam, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise UsageError(f"{option.opts[0]} must be a number")
    return value


@app.command()
@with_hints
def label(
    hints: Hints,
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="The table to draw from, or a decision log.")],
    questions_file: QuestionsFile,
    out: Annotated[Path, flag("FILE", "Where the labels go: .csv, .xlsx or .jsonl.")],
    column: Columns = None,
    group: Group = None,
    workbook: Annotated[
        bool, typer.Option("--workbook", help="Open no page: write the sample to --out, for people to fill in.")
    ] = False,
    rows: Annotated[
        int | None, flag("N", f"With --workbook: its rows. Default: {_WORKBOOK_ROWS}.", min=1, max=MAX_ROWS)
    ] = None,
    exclude: Annotated[
        list[Path] | None, flag("FILE", "Draw no text that this table has, as an audit needs. Repeatable.")
    ] = None,
    review: Annotated[
        list[Path] | None, flag("FILE", "Add this review file's labels, to learn from. Repeatable.")
    ] = None,
    seed: Annotated[int, flag("N", "Another number draws other rows.")] = 0,
    max_error: Annotated[str, flag("E", "The bound to estimate and calibrate for.")] = "5%",
    max_miss: MaxMiss = None,
    profile: Annotated[Path | None, flag("FILE", "What the button writes. Default: OUT.profile.json.")] = None,
    endpoint: Annotated[str | None, flag("URL", "Let the button use this server's model too.")] = None,
    key: Key = None,
    encoder: EncoderName = None,
    host: Annotated[str, flag("ADDRESS", "0.0.0.0 lets a team in, with a key in the page's address.")] = "127.0.0.1",
    port: Annotated[int, flag("N", "The page's port. Default: a free one.", min=0, max=65535, show_default=False)] = 0,
) -> None:
    """Label a random sample on a local page, and calibrate on it. It needs no model; the same command resumes."""
    if rows and not workbook:
        raise UsageError("--rows is for --workbook; on the page, stop when you like")
    if workbook and out.suffix.lower() != ".xlsx":
        raise UsageError("with --workbook, --out must end in .xlsx")
    bound = parse_max_error(max_error)
    inputs = [table, questions_file, *(exclude or []), *(review or [])]
    check_outputs([out], inputs)
    progress = Progress()
    questions = read_questions(questions_file)
    parse_max_miss(max_miss or [], questions)  # refuse a bad one before any row is drawn
    source, columns = open_source(table, hints, column or [], questions, progress)
    excluded = [open_table(path, expect=columns) for path in exclude or []]

    with locked(out, "use the page that is open, or choose another --out"):
        sample = Sample(source, columns, questions, out, seed=seed, excluded=excluded, group=group)
        for path in review or []:
            added, left_out = sample.add_reviewed(open_table(path, expect=columns))
            stderr.print(f"Added {added:,} rows of {path}, and left out {left_out:,} that a test must be free to draw.")
        if workbook:
            sample.draw_up_to(rows or _WORKBOOK_ROWS)
            print(f"Wrote {out}: {len(sample.items):,} rows. Fill it in from the top, then `oneletter calibrate`.")
            return
        server = Server(endpoint, key) if endpoint else None
        config = Config(bound, profile or out.with_suffix(".profile.json"), encoder, server, inputs, max_miss or [])
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(serve_page(AnnotationApi(sample, config, progress), host, port, _announce))


@app.command()
@with_hints
def calibrate(
    hints: Hints,
    labelled: Annotated[
        Path, typer.Argument(help="A table of rows drawn at random, with a column of labels under each question's id.")
    ],
    questions_file: QuestionsFile,
    out: Out,
    max_error: Annotated[str | None, flag("E", "The share of automated answers that may be wrong: 0.05 or 5%.")] = None,
    max_miss: MaxMiss = None,
    match: Annotated[
        str | None, flag("SHARE", "With no labels: let the encoder answer where this share agrees with the model.")
    ] = None,
    column: Columns = None,
    group: Group = None,
    random_sample: Annotated[
        bool, typer.Option("--random-sample", help="The rows were drawn at random, though some option has none.")
    ] = False,
    by: By = None,
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    key: Key = None,
    model: Model = None,
    review: Annotated[
        list[Path] | None, flag("FILE", "More labelled rows, for the correction only. Repeatable.")
    ] = None,
    steps: Annotated[str, flag("LIST", "What a policy may use; add reason to allow it.")] = ",".join(DEFAULT_STEPS),
    encoder: EncoderName = None,
    wide: Annotated[
        bool | None,
        typer.Option(
            help="Also learn from 200 further logprobs of each read. Default: yes, but no stored read is made again.",
            show_default=False,
        ),
    ] = None,
    person_cost: Annotated[
        float, flag("READS", "The plain reads that it is worth to spare a person one row.")
    ] = _DEFAULTS.person_cost,
    budget: Annotated[float | None, flag("READS", "The most tokens a row, in plain reads.")] = None,
    holdout: Annotated[
        str | None,
        flag("SHARE", "The share of rows kept for the certificate. Default: half, or less of a large table."),
    ] = None,
    suspend: Annotated[bool, typer.Option(help="Have the server suspend a certificate whose traffic drifts.")] = True,
    orders: Annotated[int, flag("N", "The most orders in a reread.", min=2, max=MAX_ORDERS)] = _DEFAULTS.orders,
    reason_tokens: Annotated[int, flag("N", "The budget for reasoning.", min=1, max=32768)] = _DEFAULTS.reason_tokens,
    reason_deadline: Annotated[
        float, flag("SECONDS", "The deadline for reasoning.", callback=_finite, min=0.001, max=3600)
    ] = _DEFAULTS.reason_deadline,
    reads: Annotated[
        Path | None, flag("FILE", "Where reads are kept. Default: TABLE.reads.jsonl beside the profile.")
    ] = None,
    report: Annotated[Path | None, flag("FILE", "The HTML report. Default: beside the profile.")] = None,
    concurrency: Annotated[int, flag("N", "Requests in flight.", min=1, max=1024)] = _DEFAULTS.concurrency,
    timeout: Annotated[float, flag("SECONDS", "How long to wait for one reply.", callback=_finite, min=1)] = 600,
    retry_for: RetryFor = _DEFAULTS.retry_for,
    as_json: AsJson = False,
) -> None:
    """Learn from labelled rows who should answer what, and certify the error.

    The same command resumes. Once the rows are read, another --max-error needs no model.
    """
    options = CalibrationOptions(
        columns=column or [],
        group=group,
        random_sample=random_sample,
        by=by,
        max_error=max_error,
        max_miss=max_miss or [],
        holdout=holdout,
        suspend=suspend,
        steps=steps,
        encoder=encoder,
        wide=wide,
        person_cost=person_cost,
        budget=budget,
        orders=orders,
        reason_tokens=reason_tokens,
        reason_deadline=reason_deadline,
        model=model,
        concurrency=concurrency,
        retry_for=retry_for,
    )
    options.check_goal(match, has_review=bool(review), has_report=bool(report))
    server = Server(endpoint, key, timeout)
    outputs = Outputs.checked(out, reads, report, inputs=[labelled, questions_file, *(review or [])])
    questions = read_questions(questions_file)
    progress = Progress()

    if match is not None:
        distillation = parse_match(match, encoder)
        table = open_table(labelled, hints, expect=options.columns, progress=progress)
        job = Job.of(table, hints, options.columns, questions, model)
        distilled, saved = _run(
            server, lambda decider: distill_profile(distillation, job, options, decider, outputs, progress)
        )
        _print_distilled(distilled, saved, as_json)
        return

    expected = [*options.columns, *by_column(questions)]
    table = open_table(labelled, hints, expect=expected, progress=progress)
    # The hints describe the user's table. Review files were written by `batch`, so they need none.
    reviews = [open_table(path, expect=expected, progress=progress) for path in review or []]
    calibration = Calibration(table, questions, options, reviews, progress)
    written = _run(server, lambda decider: calibration.run(decider, outputs, progress))
    _print_calibration(written, as_json)


@app.command()
def temperatures(
    results: Annotated[Path, typer.Argument(help="A run of `oneletter bench`.")],
    out: Out,
    base: Annotated[Path | None, flag("PROFILE", "A profile whose questions to keep.")] = None,
    as_json: AsJson = False,
) -> None:
    """Fit a temperature for each type of question to a benchmark run, and write them as a profile."""
    fits, backup = write_temperatures(results, out, base)
    if as_json:
        print(json.dumps({kind: asdict(fit) for kind, fit in fits.items()}))
    else:
        stdout.print(as_text([temperatures_section(fits)]))
    if backup:
        stderr.print(f"The earlier profile is kept as {backup}.")
    stderr.print(f"Wrote {out}.")


@app.command()
@with_hints
def audit(
    hints: Hints,
    labelled: Annotated[Path | None, typer.Argument(help="Recent rows, drawn at random and labelled.")] = None,
    questions_file: ProfileQuestionsFile = None,
    column: Columns = None,
    group: Group = None,
    by: By = None,
    endpoint: Annotated[str | None, flag("URL", f"The server. Default, without --profile: {DEFAULT_ENDPOINT}.")] = None,
    key: Key = None,
    model: Annotated[str | None, flag("NAME", "The model to ask for, or to load.")] = None,
    profile: Annotated[
        list[Path] | None, flag("FILE", "Audit this file as `batch` follows it, with no server. Repeatable.")
    ] = None,
    vllm: Annotated[str | None, flag("URL", "With --profile: the vLLM to read from.")] = None,
    llama: Annotated[str | None, flag("URL", "With --profile: the llama-server to read from.")] = None,
    no_model: Annotated[
        bool, typer.Option("--no-model", help="Answer from the encoder of --profile alone, with no language model.")
    ] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Audit nothing: end the alarms on your word.")] = False,
    concurrency: Annotated[int, flag("N", "The most rows in flight.", min=1, max=1024)] = CONCURRENCY,
    retry_for: RetryFor = RETRY_FOR_S,
    as_json: AsJson = False,
) -> None:
    """Check certificates on fresh labelled rows. One that is broken is suspended, and the command exits with 1.

    You may add labels and ask again as often as you like. A certificate that holds has its alarm ended.
    """
    target: Target = Server(endpoint or DEFAULT_ENDPOINT, key)
    if profile and endpoint:
        raise UsageError("--profile is for an audit without --endpoint", "a server uses its own")
    if profile:
        settings = load_settings(vllm=vllm, llama=llama, model=model, profile=profile, no_model=no_model or None)
        target = job_settings(settings)
    elif vllm or llama or no_model:
        raise UsageError("--vllm, --llama and --no-model need the --profile to audit")

    if clear and not labelled:
        cleared = [alarm.question for alarm in asyncio.run(clear_alarms(target))]
        if as_json:
            stdout.print(json.dumps({"cleared": cleared}))
        else:
            stdout.print(_describe_cleared(cleared) or "There is no alarm.")
        return
    if clear or not labelled:
        raise UsageError("an audit takes a labelled table, and --clear takes none")

    progress = Progress()
    if questions_file:
        questions = read_questions(questions_file)
    else:
        questions = asyncio.run(profile_questions(target, model))
    columns = column or []
    table = open_table(labelled, hints, expect=[*columns, *by_column(questions)], progress=progress)
    with progress.steps("Reading the labels"):
        planned = Audit(
            table, questions, columns, by=by, group=group, model=model, concurrency=concurrency, retry_for=retry_for
        )
    result = asyncio.run(_run_audit(planned, target, progress))

    if as_json:
        print(json.dumps(asdict(result)))
    else:
        stdout.print(str(result))
    if result.cleared:
        stderr.print(_describe_cleared(result.cleared))
    for name in result.suspended:
        stderr.print(f"The certificate of {printable(name)} is suspended, so act is now confirm.")
    if any(audited.verdict == "broken" for audited in result.questions.values()):
        raise typer.Exit(1)


async def _run_audit(planned: Audit, target: Target, progress: Progress) -> AuditResult:
    files = ProfileWatcher(raises_alarms=False)
    async with open_decider(target, files) as decider, open_keeper(target, files) as keeper:
        return await planned.run(decider, keeper, progress)


def _run(server: Server, workflow: Callable[[Decider], Awaitable[T]]) -> T:
    async def run() -> T:
        async with open_decider(server) as decider:
            return await workflow(decider)

    return asyncio.run(run())


def _announce(url: str) -> None:
    print(f"Serving on {url} (open it in a browser). Each label is saved at once; Ctrl-C stops.", flush=True)
    has_screen = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.stdout.isatty() and has_screen:
        webbrowser.open(url)


def _print_calibration(written: Written, as_json: bool) -> None:
    result = written.shown
    max_error = result.config.max_error
    if as_json:
        questions = {}
        for question in result.questions:
            questions[question.policy.id] = {
                **asdict(figures(question.fit, question.by)),
                "notes": question.notes,
                "kept_certificate": question.policy.digest in written.saved.kept_certificates,
            }
        file = _describe_file(written.saved, written.notes)
        print(json.dumps({"max_error": max_error, **file, "report": str(written.report), "questions": questions}))
    else:
        stdout.print(as_text(summaries(result)))
    stderr.print("\n".join([*written.notes, written.advice]))


def _print_distilled(distilled: DistilledProfile, saved: Saved, as_json: bool) -> None:
    if as_json:
        policies = distilled.profile.questions
        questions = {policy.id: {"match": policy.match and policy.match.model_dump()} for policy in policies}
        file = _describe_file(saved, saved.notes)
        print(json.dumps({"match": distilled.agreement, **file, "questions": questions}))
    else:
        stdout.print("\n".join(distilled.lines))
    for note in saved.notes:
        stderr.print(note)
    if saved.written:
        stderr.print(f"Wrote {saved.path}. Serve it with: oneletter serve --profile {saved.path}")
    else:
        stderr.print(f"{saved.path} is unchanged.")


def _describe_file(saved: Saved, notes: list[str]) -> dict[str, object]:
    """What `--json` says about the profile's file."""
    backup = str(saved.backup) if saved.backup else None
    return {"profile": str(saved.path), "profile_written": saved.written, "earlier_profile": backup, "notes": notes}


def _describe_cleared(questions: list[str]) -> str:
    return "\n".join(f"The alarm on {printable(name)} has ended." for name in questions)
