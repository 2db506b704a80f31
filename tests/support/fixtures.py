"""The fixtures that tests/ and shim/test_shim.py share."""

import contextlib
import os

import pytest

from tests.support.fake_vllm import FakeVllm
from tests.support.servers import client, running, running_shim

# The developer's own settings must not steer the tests.
for name in [name for name in os.environ if name.startswith(("SHIM_", "TYPESAFE_"))]:
    del os.environ[name]


@pytest.fixture
def fake():
    return FakeVllm()


@pytest.fixture
def fake_url(fake):
    with running(fake) as url:
        yield url


@pytest.fixture
def start_shim(fake_url):
    """Start a shim with these settings, in front of the fake vLLM unless they say otherwise. Gives an HTTP client."""
    with contextlib.ExitStack() as stack:

        def start(**given):
            return stack.enter_context(client(stack.enter_context(running_shim(**{"vllm": fake_url} | given))))

        yield start


@pytest.fixture
def shim(start_shim):
    return start_shim()
