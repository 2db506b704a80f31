"""`oneletter serve`."""

import typer

from oneletter.cli.flags import with_settings
from oneletter.server import run
from oneletter.settings import Settings

app = typer.Typer()


@app.command()
@with_settings()
def serve(settings: Settings) -> None:
    """Serve decisions, in front of vLLM or on the embedded engine."""
    run.serve(settings)
