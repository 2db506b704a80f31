"""`up` and `down` with the real CPU vLLM as the container. One test, since a start takes a minute."""

import os
from pathlib import Path

import pytest
import yaml
from huggingface_hub import snapshot_download

from oneletter.deploy import overlay
from oneletter.deploy.machine import port_is_free
from tests.support.servers import client

pytestmark = pytest.mark.live

# A small model under Flash-Next's architecture name, which vLLM's own decision route takes only with the overlay.
ARCHITECTURE = "Qwen4ExpForCausalLM"
DISGUISE = {
    "hf-overrides": {"architectures": [ARCHITECTURE], "hc_count": 2, "ple_layer_ids": []},
    "model-class-overrides": {ARCHITECTURE: "vllm.model_executor.models.llama:LlamaForCausalLM"},
}
QUESTION = {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "shipping": None}}
REQUEST = {"model": "small", "state": "Charged twice.", "questions": {"team": QUESTION}}


def test_a_decision_comes_back_from_a_real_vllm_with_the_overlay_in_place(bare_world, stock_vllm, vllm_python):
    serve = os.environ.get("ONELETTER_TEST_VLLM_SERVE") or pytest.skip("ONELETTER_TEST_VLLM_SERVE is not set")
    weights = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    world = bare_world
    rig = {"VENV": str(Path(vllm_python).parents[1]), "DTYPE": "float32", "KV_GIB": "1"}
    world.docker(
        site=str(stock_vllm.parent), server=[serve], env=rig | {"OMP_NUM_THREADS": "1", "HOME": str(world.folder)}
    )
    recipe = {
        "version": 1,
        "extends": "gpu",
        "overlay": "current",
        "served_name": "small",
        "weights": {"folder": weights},
    }
    recipe |= {"env": {"ONELETTER_REPEATABLE": 1}, "args": DISGUISE | {"max-model-len": 4096}}
    (file := world.folder / "small.yaml").write_text(yaml.safe_dump(recipe))

    result = world.up(file, "--ignore", "opposites")  # a model of 135M parameters answers at chance
    assert result.status == 0, result.err
    for check in ("image-files", "weights-complete", "exact-reads", "control-tokens", "prefix-cache", "repeatability"):
        assert f"ok    {check} " in result.err
    overlay.verify(overlay.load("current"), world.folder / "containers/oneletter-small/site/vllm")
    for url in (result.out.strip(), f"http://127.0.0.1:{world.vllm_port}"):
        with client(url) as server:
            reply = server.post("/v1/systemone", json=REQUEST)
        assert reply.status_code == 200, reply.text
        probabilities = reply.json()["answers"]["team"]["probabilities"]
        assert (set(probabilities), sum(probabilities.values())) == (
            {"billing", "shipping"},
            pytest.approx(1, abs=1e-3),
        )

    assert world.oneletter("down", file).last == "Stopped small"
    assert world.containers() == {} and port_is_free("127.0.0.1", world.vllm_port)
