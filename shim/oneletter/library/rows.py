"""Rows in memory as a table, and the same kind of rows back with columns added.

pandas and Polars are never imported here: whoever holds one of their frames has done that.
"""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from oneletter.errors import UsageError
from oneletter.tables.cells import Cell, as_cell, as_data
from oneletter.tables.table import Row, Table

_NAME = Path("rows")  # a message then says rows:3, counting from 0


def _is_frame(rows: object, library: str) -> bool:
    return library in sys.modules and isinstance(rows, sys.modules[library].DataFrame)


class HeldRows:
    """A frame reads as its CSV file would, and dicts as their JSON Lines would, so a profile suits both."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows
        if _is_frame(rows, "pandas"):
            values = rows.astype(object).where(rows.notna(), None).itertuples(index=False, name=None)
            self.table = _grid(rows.columns, values)
        elif _is_frame(rows, "polars"):
            self.table = _grid(rows.columns, rows.iter_rows())
        else:
            self._rows = _dicts(rows)
            self.table = _objects(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def extended(self, names: Sequence[str], cells: Sequence[Sequence[Cell]]) -> Any:
        """A copy, with these cells after each row. The last column is the error: text, even where it is all empty."""
        columns = {name: [row[index] for row in cells] for index, name in enumerate(names)}
        if _is_frame(self._rows, "pandas"):
            array = sys.modules["pandas"].array  # its types have a missing value, so a level stays a whole number
            frame = self._rows.copy()
            for name, values in columns.items():
                frame[name] = array(values, dtype="string" if name == names[-1] else None)
            return frame
        if _is_frame(self._rows, "polars"):
            polars = sys.modules["polars"]
            return self._rows.with_columns(
                polars.Series(name, values, dtype=polars.String if name == names[-1] else None)
                for name, values in columns.items()
            )
        return [{**row, **dict(zip(names, added, strict=True))} for row, added in zip(self._rows, cells, strict=True)]


def _dicts(rows: object) -> list[Mapping[Any, Any]]:
    fix = 'give a list of dicts such as [{"text": "..."}], or a pandas or Polars DataFrame'
    if not isinstance(rows, Iterable) or isinstance(rows, str | bytes | Mapping):
        raise UsageError(f"rows cannot be a {type(rows).__name__}", fix)
    held = list(rows)
    for number, row in enumerate(held):
        if not isinstance(row, Mapping):
            raise UsageError(f"{_NAME}:{number} is a {type(row).__name__}", fix)
    return held


def _grid(columns: Iterable[object], values: Iterable[Sequence[object]]) -> Table:
    rows = [Row(number, [as_cell(value) for value in row]) for number, row in enumerate(values)]
    return Table(_NAME, "csv", tuple(map(str, columns)), lambda: iter(rows))


def _objects(dicts: Sequence[Mapping[Any, Any]]) -> Table:
    keys = list(dict.fromkeys(key for each in dicts for key in each))
    rows = []
    for number, each in enumerate(dicts):
        present = json.dumps(dict.fromkeys(map(str, each)))  # a state has only the keys of its own row
        rows.append(Row(number, [as_data(each.get(key)) for key in keys], present))
    return Table(_NAME, "jsonl", tuple(map(str, keys)), lambda: iter(rows))
