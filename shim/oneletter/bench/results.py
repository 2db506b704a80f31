"""A run's files: its results, one row an item, and the manifest beside them."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import psutil
from pydantic import AfterValidator, BaseModel, Field, JsonValue, TypeAdapter, ValidationError

from oneletter import __version__, migrations
from oneletter.bench.tasks import QuestionType, Tags, Task, check_labels, tier_of
from oneletter.errors import UsageError, first_problem, printable
from oneletter.files import check_version, read_text, replacing
from oneletter.jsonl import Line, amend, read_lines
from oneletter.schemas.request import Probability

FORMAT = 1
REFUSAL = 422
Method = Literal["readout", "written", "reasoned"]


def _check_format(version: int) -> int:
    try:
        check_version("it", version, FORMAT)
    except UsageError as error:
        raise ValueError(error.message) from None  # pydantic's error gains the file and the line
    return version


Format = Annotated[int, AfterValidator(_check_format)]
_MOST = 10**15  # past any real time, price or count, and far from overflowing a sum
_Amount = Annotated[float, Field(ge=0, le=_MOST, allow_inf_nan=False)]
_Count = Annotated[int, Field(ge=0, le=_MOST)]
_COUNT: TypeAdapter[int] = TypeAdapter(_Count)
_JSON_OBJECT = TypeAdapter(dict[str, Any])


class ResultRow(BaseModel, frozen=True):
    """One item's result. Rows that the JevBench harness or swanOne wrote are read as this too."""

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
    levels: dict[str, str] | None = Field(default=None, description="For a score, the words of each label.")
    method: Method | None = None
    concurrency: int | None = None
    fingerprint: str | None = None
    extras: dict[str, JsonValue] = Field(default_factory=dict, description="Every `x_` field of the answer.")
    hit_cap: bool | None = Field(default=None, description="Whether a written answer was cut off at its token limit.")

    @property
    def gold(self) -> str | None:
        """The label that counts as right, or None where the item is not scored."""
        if self.expected is None or self.excluded:
            return None
        return str(self.expected)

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
        "levels": task.levels,
    }


def _join_with_task(line: Line, row: ResultRow, tasks: Mapping[str, Task]) -> ResultRow:
    advice = "give the task files that the run was made from"
    task = tasks.get(row.task_id)
    if task is None:
        raise line.error(f"unknown id {printable(row.task_id)}; {advice}")
    fields = task_fields(task)

    differences = {
        "state": row.state_hash not in (None, fields["state_hash"]),
        "family": row.family not in (None, task.family),
        "set of labels": set(row.labels or row.probs or task.labels) != set(task.labels),
        "gold answer": _has_another_gold_answer(row, task),
    }
    for what, differs in differences.items():
        if differs:
            raise line.error(f"item {printable(row.task_id)} has another {what} in the tasks; {advice}")
    return amend(row, **fields | {"tier": task.tier or row.tier})


def _has_another_gold_answer(row: ResultRow, task: Task) -> bool:
    if row.labels is not None and str(row.expected) != str(task.expected):
        return True
    # The harness's rows hold no gold answer, but whether they were marked correct gives a changed one away.
    was_marked = row.probs and row.predicted is not None and row.correct is not None
    if not was_marked or task.expected is None or task.excluded:
        return False
    return row.correct != (str(row.predicted) == str(task.expected))


def _check_own_gold_answer(line: Line, row: ResultRow) -> ResultRow:
    if row.question_type is None or row.labels is None:
        raise line.error("the row has no gold answer, as the harness's rows have none; add --tasks with its task files")
    try:
        check_labels(row.question_type, row.labels, row.expected)
    except ValueError as error:
        raise line.error(str(error)) from None
    if row.probs is not None and row.probs.keys() != set(row.labels):
        raise line.error("probs must have one entry for each of the labels")
    tier = row.tier
    if tier is None:
        tier = tier_of(row.task_id)
    elif tier == "original":
        tier = "standard"
    return amend(row, tier=tier)


def parse_rows(path: Path) -> Iterator[tuple[Line, ResultRow]]:
    """Each row as it was written, which for the harness's means without a gold answer."""
    seen: dict[str, int] = {}
    for line in read_lines(path):
        row = line.parse(ResultRow, "a results row")
        first = seen.setdefault(row.task_id, line.number)
        if first != line.number:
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
        if tasks is None:
            yield _check_own_gold_answer(line, row)
        else:
            yield _join_with_task(line, row, tasks)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _gpus() -> list[str]:
    program = shutil.which("nvidia-smi")
    if program:
        with suppress(OSError, subprocess.SubprocessError):
            query = [program, "--query-gpu=name,memory.total", "--format=csv,noheader"]
            return subprocess.run(query, capture_output=True, text=True, timeout=5, check=True).stdout.splitlines()
    return []


class Hardware(BaseModel, frozen=True):
    """The machine that ran `bench`. Where the server is another one, `note` is the place to describe it."""

    system: str
    cpu: str
    cores: int | None
    memory_gib: float
    gpus: list[str]
    note: str | None = None

    @classmethod
    def detect(cls, note: str | None) -> "Hardware":
        return cls(
            system=f"{platform.system()} {platform.machine()}",
            cpu=_processor(),
            cores=os.cpu_count(),
            memory_gib=round(psutil.virtual_memory().total / 2**30, 1),
            gpus=_gpus(),
            note=note,
        )


class Manifest(BaseModel, frozen=True):
    """How a run was made, and how far it got. Fields that the JevBench harness also records have its names."""

    format: Format = FORMAT
    oneletter: str = __version__
    dataset_hash: str
    dataset: str | None = None
    requests_hash: str
    task_files: dict[str, str] = {}
    method: Method
    endpoint: str
    requested_model: str
    resolved_models: list[str] = []
    fingerprint: str | None = None
    server: dict[str, Any] | None = None
    request_options: dict[str, Any] = {}
    max_tokens: int | None = None
    concurrency: int
    timeout_s: float
    hardware: Hardware
    n_planned: int
    n_attempted: int = 0
    n_refused: int = 0
    n_failed: int = 0
    n_retried: int = 0
    started_utc: str
    finished_utc: str | None = None
    stopped: str | None = None

    def write(self, results: Path) -> None:
        with replacing(manifest_path(results)) as draft:
            draft.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


def manifest_path(results: Path) -> Path:
    return results.with_name(f"{results.name.removesuffix('.jsonl')}.manifest.json")


def read_manifest(results: Path) -> Manifest | None:
    path = manifest_path(results)
    if not path.exists():
        return None
    try:
        data = _JSON_OBJECT.validate_json(read_text(path))
        return Manifest.model_validate(migrations.bench_manifest(data))
    except ValidationError as error:
        raise UsageError(f"{path}: not a manifest of oneletter bench: {first_problem(error)}") from None
