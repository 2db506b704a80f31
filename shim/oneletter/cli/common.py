"""Options and output that several commands share."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

DEFAULT_ENDPOINT = "http://127.0.0.1:8009"

Endpoint = Annotated[str, typer.Option(metavar="URL", help="The server to ask.")]
Key = Annotated[
    str | None, typer.Option("--api-key", envvar="SHIM_API_KEY", help="That server's key. Prefer the variable.")
]
QuestionsFile = Annotated[Path, typer.Option("--questions", metavar="FILE", help="The questions, as JSON or YAML.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Markup is off: what we print may hold users' text.
stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def progress() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=stderr,
    )
