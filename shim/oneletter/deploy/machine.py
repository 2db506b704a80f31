"""What this machine is: its processor, memory and GPUs."""

import csv
import platform
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from oneletter.deploy.memory import Memory, read_memory

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    gib: float | None  # a Spark reports none of its own
    driver: str
    capability: float | None = None


@dataclass(frozen=True)
class GpuJob:
    gpu_uuid: str
    pid: str
    name: str
    gib: float | None


@dataclass(frozen=True)
class Machine:
    architecture: str
    memory: Memory | None
    cgroup_gib: float | None = None
    gpus: tuple[Gpu, ...] = ()
    jobs: tuple[GpuJob, ...] = ()

    @property
    def is_spark(self) -> bool:
        return any("GB10" in gpu.name for gpu in self.gpus)

    def chosen(self, gpus: str) -> list[Gpu]:
        """The cards that a recipe's `gpus` setting names."""
        return [gpu for gpu in self.gpus if gpus == "all" or {gpu.index, gpu.uuid} & set(gpus.split(","))]


def this_machine() -> Machine:
    cards = _nvidia_smi("gpu", "index,uuid,name,memory.total,driver_version")
    # Asked apart, since an old driver refuses a whole query for a field that it does not know.
    capabilities = {uuid: _number(value) for uuid, value in _nvidia_smi("gpu", "uuid,compute_cap")} if cards else {}
    gpus = [
        Gpu(index, uuid, name, _gib(mib), driver, capabilities.get(uuid)) for index, uuid, name, mib, driver in cards
    ]
    running = _nvidia_smi("compute-apps", "gpu_uuid,pid,used_memory,process_name") if cards else []
    jobs = [GpuJob(uuid, pid, name, _gib(mib)) for uuid, pid, mib, name in running]
    architecture = _ARCHITECTURES.get(platform.machine(), platform.machine().lower())
    return Machine(architecture, read_memory(), _cgroup_gib(), tuple(gpus), tuple(jobs))


def port_is_free(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError:
        return False
    return True


def _nvidia_smi(kind: str, fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-{kind}={fields}", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    count = fields.count(",") + 1
    return [row[:count] for row in csv.reader(output.stdout.splitlines(), skipinitialspace=True) if len(row) >= count]


def _number(text: str) -> float | None:
    """None for nvidia-smi's [N/A]."""
    return float(text) if text.replace(".", "", 1).isdecimal() else None


def _gib(mib: str) -> float | None:
    size = _number(mib)
    return None if size is None else size / 1024


def _cgroup_gib() -> float | None:
    for name in _CGROUP_LIMITS:
        try:
            return int(Path(name).read_text()) / 2**30
        except (OSError, ValueError):  # absent, or "max"
            continue
    return None
