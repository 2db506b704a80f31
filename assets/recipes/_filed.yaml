# Flash-Next on the preview image, with the nine files and the settings of swanOne's JevBench filing, but for prefix caching.
version: 2
extends: _checkpoint
vllm_version: 0.1.dev20073+g8e685d198
overlay: filed
draft_vocab:
  variable: VLLM_MTP_DRAFT_VOCAB
env:
  VLLM_PLE_CPU_OFFLOAD: 1
  VLLM_USE_V2_MODEL_RUNNER: 1
  VLLM_PLE_OFFLOAD_STEP_TIMEOUT: 300
docker:  # as MiaAI Lab's launcher has them; without SYS_PTRACE, the table's worker is reported to fail in pidfd_getfd
  cap-add: [SYS_PTRACE, SYS_NICE]
  ulimit: [stack=67108864]
shim:
  warm-prefix: never  # nothing is cached
args:
  enable-prefix-caching: false  # on a hit, this image restores the recurrent state wrongly: vLLM issues 54173 and 54199
  tensor-parallel-size: 1
  distributed-executor-backend: mp
  kv-cache-dtype: fp8
  mamba-ssm-cache-dtype: bfloat16
  max-num-batched-tokens: 2048
  enable-chunked-prefill: true
  reasoning-parser: qwen3
  compilation-config:
    mode: 0
    cudagraph_mode: FULL_DECODE_ONLY
    cudagraph_capture_sizes: [4, 8, 12, 16, 20, 24, 28, 32]
switches:
  vision:
    summary: Images alone, eight a prompt at most. These settings load the vision tower either way.
    args:
      limit-mm-per-prompt: {image: 8, video: 0}
  mtp:
    summary: Draft three tokens at a time, as swanOne did. Decisions gain nothing, and can fail beside a generation.
    on_spark: {reserve_gib: 28}
    args:
      speculative-config: {method: mtp, num_speculative_tokens: 3, use_local_argmax_reduction: true}
