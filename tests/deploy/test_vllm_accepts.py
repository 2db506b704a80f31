"""The recipes, held to vLLM 0.35.0's own parser and config classes, and the renamed config to transformers."""

import json
import os
import subprocess

import pytest

from oneletter.decide.readout.images import MAX_IMAGES
from oneletter.deploy import view
from oneletter.deploy.machine import Machine
from oneletter.deploy.plan import make_plan
from oneletter.deploy.recipe import Selection, load, names
from tests.deploy.overlay.toys import write_tree
from tests.deploy.world import CHECKPOINT, HERE

RECIPES = [recipe for recipe in map(load, map(Selection, names())) if recipe.vllm_version == "0.35.0"]
# Each recipe alone, with each switch, and with all of them. A draft vocabulary needs mtp.
CASES = {
    " ".join([recipe.name, *switches]): Selection(recipe.name, switches)
    for recipe in RECIPES
    for switches in [
        [],
        *(["mtp", each] if each == "draft-vocab" else [each] for each in recipe.switches),
        [*recipe.switches],
    ]
}
MISTAKES = {
    "flag": "args.mamba-cache-mode=align",
    "choice": "args.kv-cache-dtype=fp9",
    "key": "args.engram-config.disc_offload=true",
    "value": "args.speculative-config.num_speculative_tokens=-1",
}
CLEF = {
    "config.json": b'{"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}',
    "joint_head_config.json": b'{"hidden_size": 8}',
}


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    folder = tmp_path_factory.mktemp("views")
    view.build(write_tree(folder / "old", CHECKPOINT), folder / "renamed", rename=True)
    view.build(write_tree(folder / "clef weights", CLEF), folder / "clef", rename=False)
    return folder


def test_vllm_takes_every_recipe_and_switch_and_reads_them_as_meant(vllm_python, views):
    """One test, since vLLM is slow to import."""

    def words(selection):
        arguments = make_plan(load(selection), Machine("amd64", None)).container().args
        return [str(views / ("clef" if selection.name == "clef-flash" else "renamed")), *arguments[1:]]

    mistakes = {name: Selection("spark", ["mtp"], overrides=[change]) for name, change in MISTAKES.items()}
    done = subprocess.run(
        [vllm_python, HERE / "vllm_configs.py"],
        input=json.dumps({name: words(selection) for name, selection in (CASES | mistakes).items()}),
        env=os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": str(views / "cache")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    made = json.loads(done.stdout)
    assert {name: made[name] for name in CASES if "refused" in made[name]} == {}
    assert [name for name in mistakes if "refused" not in made[name]] == []

    plain = {"architecture": "Qwen4ExpForConditionalGeneration", "runner": "generate", "context": 16384}
    plain |= {"cache_step": 64, "images": 0, "drafts": 0}
    for name, on_disk in (("spark", True), ("h100", False)):
        assert made[name] == plain | {"table_on_disk": on_disk}
        assert made[f"{name} vision"] == made[name] | {"images": MAX_IMAGES}
        assert made[f"{name} mtp"] == made[name] | {"drafts": 3}
        assert made[f"{name} one-question"] == made[name] | {"cache_step": None}
    assert made["h100 disk-table"]["table_on_disk"]
    assert (made["gpu"]["cache_step"], made["gpu hybrid"]["cache_step"]) == (None, 64)
    clef = {"architecture": "ClefFlashForJointSchema", "runner": "pooling", "context": 16384}
    assert made["clef-flash"].items() >= clef.items()


def test_transformers_loads_the_renamed_config_and_not_the_old_one(views):
    load_config = pytest.importorskip("transformers").AutoConfig.from_pretrained
    with pytest.raises(ValueError, match="does not recognize this architecture"):
        load_config(views / "old")
    config = load_config(views / "renamed")
    assert (type(config).__name__, config.text_config.ple_embedding_dtype) == ("Qwen4ExpConfig", "nvfp4")
    assert config.text_config.rope_parameters["partial_rotary_factor"] == 0.25
