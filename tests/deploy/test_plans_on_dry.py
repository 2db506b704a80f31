"""What vLLM 0.35.0's own parser, model class and cache planner make of each recipe and switch."""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from oneletter.deploy.machine import SPARK_TOTAL_GIB, Machine
from oneletter.deploy.plan import make_plan
from oneletter.deploy.recipe import Selection, load
from oneletter.readout.images import MAX_IMAGES
from tests.deploy.overlay.toys import write_tree
from tests.deploy.world import HERE
from tests.support.dry import dry_checkpoint, dry_serve, lay_out
from tests.vocabularies import gemma4

pytestmark = pytest.mark.slow

CARD_GIB = {"spark": SPARK_TOTAL_GIB, "h100": 93.58}
# Nothing is profiled on the dry vLLM. On the preview image, MiaAI Lab reports 72.86 GiB with the vision tower and the
# draft head, and 1.67 of activations; swanOne's H100 NVL had 7.96 left for the cache at 0.9.
H100_KV_GIB = 7.96
BESIDE_WEIGHTS_GIB = 72.86 + 1.67 - 69.87
# A block's tokens and the blocks in 8 GiB, by whether `mtp` and `capacity` are on.
BLOCKS = {(0, 0): (1600, 211), (1, 0): (1600, 195), (0, 1): (1600, 411), (1, 1): (1664, 364)}

SWITCHED = [
    " ".join([name, *switches])
    for name in CARD_GIB
    for known in [load(Selection(name)).switches]
    for switches in [(), *(("mtp", each) if each == "draft-vocab" else (each,) for each in known), tuple(known)]
]
CHANGES = {
    "no linear backend": "args.linear-backend=null",
    "batch invariant": "env.VLLM_BATCH_INVARIANT=1",
    "small cache": "args.kv-cache-memory-bytes=2G",
    "wrong key": "args.engram-config.disc_offload=true",
}
QWEN3_5 = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "dtype": "bfloat16"}
OTHER_MODELS = {
    "dense/config.json": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 4},
    "hybrid/config.json": QWEN3_5,
    "clef/config.json": QWEN3_5,
    "clef/joint_head_config.json": {"hidden_size": 8},
    "gemma/config.json": gemma4.CONFIG,
}


def plan_of(name, switches=(), *overrides):
    return make_plan(load(Selection(name, switches, overrides=overrides)), Machine("amd64", None))


@pytest.fixture(scope="module")
def planned(tmp_path_factory, vllm_python):
    """By case. There is one process for each card, and the two run side by side."""
    folder = tmp_path_factory.mktemp("plans")
    model, patched = lay_out(folder)
    write_tree(folder, {name: json.dumps(content).encode() for name, content in OTHER_MODELS.items()})
    write_tree(folder, {"ids.txt": b"1\n2\n3\n"})

    def case(plan, weights=model, **more):
        container = plan.container()
        env = {name: value.replace("/draft-vocab.txt", f"{folder}/ids.txt") for name, value in container.env.items()}
        return {"words": [str(weights), *container.args[1:]], "env": env, **more}

    cases = {gpu: {} for gpu in CARD_GIB}
    for name in SWITCHED:
        gpu, *switches = name.split()
        cases[gpu][name] = case(plan_of(gpu, switches))
    cases["h100"] |= {name: case(plan_of("h100", ["long"], change)) for name, change in CHANGES.items()}
    cases["h100"]["gemma"] = case(plan_of("gemma-4-31b", [], "args.kv-cache-memory-bytes=34G"), folder / "gemma")
    cases["spark"] |= {
        "old names": case(plan_of("spark"), dry_checkpoint()),
        "gpu": case(plan_of("gpu"), folder / "dense"),
        "gpu repeatable": case(plan_of("gpu", ["repeatable"]), folder / "dense"),
        "gpu on a hybrid": case(plan_of("gpu", [], "args.language-model-only=true"), folder / "hybrid"),
        "gpu hybrid": case(plan_of("gpu", ["hybrid"], "args.language-model-only=true"), folder / "hybrid"),
        "clef-flash": case(plan_of("clef-flash"), folder / "clef", build=False),
    }
    bytecode = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm-dry-0.35.0/bytecode")
    env = os.environ | {"OVERLAY": str(patched), "KV_GIB": str(H100_KV_GIB), "VLLM_PLUGINS": "", "HF_HUB_OFFLINE": "1"}
    env |= {"VLLM_CACHE_ROOT": str(folder / "cache"), "PYTHONPYCACHEPREFIX": str(bytecode)}
    command, running = [vllm_python, HERE / "dry_plans.py", dry_serve().with_name("rig")], {}
    for gpu in CARD_GIB:
        (folder / f"{gpu}.json").write_text(json.dumps(cases[gpu]))
        with (folder / f"{gpu}.json").open() as given, (folder / f"{gpu}.log").open("w") as log:
            running[gpu] = subprocess.Popen(
                command, env=env | {"GPU": gpu}, stdin=given, stdout=subprocess.PIPE, stderr=log
            )
    printed = {gpu: process.communicate()[0] for gpu, process in running.items()}
    for gpu, process in running.items():
        assert process.returncode == 0, (folder / f"{gpu}.log").read_text()[-4000:]
    return {name: plan for text in printed.values() for name, plan in json.loads(text).items()}


@pytest.mark.parametrize("name", SWITCHED)
def test_each_recipe_and_switch_gets_its_kernels_and_its_blocks_and_fits(planned, name):
    (gpu, *switches), plan = name.split(), planned[name]
    assert "refused" not in plan, plan["refused"]
    assert (plan["architecture"], plan["runner"]) == ("Qwen4ExpForConditionalGeneration", "generate")
    assert plan["images"] == (MAX_IMAGES if "vision" in switches else 0)
    assert plan["drafts"] == (3 if "mtp" in switches else 0)

    kernels, tower = plan["kernels"], 27 * ("vision" in switches)
    experts = {"NvFp4MoeBackend.VLLM_CUTLASS" if gpu == "spark" else "NvFp4MoeBackend.MARLIN": 48}
    experts = Counter(experts) + Counter({"NvFp4MoeBackend.MARLIN": "mtp" in switches})
    assert {kernel: count for kernel, count in kernels.items() if "MoeBackend" in kernel} == experts
    assert kernels["MarlinMxfp8LinearKernel"] == 228 + 3 * tower
    assert not any("Humming" in kernel for kernel in kernels)
    on_disk = gpu == "spark" or "disk-table" in switches
    assert plan["ple_table"]["host_gib"] == (0 if on_disk else 26.82)

    assert plan["cache_step"] == (plan["block_size"] if "one-question" in switches else 64)
    size, count = BLOCKS["mtp" in switches, "capacity" in switches]
    assert (plan["block_size"], plan["num_blocks"]) == (size, pytest.approx(count, abs=2))  # an H100 has a little less
    assert plan["context"] == (90_112 if "long" in switches else 16_384)
    assert plan["full_prompts"] >= 3

    recipe = plan_of(gpu, switches).recipe
    needed = plan["weight_gib"] + BESIDE_WEIGHTS_GIB + plan["kv_gib"]
    assert needed <= recipe.flags.gpu_memory_utilization * CARD_GIB[gpu]
    assert gpu != "spark" or needed <= recipe.needed_gib  # which `doctor` holds a Spark's budget to


def test_without_its_linear_backend_the_h100_would_run_on_humming(planned):
    assert planned["no linear backend"]["kernels"]["HummingMxfp8LinearKernel"] == 228


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("old names", "does not recognize this architecture"),
        ("batch invariant", "batch invariance"),
        ("small cache", "larger than the available KV cache memory"),
        ("wrong key", "SystemExit"),
    ],
)
def test_what_cannot_start_is_refused(planned, name, cause):
    assert cause in planned[name]["refused"]


def test_the_recipes_for_other_models(planned):
    for name in ("gpu", "gpu repeatable"):
        assert (planned[name]["kernels"]["UnquantizedLinearMethod"], planned[name]["full_prompts"] > 1) == (16, True)
    assert planned["gpu on a hybrid"]["cache_step"] == planned["gpu on a hybrid"]["block_size"] > 64
    assert planned["gpu hybrid"]["cache_step"] == 64
    clef = {"architecture": "ClefFlashForJointSchema", "runner": "pooling", "context": 16384}
    assert planned["clef-flash"].items() >= clef.items()


def test_gemma_is_rounded_to_fp8_keeps_its_soft_cap_and_fits_an_80_gb_card(planned):
    plan, recipe = planned["gemma"], plan_of("gemma-4-31b").recipe
    assert "refused" not in plan, plan["refused"]
    assert plan["kernels"] == {"Fp8PerTensorOnlineLinearMethod": 60 * 4, "UnquantizedEmbeddingMethod": 2}
    assert plan["logits"] == [[30.0, "torch.float32"]]
    assert (plan["context"], plan["cache_step"], plan["images"]) == (90_112, 32, 0)

    # The dry vLLM counts the weights before they are rounded. All but the embeddings then shrink to half.
    embeddings_gib = gemma4.TEXT_CONFIG["vocab_size"] * gemma4.TEXT_CONFIG["hidden_size"] * 2 / 2**30
    weights_gib = (plan["weight_gib"] + embeddings_gib) / 2
    assert weights_gib == pytest.approx(30.61, abs=1)  # as decisio's authors report from a GPU
    one_prompt_gib = plan["kv_gib"] / plan["full_prompts"]
    assert one_prompt_gib == pytest.approx(recipe.needs.kv_gib, abs=0.5)
    assert weights_gib + one_prompt_gib + 7 <= recipe.needed_gib <= recipe.flags.gpu_memory_utilization * 79.6
