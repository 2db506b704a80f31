"""`doctor`."""

from typing import Annotated

import typer

from oneletter.cli.flags import AsJson, flag, stdout
from oneletter.cli.up import (
    RECIPE_HELP,
    DraftVocab,
    Ignored,
    Overrides,
    PleTable,
    ShimPort,
    Switches,
    VllmPort,
    overrides_from,
)
from oneletter.deploy.doctor import report
from oneletter.deploy.doctor.finding import known_checks
from oneletter.deploy.machine import this_machine
from oneletter.deploy.plan import make_plan
from oneletter.deploy.recipe import Selection, load

app = typer.Typer()


@app.command()
def doctor(
    recipe: Annotated[
        str | None, typer.Argument(metavar="[RECIPE]", help=f"{RECIPE_HELP} Default: the one that fits this machine.")
    ] = None,
    vllm: Annotated[str | None, flag("URL", "A running vLLM to test.", envvar="SHIM_VLLM")] = None,
    llama: Annotated[str | None, flag("URL", "A running llama-server to test.", envvar="SHIM_LLAMA")] = None,
    model: Annotated[str | None, flag("NAME", "The name that is served; with a recipe, as for `up`.")] = None,
    switches: Switches = None,
    overrides: Overrides = None,
    port: ShimPort = None,
    vllm_port: VllmPort = None,
    ple_table: PleTable = None,
    draft_vocab: DraftVocab = None,
    ignore: Ignored = None,
    as_json: AsJson = False,
) -> None:
    """Say what is wrong with a machine, a recipe or a running engine, and the fix. Exits with 1 if a check fails."""
    machine, plan = this_machine(), None
    ignored = known_checks(ignore or ())
    if recipe or not (vllm or llama):
        changes = overrides_from(overrides, port, vllm_port, ple_table, draft_vocab)
        selection = Selection(recipe or report.fitting_recipe(machine), switches or (), model, changes)
        plan = make_plan(load(selection), machine)

    findings = []
    if plan and not as_json:
        stdout.print(f"{plan.recipe.name}: {plan.recipe.summary}")
    for finding in report.examine(plan, machine, vllm, model, None if recipe else llama):
        findings.append(finding)
        if not as_json:
            stdout.print(str(finding))
    if as_json:
        print(report.to_json(findings, machine, plan, ignored))
    if any(finding.status == "fail" and finding.check not in ignored for finding in findings):
        raise typer.Exit(1)
