"""Runs in vLLM's own Python. stdin has command lines by name; stdout gets what vLLM made of each.

The parser and every config class are vLLM's. The model classes, which import GPU libraries, are stand-ins, and two
checks that only ask for a GPU are told that there is one.
"""

import json
import os
import sys
from unittest import mock

import torch
from vllm import ModelRegistry
from vllm.config import EngramConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser


class Dense(torch.nn.Module):
    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


class Hybrid(Dense):
    is_hybrid = has_inner_state = supports_multimodal = True


class Pooling(Hybrid):
    is_pooling_model = True
    default_tok_pooling_type = "ALL"


def configure(parser, words):
    arguments = parser.parse_args(words)
    arguments.model = arguments.model_tag
    validate_parsed_serve_args(arguments)
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    model, cache, media = config.model_config, config.cache_config, config.model_config.multimodal_config
    return {
        "architecture": model.architecture,
        "runner": model.runner_type,
        "context": model.max_model_len,
        "cache_step": cache.prefix_match_unit if cache.enable_prefix_caching else "off",
        "images": media.get_limit_per_prompt("image") if media else 0,
        "drafts": config.num_speculative_tokens,
        "table_on_disk": bool(config.engram_config and config.engram_config.disk_offload),
    }


if __name__ == "__main__":
    reply = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    stand_ins = {"Qwen4ExpForConditionalGeneration": Hybrid, "Qwen4ExpMTP": Dense, "ClefFlashForJointSchema": Pooling}
    for architecture, stand_in in stand_ins.items():
        ModelRegistry.register_model(architecture, stand_in)
    on_cuda = mock.patch.object(type(current_platform), "is_cuda", lambda _: True)
    EngramConfig.verify_model_config = on_cuda(EngramConfig.verify_model_config)
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda _: []
    parser, results = make_arg_parser(FlexibleArgumentParser()), {}
    for name, words in json.load(sys.stdin).items():
        try:
            results[name] = configure(parser, words)
        except (Exception, SystemExit) as error:
            results[name] = {"refused": f"{type(error).__name__}: {error}"}
    json.dump(results, reply)
    reply.flush()
