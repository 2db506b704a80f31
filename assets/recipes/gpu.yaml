version: 2
summary: Any chat model that vLLM serves, on any NVIDIA GPU; choose it with --model
extends: _vllm
weights:
  sources:
    - repo: HuggingFaceTB/SmolLM3-3B
      revision: fcdab600285a1a9288ed2b08a38e2499bb9cca79
on_spark:
  max_share: 0.75
args:
  max-model-len: auto  # the longest that the model and the card allow
  enable-prefix-caching: true
switches:
  hybrid:
    summary: For models with recurrent layers, such as Qwen3.5. Cache hits every 64 tokens, not only on whole blocks.
    args:
      prefix-match-unit: 64
  repeatable:
    summary: vLLM's batch-invariant kernels, which are slower. It refuses them for most models with recurrent layers.
    needs: {capability: 8.0}
    env:
      VLLM_BATCH_INVARIANT: 1
