"""`up` and `down`: from a plan to a checked endpoint, and back."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass, field, replace

from oneletter.decide.factory import Server, open_decider
from oneletter.deploy import docker, overlay, weights
from oneletter.deploy.background import BackgroundProcess
from oneletter.deploy.doctor import host, live
from oneletter.deploy.doctor.config import CheckFailed, Finding, check_encoders, check_flags, require
from oneletter.deploy.doctor.probes import WARM_UP
from oneletter.deploy.machine import Machine
from oneletter.deploy.plan import KEY_VARIABLE, Plan, Site, home, prepare_profiles
from oneletter.errors import EngineError, OneletterError, SetupError
from oneletter.files import locked
from oneletter.http import Http
from oneletter.settings import reveal

_LOG_LINES = 25
_REPORT_EVERY_S = 10
_SHORTEST_POLL_S = 0.2
_LONGEST_POLL_S = 2.0
_SHIM_START_S = 120


@dataclass(frozen=True)
class Launcher:
    """Checks, prepares and starts a plan on this machine, and says what it is doing."""

    machine: Machine
    say: Callable[[str], None]
    ignored: frozenset[str] = frozenset()
    findings: list[Finding] = field(default_factory=list)
    """The results of every check made so far."""

    def up(self, plan: Plan) -> None:
        """If interrupted, it stops what it started. If a later stage fails, a loaded vLLM is kept for the next try."""
        with docker.sigterm_as_ctrl_c(), _lock(plan.site):
            self._require([*check_flags(plan), *check_encoders(plan), host.check_docker()])
            running = is_running(plan)
            self._require([host.check_ports(plan, running=running)])
            if running:
                self.say(f"Reusing {plan.site.container}")
            else:
                plan = self._prepare(plan)
            try:
                if not running:
                    self._start_vllm(plan)
                self._start_services(plan)
            except KeyboardInterrupt:
                if not running:
                    with docker.defer_interrupts():
                        self.say("Interrupted: stopping what was started")
                        down(plan.site)
                raise

    def prepare(self, plan: Plan, *, pod: bool = False) -> None:
        """Put in place everything that the printed commands need."""
        with docker.sigterm_as_ctrl_c(), _lock(plan.site):
            self._require(check_flags(plan))
            if pod:
                self._require(host.check_machine(plan, self.machine))
                self._require(host.check_weights(plan, self.machine))
                self._write_files(plan)
                return
            self._require([host.check_docker()])
            prepare_profiles(plan.shim)
            if is_running(plan):
                raise SetupError(f"{plan.site.container} is running", f"stop it with `oneletter down {plan.site.name}`")
            ready = self._prepare(plan)
            docker.remove(plan.site.container)  # a stopped one of ours, which holds the name
        if ready.linked:
            raise SetupError(f"{ready.linked[0]} is outside {plan.weights_root}; copy it in, or use plain `up`")
        if ready.container() != plan.container():
            raise SetupError(f"this image keeps vLLM elsewhere; print again with --set package={ready.package}")

    def _prepare(self, plan: Plan) -> Plan:
        """The quick checks come first and the long download last, so that a fault shows early."""
        recipe = plan.recipe
        self._require(host.check_machine(plan, self.machine))
        self._require(host.check_weights(plan, self.machine))
        if docker.image_architecture(recipe.image) is None:
            self.say(f"Pulling {recipe.image}")
            docker.pull(recipe.image)
        self._require(host.check_image(plan, self.machine))
        if recipe.overlay:
            self.say(f"Preparing the `{recipe.overlay}` overlay")
            manifest = overlay.load(recipe.overlay)
            mounts = overlay.prepare(manifest, plan.site.overlay, recipe.image, clone=recipe.clone)
            plan = replace(plan, package=mounts[0].target.removesuffix(f"/{manifest.files[0].target}"))
        return self._write_files(plan)

    def _write_files(self, plan: Plan) -> Plan:
        recipe = plan.recipe
        if plan.draft_vocab and not recipe.draft_vocab.file:
            overlay.fetch_draft_vocabulary(overlay.load("filed"), plan.draft_vocab, clone=recipe.clone)
        folder = weights.find_whole(recipe.weights)
        if not folder:
            folder = weights.fetch(recipe.weights, self.say)
            self._require(host.check_checkpoint(recipe, folder))
        plan.write_backends()
        weights.copy_tokenizer(folder, plan.site.tokenizer)
        for cache in plan.caches:
            cache.host.mkdir(parents=True, exist_ok=True)
        return plan.with_linked_files(weights.build_model_dir(folder, plan.model_dir, rename=recipe.weights.rename))

    def _start_vllm(self, plan: Plan) -> None:
        down(plan.site)  # what is left of an earlier run, whose container has stopped
        self._require([host.check_ports(plan)])  # again, since the download may have taken hours
        self.say(f"Starting {plan.site.container}; its log is at `docker logs -f {plan.site.container}`")
        docker.run(plan.container())

    def _start_services(self, plan: Plan) -> None:
        watch = BackgroundProcess(plan.site.folder, "watch")
        if plan.spark_gib and not watch.process():
            watch.start(["down", plan.site.name, "--on-low-memory"], {})
        try:
            self._await_vllm(plan)
            self.say("Warming up: the first decision compiles kernels")
            self._require(asyncio.run(live.check_plan(plan)))
            self._start_shim(plan)
            if plan.spark_gib and not watch.process():
                raise SetupError(f"the memory watch has ended: {watch.last_line()}")
        except SetupError as error:
            self._require_alive(plan.site)
            how = ""
            if isinstance(error, CheckFailed):
                how = f", with --ignore {error.check} to serve even so"
            kept = f"vLLM is still running: run this again to reuse it{how}, or `oneletter down {plan.site.name}`"
            raise SetupError(f"{error.message}. {kept}") from None

    def _await_vllm(self, plan: Plan) -> None:
        shown, reported = "", 0.0
        for elapsed in _polls(plan.recipe.start_timeout_s):
            state = docker.state(plan.site.container)
            if not (state and state.running):
                raise SetupError("vLLM has stopped")
            if asyncio.run(_health(plan.vllm_url)) == 200:
                return
            if elapsed - reported >= _REPORT_EVERY_S:
                line = "".join(docker.last_lines(plan.site.container, 1, hiding=KEY_VARIABLE))
                news = "loading" if line == shown else line[:150]
                self.say(f"{elapsed // 60:3.0f}:{int(elapsed % 60):02} {news}")
                shown, reported = line, elapsed
        raise SetupError(f"vLLM is not ready after {plan.recipe.start_timeout_s:g} s (start_timeout_s)")

    def _require_alive(self, site: Site) -> None:
        """Where the container has ended, that is the cause, whatever else failed after it."""
        if site.low_memory_note.exists():
            raise SetupError(site.low_memory_note.read_text())
        state = docker.state(site.container)
        if state is None:
            raise SetupError(f"{site.container} was removed while it was starting")
        if not state.running:
            self.say("\n".join(docker.last_lines(site.container, _LOG_LINES, hiding=KEY_VARIABLE)))
            how = "was killed for want of memory" if state.oom_killed else f"ended with status {state.exit_code}"
            raise SetupError(
                f"{site.container} {how}; its last lines are above, and all in `docker logs {site.container}`"
            )

    def _start_shim(self, plan: Plan) -> None:
        shim = BackgroundProcess(plan.site.folder, "shim")
        env = plan.shim_env(plan.tokenizer) | {"SHIM_VLLM_API_KEY": os.environ.get(KEY_VARIABLE, "")}
        if not shim.runs_as(plan.shim_args(), env):
            shim.stop()
            plan.write_backends()
            self.say(f"Starting the shim; its log is {shim.log}")
            shim.start(plan.shim_args(), env)
        _await_shim(plan, shim)
        asyncio.run(_first_decision(plan))

    def _require(self, findings: Iterable[Finding]) -> None:
        found = list(findings)
        self.findings.extend(found)
        for finding in found:
            self.say(str(finding))
        require(found, self.ignored)


def is_running(plan: Plan) -> bool:
    """Whether this very plan's container runs. Raises where another is in its way."""
    name, state = plan.site.container, docker.state(plan.site.container)
    if state and state.fingerprint is None:
        raise SetupError(f"{name} is a container that oneletter did not start", "remove it, or add --set name=OTHER")
    if state and state.running and state.fingerprint != plan.fingerprint:
        raise SetupError(f"{name} is running with other settings", f"stop it with `oneletter down {plan.site.name}`")
    return bool(state and state.running)


def deployed() -> list[Site]:
    """The deployments that have a container or a background process. Either may be left without the other."""
    with_processes = {path.parent.name for path in home().glob("deployments/*/*.pid")}
    return [Site(name) for name in sorted(with_processes | set(docker.recipes()))]


def down(site: Site) -> bool:
    """The shim first, so that its requests finish, and the watch last. False if there was nothing to stop."""
    stopped = BackgroundProcess(site.folder, "shim").stop()
    state = docker.state(site.container)
    if state and state.fingerprint:
        docker.stop(site.container)
        docker.remove(site.container)
        stopped = True
    BackgroundProcess(site.folder, "watch").stop()
    site.low_memory_note.unlink(missing_ok=True)
    return stopped


def _lock(site: Site) -> AbstractContextManager[None]:
    site.folder.mkdir(parents=True, exist_ok=True)
    return locked(site.folder / "up", f"wait for that `oneletter up {site.name}`")


def _await_shim(plan: Plan, shim: BackgroundProcess) -> None:
    for _ in _polls(_SHIM_START_S):
        if asyncio.run(_health(plan.shim_url)) is not None:
            return
        if not shim.process():
            raise SetupError(f"the shim did not start: {shim.last_line()}")
    raise SetupError(f"the shim is not listening after {_SHIM_START_S} s", f"see {shim.log}")


async def _first_decision(plan: Plan) -> None:
    async with open_decider(Server(plan.shim_url, reveal(plan.shim.api_key))) as remote:
        try:
            await remote.decide(WARM_UP)
        except OneletterError as error:
            raise SetupError(f"the shim gave no decision: {error.message}") from None


async def _health(url: str) -> int | None:
    """The status of GET /health, or None if nothing answers.

    The polling around this stays outside the event loop, which would delay or lose a Ctrl-C during a call to Docker.
    """
    async with aclosing(Http(url, timeout_s=5)) as server:
        try:
            return (await server.get("/health")).status
        except EngineError:
            return None


def _polls(limit_s: float) -> Iterator[float]:
    """Yields the seconds so far until `limit_s`. The pauses in between grow as time passes."""
    start = time.monotonic()
    elapsed = 0.0
    while elapsed < limit_s:
        yield elapsed
        time.sleep(min(max(elapsed / 10, _SHORTEST_POLL_S), _LONGEST_POLL_S))
        elapsed = time.monotonic() - start
