import os
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.deploy.overlay import toys


@pytest.fixture
def vllm(tmp_path):
    return toys.install_vllm(tmp_path / "my env/lib/python3.12/site-packages")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "my overlay"


@pytest.fixture
def current(tmp_path):
    return toys.edits_overlay(tmp_path / "current")


@pytest.fixture
def clone(tmp_path):
    """The upstream's files, which `filed` also serves over HTTP."""
    return toys.write_tree(tmp_path / "site" / ("c" * 40), toys.UPSTREAM)


@pytest.fixture
def filed(tmp_path, clone, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=clone.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield toys.upstream_overlay(tmp_path / "filed", f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


@pytest.fixture
def docker(tmp_path, vllm, monkeypatch):
    """A `docker` whose one image, toy:9.9, holds the toy vLLM. It really runs the script that it is given."""
    program = tmp_path / "bin/docker"
    program.parent.mkdir()
    program.write_text(f"""#!/bin/sh
if [ "$1 $2 $3 $4 $5 $6 $7" != "run --rm --network none --entrypoint python3 toy:9.9" ]; then
  printf '%s\\n' "docker: pull access denied for $7" "" "Run 'docker run --help' for more information" >&2
  exit 125
fi
shift 7
PYTHONPATH='{vllm.parent}' exec '{sys.executable}' -S "$@"
""")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    return program
