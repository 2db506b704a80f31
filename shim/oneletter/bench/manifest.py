"""What a run was: its data, model, settings and hardware. It lies beside the results, as NAME.manifest.json."""

import os
import platform
import shutil
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel, ValidationError

from oneletter import __version__
from oneletter.bench.rows import FORMAT, Format, Method
from oneletter.errors import UsageError, first_problem
from oneletter.files import read_text, replacing


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _gpus() -> list[str]:
    if program := shutil.which("nvidia-smi"):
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
    """Fields that the harness's own manifest has keep its names."""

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
        return Manifest.model_validate_json(read_text(path))
    except ValidationError as error:
        raise UsageError(f"{path}: not a manifest of oneletter bench: {first_problem(error)}") from None
