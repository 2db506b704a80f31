"""`oneletter vocab`: a draft vocabulary for faster text generation."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from oneletter.cli.flags import AsJson, flag, stdout
from oneletter.deploy.corpus import Corpus
from oneletter.deploy.vocab import DEFAULT_SIZE, Coverage, build, load_tokens
from oneletter.progress import Progress

app = typer.Typer()


@app.command()
def vocab(
    corpus: Annotated[
        list[Path], typer.Argument(metavar="CORPUS...", help="Text files, tables or folders; best, the model's output.")
    ],
    tokenizer: Annotated[str, flag("MODEL", "A tokenizer.json, a model's folder or a Hugging Face repository.")],
    out: Annotated[Path, flag("FILE", "The file of token ids to write.")],
    size: Annotated[int, flag("N", "How many token ids to keep.")] = DEFAULT_SIZE,
    held_out: Annotated[
        list[Path] | None, flag("PATH", "Text to measure coverage on. Repeatable. [default: a tenth of the corpus]")
    ] = None,
    column: Annotated[str | None, flag("NAME", "The column of a table to read.")] = None,
    encoding: Annotated[str | None, flag("NAME", "The files' encoding, if unusual.")] = None,
    revision: Annotated[str | None, flag("COMMIT", "The repository's revision.")] = None,
    as_json: AsJson = False,
) -> None:
    """Build a draft vocabulary for MTP, and report its held-out coverage."""
    read = partial(Corpus, column=column, encoding=encoding, progress=Progress())
    texts, held_texts = read(corpus), read(held_out) if held_out else None
    tokens = load_tokens(tokenizer, revision)
    with Progress().counting("Tokens", None) as advance:
        report = build(tokens, texts, out, size=size, held_out=held_texts, on_progress=advance)
    stdout.print(json.dumps(asdict(report), indent=2) if as_json else _describe(report, out))


def _describe(report: Coverage, out: Path) -> str:
    lines = [
        f"Wrote {report.size:,} of {report.tokenizer_size:,} token ids to {out}",
        f"{report.required:>9,}  control and byte tokens",
        f"{report.from_corpus:>9,}  by their frequency among {report.corpus_tokens:,} tokens",
        f"{report.filled:>9,}  absent from those, lowest ids first",
        f"Coverage of {report.held_out_tokens:,} held-out tokens: {report.coverage:.2%}",
    ]
    others = {size: share for size, share in report.coverage_by_size.items() if size != report.size}
    return "\n".join(lines + [f"{share:>9.2%}  with --size {size}" for size, share in others.items()])
