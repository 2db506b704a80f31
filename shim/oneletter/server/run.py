"""Running the server: its socket, its start-up, its worker processes and its shutdown."""

import asyncio
import contextlib
import gc
import json
import logging
import multiprocessing
import multiprocessing.connection
import os
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.context import SpawnProcess

import uvicorn

from oneletter.decide.factory import ProfileWatcher, open_decider
from oneletter.decide.protocol import Decider
from oneletter.errors import OneletterError, ProfileMismatch, SetupError, UsageError
from oneletter.schemas.reply import ModelStatus
from oneletter.schemas.request import Noul, Options, Request
from oneletter.server.app import create_app
from oneletter.server.decision_log import DecisionLog
from oneletter.server.limits import KEEP_ALIVE_S, BoundedProtocol
from oneletter.server.metrics import SHARED_FOLDER_VARIABLE
from oneletter.settings import Settings

_GC_THRESHOLD = 20_000
_GIL_SWITCH_S = 0.0005  # how long the event loop waits for the GIL, each time, while a thread computes

_SDK_TIMEOUT_S = 10
_WARM_UP_WORDS = (96, 384, 1536)
_LONG_ENOUGH_S = 1.0  # a shorter read is mostly fixed costs

_YOUR_TEXT = "Put a text like your labelled rows here."
_EXAMPLE: dict[str, object] = {
    "state": "The parcel arrived smashed.",
    "questions": {"damaged": {"type": "noul", "instructions": "Was it damaged?"}},
}


def serve(settings: Settings) -> None:
    """Serve until told to stop."""
    if not (settings.on_loopback or settings.api_key or settings.allow_open):
        raise UsageError(f"anyone who can reach {settings.host} could use it", "set SHIM_API_KEY, or pass --allow-open")
    if settings.workers > 1 and _uses_embedded_model(settings):
        raise UsageError("each worker would load its own copy of the embedded model", "use --workers with --vllm")
    if settings.record:
        DecisionLog(settings.record).create()
    # The port is bound first, so that a busy one is found before a long download.
    with _bind(settings.host, settings.port) as listener:
        if settings.workers == 1:
            _run_server(settings, listener, announce=True)
        else:
            _supervise_workers(settings, listener)


def tune_collector() -> None:
    """Requests in flight hold many young objects and few cycles, so the default collector mostly wastes its time."""
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)


def _uses_embedded_model(settings: Settings) -> bool:
    return not (settings.engine_url or settings.backends or settings.no_model)


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    if sys.platform != "win32":  # there, it would let a second server take a port that is in use
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        cause = f"cannot listen on {host}:{port} ({error.strerror})"
        raise UsageError(cause, "choose another --port or --host") from None
    return listener


# One server process


def _run_server(settings: Settings, listener: socket.socket, *, announce: bool) -> None:
    _configure_logging()
    with contextlib.suppress(KeyboardInterrupt), asyncio.Runner(loop_factory=_loop_factory()) as runner:
        # A handler of our own keeps asyncio from deferring Ctrl-C until a download has finished.
        signal.signal(signal.SIGINT, partial(signal.default_int_handler))
        runner.run(_serve(settings, listener, announce))


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger = logging.getLogger("oneletter")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    logging.getLogger("python_multipart").disabled = True  # its warnings quote bytes of the body


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop] | None:
    if sys.platform == "win32":
        return None
    import uvloop

    return uvloop.new_event_loop


async def _serve(settings: Settings, listener: socket.socket, announce: bool) -> None:
    profiles = ProfileWatcher()
    async with open_decider(settings, profiles) as decider:
        await _check_model(settings, decider)
        if _uses_embedded_model(settings):
            print(await _warm_up(decider), flush=True)
        example: dict[str, object] | None = _EXAMPLE
        if settings.no_model:
            example = _calibrated_example(await decider.describe())

        config = uvicorn.Config(
            create_app(settings, decider, profiles),
            http=BoundedProtocol,
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        # uvicorn raises the signal again once it has drained, when all that is left is to close in order.
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop_signal, lambda *_: None)
        tune_collector()
        sys.setswitchinterval(_GIL_SWITCH_S)

        listener.listen(config.backlog)
        if announce:
            print(_greeting(settings, listener, example), flush=True)
        await uvicorn.Server(config).serve([listener])


async def _check_model(settings: Settings, decider: Decider) -> None:
    """Refuse to start on a fault that waiting cannot mend. A remote engine may yet come up, so it is let off."""
    if not (settings.engine_url or settings.backends):
        await decider.describe()
    elif settings.profile:
        try:
            await decider.describe()
        except ProfileMismatch:
            raise
        except OneletterError:
            pass


async def _warm_up(decider: Decider) -> str:
    """Run the embedded model on longer and longer states, and say how long a prompt this machine can take."""
    status = await decider.describe()
    context = status.limits.context_tokens or 0
    tokens, seconds = await _time_decision(decider, words=1)
    for words in _WARM_UP_WORDS:
        if 2 * words > context:
            break
        tokens, seconds = await _time_decision(decider, words)
        if seconds >= _LONG_ENOUGH_S:
            break

    tokens_in_timeout = tokens / seconds * _SDK_TIMEOUT_S
    rounded = int(float(f"{tokens_in_timeout:.2g}"))  # to two significant digits
    if rounded >= context:
        return f"On this machine, a prompt of the whole context ({context:,} tokens) fits in the SDKs' 10 s timeout."
    return f"On this machine, about {rounded:,} tokens fit in the SDKs' 10 s timeout. For more, raise it in the client."


async def _time_decision(decider: Decider, words: int) -> tuple[int, float]:
    """The tokens computed for a state of so many words, and the seconds that they took."""
    state = str(words) + " and" * words  # each state starts differently, so that none is cached
    request = Request(state=state, questions={"q": Noul(instructions="Is it?")}, x_options=Options(raw=True))
    started = time.perf_counter()
    reply = await decider.decide(request)
    seconds = time.perf_counter() - started
    return reply.usage.x_computed_tokens or reply.usage.input_tokens, seconds


def _calibrated_example(status: ModelStatus) -> dict[str, object] | None:
    """A request for the profile's shortest question, since a server with no model answers no others.

    None if the profile is too old to hold any wording.
    """
    examples: list[dict[str, object]] = []
    for known in status.questions or []:
        if known.question is None:
            continue
        state: object = _YOUR_TEXT
        if known.state_fields:
            state = dict.fromkeys(known.state_fields, _YOUR_TEXT)
        examples.append({"state": state, "questions": {known.id: known.question.model_dump(exclude_none=True)}})
    return min(examples, key=lambda example: len(json.dumps(example)), default=None)


def _greeting(settings: Settings, listener: socket.socket, example: dict[str, object] | None) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    url = f"http://{host}:{port}"

    path = "/v1/systemone" if example else "/health"
    curl = f"curl {url}{path}"
    if settings.api_key:
        curl += ' -H "Authorization: Bearer $SHIM_API_KEY"'
    if example:
        curl += f" -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(example))}"
    return f"Serving on {url} (open it in a browser for the playground). Try:\n\n{curl}\n"


# Several worker processes


def _supervise_workers(settings: Settings, listener: socket.socket) -> None:
    """Workers share the socket. When one ends, all do, and whatever runs the server restarts it."""
    with tempfile.TemporaryDirectory(prefix="oneletter-metrics-") as folder:
        os.environ[SHARED_FOLDER_VARIABLE] = folder
        workers = [
            SpawnProcess(target=_run_worker, args=(settings, listener), kwargs={"announce": index == 0})
            for index in range(settings.workers)
        ]
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            for worker in workers:
                worker.start()
            multiprocessing.connection.wait([worker.sentinel for worker in workers])
            raise SetupError("a worker stopped, so the server did; the lines above have the cause")
        except KeyboardInterrupt:
            pass
        finally:
            listener.close()
            running = [worker for worker in workers if worker.is_alive()]
            for worker in running:
                worker.terminate()
            for worker in running:
                worker.join()


def _run_worker(settings: Settings, listener: socket.socket, *, announce: bool) -> None:
    orphaned = threading.Event()
    threading.Thread(target=_stop_with_supervisor, args=(orphaned,), daemon=True).start()
    try:
        _run_server(settings, listener, announce=announce)
    except OneletterError as error:
        sys.exit(f"oneletter: {error.message}")
    finally:
        if orphaned.is_set():
            shutil.rmtree(os.environ[SHARED_FOLDER_VARIABLE], ignore_errors=True)


def _stop_with_supervisor(orphaned: threading.Event) -> None:
    """A supervisor that is killed cannot stop its workers, and they would hold the port against its successor."""
    supervisor = multiprocessing.parent_process()
    assert supervisor
    supervisor.join()
    orphaned.set()
    os.kill(os.getpid(), signal.SIGTERM)
