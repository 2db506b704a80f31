"""Reading JSON Lines: one object a line, whose keys are the columns."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oneletter.errors import UsageError
from oneletter.tables.cells import Spelled
from oneletter.tables.encoding import lines
from oneletter.tables.table import Row, Table

MAX_COLUMNS = 16_384
_MAX_DEPTH = 100
_DECODER = json.JSONDecoder(parse_float=Spelled, parse_constant=lambda _: None)  # NaN is how pandas says "empty"


def open_jsonl(path: Path, encoding: str) -> Table:
    keys: dict[str, None] = {}
    for number, _, value in _objects(path, encoding):
        keys.update(dict.fromkeys(value))
        if len(keys) > MAX_COLUMNS:
            raise UsageError(f"{path}:{number}: over {MAX_COLUMNS:,} different keys; each key is a column")
    if not keys:
        raise UsageError(f"{path} is empty")

    def rows() -> Iterator[Row]:
        for number, source, value in _objects(path, encoding):
            yield Row(number, [value.get(key) for key in keys], source)

    return Table(path, "jsonl", tuple(keys), rows, encoding=encoding)


def _objects(path: Path, encoding: str) -> Iterator[tuple[int, str, dict[str, Any]]]:
    for number, line in enumerate(lines(path, encoding), 1):
        if not (source := line.lstrip("\ufeff").strip()):
            continue
        try:
            value = _DECODER.decode(source)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else "too long a number, or too deep"
            raise UsageError(f"{path}:{number}: not valid JSON ({cause}); each line must be one object") from None
        if not isinstance(value, dict):
            raise UsageError(f'{path}:{number}: each line must be one object, such as {{"text": "..."}}')
        if source.count("{") + source.count("[") > _MAX_DEPTH and _too_deep(value, _MAX_DEPTH):
            raise UsageError(f"{path}:{number}: nested more than {_MAX_DEPTH} deep")
        yield number, source, value


def _too_deep(value: object, room: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not room or any(_too_deep(each, room - 1) for each in (value.values() if isinstance(value, dict) else value))
