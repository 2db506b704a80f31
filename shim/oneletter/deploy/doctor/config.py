"""What a check finds, and the checks of a plan's settings, which need no machine."""

import ipaddress
import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from oneletter.deploy.machine import safe_share
from oneletter.deploy.plan import KEY_VARIABLE, Plan, encoder_pins
from oneletter.deploy.recipe import Recipe
from oneletter.errors import OneletterError, SetupError, UsageError
from oneletter.policy.encoder_files import INSTALL_TORCH, has_torch

Status = Literal["ok", "warn", "fail", "skip"]
Check = Literal[
    "exposure",
    "memory-budget",
    "table-offload",
    "compiler-jobs",
    "gpu",
    "gpu-memory",
    "gpu-free",
    "host-memory",
    "docker",
    "ports",
    "image-architecture",
    "image-files",
    "weights-access",
    "weights-pinned",
    "weights-complete",
    "disk",
    "config-names",
    "ple-table",
    "draft-vocab",
    "encoder",
    "model",
    "decision",
    "context",
    "exact-reads",
    "thinking-off",
    "control-tokens",
    "opposites",
    "long-lists",
    "prefix-cache",
    "repeatability",
    "raw-logprobs",
    "cached-reads",
    "preview-cache",
]
CHECKS: tuple[str, ...] = get_args(Check)

SECRET = re.compile(r"(key|secret|password|(hf|hub|access|auth).token)$", re.IGNORECASE)
PREVIEW_VERSION = "0.1.dev20073+g8e685d198"
_MAX_COMPILERS = 4


@dataclass(frozen=True)
class Finding:
    check: Check
    status: Status
    detail: str
    fix: str | None = None

    def __str__(self) -> str:
        text = f"{self.status:<4}  {self.check:<18}  {self.detail}"
        if self.fix:
            text += f"\n{'':<26}fix: {self.fix}"
        return text


class CheckFailed(SetupError):
    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.check}: {finding.detail}", finding.fix)
        self.check = finding.check


def ok_if(check: Check, good: bool, detail: str, fix: str, otherwise: Status = "fail") -> Finding:
    """A finding that is ok if `good`, and otherwise carries the fix. `detail` must fit either outcome."""
    if good:
        return Finding(check, "ok", detail)
    return Finding(check, otherwise, detail, fix)


def known_checks(names: Iterable[str]) -> frozenset[str]:
    unknown = set(names) - set(CHECKS)
    if unknown:
        raise UsageError(f"there is no check {min(unknown)!r}; the checks are {', '.join(CHECKS)}")
    return frozenset(names)


def require(findings: Iterable[Finding], ignored: frozenset[str] = frozenset()) -> None:
    for finding in findings:
        if finding.status == "fail" and finding.check not in ignored:
            raise CheckFailed(finding)


def check_flags(plan: Plan) -> Iterator[Finding]:
    yield _exposure(plan)
    if plan.spark_gib:
        yield _memory_budget(plan.recipe, plan.spark_gib)
        yield _compiler_jobs(plan.recipe)
        if plan.recipe.weights.ple_gib:
            yield _table_offload(plan.recipe)
    if "VLLM_PLE_CPU_OFFLOAD" in plan.recipe.env and not plan.recipe.overlay:
        detail = "the preview image cannot load this checkpoint without the nine patched files"
        yield Finding("image-files", "fail", detail, "add --set overlay=filed")
    if plan.recipe.vllm_version == PREVIEW_VERSION:
        yield from _preview(plan.recipe)
    if plan.recipe.weights.ple_gib and plan.recipe.env.get("VLLM_BATCH_INVARIANT", "0") != "0":
        detail = "vLLM refuses VLLM_BATCH_INVARIANT for Flash-Next's recurrent layers"
        yield Finding("repeatability", "fail", detail, "take it out, and use `spark` or `h100` with --with repeatable")


def check_encoders(plan: Plan, *, in_image: bool = False) -> Iterator[Finding]:
    """Whether the shim can run its profiles' encoders. Plain `up` runs it on this machine, and not in our image.

    Findings go into reports that users share, so they name neither a profile nor its encoder.
    """
    try:
        pins = encoder_pins(plan.shim)
    except OneletterError:
        yield Finding("encoder", "warn", "a profile cannot be read", "`oneletter serve --profile FILE` says why")
        return
    use_onnx = "calibrate again, and give --encoder an ONNX export of it"
    for pin in pins:
        if pin.runtime != "torch":
            yield Finding("encoder", "ok", "a profile's encoder runs from ONNX")
            continue
        detail = "a profile's encoder runs from safetensors, which needs torch"
        if in_image:
            fix = f"{use_onnx}; or use plain `up`; or, for your own image with the `local` extra, add --ignore encoder"
            yield Finding("encoder", "fail", f"{detail}, and oneletter's image has none", fix)
        elif has_torch():
            fix = f"for Compose or Kubernetes, {use_onnx}"
            yield Finding("encoder", "warn", f"{detail}; this machine has it, but oneletter's image does not", fix)
        else:
            yield Finding("encoder", "fail", f"{detail}, and it is not installed", f"{INSTALL_TORCH}; or {use_onnx}")


def preview_cache(caching: bool) -> Finding:
    """A hit restores the recurrent state at the wrong block size. The nine files do not mend that; 0.35.0 does."""
    detail = "prefix caching is off, as the preview image needs"
    if caching:
        detail = "prefix caching is on, and on the preview image a hit is reported to give wrong answers or a crash"
    fix = "start vLLM with --no-enable-prefix-caching, or use `oneletter up spark` or `h100`"
    return ok_if("preview-cache", not caching, detail, fix, "warn")


def _preview(recipe: Recipe) -> Iterator[Finding]:
    yield preview_cache(recipe.args.get("enable-prefix-caching") is not False)
    if recipe.flags.speculative_config:
        detail = "with drafting on, the preview image can lose the logprobs of a read that runs beside a generation"
        yield Finding("exact-reads", "warn", detail, "such a decision gets a 502; leave out --with mtp, or use 0.35.0")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def table_is_on_disk(recipe: Recipe) -> bool:
    return bool(recipe.ple_table) or recipe.flags.engram_config.get("disk_offload") is True


def _exposure(plan: Plan) -> Finding:
    recipe, shim, host = plan.recipe, plan.shim, plan.recipe.flags.host
    secrets = [name for name in (*recipe.args, *recipe.env, *recipe.shim) if SECRET.search(name)]
    if secrets:
        detail = f"{secrets[0]} would be on a command line, and in vLLM's log"
        return Finding("exposure", "fail", detail, f"take it out, and export {KEY_VARIABLE} or SHIM_API_KEY instead")
    if not (shim.on_loopback or shim.api_key or shim.allow_open):
        detail = f"the shim would listen on {shim.host} with no key"
        return Finding("exposure", "fail", detail, "export SHIM_API_KEY, or keep it on 127.0.0.1")
    fix = "keep args.host at 127.0.0.1 and open the shim instead: a key does not cover all of vLLM's routes"
    keyed = bool(os.environ.get(KEY_VARIABLE))
    detail = f"vLLM listens on {host}, and the shim on {shim.host}"
    return ok_if("exposure", is_loopback(host), detail, fix, "warn" if keyed else "fail")


def _memory_budget(recipe: Recipe, total: float) -> Finding:
    share, safe = recipe.flags.gpu_memory_utilization, safe_share(total, recipe.on_spark)
    fix = f"add --set args.gpu-memory-utilization={safe}, or less"
    if share is None:
        return Finding("memory-budget", "fail", "with no budget set, vLLM takes all of the Spark's memory", fix)
    detail = f"a budget of {share} leaves the host {total * (1 - share):.1f} of {total:.1f} GiB"
    if share > safe:
        return Finding("memory-budget", "fail", f"{detail}; under {recipe.on_spark.reserve_gib:g} it can freeze", fix)
    needed, room = recipe.needed_gib, safe * total
    if recipe.kv_gib and needed > room:
        detail = f"with a KV cache of {recipe.kv_gib:g} GiB, vLLM takes {needed:g} of {total:.1f} GiB"
        most = math.floor(recipe.kv_gib - (needed - room))
        fix = "use a smaller model"
        if most > 0:
            fix = f"add --set args.kv-cache-memory-bytes={most}G, or less"
        return Finding("memory-budget", "fail", detail, fix)
    if recipe.kv_gib and not recipe.needs.budget_gib:
        detail = f"a KV cache of {recipe.kv_gib:g} GiB comes on top of the weights, and no budget limits their sum"
        return Finding("memory-budget", "warn", detail, "give the model's size with --set needs.budget_gib=GIB")
    if share * total < needed:
        least = math.ceil(needed / total * 1000) / 1000
        fix = "use a smaller model"
        if least <= safe:
            fix = f"set a budget between {least} and {safe}"
        return Finding("memory-budget", "fail", f"{detail}, but the model needs {needed:g} GiB", fix)
    return Finding("memory-budget", "ok", detail)


def _compiler_jobs(recipe: Recipe) -> Finding:
    jobs = recipe.env.get("MAX_JOBS", "unset")
    limited = jobs.isdecimal() and 0 < int(jobs) <= _MAX_COMPILERS
    fix = "add --set env.MAX_JOBS=2: each kernel compiler takes up to 8 GiB"
    return ok_if("compiler-jobs", limited, f"MAX_JOBS is {jobs}", fix)


def _table_offload(recipe: Recipe) -> Finding:
    if not table_is_on_disk(recipe):
        detail = f"the PLE table would hold {recipe.weights.ple_gib:g} GiB of the Spark's memory"
        return Finding(
            "table-offload", "fail", detail, "use the `spark` recipe, with its engram-config of disk_offload"
        )
    strategy = recipe.args.get("safetensors-load-strategy", "lazy")
    fix = "add --set args.safetensors-load-strategy=lazy: the table's shards must be memory-mapped"
    return ok_if("table-offload", strategy == "lazy", f"the PLE table stays on disk, with {strategy} loading", fix)
