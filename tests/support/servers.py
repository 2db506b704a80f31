"""Real servers on loopback for tests: any ASGI application on a thread, and the shim on a thread or as a process."""

import asyncio
import contextlib
import itertools
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import uvicorn

from oneletter.decide.factory import ProfileWatcher, open_decider
from oneletter.deploy.machine import port_is_free
from oneletter.server.app import create_app
from oneletter.server.limits import BoundedProtocol
from oneletter.settings import Settings

ROOT = Path(__file__).parents[2]


def eventually(check, timeout_s=60):
    """Wait until `check()` is true, and return its value."""
    deadline = time.monotonic() + timeout_s
    while not (value := check()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


_FIRST_PORT = 12000 + 2000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10)  # a range for each worker
_PORTS = itertools.islice(itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 2000)), os.getpid() % 2000, None)


def free_port():
    """From below the range that the system hands out, where nothing takes it before its server does."""
    return next(port for port in _PORTS if port_is_free("127.0.0.1", port))


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class _Server(uvicorn.Server):
    async def main_loop(self):  # uvicorn's own looks for the stop flag only ten times a second
        while not self.should_exit:
            await asyncio.sleep(0.01)


@contextlib.contextmanager
def _on_thread(open_app, port, **options):
    listener = socket.create_server(("127.0.0.1", port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    servers = []

    async def run():
        async with open_app() as app:
            config = uvicorn.Config(
                app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=1, **options
            )
            servers.append(_Server(config))
            await servers[0].serve([listener])

    thread = threading.Thread(target=lambda: asyncio.run(run()), daemon=True)
    thread.start()
    try:
        eventually(lambda: not thread.is_alive() or (servers and servers[0].started), 300)
        assert thread.is_alive(), "the server did not start"
        yield url
    finally:
        for server in servers:
            server.should_exit = True
        thread.join()
        listener.close()


def running(app, port=0):
    """Serve an ASGI application, and yield its URL."""
    return _on_thread(lambda: contextlib.nullcontext(app), port, lifespan="off")


def running_shim(decider=None, at_port=0, **settings):
    """Serve the shim with these settings, and yield its URL. It answers from `decider` if one is given."""
    settings = Settings(**settings)

    @contextlib.asynccontextmanager
    async def open_app():
        keeper = ProfileWatcher()
        async with contextlib.nullcontext(decider) if decider else open_decider(settings, keeper) as opened:
            yield create_app(settings, opened, keeper)

    return _on_thread(open_app, at_port, lifespan="on", http=BoundedProtocol)


def client(url, **options):
    return httpx.Client(base_url=url, trust_env=False, timeout=120, verify=False, **options)


@dataclass
class ShimProcess:
    process: subprocess.Popen
    log: Path
    url: str = ""

    def output(self):
        return self.log.read_text()


@contextlib.contextmanager
def shim_process(*arguments, command=(sys.executable, "-m", "oneletter", "serve"), env=None, cwd=None):
    """Run `oneletter serve` on a free port, as a user would."""
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        environment = {**os.environ, "SHIM_PORT": "0", **(env or {})}
        process = subprocess.Popen([*command, *arguments], stdout=log, stderr=log, env=environment, cwd=cwd)
        shim = ShimProcess(process, Path(log.name))
        try:
            eventually(lambda: "Serving on" in shim.output() or process.poll() is not None, 300)
            assert process.poll() is None, shim.output()
            shim.url = re.search(r"Serving on (\S+)", shim.output())[1]
            yield shim
        finally:
            process.terminate()
            process.wait()
