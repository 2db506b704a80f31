import os
import threading
from http.server import ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from oneletter.deploy import launch, overlay
from tests.deploy.overlay import toys
from tests.deploy.world import Hub, World
from tests.patches.installed import stock_vllm, vllm_python  # noqa: F401
from tests.support.servers import free_port


@pytest.fixture
def bare_world(tmp_path, monkeypatch, capfd):
    """Stand-ins first on the PATH, so that no test can reach a real Docker or GPU. Paths hold a space and a comma."""
    folder = tmp_path.resolve() / "a machine, mine"
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("ONELETTER_HOME", str(folder / "state"))
    monkeypatch.setenv("ONELETTER_MEMINFO", str(folder / "meminfo"))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr("oneletter.deploy.machine._CGROUP_LIMITS", [folder / "memory.max"])
    world = World(folder, Hub(), (free_port(), free_port()), capfd, monkeypatch)
    yield world
    world.docker(daemon_down=False, hang_at=None)
    (folder / "hanging").unlink(missing_ok=True)
    for site in launch.deployed():
        launch.down(site)


@pytest.fixture
def offline_world(bare_world, monkeypatch):
    """With a hub of its own on loopback, and an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), bare_world.hub.handler()) as server:
        server.handle_error = lambda *_: None  # a client that was interrupted hangs up
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url, cache = f"http://127.0.0.1:{server.server_port}", str(bare_world.folder / "hub")
        settings = {
            "ENDPOINT": url,
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        variables = {"HF_ENDPOINT": url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        for name, value in (variables | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}).items():
            monkeypatch.setenv(name, value)
        yield bare_world
        server.shutdown()


@pytest.fixture
def world(offline_world, monkeypatch):
    """The image holds a toy vLLM, and the overlays are toys that fit it."""
    folder = offline_world.folder
    toys.install_vllm(offline_world.site)
    toys.write_tree(offline_world.site, {"vllm-0.35.0.dist-info/METADATA": b"Name: vllm\nVersion: 0.35.0+cu130\n"})
    manifests = {
        "current": toys.edits_overlay(folder / "current"),
        "filed": toys.upstream_overlay(folder / "filed", f"{constants.ENDPOINT}/absent"),
    }
    monkeypatch.setattr(overlay, "load", manifests.__getitem__)
    return offline_world
