"""The engines and peers that `benchmarks.page` starts, from the variables that docs/architecture.md lists."""

import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import httpx

from tests.support.dry import dry_vllm
from tests.support.servers import ROOT, client, eventually, free_port, listens

START_S = 600
STOP_S = 20
VLLM_FLAGS = ["--enable-prompt-tokens-details", "--max-logprobs", "256", "--return-tokens-as-token-ids"]


@dataclass(frozen=True)
class Server:
    url: str
    pid: int | None = None


def variable(name: str) -> str:
    value = os.environ.get(name)
    if not value:
        raise LookupError(f"{name} is not set; docs/architecture.md describes it")
    return value


def tail(log: IO[str]) -> str:
    log.seek(0)
    return log.read()[-3000:]


@contextmanager
def process_group(
    command: Sequence[str], stdout: IO[str], stderr: IO[str], env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command. On the way out, end it and whatever it has started."""
    with subprocess.Popen(command, stdout=stdout, stderr=stderr, env=env, cwd=ROOT, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(STOP_S)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError), client(url) as server:
        return server.get("/health").is_success
    return False


@contextmanager
def _serve(command: Sequence[str]) -> Iterator[Server]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("a+") as log, process_group(command, log, log) as process:
        eventually(lambda: process.poll() is not None or (listens(port) and _is_healthy(url)), START_S)
        if process.poll() is not None:
            raise RuntimeError(f"{shlex.join(command)} did not start:\n{tail(log)}")
        yield Server(url, process.pid)


def _llm2jev(vllm: Server) -> AbstractContextManager[Server]:
    with client(vllm.url) as server:
        listed = server.get("/v1/models").json()["data"][0]
    command = [variable("ONELETTER_TEST_LLM2JEV"), "--backend", "vllm", "--url", vllm.url]
    return _serve([*command, "--model", listed["root"], "--served-model-name", listed["id"]])


@contextmanager
def _dry(*switches: str) -> Iterator[Server]:
    """llm2jev needs the two further flags."""
    overrides = ["args.max-logprobs=256", "args.return-tokens-as-token-ids=true"]
    with dry_vllm("spark", *switches, overrides=overrides) as url:
        yield Server(url)


class Servers:
    """Starts each server when it is first asked for, and keeps it for as long as one section after another uses it."""

    def __init__(self) -> None:
        self._running: dict[str, tuple[Server, ExitStack]] = {}

    def __getitem__(self, name: str) -> Server:
        if name not in self._running:
            stack = ExitStack()
            self._running[name] = (stack.enter_context(self._start(name)), stack)
        return self._running[name][0]

    def stop(self, keep: Sequence[str] = ()) -> None:
        for name in reversed(list(self._running)):
            if name not in keep:
                _, stack = self._running.pop(name)
                stack.close()

    def _start(self, name: str) -> AbstractContextManager[Server]:
        match name:
            case "vllm" | "second_vllm":
                return _serve([*shlex.split(variable("ONELETTER_TEST_VLLM_SERVE")), *VLLM_FLAGS])
            case "llm2jev":
                return _llm2jev(self["vllm"])
            case "dry":
                return _dry()
            case "dry_llm2jev":
                return _llm2jev(self["dry"])
            case "dry_one_question":
                return _dry("one-question")
        raise KeyError(name)
