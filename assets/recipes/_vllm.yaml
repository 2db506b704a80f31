# What every shipped recipe starts from. A name that begins with _ is a part, not a recipe.
version: 2
image: vllm/vllm-openai:v0.35.0
vllm_version: 0.35.0
needs:
  driver: 580  # the image is built on CUDA 13
  capability: 7.5  # the oldest that it holds kernels for
on_spark:
  reserve_gib: 26
  env:  # left alone, about 20 compilers of several GiB each start on the first request
    MAX_JOBS: 2
    FLASHINFER_NVCC_THREADS: 1
env:
  HF_HUB_OFFLINE: 1
  VLLM_NO_USAGE_STATS: 1
  VLLM_HOST_IP: 127.0.0.1
  GLOO_SOCKET_IFNAME: lo
args:
  host: 127.0.0.1
  port: 8890
  enable-prompt-tokens-details: true  # the shim learns the engine's cache step from cached_tokens
