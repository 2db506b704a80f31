"""Results files: one row an item. Ours, the JevBench harness's and swanOne's share one shape."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, JsonValue, TypeAdapter, ValidationError

from oneletter.bench.tasks import QuestionType, Tags, Task, check_labels, tier_of
from oneletter.errors import UsageError, printable
from oneletter.files import check_version
from oneletter.jsonl import Line, amend, read_lines
from oneletter.wire.request import Probability

FORMAT = 1
REFUSAL = 422
Method = Literal["readout", "written", "reasoned"]


def _readable(version: int) -> int:
    try:
        check_version("it", version, FORMAT)
    except UsageError as error:
        raise ValueError(error.message) from None  # pydantic's error gains the file and the line
    return version


Format = Annotated[int, AfterValidator(_readable)]
_MOST = 10**15  # past any real time, price or count, and far from overflowing a sum
_Amount = Annotated[float, Field(ge=0, le=_MOST, allow_inf_nan=False)]
_Count = Annotated[int, Field(ge=0, le=_MOST)]
_COUNT: TypeAdapter[int] = TypeAdapter(_Count)


class ResultRow(BaseModel, frozen=True):
    format: Format = Field(default=FORMAT, exclude=True)  # first, so that a newer row is refused as that; written last

    # The harness's fields, in its order.
    task_id: str
    family: str | None = None
    split: str | None = None
    group: str | None = None
    ts: float | None = None
    status: str | None = None
    ok: bool = Field(default_factory=lambda earlier: earlier.get("status") == "ok")  # swanOne's rows leave it out
    valid: bool | None = None
    correct: bool | None = None
    predicted: str | int | None = None
    ordinal_ev: float | None = None
    probs: dict[str, Probability] | None = None
    probs_as_returned: Any = None
    strict_valid: bool | None = None
    renormalized: bool | None = None
    probs_source: str | None = None
    model: str | None = None
    error: str | None = None
    schema_error: str | None = None
    status_code: int | None = None
    latency_s: _Amount | None = None
    usage: dict[str, Any] | None = None
    cost_usd: _Amount | None = None
    cost_basis: str | None = "unknown"
    reserved_usd: float | None = 0.0
    charged_usd: float | None = 0.0
    raw_sha256: str | None = None
    runtime: Any = None

    # What rescoring needs from the task, under swanOne's names.
    tier: str | None = None
    question_type: QuestionType | None = None
    n_labels: int | None = None
    labels: list[str] | None = None
    expected: str | int | None = None
    gold_probs: dict[str, Probability] | None = None

    # swanOne's alone: read, and never written.
    attempted: bool = Field(default=True, exclude=True)
    input_tokens: _Count | None = Field(default=None, exclude=True)
    output_tokens: _Count | None = Field(default=None, exclude=True)

    # Ours.
    excluded: bool = False
    tags: Tags = Field(default_factory=dict)
    state_hash: str | None = None
    method: Method | None = None
    concurrency: int | None = None
    fingerprint: str | None = None
    extras: dict[str, JsonValue] = Field(default_factory=dict, description="Every `x_` field of the answer.")
    hit_cap: bool | None = Field(default=None, description="Whether a written answer was cut off at its token limit.")

    @property
    def gold(self) -> str | None:
        """The label that counts as right, or None where the item is not scored."""
        return None if self.expected is None or self.excluded else str(self.expected)

    @property
    def refused(self) -> bool:
        """Whether the server turned the input down. Hosted Jev says so with a 400 when it is too long."""
        return self.status_code == REFUSAL or (self.status_code == 400 and "max_tokens_exceeded" in (self.error or ""))

    @property
    def counts(self) -> dict[str, int]:
        """What the server reported in `usage`, less anything that cannot be a count."""
        counts = {}
        for name, value in (self.usage or {}).items():
            if type(value) is int and 0 <= value <= _MOST:
                counts[name] = value
            elif isinstance(value, float | str):  # 72.0 or "72", as other tools write a count back
                with suppress(ValidationError):
                    counts[name] = _COUNT.validate_python(value)
        return counts

    def to_line(self) -> bytes:
        return self.model_dump_json().encode()[:-1] + b',"format":%d}' % self.format


def task_fields(task: Task) -> dict[str, Any]:
    """The part of a row that comes from its task."""
    return {
        "task_id": task.id,
        "family": task.family,
        "split": task.split,
        "group": task.group,
        "tier": task.tier,
        "question_type": task.type,
        "n_labels": len(task.labels),
        "labels": task.labels,
        "expected": task.expected,
        "gold_probs": task.gold_probs,
        "excluded": task.excluded,
        "tags": task.tags,
        "state_hash": task.state_hash,
    }


def _joined(line: Line, row: ResultRow, tasks: Mapping[str, Task]) -> ResultRow:
    advice = "give the task files that the run was made from"
    task = tasks.get(row.task_id)
    if task is None:
        raise line.error(f"unknown id {printable(row.task_id)}; {advice}")
    fields = task_fields(task)
    recorded = row.probs and row.predicted is not None and row.correct is not None and task.expected is not None
    differences = {
        "state": row.state_hash not in (None, fields["state_hash"]),
        "family": row.family not in (None, task.family),
        "set of labels": set(row.labels or row.probs or task.labels) != set(task.labels),
        "gold answer": (row.labels is not None and str(row.expected) != str(task.expected))
        or (recorded and not task.excluded and row.correct != (str(row.predicted) == str(task.expected))),
    }
    for what, differs in differences.items():
        if differs:
            raise line.error(f"item {printable(row.task_id)} has another {what} in the tasks; {advice}")
    return amend(row, **fields | {"tier": task.tier or row.tier})


def _standalone(line: Line, row: ResultRow) -> ResultRow:
    if row.question_type is None or row.labels is None:
        raise line.error("the row has no gold answer, as the harness's rows have none; add --tasks with its task files")
    try:
        check_labels(row.question_type, row.labels, row.expected)
    except ValueError as error:
        raise line.error(str(error)) from None
    if row.probs is not None and row.probs.keys() != set(row.labels):
        raise line.error("probs must have one entry for each of the labels")
    tier = tier_of(row.task_id) if row.tier is None else "standard" if row.tier == "original" else row.tier
    return amend(row, tier=tier)


def parse_rows(path: Path) -> Iterator[tuple[Line, ResultRow]]:
    """Each row as it was written, which for the harness's means without a gold answer."""
    seen: dict[str, int] = {}
    for line in read_lines(path):
        row = line.parse(ResultRow, "a results row")
        if (first := seen.setdefault(row.task_id, line.number)) != line.number:
            raise line.error(f"duplicate id {printable(row.task_id)}, first seen on line {first}")
        if row.status is None and row.attempted and "ok" not in row.model_fields_set:
            raise line.error("not a results row: it has neither `ok` nor `status`")
        if row.probs is not None and abs(sum(row.probs.values()) - 1) > 0.02 + 1e-9:
            raise line.error("probs must sum to 1")
        yield line, row
    if not seen:
        raise UsageError(f"{path}:1: the file is empty; it should hold one results row a line")


def read_rows(path: Path, tasks: Mapping[str, Task] | None = None) -> Iterator[ResultRow]:
    """Each row, with its type, labels and gold answer: from `tasks` where they are given, else its own."""
    for line, row in parse_rows(path):
        yield _standalone(line, row) if tasks is None else _joined(line, row, tasks)
