"""Reading and writing Parquet, with the `parquet` extra."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from oneletter.errors import UsageError
from oneletter.tables.cells import Cell, Formatted, as_cell, as_text
from oneletter.tables.header import not_empty
from oneletter.tables.table import Row, Table

_BATCH_ROWS = 8192


def arrow(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        fix = "install oneletter with its parquet extra, or run: pip install pyarrow"
        raise UsageError(f"{path} is Parquet, which needs pyarrow", fix) from None
    return pyarrow


def open_parquet(path: Path) -> Table:
    pyarrow = arrow(path)
    damaged = UsageError(f"{path} is damaged or not a Parquet file", "export it again")

    def rows() -> Iterator[Row]:
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                records = (
                    each for batch in file.iter_batches(_BATCH_ROWS) for each in zip(*batch.columns, strict=True)
                )
                for number, scalars in enumerate(records, 1):
                    yield Row(number, [_cell(scalar) for scalar in scalars], scalars=scalars)
        except (pyarrow.ArrowException, OSError, UnicodeError):
            raise damaged from None

    try:
        return Table(path, "parquet", tuple(pyarrow.parquet.read_schema(path).names), lambda: not_empty(rows()))
    except (pyarrow.ArrowException, OSError):
        raise damaged from None


def _cell(scalar: Any) -> Cell:
    try:
        cell = as_cell(scalar.as_py())
    except (ValueError, OverflowError):  # a time in nanoseconds, or a year that Python has no date for
        return str(scalar.cast("string"))
    return str(cell) if isinstance(cell, Formatted) else cell


def write_parquet(path: Path, source: Table, names: Sequence[str], rows: Iterable[tuple[Row, Sequence[Cell]]]) -> None:
    """Parquet's own columns keep their types. Any other's is known only after its last cell, so rows wait on disk."""
    pyarrow = arrow(path)
    own = pyarrow.parquet.read_schema(source.path).types if source.kind == "parquet" else []
    seen: list[set[str]] = [set() for _ in names[len(own) :]]
    rows, batches = iter(rows), 0
    with TemporaryFile(dir=path.parent) as waiting:
        while batch := list(islice(rows, _BATCH_ROWS)):
            kept = [pyarrow.array([row.scalars[at] for row, _ in batch], kind) for at, kind in enumerate(own)]
            others = list(zip(*([*row.cells[len(own) :], *added] for row, added in batch), strict=True))
            for kinds, cells in zip(seen, others, strict=True):
                kinds.update(_type(cell) for cell in cells if cell is not None)
            pickle.dump((kept, others), waiting)
            batches += 1
        chosen = [_common(kinds) for kinds in seen]
        schema = pyarrow.schema(zip(names, [*own, *chosen], strict=True))
        waiting.seek(0)
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for _ in range(batches):
                kept, others = pickle.load(waiting)
                arrays = [pyarrow.array(_values(cells, kind), kind) for cells, kind in zip(others, chosen, strict=True)]
                writer.write_batch(pyarrow.record_batch([*kept, *arrays], schema=schema))


def _value(cell: Cell) -> object:
    return cell.value if isinstance(cell, Formatted) else cell


def _type(cell: Cell) -> str:
    value = _value(cell)
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int64" if abs(value) <= 2**53 else "string"  # beside a fraction, a longer one would lose digits
    return "double" if isinstance(value, float) else "string"


def _common(kinds: set[str]) -> str:
    if kinds == {"int64", "double"}:
        return "double"
    return min(kinds) if len(kinds) == 1 else "string"


def _values(cells: Sequence[Cell], kind: str) -> list[object]:
    if kind != "string":
        return [_value(cell) for cell in cells]
    return [None if cell is None else as_text(cell).encode(errors="backslashreplace") for cell in cells]
