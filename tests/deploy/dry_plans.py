"""Runs in vLLM's own Python, beside the dry vLLM's parts. stdin has cases by name; stdout gets each one's plan.

Importing vLLM takes most of a start, so it is done once, and each case is a fork. A case builds the real model class
and plans the real cache, as `serve` would, but opens no port.
"""

import importlib
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

sys.path.insert(0, sys.argv[1])
worker = importlib.import_module("worker")  # it makes vLLM believe in the card, and so comes first

from vllm.engine.arg_utils import AsyncEngineArgs  # noqa: E402
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args  # noqa: E402
from vllm.model_executor.layers.logits_processor import LogitsProcessor  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402
from vllm.v1.core.sched import scheduler  # noqa: E402
from vllm.v1.engine.core import EngineCore  # noqa: E402
from vllm.v1.executor import Executor  # noqa: E402

PARSER = make_arg_parser(FlexibleArgumentParser())
scheduler.MultiModalBudget = lambda *_: None  # it needs the image processor, which the dry checkpoint lacks


def logits(built):
    """The soft cap and the number format of the logits, from which vLLM takes its logprobs."""
    found = [module for module in built.model.modules() if isinstance(module, LogitsProcessor)]
    return [(module.soft_cap, str(module.head_dtype)) for module in found]


def plan(words, env, build=True):
    os.environ.update(env)
    arguments = PARSER.parse_args(words)
    arguments.model, arguments.worker_cls = arguments.model_tag, "worker.Worker"
    validate_parsed_serve_args(arguments)
    arguments.skip_tokenizer_init = True
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    model, media = config.model_config, config.model_config.multimodal_config
    report = {}
    if build:
        engine = EngineCore(config, Executor.get_class(config), False)
        report = engine.collective_rpc("report")[0] | {"logits": engine.collective_rpc(logits)[0]}
    return report | {
        "architecture": model.architecture,
        "runner": model.runner_type,
        "context": model.max_model_len,
        "full_prompts": config.cache_config.kv_cache_max_concurrency,
        "images": media.get_limit_per_prompt("image") if media else 0,
        "drafts": config.num_speculative_tokens,
    }


def attempt(case):
    try:
        return plan(**case)
    except (Exception, SystemExit) as error:
        return {"refused": f"{type(error).__name__}: {error}"}


def in_a_fork(case):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(attempt, case).result()


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as reply:
        os.dup2(2, 1)  # vLLM logs to stdout
        json.dump({name: in_a_fork(case) for name, case in json.load(sys.stdin).items()}, reply)
