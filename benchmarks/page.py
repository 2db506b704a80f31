"""Measure the sections of docs/performance.md one after another, each with the engines that it needs.

    python -m benchmarks.page [SECTION ...] [--trial]

Run it on an idle Linux machine. It finds its engines and data through the tests' variables, which docs/architecture.md
lists. Each section is printed as soon as it ends. If one fails, the others still run, and the exit status is 1.
"""

import argparse
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks.servers import Servers, process_group, tail, variable
from tests.support.servers import ROOT

SECTION_LIMIT_S = 900


@dataclass(frozen=True)
class Section:
    command: str
    """A module of `benchmarks`, and its arguments. `{data}` is the public data, and `{NAME.url}` one of `Servers`."""
    trial: str = ""
    """Further arguments that make it tiny."""

    @property
    def servers(self) -> list[str]:
        return re.findall(r"\{(\w+)\.", self.command)


# Sections that share an engine are neighbours, so that it starts once.
SECTIONS = {
    "overhead": Section("overhead --turns 5", "--turns 1 --decisions 300"),
    "pace": Section("pace --vllm {dry_one_question.url} one many", "--turns 4"),
    "wide": Section("wide.speed --vllm {dry_one_question.url}", "--turns 4"),
    "pace-four": Section("pace --vllm {dry.url} --llm2jev {dry_llm2jev.url} four", "--turns 4"),
    "states": Section(
        "states --vllm {dry.url} --llm2jev {dry_llm2jev.url} --rows 128 --at-once 8 128", "--rows 8 --at-once 8"
    ),
    "peers": Section(
        "peers --vllm {vllm.url} --llm2jev {llm2jev.url} --turns 5 --row-turns 1",
        "--turns 1 --rows 1 --state-tokens 100",
    ),
    "priority": Section("priority --vllm {vllm.url}", "--samples 1"),
    "replicas": Section("replicas {vllm.url} {second_vllm.url} --kill {second_vllm.pid}", "--states 1 --requests 8"),
    "embedded": Section("embedded --model HuggingFaceTB/SmolLM2-135M-Instruct --turns 5", "--turns 1"),
    "soak": Section("soak --requests 20000", "--requests 2000"),
    "stress": Section("stress"),
    "batch": Section("batch", "--rows 1000 --paced-rows 200"),
    "count": Section("count", "--rows 2000"),
    "encoder": Section("encoder --data {data}", "--rows 200 --turns 1 --decisions 10 --waits 1"),
    "calibrate": Section("calibrate_scale --data {data}", "--rows 300 600 --questions 2"),
    "spark": Section("spark {data} --rows 16000 --killed-rows 6400", "--rows 2000 --killed-rows 2000 --labels 1000"),
}


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = processor[1] if processor else platform.machine()
    return f"{len(os.sched_getaffinity(0))} CPUs, {name}; Python {platform.python_version()}"


def commit() -> str:
    return subprocess.check_output(
        ["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=ROOT, text=True
    ).strip()


def measure(section: Section, servers: Servers, trial: bool) -> None:
    """Print the section's output. Its progress goes to a log, of which only a failure shows the end."""
    servers.stop(keep=section.servers)
    values: dict[str, object] = {name: servers[name] for name in section.servers}
    if "{data}" in section.command:
        values["data"] = variable("ONELETTER_TEST_DATA")
    words = section.command.split()
    if trial:
        words += section.trial.split()
    module, *arguments = (word.format_map(values) for word in words)
    print(f"`python -m benchmarks.{shlex.join([module, *arguments])}`\n", flush=True)

    environment = dict(os.environ)
    if module == "spark":
        folders = [variable("ONELETTER_TEST_SPARK"), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    with tempfile.TemporaryFile("a+") as log, process_group(command, sys.stdout, log, environment) as process:
        if process.wait(SECTION_LIMIT_S):
            raise RuntimeError(f"it ended with status {process.returncode}:\n{tail(log)}")


def run(names: list[str], trial: bool) -> list[str]:
    """Return the sections that failed."""
    failed, servers = [], Servers()
    try:
        for name in names:
            print(f"## {name}\n", flush=True)
            began, load = time.monotonic(), os.getloadavg()[0]
            try:
                measure(SECTIONS[name], servers, trial)
            except (Exception, pytest.skip.Exception) as error:  # the tests' helpers skip where a variable is unset
                print(f"FAILED: {error}\n")
                failed.append(name)
                servers.stop()  # one of them may be the cause
            seconds = time.monotonic() - began
            print(f"{name}: {seconds:.0f} s with its engines; {machine()}; load {load:.1f} before; commit {commit()}\n")
            sys.stdout.flush()
    finally:
        servers.stop()
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; by default all")
    parser.add_argument("--trial", action="store_true", help="tiny sizes, which show only that each section runs")
    given = parser.parse_args()
    unknown = set(given.sections) - SECTIONS.keys()
    if unknown:
        parser.error(f"there is no section {min(unknown)!r}; the sections are {', '.join(SECTIONS)}")
    for name in list(os.environ):
        if name.endswith("_NUM_THREADS") or name.startswith("SHIM_"):  # measure what a user gets by default
            del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failed = run(given.sections or list(SECTIONS), given.trial)
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
