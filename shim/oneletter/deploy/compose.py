"""A plan as text to take elsewhere: shell commands, or a Compose file."""

import os
import re
import shlex
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from oneletter import __version__
from oneletter.deploy import overlay
from oneletter.deploy.docker import GRACE_S, Container, Mount
from oneletter.deploy.plan import KEY_VARIABLE, Plan, alarms_folder, encoder_folders
from oneletter.deploy.recipe import Selection
from oneletter.deploy.weights import hub_cache
from oneletter.errors import UsageError
from oneletter.files import shipped

_SAME_PATH_MOUNT = re.compile(r'type=bind,("?)source=(.*),\1target=\2(,readonly)?$', re.DOTALL)
_PASS_KEY = f'SHIM_VLLM_API_KEY="${{{KEY_VARIABLE}:-}}"'
_BACKENDS_INSIDE = "/backends.json"
_TOKENIZER_INSIDE = "/tokenizer"
# Compose's key for each flag of `docker run` that takes one value, and for each that can be repeated.
_SINGLE = {"network": "network_mode", "memory": "mem_limit", "memory-swap": "memswap_limit", "cpuset-cpus": "cpuset"}
_SINGLE |= {flag: flag.replace("-", "_") for flag in ("shm-size", "read-only", "pids-limit", "cgroup-parent")}
_SINGLE |= {flag: flag for flag in ("ipc", "pid", "cpus", "user", "init", "restart", "runtime", "privileged")}
_REPEATED = {"volume": "volumes", "device": "devices", "publish": "ports", "add-host": "extra_hosts", "tmpfs": "tmpfs"}
_REPEATED |= {flag: flag.replace("-", "_") for flag in ("cap-add", "cap-drop", "security-opt", "group-add", "env-file")}


def docker_commands(plan: Plan, selection: Selection) -> str:
    """The shell commands that do what `up` does."""
    container = plan.container()
    run = _command([*container.run_words(), *_group_by_flag(container.args)])
    steps = [f"{prepare_command(plan, selection)} &&\n{run}", *watch_commands(plan), _shim_command(plan)]
    return "\n\n".join([header(plan), *steps]) + "\n"


def pod_commands(plan: Plan, selection: Selection) -> str:
    """For a shell inside the image, where nothing can be mounted."""
    container = plan.container(mounted=False)
    steps, undo = [prepare_command(plan, selection, "--pod")], []
    name = plan.recipe.overlay
    if name:
        where = ["--to", plan.package or overlay.load(name).package]
        apply = ["oneletter", "overlay", "apply", name, *where]
        if plan.recipe.clone:
            apply += ["--from", str(plan.recipe.clone)]
        steps.append(_command([apply]))
        undo = [comment("To put the stock files back: " + _command([["oneletter", "overlay", "undo", name, *where]]))]
    serve = _command([["env"], *_assignments(container.env), ["vllm", "serve"], *_group_by_flag(container.args)])
    start = " &&\n".join([*steps, f"{{ {serve} & }}"])
    notes = [header(plan), *omitted_flags_note(plan.recipe.docker, "ask the pod's host for them")]
    return "\n\n".join(["\n".join(notes), start, _shim_command(plan), *undo]) + "\n"


def header(plan: Plan) -> str:
    weights = plan.recipe.weights
    lines = [f"{plan.recipe.name}: {plan.recipe.summary}", f"Weights: {weights.folder or weights.sources[0]}"]
    if plan.recipe.switches:
        lines.append(f"Switches for --with: {', '.join(plan.recipe.switches)}")
    if plan.spark_gib:
        lines.append(f"The memory budget is for a Spark with {plan.spark_gib:.2f} GiB")
    return comment("\n".join(lines))


def omitted_flags_note(flags: Iterable[str], advice: str) -> list[str]:
    """A note on those of the recipe's Docker flags that this form cannot carry."""
    named = ", ".join(f"--{flag}" for flag in flags)
    if not named:
        return []
    return [comment(f"Docker flags that are left out: {named}; {advice}")]


def prepare_command(plan: Plan, selection: Selection, *flags: str) -> str:
    share = plan.recipe.flags.gpu_memory_utilization
    if plan.spark_gib and share:
        # So that the machine where this is pasted checks the very figure that it will run.
        pinned = dict.fromkeys([*selection.overrides, f"args.gpu-memory-utilization={share}"])
        selection = replace(selection, overrides=list(pinned))
    return _command([["oneletter", "up", *selection.words(), "--prepare", *flags]])


def watch_commands(plan: Plan) -> list[str]:
    if not plan.spark_gib:
        return []
    return [f"nohup oneletter down {plan.site.name} --on-low-memory >&2 &"]


def _shim_command(plan: Plan) -> str:
    lines = [["oneletter", *plan.shim_args()]]
    env = plan.shim_env(plan.tokenizer)
    if env:
        lines = [["env"], *_assignments(env), *lines]
    return f"{_PASS_KEY} \\\n  " + _command(lines)


def _assignments(env: Mapping[str, str]) -> list[list[str]]:
    return [[f"{name}={value}"] for name, value in env.items()]


def _group_by_flag(words: Sequence[str]) -> list[list[str]]:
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
    if _SAME_PATH_MOUNT.match(word):
        start = "(?<==)"  # after any equals sign
    else:
        start = "(?:^|(?<==)(?<!target=))"  # at the start, or after any equals sign but a mount target's
    pieces = re.split(f"{start}{re.escape(str(Path.home()))}(?=/)", word)
    if len(pieces) == 1:
        return shlex.quote(word)
    if not re.search(r'["$`\\!]', "".join(pieces)):
        return '"' + "$HOME".join(pieces) + '"'
    return '"$HOME"'.join(shlex.quote(piece) if piece else "" for piece in pieces)


def comment(text: str) -> str:
    return textwrap.indent(text, "# ", lambda line: True)


def compose_file(plan: Plan, selection: Selection) -> str:
    container = plan.container()
    devices = {"count": "all"} if container.gpus == "all" else {"device_ids": container.gpus.split(",")}
    health = f"import urllib.request as r; r.build_opener(r.ProxyHandler({{}})).open('{plan.vllm_url}/health')"
    vllm: dict[str, Any] = {
        "image": container.image,
        "container_name": container.name,
        "labels": container.labels,
        "deploy": {
            "resources": {"reservations": {"devices": [{"driver": "nvidia", "capabilities": ["gpu"]} | devices]}}
        },
        "stop_grace_period": f"{GRACE_S}s",
        "environment": _escape_values(container.env) | dict.fromkeys(container.secrets),
        "volumes": [_volume(mount) for mount in container.mounts],
        "command": [_escape(word) for word in container.args],
        "healthcheck": {
            "test": ["CMD", "python3", "-c", health],
            "interval": "10s",
            "start_period": f"{plan.recipe.start_timeout_s:.0f}s",
        },
    }
    _add_options(vllm, container)
    notes = [header(plan), comment("First:\n" + prepare_command(plan, selection))]
    notes += _profile_notes(plan.shim.profile)
    notes += [comment(f"Once it is up:\n{command}") for command in watch_commands(plan)]
    project = re.sub(r"[^a-z0-9_-]", "-", container.name.lower())
    document = {"name": project, "services": {"vllm": vllm, "shim": _shim_service(plan)}}
    return "\n".join([*notes, yaml.safe_dump(document, sort_keys=False, width=120)])


def _add_options(service: dict[str, Any], container: Container) -> None:
    for flag, given in container.options:
        value = _escape(given) if isinstance(given, str) else given
        if flag in _SINGLE:
            service[_SINGLE[flag]] = value
        elif flag in _REPEATED:
            service.setdefault(_REPEATED[flag], []).append(value)
        elif flag == "ulimit":
            service.setdefault("ulimits", {}).update(_ulimit(value))
        else:
            fix = f"print with --set docker.{flag}=null, and add it to the file yourself"
            raise UsageError(f"we do not know Compose's key for docker.{flag}", fix)


def _ulimit(value: str | bool) -> dict[str, object]:
    limit = re.fullmatch(r"(\w+)=(-?\d+)(?::(-?\d+))?", str(value))
    if not limit:
        raise UsageError(f"docker.ulimit takes NAME=SOFT[:HARD], not {value!r}")
    name, soft, hard = limit.groups()
    if hard:
        return {name: {"soft": int(soft), "hard": int(hard)}}
    return {name: int(soft)}


def _shim_service(plan: Plan) -> dict[str, object]:
    checkout = shipped("assets").parent
    extras: dict[str, object] = {"pull_policy": "never"}  # a registry's `oneletter` would be a stranger's
    if (checkout / "Dockerfile").is_file():
        extras = {"build": _escape(str(checkout)), "pull_policy": "build"}
    env, mounts = plan.shim_env(), []
    keys = {"SHIM_API_KEY": None, "SHIM_VLLM_API_KEY": f"${{{KEY_VARIABLE}:-}}"}
    if plan.recipe.relay:
        mounts.append(Mount(plan.site.backends, _BACKENDS_INSIDE))
        keys[KEY_VARIABLE] = None  # that file names it
    profile_mounts, profiles = _profile_mounts(plan.shim.profile)
    mounts += profile_mounts
    if profiles:
        # At the host's own paths, since a profile names its encoder's folder, and a snapshot links into the cache.
        mounts += [Mount(folder, str(folder)) for folder in dict.fromkeys([hub_cache(), *encoder_folders(plan.shim)])]
        env |= {"HF_HUB_CACHE": str(hub_cache()), "HF_HUB_OFFLINE": "1"}
    log = plan.shim.record
    if log:
        env["SHIM_RECORD"] = f"/record/{log.name}"
        mounts.append(Mount(log.absolute().parent, "/record", writable=True))
    if plan.tokenizer:
        env["SHIM_TOKENIZER"] = _TOKENIZER_INSIDE
        mounts.append(Mount(plan.tokenizer, _TOKENIZER_INSIDE))
    if (profiles or log) and hasattr(os, "getuid"):  # Docker Desktop on Windows lets any user at a mount
        extras["user"] = f"{os.getuid()}:{os.getgid()}"  # these files may be private to the host's user
    return {
        "image": f"oneletter:{__version__}",
        **extras,
        "network_mode": "host",
        "read_only": True,
        "security_opt": ["no-new-privileges:true"],
        "depends_on": {"vllm": {"condition": "service_healthy"}},
        "environment": _escape_values(env) | keys,
        "volumes": [_volume(mount) for mount in mounts],
        "command": [_escape(word) for word in plan.shim_args(_BACKENDS_INSIDE, profiles)],
    }


def _profile_mounts(profiles: Sequence[Path]) -> tuple[list[Mount], list[str]]:
    """The mounts for these profiles, and the path of each profile in the container.

    A profile's whole folder is mounted, because `calibrate` replaces the file, and a mount of the file would keep the
    old one. Only the alarms folder within it is writable.
    """
    folders = dict.fromkeys(profile.parent for profile in profiles)
    targets = {folder: f"/profiles/{number}" for number, folder in enumerate(folders)}
    mounts = [Mount(folder, target) for folder, target in targets.items()]
    paths = []
    for profile in dict.fromkeys(profiles):
        if profile.is_symlink() and (profile.readlink().is_absolute() or ".." in profile.readlink().parts):
            fix = f"give shim.profile the file itself, {profile.resolve()}"
            raise UsageError(f"{profile} is a link that a container could not follow", fix)
        target, alarms = targets[profile.parent], alarms_folder(profile)
        mounts.append(Mount(alarms, f"{target}/{alarms.name}", writable=True))
        paths.append(f"{target}/{profile.name}")
    return mounts, paths


def _profile_notes(profiles: Sequence[Path]) -> list[str]:
    if not profiles:
        return []
    lines = [
        "That also makes each profile's alarms folder, and puts its encoder in this machine's Hub cache.",
        "The shim can read the whole of a profile's folder, and takes up a profile that is calibrated again.",
        "Print this file again if a profile's encoder moves to another folder.",
    ]
    missing = [profile for profile in profiles if not profile.exists()]
    lines += [f"{profile} does not exist yet: print this file again once it does." for profile in missing]
    return [comment("\n".join(lines))]


def _volume(mount: Mount) -> dict[str, object]:
    paths = _escape_values({"source": str(mount.host), "target": mount.target})
    return {"type": "bind", **paths, "read_only": not mount.writable, "bind": {"create_host_path": False}}


def _escape(text: str) -> str:
    return text.replace("$", "$$")  # or Compose would read a variable


def _escape_values(values: Mapping[str, str]) -> dict[str, str | None]:
    return {name: _escape(value) for name, value in values.items()}
