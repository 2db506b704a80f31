"""`oneletter serve` in front of vLLM, under the name and with the defaults that swanOne's users know."""

import os
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    try:
        import oneletter.cli.serve
    except ModuleNotFoundError:
        runpy.run_path(str(Path(__file__).resolve().parents[1] / "scripts/environment.py"))["enter"]()
    os.environ["SHIM_VLLM"] = os.environ.get("SHIM_VLLM") or "http://127.0.0.1:8890/v1/chat/completions"
    os.environ["SHIM_MODEL"] = os.environ.get("SHIM_MODEL") or "qwen3.8-flash-next"
    oneletter.cli.main(["serve", *sys.argv[1:]])
