"""Checks of the weights, and of the files that go with them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from oneletter.deploy import view, weights
from oneletter.deploy.doctor.finding import Finding, judged
from oneletter.deploy.doctor.host import gpu_memory
from oneletter.deploy.machine import Machine
from oneletter.deploy.plan import Plan
from oneletter.deploy.schema import PleTable, Recipe, Weights
from oneletter.errors import OneletterError

_SPARE_DISK_GIB = 1


def check_weights(plan: Plan, machine: Machine) -> Iterator[Finding]:
    """The hub is asked only where no whole copy is here, so a finished download works offline."""
    wanted = plan.recipe.weights
    if whole := weights.find_whole(wanted):
        yield Finding("weights-complete", "ok", f"every shard in {whole} has its full length")
        yield from check_checkpoint(plan.recipe, whole)
    elif wanted.folder:
        detail = f"{wanted.folder}: {_summary(weights.gaps(wanted.folder, wanted))}"
        yield Finding("weights-complete", "fail", detail, "finish the download, or copy it again")
    else:
        if (begun := weights.places(wanted)[0]).is_dir():
            detail = _summary(weights.gaps(begun, wanted))
            yield Finding("weights-complete", "warn", detail, "run `oneletter up`, which resumes the download")
        yield from _download(plan, machine)
    if plan.recipe.ple_table:
        yield _ple_table(plan.recipe.ple_table)
    if file := plan.recipe.draft_vocab.file:
        detail = f"{file} is {'there' if file.is_file() else 'missing'}"
        yield judged("draft-vocab", file.is_file(), detail, "build one with `oneletter vocab`")


def check_checkpoint(recipe: Recipe, folder: Path) -> Iterator[Finding]:
    yield _pinned(recipe.weights, folder)
    try:
        config = view.read_config(folder)
    except OneletterError as error:
        yield Finding("config-names", "fail", error.message, "delete that file, and download it again")
        return
    served = (view.renamed(config) if recipe.weights.rename else config).get("model_type")
    detail = f"vLLM will see the model type {served}"
    if recipe.overlay == "filed":
        fix = "the preview image knows only the pinned checkpoint, under its old names; or use `spark` or `h100`"
        yield judged("config-names", served == view.PREVIEW_TYPE, detail, fix)
    else:
        fix = "only the preview image knows that name; use `spark` or `h100`, or add --set weights.rename=true"
        yield judged("config-names", served != view.PREVIEW_TYPE, detail, fix)


def _pinned(wanted: Weights, folder: Path) -> Finding:
    found = weights.index_sha256(folder)
    if wanted.folder:
        known = {source.index_sha256 for source in wanted.sources} - {None}
        if not known:
            return Finding("weights-pinned", "skip", "a local folder has no revision")
        detail = f"the index of shards is {'' if found in known else 'not '}the pinned checkpoint's"
        return judged(
            "weights-pinned", found in known, detail, f"unless you mean that, get {wanted.sources[0]}", "warn"
        )
    source = wanted.sources[weights.places(wanted).index(folder)] if folder in weights.places(wanted) else None
    source = source or wanted.sources[0]
    if source.index_sha256 not in (None, found):
        detail = f"the index of {source} has SHA-256 {str(found)[:16]}, not {str(source.index_sha256)[:16]}"
        return Finding("weights-pinned", "fail", detail, f"delete {(folder / weights.INDEX).resolve()}, and run again")
    fix = f"a branch can move: pin it with --model {source.repo}@{folder.name}"
    return judged("weights-pinned", source.pinned, str(source), fix, "warn")


def _download(plan: Plan, machine: Machine) -> Iterator[Finding]:
    wanted = plan.recipe.weights
    try:
        files = weights.listing(wanted)
    except weights.Refused as refusal:
        yield Finding("weights-access", "fail", refusal.cause, refusal.fix)
        return
    yield Finding("weights-access", "ok", f"{wanted.sources[0]} can be downloaded")
    needed = sum(weights.missing(wanted.sources[0], files).values()) / 2**30
    free = weights.free_gib(weights.hub_cache())
    detail = f"{needed:.1f} GiB to download into {weights.hub_cache()}, which has {free:.1f} free"
    yield judged("disk", free >= needed + _SPARE_DISK_GIB, detail, "make room, or point HF_HOME at a larger disk")
    if (cards := machine.chosen(plan.recipe.gpus)) and not plan.recipe.needs.budget_gib:
        fit = gpu_memory(plan, cards, sum(files.sizes.values()) / 2**30)
        # Only a guess: a repository may hold its weights twice, and vLLM can quantise them as it loads.
        yield replace(fit, status="warn") if fit.status == "fail" else fit


def _ple_table(table: PleTable) -> Finding:
    fix = "build it with MiaAI Lab's recipe, as SPARK.md shows, and give its folder with --ple-table; or use `spark`"
    files = sorted(table.folder.glob("*.packed_u8"))
    if not files:
        return Finding("ple-table", "fail", f"{table.folder} holds no packed PLE table (*.packed_u8)", fix)
    if not Path(f"{files[0]}.json").is_file():
        return Finding("ple-table", "fail", f"{files[0]}.json is missing", fix)
    size = files[0].stat().st_size
    return judged("ple-table", size == table.bytes, f"{files[0]} has {size:,} of its {table.bytes:,} bytes", fix)


def _summary(gaps: list[str]) -> str:
    return gaps[0] + (f" (and {len(gaps) - 1} more)" if len(gaps) > 1 else "")
