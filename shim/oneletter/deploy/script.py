"""A plan as text to take elsewhere: shell commands that paste as they are, or a Compose file."""

import os
import re
import shlex
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from oneletter import __version__
from oneletter.deploy import overlay
from oneletter.deploy.docker import GRACE_S, Mount
from oneletter.deploy.plan import KEY_VARIABLE, Plan
from oneletter.deploy.recipe import Selection
from oneletter.files import shipped

_SAME_PATH_MOUNT = re.compile(r'type=bind,("?)source=(.*),\1target=\2(,readonly)?$', re.DOTALL)
_BACKENDS_INSIDE = "/backends.json"
_PASS_KEY = f'SHIM_VLLM_API_KEY="${{{KEY_VARIABLE}:-}}"'


def docker_commands(plan: Plan, selection: Selection) -> str:
    container = plan.container()
    run = _command([*container.run_words(), *_by_flag(container.args)])
    steps = [f"{_prepare(plan, selection)} &&\n{run}", *_watch(plan), _shim(plan)]
    return "\n\n".join([_header(plan), *steps]) + "\n"


def pod_commands(plan: Plan, selection: Selection) -> str:
    """For a shell inside the image, where nothing can be mounted."""
    container = plan.container(mounted=False)
    steps, undo = [_prepare(plan, selection, "--pod")], []
    if name := plan.recipe.overlay:
        where = ["--to", plan.package or overlay.load(name).package]
        clone = ["--from", str(plan.recipe.clone)] if plan.recipe.clone else []
        steps.append(_command([["oneletter", "overlay", "apply", name, *where, *clone]]))
        undo = [_comment("To put the stock files back: " + _command([["oneletter", "overlay", "undo", name, *where]]))]
    serve = _command([["env"], *_assignments(container.env), ["vllm", "serve"], *_by_flag(container.args)])
    start = " &&\n".join([*steps, f"{{ {serve} & }}"])
    return "\n\n".join([_header(plan), start, _shim(plan), *undo]) + "\n"


def compose_file(plan: Plan, selection: Selection) -> str:
    container = plan.container()
    devices = {"count": "all"} if container.gpus == "all" else {"device_ids": container.gpus.split(",")}
    health = f"import urllib.request as r; r.build_opener(r.ProxyHandler({{}})).open('{plan.vllm_url}/health')"
    vllm = {
        "image": container.image,
        "container_name": container.name,
        "labels": container.labels,
        "network_mode": "host",
        "ipc": "host",
        "ulimits": {"memlock": -1},
        "deploy": {
            "resources": {"reservations": {"devices": [{"driver": "nvidia", "capabilities": ["gpu"]} | devices]}}
        },
        "stop_grace_period": f"{GRACE_S}s",
        "environment": _literals(container.env) | dict.fromkeys(container.secrets),
        "volumes": [_volume(mount) for mount in container.mounts],
        "command": [_literal(word) for word in container.args],
        "healthcheck": {
            "test": ["CMD", "python3", "-c", health],
            "interval": "10s",
            "start_period": f"{plan.recipe.start_timeout_s:.0f}s",
        },
    }
    notes = [_header(plan), _comment("First:\n" + _prepare(plan, selection))]
    notes += [_comment(f"Once it is up:\n{command}") for command in _watch(plan)]
    project = re.sub(r"[^a-z0-9_-]", "-", container.name.lower())
    document = {"name": project, "services": {"vllm": vllm, "shim": _shim_service(plan)}}
    return "\n".join([*notes, yaml.safe_dump(document, sort_keys=False, width=120)])


def _shim_service(plan: Plan) -> dict[str, object]:
    """Its files are not mounted at the host's paths, since it is not root and those may be under /root."""
    checkout = shipped("assets").parent
    extras: dict[str, object] = {"pull_policy": "never"}  # a registry's `oneletter` would be a stranger's
    if (checkout / "Dockerfile").is_file():
        extras = {"build": _literal(str(checkout)), "pull_policy": "build"}
    env, mounts = plan.shim_env(), []
    keys = {"SHIM_API_KEY": None, "SHIM_VLLM_API_KEY": f"${{{KEY_VARIABLE}:-}}"}
    if plan.recipe.relay:
        mounts.append(Mount(plan.site.backends, _BACKENDS_INSIDE))
        keys[KEY_VARIABLE] = None  # that file names it
    if profile := plan.shim.profile:
        env["SHIM_PROFILE"] = f"/profile/{profile.name}"
        mounts.append(Mount(profile.absolute(), env["SHIM_PROFILE"]))
    if log := plan.shim.record:
        env["SHIM_RECORD"] = f"/record/{log.name}"
        mounts.append(Mount(log.absolute().parent, "/record", writable=True))
        extras["user"] = f"{os.getuid()}:{os.getgid()}"  # only the log's owner may read it
    return {
        "image": f"oneletter:{__version__}",
        **extras,
        "network_mode": "host",
        "depends_on": {"vllm": {"condition": "service_healthy"}},
        "environment": _literals(env) | keys,
        "volumes": [_volume(mount) for mount in mounts],
        "command": [_literal(word) for word in plan.shim_args(_BACKENDS_INSIDE)],
    }


def _volume(mount: Mount) -> dict[str, object]:
    paths = _literals({"source": str(mount.host), "target": mount.target})
    return {"type": "bind", **paths, "read_only": not mount.writable, "bind": {"create_host_path": False}}


def _literal(text: str) -> str:
    return text.replace("$", "$$")  # or Compose would read a variable


def _literals(values: Mapping[str, str]) -> dict[str, str | None]:
    return {name: _literal(value) for name, value in values.items()}


def _header(plan: Plan) -> str:
    weights = plan.recipe.weights
    lines = [f"{plan.recipe.name}: {plan.recipe.summary}", f"Weights: {weights.folder or weights.sources[0]}"]
    if plan.recipe.switches:
        lines.append(f"Switches for --with: {', '.join(plan.recipe.switches)}")
    if plan.spark_gib:
        lines.append(f"The memory budget is for a Spark with {plan.spark_gib:.2f} GiB")
    return _comment("\n".join(lines))


def _prepare(plan: Plan, selection: Selection, *flags: str) -> str:
    if plan.spark_gib and (share := plan.recipe.flags.gpu_memory_utilization):
        # So that the machine where this is pasted checks the very figure that it will run.
        pinned = dict.fromkeys([*selection.overrides, f"args.gpu-memory-utilization={share}"])
        selection = replace(selection, overrides=list(pinned))
    return _command([["oneletter", "up", *selection.words(), "--prepare", *flags]])


def _watch(plan: Plan) -> list[str]:
    return [f"nohup oneletter down {plan.site.name} --on-low-memory >&2 &"] if plan.spark_gib else []


def _shim(plan: Plan) -> str:
    env = [["env"], *_assignments(plan.shim_env())] if plan.shim_env() else []
    return f"{_PASS_KEY} \\\n  " + _command([*env, ["oneletter", *plan.shim_args()]])


def _assignments(env: Mapping[str, str]) -> list[list[str]]:
    return [[f"{name}={value}"] for name, value in env.items()]


def _by_flag(words: Sequence[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def _command(lines: Iterable[Sequence[str]]) -> str:
    return " \\\n  ".join(" ".join(map(quote, line)) for line in lines)


def quote(word: str) -> str:
    """One shell word. The home folder is spelt $HOME, so that commands printed on a laptop paste on the server."""
    # A mount's target follows the host's home only where it repeats the source: /root may be the image's own.
    start = "(?<==)" if _SAME_PATH_MOUNT.match(word) else "(?:^|(?<==)(?<!target=))"
    pieces = re.split(f"{start}{re.escape(str(Path.home()))}(?=/)", word)
    if len(pieces) == 1:
        return shlex.quote(word)
    if not re.search(r'["$`\\!]', "".join(pieces)):
        return '"' + "$HOME".join(pieces) + '"'
    return '"$HOME"'.join(shlex.quote(piece) if piece else "" for piece in pieces)


def _comment(text: str) -> str:
    return textwrap.indent(text, "# ", lambda line: True)
