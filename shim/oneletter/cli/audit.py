"""`oneletter audit`."""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from oneletter.calibrate.audit import Audit, audit_section, clear_alarms
from oneletter.calibrate.examples import read_samples
from oneletter.cli.flags import AsJson, Columns, Endpoint, Key, RetryFor, flag, stdout, with_hints
from oneletter.decide.connect import DEFAULT_ENDPOINT, Server
from oneletter.decide.retrying import RETRY_FOR_S
from oneletter.errors import UsageError, printable
from oneletter.progress import Progress, stderr
from oneletter.report.blocks import as_text
from oneletter.tables.read import open_table
from oneletter.tables.table import Hints
from oneletter.wire.alarms import Alarm, Clearing
from oneletter.wire.request import read_questions

app = typer.Typer()


@app.command()
@with_hints
def audit(
    hints: Hints,
    labelled: Annotated[
        Path | None, typer.Argument(help="Recent rows, drawn at random and labelled. None may have been calibrated on.")
    ] = None,
    questions_file: Annotated[
        Path | None, flag("FILE", "The questions, as they were calibrated.", "--questions")
    ] = None,
    column: Columns = None,
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    key: Key = None,
    model: Annotated[str | None, flag("NAME", "The model, where the server routes to several.")] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Audit nothing: end the server's alarms on your word.")
    ] = False,
    concurrency: Annotated[int, flag("N", "The most rows in flight.", min=1, max=1024)] = 16,
    retry_for: RetryFor = RETRY_FOR_S,
    as_json: AsJson = False,
) -> None:
    """Check the server's certificates on fresh labelled rows. Exits with 1 if one is broken.

    You may add labels and ask again as often as you like. A certificate that holds has its alarm ended.
    """
    server, progress = Server(endpoint, key), Progress()
    if clear and not labelled:
        ended = asyncio.run(clear_alarms(server, Clearing()))
        stdout.print(json.dumps({"cleared": _ids(ended)}) if as_json else _ended(ended) or "There is no alarm.")
        return
    if clear or not labelled or not questions_file:
        raise UsageError("an audit takes a labelled table and --questions, and --clear takes neither")
    questions, columns = read_questions(questions_file), column or []
    table = open_table(labelled, hints, expect=[*columns, *questions], progress=progress)
    samples = read_samples(table, [], questions, columns, lenient=True)
    result = asyncio.run(Audit(questions, samples, model, concurrency, retry_for).run(server, progress))
    if as_json:
        found = {name: asdict(each) for name, each in result.questions.items()}
        print(json.dumps({"profile": result.profile, "questions": found, "cleared": _ids(result.cleared)}))
    else:
        stdout.print(as_text([audit_section(name, each) for name, each in result.questions.items()]))
    if result.cleared:
        stderr.print(_ended(result.cleared))
    if any(each.verdict == "broken" for each in result.questions.values()):
        raise typer.Exit(1)


def _ids(alarms: list[Alarm]) -> list[str]:
    return [alarm.question for alarm in alarms]


def _ended(alarms: list[Alarm]) -> str:
    return "\n".join(f"The alarm on {printable(name)} has ended." for name in _ids(alarms))
