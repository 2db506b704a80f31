"""Options of every command that reads a table."""

from typing import Annotated

import typer

Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="NAME",
        help="The column that holds the state. Repeat it for several; default: the whole row.",
    ),
]
Encoding = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="The table's encoding, where it cannot be worked out.")
]
Delimiter = Annotated[
    str | None, typer.Option("--delimiter", metavar="CHAR", help="What separates its cells: one character, or tab.")
]
HeaderRow = Annotated[
    int | None, typer.Option("--header-row", metavar="N", min=1, help="The row that names its columns, from 1.")
]
Sheet = Annotated[str | None, typer.Option("--sheet", metavar="NAME", help="The sheet of a workbook to read.")]
NoQuotes = Annotated[bool, typer.Option("--no-quotes", help="Quotation marks in the table are ordinary text.")]
