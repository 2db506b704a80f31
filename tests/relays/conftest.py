import contextlib
import itertools
import json

import pytest

from tests.relays.peers import FakeSystemOne
from tests.support.servers import running


@pytest.fixture
def serve():
    """Serve an ASGI application until the test ends, and give its URL."""
    with contextlib.ExitStack() as stack:
        yield lambda app: stack.enter_context(running(app))


@pytest.fixture
def backends(tmp_path):
    """Write a back ends file for these models."""
    numbers = itertools.count()

    def write(models):
        path = tmp_path / f"backends-{next(numbers)}.json"
        path.write_text(json.dumps({"version": 1, "models": models}))
        return path

    return write


@pytest.fixture
def relay_to(serve, backends, start_shim):
    """A shim whose one model, `relayed`, is this application or URL."""

    def start(peer, kind="systemone", settings=None, **entry):
        url = peer if isinstance(peer, str) else serve(peer)
        path = backends({"relayed": {"kind": kind, "url": url, **entry}})
        return start_shim(vllm=None, backends=path, **(settings or {}))

    return start


@pytest.fixture
def peer():
    return FakeSystemOne()


@pytest.fixture
def relay(relay_to, peer):
    return relay_to(peer)
