"""Standard input and output as tables. A table is read more than once, so each passes through a private file."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from oneletter.errors import UsageError
from oneletter.tables.table import Table

STANDARD = Path("-")


@contextmanager
def as_file(path: Path) -> Iterator[Path]:
    """A file with what `-` or a pipe gives. Any other path stays as it is."""
    if path != STANDARD and not path.is_fifo():
        yield path
        return
    with TemporaryDirectory(prefix="oneletter-") as folder:
        copy = Path(folder, "input")
        try:
            with copy.open("wb") as file, open(0 if path == STANDARD else path, "rb", closefd=path != STANDARD) as pipe:
                shutil.copyfileobj(pipe, file)
        except OSError as error:
            raise UsageError(f"cannot copy the input to {folder}: {error.strerror}", "give a file") from None
        try:
            yield copy
        except UsageError as error:
            error.cause = error.cause.replace(str(copy), "standard input" if path == STANDARD else str(path))
            raise


@contextmanager
def to_file(path: Path | None, source: Table) -> Iterator[Path | None]:
    """For `-`, a file that is printed once it is whole: of the source's kind if that is text, else CSV."""
    if path != STANDARD:
        yield path
        return
    with TemporaryDirectory(prefix="oneletter-") as folder:
        draft = Path(folder, f"output.{'csv' if source.kind in ('xlsx', 'parquet') else source.kind}")
        yield draft
        if draft.exists():
            with draft.open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)
            sys.stdout.buffer.flush()
