"""Checks of the machine, Docker, the image and the weights."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from oneletter.deploy import docker, overlay, weights
from oneletter.deploy.background import BackgroundProcess
from oneletter.deploy.doctor.config import Finding, ok_if, table_is_on_disk
from oneletter.deploy.machine import Gpu, Machine, port_is_free
from oneletter.deploy.plan import Plan
from oneletter.deploy.recipe import PleTable, Recipe, Weights
from oneletter.errors import OneletterError, SetupError

_SPARE_DISK_GIB = 1
_HOST_GIB_BESIDE_TABLE = 24  # with a pinned table rounded up to 36, this passes a host sold as 64 GB
_SPARK_IDLE_GIB = 9
_SMALL_JOBS_GIB = 1  # a remote desktop's daemon holds 176 MiB
_MAX_SHARE = 0.95
_FLASH_NEXT_CARD_GIB = 90
_GEMMA_CARD_GIB = 65
_TOOLKIT = ("nvidia-container-runtime-hook", "nvidia-ctk")


def check_weights(plan: Plan, machine: Machine) -> Iterator[Finding]:
    """The hub is asked only where no whole copy is here, so a finished download works offline."""
    wanted = plan.recipe.weights
    whole = weights.find_whole(wanted)
    if whole:
        yield Finding("weights-complete", "ok", f"every shard in {whole} has its full length")
        yield from check_checkpoint(plan.recipe, whole)
    elif wanted.folder:
        detail = f"{wanted.folder}: {_summary(weights.gaps(wanted.folder, wanted))}"
        yield Finding("weights-complete", "fail", detail, "finish the download, or copy it again")
    else:
        partial = weights.candidate_folders(wanted)[0]
        if partial.is_dir():
            detail = _summary(weights.gaps(partial, wanted))
            yield Finding("weights-complete", "warn", detail, "run `oneletter up`, which resumes the download")
        yield from _download(plan, machine)
    if plan.recipe.ple_table:
        yield _ple_table(plan.recipe.ple_table)
    vocabulary = plan.recipe.draft_vocab.file
    if vocabulary and vocabulary.is_file():
        yield Finding("draft-vocab", "ok", f"{vocabulary} is there")
    elif vocabulary:
        yield Finding("draft-vocab", "fail", f"{vocabulary} is missing", "build one with `oneletter vocab`")


def check_checkpoint(recipe: Recipe, folder: Path) -> Iterator[Finding]:
    yield _pinned(recipe.weights, folder)
    try:
        config = weights.read_config(folder)
    except OneletterError as error:
        yield Finding("config-names", "fail", error.message, "delete that file, and download it again")
        return
    if recipe.weights.rename:
        config = weights.with_current_names(config)
    served = config.get("model_type")
    detail = f"vLLM will see the model type {served}"
    if recipe.overlay == "filed":
        fix = "the preview image knows only the pinned checkpoint, under its old names; or use `spark` or `h100`"
        yield ok_if("config-names", served == weights.PREVIEW_TYPE, detail, fix)
    else:
        fix = "only the preview image knows that name; use `spark` or `h100`, or add --set weights.rename=true"
        yield ok_if("config-names", served != weights.PREVIEW_TYPE, detail, fix)


def _pinned(wanted: Weights, folder: Path) -> Finding:
    found = weights.index_sha256(folder)
    if wanted.folder:
        known = {source.index_sha256 for source in wanted.sources} - {None}
        if not known:
            return Finding("weights-pinned", "skip", "a local folder has no revision")
        if found in known:
            return Finding("weights-pinned", "ok", "the index of shards is the pinned checkpoint's")
        fix = f"unless you mean that, get {wanted.sources[0]}"
        return Finding("weights-pinned", "warn", "the index of shards is not the pinned checkpoint's", fix)
    source = wanted.sources[0]
    folders = weights.candidate_folders(wanted)
    if folder in folders:
        source = wanted.sources[folders.index(folder)]
    if source.index_sha256 not in (None, found):
        detail = f"the index of {source} has SHA-256 {str(found)[:16]}, not {str(source.index_sha256)[:16]}"
        return Finding("weights-pinned", "fail", detail, f"delete {(folder / weights.INDEX).resolve()}, and run again")
    fix = f"a branch can move: pin it with --model {source.repo}@{folder.name}"
    return ok_if("weights-pinned", source.pinned, str(source), fix, "warn")


def _download(plan: Plan, machine: Machine) -> Iterator[Finding]:
    wanted = plan.recipe.weights
    try:
        files = weights.listing(wanted)
    except weights.DownloadError as error:
        yield Finding("weights-access", "fail", error.cause, error.fix)
        return
    yield Finding("weights-access", "ok", f"{wanted.sources[0]} can be downloaded")
    needed = sum(weights.missing(wanted.sources[0], files).values()) / 2**30
    free = weights.free_gib(weights.hub_cache())
    detail = f"{needed:.1f} GiB to download into {weights.hub_cache()}, which has {free:.1f} free"
    yield ok_if("disk", free >= needed + _SPARE_DISK_GIB, detail, "make room, or point HF_HOME at a larger disk")
    cards = machine.chosen(plan.recipe.gpus)
    if cards and not plan.recipe.needs.budget_gib:
        fit = gpu_memory(plan, cards, sum(files.sizes.values()) / 2**30)
        # Only a guess: a repository may hold its weights twice, and vLLM can quantise them as it loads.
        if fit.status == "fail":
            fit = replace(fit, status="warn")
        yield fit


def _ple_table(table: PleTable) -> Finding:
    fix = "build it with MiaAI Lab's recipe, as SPARK.md shows, and give its folder with --ple-table; or use `spark`"
    files = sorted(table.folder.glob("*.packed_u8"))
    if not files:
        return Finding("ple-table", "fail", f"{table.folder} holds no packed PLE table (*.packed_u8)", fix)
    if not Path(f"{files[0]}.json").is_file():
        return Finding("ple-table", "fail", f"{files[0]}.json is missing", fix)
    size = files[0].stat().st_size
    return ok_if("ple-table", size == table.bytes, f"{files[0]} has {size:,} of its {table.bytes:,} bytes", fix)


def _summary(gaps: list[str]) -> str:
    if len(gaps) > 1:
        return f"{gaps[0]} (and {len(gaps) - 1} more)"
    return gaps[0]


def check_machine(plan: Plan, machine: Machine, *, running: bool = False) -> Iterator[Finding]:
    """Checks the GPU and the memory. If our container is `running`, it is expected to be using them."""
    cards = machine.chosen(plan.recipe.gpus)
    yield _gpu(plan, machine, cards)
    built_for = plan.recipe.needs.architecture
    if built_for and built_for != machine.architecture:
        yield _architecture(built_for, machine)
    if cards and not plan.spark_gib and plan.recipe.needs.budget_gib and plan.recipe.needed_gib:
        yield gpu_memory(plan, cards, plan.recipe.needed_gib)
    if cards and not running:
        yield _gpu_free(machine, cards)
    if not running:
        yield from _host_memory(plan, machine)


def _gpu(plan: Plan, machine: Machine, cards: list[Gpu]) -> Finding:
    needs = plan.recipe.needs
    if not machine.gpus:
        fix = "install NVIDIA's driver; without a GPU, use `oneletter serve`, or --dry-run to see the commands"
        return Finding("gpu", "fail", "nvidia-smi shows no GPU", fix)
    if not cards:
        return Finding("gpu", "fail", f"no GPU is called {plan.recipe.gpus}", "see `nvidia-smi -L`, and set gpus")
    card = cards[0]
    detail = f"{card.name}, driver {card.driver}"
    if needs.spark and not machine.is_spark:
        return Finding("gpu", "fail", f"{card.name} is not a DGX Spark", "use `h100` or `gpu`")
    if any(name in card.name for name in needs.not_gpus):
        return Finding("gpu", "fail", f"this image has no code for {card.name}", "use `h100`")
    for gpu in cards[: plan.recipe.cards]:
        if gpu.capability and needs.capability and gpu.capability < needs.capability:
            detail = f"{gpu.name} has compute capability {gpu.capability}, and this recipe needs {needs.capability}"
            return Finding("gpu", "fail", detail, "choose a newer card with --set gpus=INDEX, or use `oneletter serve`")
    major = card.driver.partition(".")[0]
    new_enough = not (needs.driver and major.isdecimal()) or int(major) >= (needs.driver or 0)
    return ok_if("gpu", new_enough, detail, f"install driver {needs.driver} or newer")


def _gpu_free(machine: Machine, cards: list[Gpu]) -> Finding:
    jobs = [job for job in machine.jobs if job.gpu_uuid in {gpu.uuid for gpu in cards}]
    names = ", ".join(f"{job.name} (pid {job.pid})" for job in jobs)
    detail = f"on the GPU now: {names or 'nothing'}"
    held = sum(math.inf if job.gib is None else job.gib for job in jobs)
    if jobs and held <= _SMALL_JOBS_GIB:
        fix = "a desktop can stay, but stop anything that may grow"
        return Finding("gpu-free", "warn", f"{detail}, holding {held * 1024:.0f} MiB", fix)
    fix = "stop that work, or choose another card with --set gpus=INDEX"
    return ok_if("gpu-free", not jobs, detail, fix, "fail" if machine.is_spark else "warn")


def recipe_for_card(gib: float) -> str:
    """The recipe with the largest model that a card of this size holds."""
    if gib >= _FLASH_NEXT_CARD_GIB:
        return "h100"
    if gib >= _GEMMA_CARD_GIB:
        return "gemma-4-31b"
    return "gpu"


def gpu_memory(plan: Plan, cards: list[Gpu], needed: float) -> Finding:
    total = plan.spark_gib or sum(gpu.gib or 0 for gpu in cards[: plan.recipe.cards])
    share = plan.recipe.flags.gpu_memory_utilization or 1
    if not total:
        return Finding("gpu-memory", "skip", "nvidia-smi reports no memory size")
    smaller = "gpu --model REPO"
    if recipe_for_card(total) == "gemma-4-31b":
        smaller = "gemma-4-31b"
    fix = f"use a card of {math.ceil(needed / 0.9)} GiB or more, or a smaller model: `oneletter up {smaller}`"
    if needed <= total * _MAX_SHARE and not plan.spark_gib:
        fix = f"add --set args.gpu-memory-utilization={math.ceil(needed / total * 100) / 100} or more"
    detail = f"vLLM may use {total * share:.1f} of {total:.1f} GiB, and the model needs {needed:.1f}"
    return ok_if("gpu-memory", total * share >= needed, detail, fix)


def host_gib_for_table(recipe: Recipe) -> int:
    """The RAM that a host needs where the PLE table is pinned in it, and otherwise 0."""
    if not recipe.weights.ple_gib or table_is_on_disk(recipe):
        return 0
    # PyTorch rounds each pinned allocation up to a power of two. The codes are 8/9 of the table, the scales 1/9.
    pinned = sum(2 ** math.ceil(math.log2(recipe.weights.ple_gib * part / 9)) for part in (8, 1))
    return math.ceil(pinned) + _HOST_GIB_BESIDE_TABLE


def _host_memory(plan: Plan, machine: Machine) -> Iterator[Finding]:
    memory, needed = machine.memory, host_gib_for_table(plan.recipe)
    if memory and machine.is_spark:
        used = memory.total - memory.available
        room = memory.available - memory.total * (plan.recipe.flags.gpu_memory_utilization or 0)
        detail = f"the host already uses {used:.1f} GiB, which leaves {room:.1f} beside the budget"
        fix = f"stop other work: the reserve allows for about {_SPARK_IDLE_GIB} GiB"
        yield ok_if("host-memory", used <= _SPARK_IDLE_GIB, detail, fix, "warn" if room > 10 else "fail")
    elif memory and needed:
        limit = min(memory.total, machine.cgroup_gib or math.inf)
        detail = f"{limit:.0f} GiB of RAM, of which the PLE table may pin {needed - _HOST_GIB_BESIDE_TABLE}"
        fix = f"get {needed} GiB or more, or use `h100 --with disk-table`"
        yield ok_if("host-memory", limit >= needed, detail, fix)


def check_ports(plan: Plan, *, running: bool = False) -> Finding:
    flags = plan.recipe.flags
    shim = BackgroundProcess(plan.site.folder, "shim").process()
    wanted = []
    if not running:
        wanted.append((flags.host, flags.port, "--vllm-port"))
    if not (shim and str(plan.shim.port) == shim.cmdline()[-1]):
        wanted.append((plan.shim.host, plan.shim.port, "--port"))
    for host, port, flag in wanted:
        if not port_is_free(host, port):
            fix = f"stop what holds it (`oneletter down`, if it is ours), or choose another with {flag}"
            return Finding("ports", "fail", f"port {port} on {host} is taken", fix)
    fix = "choose another with --vllm-port: on some Sparks comfy-h3.service starts GPU work when 8888 answers"
    detail = f"vLLM gets port {flags.port}, and the shim {plan.shim.port}"
    return ok_if("ports", not (plan.spark_gib and flags.port == 8888), detail, fix, "warn")


def check_docker() -> Finding:
    try:
        detail = f"Docker {docker.server_version()}"
    except SetupError as error:
        fix = "install Docker, start it and join the `docker` group; inside a pod, use --pod"
        return Finding("docker", "fail", error.message, fix)
    if any(map(shutil.which, _TOOLKIT)):
        return Finding("docker", "ok", detail)
    return Finding("docker", "warn", f"{detail}, but no nvidia-ctk", "install the NVIDIA Container Toolkit")


def check_image(plan: Plan, machine: Machine) -> Iterator[Finding]:
    recipe = plan.recipe
    built_for = docker.image_architecture(recipe.image)
    if built_for is None:
        yield Finding("image-files", "skip", f"{recipe.image} is not here yet; `up` pulls it")
        return
    yield _architecture(built_for, machine)
    if built_for != machine.architecture:
        return
    try:
        version = docker.image_vllm_version(recipe.image)
        if recipe.overlay:
            manifest = overlay.load(recipe.overlay)
            overlay.check_stock(manifest, overlay.read_image(manifest, recipe.image))
    except SetupError as error:
        yield Finding("image-files", "fail", error.cause, error.fix or "pull the recipe's own image again")
        return
    expected = recipe.vllm_version or version
    detail = f"vLLM {version}"
    if recipe.overlay:
        detail += f", with the files that `{recipe.overlay}` replaces"
    fix = f"use an image of vLLM {expected}, which the recipe's flags were written for"
    yield ok_if("image-files", expected in (version, version.partition("+")[0]), detail, fix, "warn")


def _architecture(built_for: str, machine: Machine) -> Finding:
    detail = f"the image is for {built_for}, and this machine is {machine.architecture}"
    fix = "use this machine's recipe: `spark` and `spark-filed` are arm64, `h100-filed` is amd64"
    return ok_if("image-architecture", built_for == machine.architecture, detail, fix)
