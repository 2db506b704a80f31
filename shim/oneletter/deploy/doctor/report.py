"""Running all the checks of `oneletter doctor`, and their results as JSON that is safe to post in a bug report."""

import asyncio
import json
import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from pydantic import JsonValue

from oneletter import __version__
from oneletter.deploy import docker
from oneletter.deploy.doctor import host, live
from oneletter.deploy.doctor.config import SECRET, Finding, check_encoders, check_flags
from oneletter.deploy.machine import Machine
from oneletter.deploy.plan import Plan, home, without_home
from oneletter.deploy.recipe import Recipe, Selection, load, names
from oneletter.deploy.weights import hub_cache

FORMAT_VERSION = 1
_HIDDEN = "***"
_QUANTITY = re.compile(r"\d{1,6}(\.\d+)?[kmgtKMGT]?")


def examine(
    plan: Plan | None, machine: Machine, vllm: str | None, model: str | None, llama: str | None = None
) -> Iterator[Finding]:
    """A recipe on this machine, and the servers that are named, or else the recipe's own if that is running."""
    if plan:
        yield from examine_recipe(plan, machine, ask_vllm=not vllm)
    if vllm and plan:
        yield from asyncio.run(live.check_plan(plan, vllm))
    elif vllm:
        yield from asyncio.run(live.check_vllm(vllm, model))
    if llama:
        yield from asyncio.run(live.check_llama(llama, model))


def examine_recipe(plan: Plan, machine: Machine, *, ask_vllm: bool) -> Iterator[Finding]:
    yield from check_flags(plan)
    yield from check_encoders(plan)
    docker_finding = host.check_docker()
    yield docker_finding
    has_docker = docker_finding.status != "fail"
    state = docker.state(plan.site.container) if has_docker else None
    if state and not state.fingerprint:
        detail = f"{plan.site.container} is a container that oneletter did not start"
        yield Finding("docker", "fail", detail, "remove it, or add --set name=OTHER")
    running = bool(state and state.running and state.fingerprint)
    yield from host.check_machine(plan, machine, running=running)
    yield host.check_ports(plan, running=running)
    if has_docker:
        yield from host.check_image(plan, machine)
    yield from host.check_weights(plan, machine)
    if plan.site.low_memory_note.exists():
        yield Finding("host-memory", "warn", *plan.site.low_memory_note.read_text().split("; ", 1))
    if running and ask_vllm:
        yield from asyncio.run(live.check_plan(plan))


def fitting_recipe(machine: Machine) -> str:
    """The recipe to examine when the user names none."""
    if machine.is_spark:
        return "spark"
    return host.recipe_for_card(max((gpu.gib or 0 for gpu in machine.gpus), default=0))


def to_json(
    findings: Sequence[Finding], machine: Machine, plan: Plan | None, ignored: frozenset[str], **further: object
) -> str:
    """It holds no key, no GPU serial, no user name and none of the user's own words, so it can be posted as it is."""
    report = {
        "version": FORMAT_VERSION,
        "ok": not any(finding.status == "fail" and finding.check not in ignored for finding in findings),
        "ignored": sorted(ignored),
        "oneletter": __version__,
        "python": platform.python_version(),
        "machine": {
            "system": f"{platform.system()} {platform.release()}",
            "architecture": machine.architecture,
            "memory_gib": asdict(machine.memory) if machine.memory else None,
            "gpus": [{"name": gpu.name, "gib": gpu.gib, "driver": gpu.driver} for gpu in machine.gpus],
        },
        "recipe": _shareable(plan.recipe) if plan else None,
        "findings": [asdict(finding) for finding in findings],
    }
    text = json.dumps(report | further, indent=2)
    paths = [hub_cache(), home()]
    if plan:
        paths += plan.recipe.local_paths
    for path in sorted(paths, reverse=True):  # a file before its folder
        text = text.replace(json.dumps(str(path))[1:-1], _HIDDEN)
    return without_home(text)


def _shareable(recipe: Recipe) -> dict[str, object]:
    """A flag can hold anything, such as a prompt or a header. So text is kept only if a shipped recipe has it too."""
    ours = {text for name in names() for text in _texts(load(Selection(name)).model_dump(mode="json"))}

    def shown(name: str, value: JsonValue) -> JsonValue:
        if SECRET.search(name):
            return _HIDDEN
        if isinstance(value, dict):
            return {key: shown(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [shown(name, item) for item in value]
        if isinstance(value, str) and value not in ours and not _QUANTITY.fullmatch(value):
            return _HIDDEN
        return value

    settings = recipe.model_dump(mode="json", exclude={"switches"})
    free = ("summary", "gpus", "args", "env", "shim", "docker", "on_spark", "kubernetes")
    return settings | {name: shown(name, settings[name]) for name in free}


def _texts(value: JsonValue) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value
