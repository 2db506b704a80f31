"""Fixtures for the real vLLM that the environment names."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def vllm_python():
    return os.environ.get("ONELETTER_TEST_VLLM_PYTHON") or pytest.skip("ONELETTER_TEST_VLLM_PYTHON is not set")


@pytest.fixture(scope="session")
def stock_vllm(vllm_python):
    find = "import importlib.util; print(importlib.util.find_spec('vllm').origin)"
    return Path(subprocess.check_output([vllm_python, "-c", find], text=True).strip()).parent
