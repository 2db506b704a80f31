version: 2
summary: Gemma 4 31B in FP8 on one 80 GB H100, with vLLM 0.35.0
extends: _vllm
served_name: gemma-4-31b-fp8
weights:
  sources:
    - repo: google/gemma-4-31B-it
      revision: 842da3794eaa0b77d5f08bae87a17459d91ff475
needs:
  budget_gib: 58  # 31 of weights, 20 of KV cache for one full prompt, and 7 to run in
  kv_gib: 20
  capability: 8.0  # for bfloat16
kubernetes:
  disk_gib: 80
shim:
  wording: pairs  # a large model reads a long list in one go
  warm-prefix: always  # the cache holds about 40,000 tokens, so only a few states may be in progress at once
args:
  quantization: fp8_per_tensor  # vLLM rounds Google's BF16 weights as it loads them
  language-model-only: true
  hf-overrides:
    text_config: {head_dtype: float32}  # logits are soft-capped at 30, and from 16 up BF16 has steps of 0.125
  chat-template-content-format: string  # given a list of parts, early templates print the system turn as Python does
  gpu-memory-utilization: 0.9
  max-model-len: 90112
  max-num-seqs: 32
  max-num-batched-tokens: 8192
  enable-prefix-caching: true
  block-size: 16  # cache hits every 32 tokens, and not every 128
  prefix-cache-retention-interval: None  # keep every block; otherwise a state longer than the window is computed twice
