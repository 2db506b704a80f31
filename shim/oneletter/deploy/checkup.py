"""`up --check`: start a recipe, try it, and leave one file that its owner can send to a stranger."""

import asyncio
import re
from contextlib import aclosing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from oneletter.decide.connect import Server, open_decider
from oneletter.deploy.doctor import report
from oneletter.deploy.doctor.caching import vllm_version
from oneletter.deploy.launch import Launcher
from oneletter.deploy.plan import Plan
from oneletter.deploy.trial import Trial
from oneletter.errors import OneletterError
from oneletter.files import check_outputs, replacing
from oneletter.http import Http
from oneletter.progress import Progress
from oneletter.settings import reveal

# What follows these is another program's line, which may quote a setting's value. It stays on the terminal.
_QUOTING = re.compile(r"(`docker \w+` failed|the shim did not start|the memory watch has ended): .*", re.DOTALL)


def up_and_check(launcher: Launcher, plan: Plan, out: Path, progress: Progress) -> Trial:
    """A start that fails is the most useful to hear of, so the file is written then too."""
    check_outputs([out])
    trial = Trial()
    facts: dict[str, Any] = {"error": None, "vllm": None, "server": None}
    try:
        launcher.up(plan)
        asyncio.run(_try(plan, trial, facts, progress))
    except OneletterError as error:
        facts["error"] = _QUOTING.sub(r"\1", error.message)
        raise
    except BaseException as error:  # Ctrl-C, or a fault of ours, whose words we cannot vouch for
        facts["error"] = type(error).__name__
        raise
    finally:
        _write(launcher, plan, trial, facts, out)
        progress.say(f"Wrote {out}. It holds no key and none of your text; read it, and send it to us if you will.")
    return trial


async def _try(plan: Plan, trial: Trial, facts: dict[str, Any], progress: Progress) -> None:
    async with aclosing(Http(plan.vllm_url)) as vllm:
        facts["vllm"] = await vllm_version(vllm)
    async with open_decider(Server(plan.shim_url, reveal(plan.shim.api_key))) as shim:
        facts["server"] = (await shim.describe()).model_dump(mode="json", include={"fingerprint", "limits", "read"})
        await trial.run(shim, progress)


def _write(launcher: Launcher, plan: Plan, trial: Trial, facts: dict[str, Any], out: Path) -> None:
    findings = list(dict.fromkeys(launcher.findings))
    if not facts["error"]:
        made = {finding.check for finding in findings}
        with suppress(OneletterError):  # `up` passes over the machine and the weights where it reuses a container
            rest = report.examine_recipe(plan, launcher.machine, ask_vllm=False)
            findings += [finding for finding in rest if finding.check not in made]
    measured = {
        "retrieval": {"accuracy": trial.accuracy, "sizes": [asdict(each) for each in trial.retrieval]},
        "speed": [asdict(each) for each in trial.speed],
    }
    failed = {"ok": False} if facts["error"] else {}
    text = report.to_json(findings, launcher.machine, plan, launcher.ignored, **facts, **measured, **failed)
    with replacing(out) as draft:
        draft.write_text(text + "\n")
