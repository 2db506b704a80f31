"""`oneletter label`."""

import asyncio
import contextlib
import os
import sys
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from oneletter.calibrate.procedure import Goal
from oneletter.calibrate.wishes import share_from
from oneletter.cli.flags import Columns, Key, QuestionsFile, flag, with_hints
from oneletter.decide.connect import Server
from oneletter.decide.gates.encoder import DEFAULT_ENCODER
from oneletter.errors import UsageError
from oneletter.files import check_outputs, locked
from oneletter.label.app import serve_page
from oneletter.label.desk import Aim, Desk
from oneletter.label.draw import MOST_ROWS
from oneletter.label.labelling import Labelling
from oneletter.label.source import open_source
from oneletter.progress import Progress, stderr
from oneletter.tables.read import open_table
from oneletter.tables.table import Hints
from oneletter.wire.request import read_questions

app = typer.Typer()

_WORKBOOK_ROWS = 400


@app.command()
@with_hints
def label(
    hints: Hints,
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="The table to draw from, or a decision log.")],
    questions_file: QuestionsFile,
    out: Annotated[Path, flag("FILE", "Where the labels go: .csv, .xlsx or .jsonl.")],
    column: Columns = None,
    workbook: Annotated[
        bool, typer.Option("--workbook", help="Open no page: write the sample to --out, for people to fill in.")
    ] = False,
    rows: Annotated[
        int | None, flag("N", f"With --workbook: its rows. Default: {_WORKBOOK_ROWS}.", min=1, max=MOST_ROWS)
    ] = None,
    exclude: Annotated[
        list[Path] | None, flag("FILE", "Draw no text that this table has, as an audit needs. Repeatable.")
    ] = None,
    review: Annotated[
        list[Path] | None, flag("FILE", "Add this review file's labels, to learn from. Repeatable.")
    ] = None,
    seed: Annotated[int, flag("N", "Another number draws other rows.")] = 0,
    max_error: Annotated[str, flag("E", "The bound to estimate and calibrate for.")] = "5%",
    profile: Annotated[Path | None, flag("FILE", "What the button writes. Default: OUT.profile.json.")] = None,
    endpoint: Annotated[str | None, flag("URL", "Let the button use this server's model too.")] = None,
    key: Key = None,
    encoder: Annotated[
        str, flag("NAME", "An ONNX sentence encoder: its name on the Hub, or a folder.", envvar="SHIM_ENCODER")
    ] = DEFAULT_ENCODER,
    host: Annotated[str, flag("ADDRESS", "0.0.0.0 lets a phone in, with a key in the page's address.")] = "127.0.0.1",
    port: Annotated[int, flag("N", "The page's port. Default: a free one.", min=0, max=65535, show_default=False)] = 0,
) -> None:
    """Label a random sample on a local page, and calibrate on it. It needs no model; the same command resumes."""
    if rows and not workbook:
        raise UsageError("--rows is for --workbook; on the page, stop when you like")
    if workbook and out.suffix.lower() != ".xlsx":
        raise UsageError("with --workbook, --out must end in .xlsx")
    goal, progress = Goal(share_from("--max-error", max_error, 0.5)), Progress()
    inputs = [table, questions_file, *(exclude or []), *(review or [])]
    check_outputs([out], inputs)
    questions = read_questions(questions_file)
    source, columns = open_source(table, hints, column or [], questions, progress)
    excluded = [open_table(path, expect=columns) for path in exclude or []]
    with locked(out, "use the page that is open, or choose another --out"):
        labelling = Labelling(source, columns, questions, out, seed=seed, excluded=excluded)
        for path in review or []:
            taken, spared = labelling.add_reviewed(open_table(path, expect=columns))
            stderr.print(f"Added {taken:,} rows of {path}, and left out {spared:,} that a test must be free to draw.")
        if workbook:
            labelling.draw_up_to(rows or _WORKBOOK_ROWS)
            print(f"Wrote {out}: {len(labelling.entries):,} rows. Fill it in from the top, then `oneletter calibrate`.")
            return
        server = Server(endpoint, key) if endpoint else None
        aim = Aim(goal, profile or out.with_suffix(".profile.json"), encoder, server, inputs)
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(serve_page(Desk(labelling, aim, progress), host, port, _announce))


def _announce(url: str) -> None:
    print(f"Serving on {url} (open it in a browser). Each label is saved at once; Ctrl-C stops.", flush=True)
    has_screen = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.stdout.isatty() and has_screen:
        webbrowser.open(url)
