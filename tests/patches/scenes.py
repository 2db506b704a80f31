"""Runs one of vLLM's files, stock or patched, on CPU tensors. This script runs in vLLM's own Python.

Each line of stdin names a scene, a file and an environment; each line of stdout is what happened. The file is executed
whole, inside the real package. Only GPU kernels and the model's backbone are replaced.
"""

import importlib.util
import json
import os
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch


def decision_routes(module, architectures):
    def strategy(architecture):
        config = SimpleNamespace(architecture=architecture, logprobs_mode="raw_logprobs")
        try:
            return module.select_read_strategy(config, ("generate",)).__name__
        except ValueError:
            return None

    return {architecture: strategy(architecture) for architecture in [*architectures, *module.READ_STRATEGIES]}


def expert_sums(module, runs):
    """The layer's output for one input, `runs` times, from a kernel that treats its order as FlashInfer documents."""
    torch.manual_seed(0)
    keywords = []

    def kernel(*, input, token_selected_experts, token_final_scales, fc1_expert_weights, output, **options):
        keywords[:] = sorted(options)
        count = token_selected_experts.shape[1]
        output.zero_()
        for place in torch.randperm(count) if options.get("use_fused_finalize", True) else range(count):
            weights = fc1_expert_weights[token_selected_experts[:, place].long()]
            output += token_final_scales[:, place, None] * torch.einsum("th,toh->to", input, weights)

    module.flashinfer_cutlass_fused_moe = kernel
    module.activation_to_flashinfer_type = str
    hidden, weights, scales = torch.randn(3, 8), torch.randn(16, 8, 8), torch.rand(3, 10)
    experts = torch.rand(3, 16).topk(10).indices
    layer = mock.Mock(use_deepseek_fp8_block_scale=False)
    outputs = torch.empty(runs, 3, 8)
    for output in outputs:
        arguments = (output, hidden, weights, weights, scales, experts, module.MoEActivation.SILU, 16)
        module.FlashInferExperts.apply(layer, *arguments, *[None] * 7)
    return {"outputs": outputs.flatten(1).tolist(), "keywords": keywords}


def selected_blocks(module, kernel, written, visible):
    """The buffer after selection, where the kernel wrote `written`. Rows 0 and -1 belong to other requests."""
    written = torch.tensor(written, dtype=torch.int32)
    rows, width = written.shape
    buffer = torch.full((rows + 2, width), 77, dtype=torch.int32)
    kernels = mock.Mock(spec=[kernel])
    getattr(kernels, kernel).side_effect = lambda *arguments: buffer[1:-1].copy_(written)
    module.use_gvr2_topk = lambda *_: kernel == "gvr2"
    module._gvr2_topk = lambda *arguments: kernels.gvr2(*arguments)
    module.current_platform = mock.Mock(
        has_device_capability=lambda _: kernel == "cooperative_topk", is_device_capability_family=lambda _: False
    )
    with mock.patch.object(torch.ops, "_C", kernels):
        visible = torch.tensor(visible, dtype=torch.int32)
        module._topk(torch.zeros(rows, 64), visible, width * 4, 4, buffer[1:-1], torch.empty(0), "auto", True)
    return buffer.tolist()


def drafts(module, vocab_size, local_argmax=True, gpus=1, head_dtype="float32"):
    """vLLM's own speculator drafts from the real class, after vLLM's own swap of the output head."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import share_target_lm_head
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    torch.manual_seed(0)
    text = SimpleNamespace(vocab_size=vocab_size, hidden_size=16, tie_word_embeddings=False)
    speculative = SimpleNamespace(use_local_argmax_reduction=local_argmax, draft_sample_method="greedy")
    config = mock.Mock(speculative_config=speculative)
    config.model_config.hf_text_config, config.parallel_config.tensor_parallel_size = text, gpus
    module.Qwen4ExpMultiTokenPredictor = mock.Mock()
    module.ParallelLMHead = partial(module.ParallelLMHead, disable_tp=True)
    with set_current_vllm_config(VllmConfig()):
        drafter = module.Qwen4ExpMTP(vllm_config=config)
        head = module.ParallelLMHead(vocab_size, 16)
    drafter.lm_head.weight.data.zero_()
    head.weight.data = torch.randn_like(head.weight).to(getattr(torch, head_dtype))
    head.quant_method = SimpleNamespace(apply=lambda layer, hidden, bias: hidden @ layer.weight.T)
    share_target_lm_head(drafter, head, None)

    speculator = mock.Mock(model=drafter, speculative_config=speculative, use_local_argmax_reduction=local_argmax)
    speculator.get_draft_top_tokens = partial(DraftModelSpeculator.get_draft_top_tokens, speculator)
    speculator.compute_draft_logits = partial(DraftModelSpeculator.compute_draft_logits, speculator)
    speculator.acceptance_estimator = None
    DraftModelSpeculator._validate_local_argmax_reduction(speculator)
    hidden = torch.randn(40, 16)
    tokens = [DraftModelSpeculator.sample_draft(speculator, part, *[None] * 6) for part in hidden.split(8)]
    return {"tokens": torch.cat(tokens).tolist(), "logits": drafter.compute_logits(hidden).tolist()}


def stand_ins():
    """The backbone's modules, which import GPU libraries and torchvision."""
    experts = type("Qwen4ExpMixtureOfExperts", (), {"set_moe_parameters": lambda self, layers: None})
    return {
        "vllm.model_executor.models.qwen3_5": mock.MagicMock(),
        "vllm.models.qwen4_exp.nvidia.low_latency_gemm": mock.MagicMock(),
        "vllm.models.qwen4_exp.nvidia.model": mock.MagicMock(Qwen4ExpMixtureOfExperts=experts),
    }


def play(scene, target, path, environment, arguments):
    name = "vllm." + target.removesuffix(".py").replace("/", ".") + "_under_test"
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, environment):
        spec.loader.exec_module(module)
        try:
            return {"result": globals()[scene](module, **arguments)}
        except (ValueError, OSError) as error:
            return {"refusal": str(error)}


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    sys.modules.update(stand_ins())
    for line in sys.stdin:
        print(json.dumps(play(**json.loads(line))), file=replies, flush=True)
