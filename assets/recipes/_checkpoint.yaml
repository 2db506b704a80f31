# Qwen3.8-Flash-Next in NVFP4, on either image.
version: 2
extends: _vllm
served_name: qwen3.8-flash-next
weights:
  sources:
    - repo: Mia-AiLab/Qwen3.8-Flash-Next-NVFP4
      revision: 925d7be6c14c6c9442ef83e8f05b5a3c39304f69
    - repo: local-inference-lab/Qwen3.8-Flash-Next-NVFP4  # its later revisions are retrained weights
      revision: ada4da32a583a78aa47299f45a70603c950490b8
      index_sha256: 435eef76fc10fc6e932a208a1f85a86bc9c7ffc389b27b34ba83bb6a5d0371e9
  ple_gib: 26.82
needs:
  budget_gib: 81
  capability: 8.0  # for bfloat16
kubernetes:
  disk_gib: 130
shim:
  wording: pairs  # a large model reads a long list in one go
args:
  load-format: safetensors
  safetensors-load-strategy: lazy  # reading the PLE table from disk needs memory-mapped shards
  max-model-len: 16384
  max-num-seqs: 8
switches:
  long:
    summary: A context of 90,112 tokens, for a state of 80,000 and its question.
    args:
      max-model-len: 90112
  draft-vocab:
    summary: With mtp, draft from swanOne's pinned 47,172 tokens of English and code.
    draft_vocab: {pinned: true}
