import json
import os
import subprocess
from pathlib import Path

import pytest

from oneletter.deploy import overlay
from tests.patches.installed import stock_vllm, vllm_python  # noqa: F401


@pytest.fixture(scope="session")
def patched_vllm(stock_vllm, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("current")
    overlay.build(overlay.load("current"), folder, source=stock_vllm)
    return folder


@pytest.fixture(scope="session")
def play(vllm_python, stock_vllm, patched_vllm, tmp_path_factory):  # noqa: F811
    """Plays a scene of scenes.py. One process serves every test, since importing vLLM is slow."""
    folder = tmp_path_factory.mktemp("scenes")
    targets = {file.source: file.target for file in overlay.load("current").files}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ONELETTER_")}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [vllm_python, "-B", Path(__file__).with_name("scenes.py")],
            env=inherited | {"OMP_NUM_THREADS": "1", "VLLM_CACHE_ROOT": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):

        def play(edit, scene, environment=None, *, stock=False, **arguments):
            path = (stock_vllm if stock else patched_vllm) / targets[edit]
            request = {"scene": scene, "target": targets[edit], "path": str(path), "arguments": arguments}
            print(json.dumps(request | {"environment": environment or {}}), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline() or pytest.fail((folder / "log").read_text()[-4000:]))
            if "refusal" in reply:
                raise ValueError(reply["refusal"])
            return reply["result"]

        yield play
