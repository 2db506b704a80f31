"""A plan as text to take elsewhere: shell commands that paste as they are."""

import re
import shlex
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from oneletter.deploy import overlay
from oneletter.deploy.plan import KEY_VARIABLE, Plan
from oneletter.deploy.recipe import Selection

_SAME_PATH_MOUNT = re.compile(r'type=bind,("?)source=(.*),\1target=\2(,readonly)?$', re.DOTALL)
_PASS_KEY = f'SHIM_VLLM_API_KEY="${{{KEY_VARIABLE}:-}}"'


def docker_commands(plan: Plan, selection: Selection) -> str:
    container = plan.container()
    run = _command([*container.run_words(), *_by_flag(container.args)])
    steps = [f"{prepare_command(plan, selection)} &&\n{run}", *watch_commands(plan), _shim(plan)]
    return "\n\n".join([header(plan), *steps]) + "\n"


def pod_commands(plan: Plan, selection: Selection) -> str:
    """For a shell inside the image, where nothing can be mounted."""
    container = plan.container(mounted=False)
    steps, undo = [prepare_command(plan, selection, "--pod")], []
    if name := plan.recipe.overlay:
        where = ["--to", plan.package or overlay.load(name).package]
        clone = ["--from", str(plan.recipe.clone)] if plan.recipe.clone else []
        steps.append(_command([["oneletter", "overlay", "apply", name, *where, *clone]]))
        undo = [comment("To put the stock files back: " + _command([["oneletter", "overlay", "undo", name, *where]]))]
    serve = _command([["env"], *_assignments(container.env), ["vllm", "serve"], *_by_flag(container.args)])
    start = " &&\n".join([*steps, f"{{ {serve} & }}"])
    notes = [header(plan), *left_out(plan.recipe.docker, "ask the pod's host for them")]
    return "\n\n".join(["\n".join(notes), start, _shim(plan), *undo]) + "\n"


def header(plan: Plan) -> str:
    weights = plan.recipe.weights
    lines = [f"{plan.recipe.name}: {plan.recipe.summary}", f"Weights: {weights.folder or weights.sources[0]}"]
    if plan.recipe.switches:
        lines.append(f"Switches for --with: {', '.join(plan.recipe.switches)}")
    if plan.spark_gib:
        lines.append(f"The memory budget is for a Spark with {plan.spark_gib:.2f} GiB")
    return comment("\n".join(lines))


def left_out(flags: Iterable[str], advice: str) -> list[str]:
    """A note on those of the recipe's Docker flags that this form cannot carry."""
    named = ", ".join(f"--{flag}" for flag in flags)
    return [comment(f"Docker flags that are left out: {named}; {advice}")] if named else []


def prepare_command(plan: Plan, selection: Selection, *flags: str) -> str:
    if plan.spark_gib and (share := plan.recipe.flags.gpu_memory_utilization):
        # So that the machine where this is pasted checks the very figure that it will run.
        pinned = dict.fromkeys([*selection.overrides, f"args.gpu-memory-utilization={share}"])
        selection = replace(selection, overrides=list(pinned))
    return _command([["oneletter", "up", *selection.words(), "--prepare", *flags]])


def watch_commands(plan: Plan) -> list[str]:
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


def comment(text: str) -> str:
    return textwrap.indent(text, "# ", lambda line: True)
