"""What a dry run prints is given to a real shell, and to the real docker-compose."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oneletter.deploy.compose import quote
from oneletter.deploy.machine import this_machine
from oneletter.deploy.plan import Site, make_plan
from oneletter.deploy.recipe import Selection, load, names
from tests.deploy.overlay import toys
from tests.deploy.world import CHECKPOINT, SHARDS

AWKWARD = """it's "mine", $HOME `id` \\ !"""


def paste(world, script, **variables):
    """Run it with programs that only write down their arguments, and return those by program."""
    folder = world.folder / "recorders"
    for name in ("oneletter", "docker", "vllm"):
        toys.write_tree(folder, {name: b"""#!/bin/sh\nprintf '%s\\0' "$@" > "$0.$$.call"\nenv > "$0.env"\n"""})
        (folder / name).chmod(0o755)
    env = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"} | variables
    subprocess.run(["sh", "-euc", script + "wait"], env=env, check=True, capture_output=True)
    calls = {}
    for file in folder.glob("*.call"):
        calls.setdefault(file.name.split(".")[0], []).append(file.read_text().split("\0")[:-1])
    return calls


@pytest.mark.parametrize("name", names())
def test_it_works_with_no_gpu_and_no_docker_and_prints_the_container_that_up_would_start(offline_world, name):
    world = offline_world
    world.become(None)
    result = world.oneletter("up", name, "--dry-run")
    assert (result.status, world.calls(), world.hub.asked, Site(name).folder.exists()) == (0, [], [], False)

    plan = make_plan(load(Selection(name)), this_machine())
    calls = paste(world, result.out)
    container = plan.container()
    assert [["docker", *call] for call in calls["docker"]] == [[*chain(*container.run_words()), *container.args]]
    assert plan.shim_args() in calls["oneletter"]
    assert (["down", name, "--on-low-memory"] in calls["oneletter"]) == name.startswith("spark")


def test_the_pasted_commands_start_a_container_that_up_then_reuses(world, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "engine-secret")
    weights = toys.write_tree(world.folder / AWKWARD, CHECKPOINT)
    words = [
        "gpu",
        "--model",
        weights,
        "--set",
        "weights.rename=true",
        "--set",
        "served_name=mine",
        "--ignore",
        "opposites",
    ]
    script = world.up(*words, "--dry-run").out
    assert "secret" not in script
    world.program("oneletter", f'[ "$1" = serve ] || exec {shlex.quote(sys.executable)} -m oneletter "$@"')
    subprocess.run(["sh", "-ec", script], check=True)
    assert (world.folder / "containers/oneletter-gpu/model" / SHARDS[0]).read_bytes() == CHECKPOINT[SHARDS[0]]
    result = world.up(*words)
    assert (result.status, "Reusing oneletter-gpu" in result.err) == (0, True), result.err


def test_commands_printed_under_one_home_folder_paste_under_another(offline_world, monkeypatch):
    monkeypatch.setenv("HOME", str(offline_world.folder))
    script = offline_world.oneletter("up", "h100", "--dry-run").out
    (call,) = paste(offline_world, script, HOME="/srv/the server")["docker"]
    assert str(offline_world.folder) not in str(call)
    assert "type=bind,source=/srv/the server/hub,target=/srv/the server/hub,readonly" in [
        word.replace('"', "") for word in call
    ]


@settings(max_examples=25)
@given(st.lists(st.sampled_from([*AWKWARD, "\n", "=", "*", "~", "é", "source=", f"{Path.home()}/"])).map("".join))
def test_any_word_survives_the_shell(word):
    assert subprocess.check_output(["sh", "-c", f"printf %s {quote(word)}"], text=True) == word


def test_a_dry_run_refuses_settings_that_would_freeze_a_spark(offline_world):
    result = offline_world.oneletter("up", "spark", "--dry-run", "--set", "args.gpu-memory-utilization=0.9")
    assert (result.status, result.out, "memory-budget" in result.last) == (1, "", True)


def test_a_pod_lays_the_overlay_in_place_and_serves_without_docker(world):
    words = ["h100", "--pod", "--model", world.weights()]
    script = world.up(*words).out
    calls = paste(world, script)
    assert ["overlay", "apply", "current", "--to", toys.PACKAGE] in calls["oneletter"]
    assert f"oneletter overlay undo current --to {toys.PACKAGE}" in script
    variables = (world.folder / "recorders/vllm.env").read_text()
    assert "docker" not in calls and "HF_HUB_OFFLINE=1" in variables
    assert f"TRITON_CACHE_DIR={world.folder}/state/kernels/triton" in variables

    (prepare,) = [call for call in calls["oneletter"] if call[0] == "up"]
    assert (world.oneletter(*prepare).status, world.calls()) == (0, [])
    assert json.loads(Path(calls["vllm"][0][1], "config.json").read_text())["model_type"] == "qwen4_exp"


@pytest.fixture
def compose(offline_world):
    program = (
        os.environ.get("ONELETTER_TEST_COMPOSE")
        or shutil.which("docker-compose")
        or pytest.skip("needs docker-compose")
    )

    def services(*words):
        (file := offline_world.folder / "compose.yaml").write_text(
            offline_world.oneletter("up", *words, "--compose").out
        )
        # `config` only reads the file. It is pointed at a socket that does not exist, so that it can do no more.
        env = {"HOME": str(offline_world.folder), "DOCKER_HOST": "unix:///nonexistent", "VLLM_API_KEY": "engine-secret"}
        done = subprocess.run(
            [program, "-f", file, "config", "--format", "json"], env=env, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr, "secret" in file.read_text()) == (0, "", False)
        return json.loads(done.stdout.replace("$$", "$"))["services"]

    return services


@pytest.mark.parametrize("name", names())
def test_compose_accepts_the_file_and_reads_the_same_container(compose, name):
    services = compose(name)
    plan = make_plan(load(Selection(name)), this_machine())
    vllm, shim, wanted = services["vllm"], services["shim"], plan.container()
    assert (vllm["image"], vllm["command"]) == (wanted.image, [*wanted.args])
    (volume,) = shim["volumes"]  # a relay's file of back ends, or else the tokenizer
    assert shim["command"] == plan.shim_args(volume["target"])
    if not plan.recipe.relay:
        assert (volume["source"], volume["read_only"]) == (str(plan.site.tokenizer), True)
        assert shim["environment"]["SHIM_TOKENIZER"] == volume["target"]
    assert vllm["environment"] == {**wanted.env, "VLLM_API_KEY": "engine-secret"}
    mounts = [(Path(each["source"]), each["target"], not each.get("read_only")) for each in vllm["volumes"]]
    assert mounts == [(each.host, each.target, each.writable) for each in wanted.mounts]
    assert shim["environment"]["SHIM_VLLM_API_KEY"] == "engine-secret"
    assert Path(shim["build"]["context"], shim["build"]["dockerfile"]).is_file()


def test_compose_takes_a_recipes_docker_flags_or_names_the_one_that_it_cannot(compose, offline_world):
    changes = ["docker.shm-size=1g", "docker.memory=2g", "docker.init=true", "docker.volume=/a:/b:ro"]
    vllm = compose("h100-filed", *(word for change in changes for word in ("--set", change)))["vllm"]
    assert (vllm["cap_add"], vllm["ulimits"]) == (["SYS_PTRACE", "SYS_NICE"], {"memlock": -1, "stack": 64 << 20})
    assert (int(vllm["shm_size"]), int(vllm["mem_limit"]), vllm["init"]) == (1 << 30, 2 << 30, True)
    assert (vllm["network_mode"], vllm["ipc"], vllm["volumes"][-1]["target"]) == ("host", "host", "/b")
    refused = offline_world.oneletter("up", "gpu", "--compose", "--set", "docker.blkio-weight=10")
    assert (refused.status, refused.out, "docker.blkio-weight" in refused.last) == (2, "", True)


def test_compose_keeps_awkward_paths_and_gives_the_shim_its_files(compose):
    folder = f"/data/{AWKWARD}"
    changes = [f"shim.profile={folder}/profile.json", f"shim.record={folder}/logs/decisions.log", "gpus=0,2"]
    services = compose("gpu", "--model", folder, *(word for change in changes for word in ("--set", change)))
    assert services["vllm"]["volumes"][0]["source"] == folder
    assert services["vllm"]["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["0", "2"]
    shim = services["shim"]
    assert [(each["source"], each["target"], bool(each.get("read_only"))) for each in shim["volumes"]] == [
        (folder, "/profiles/0", True),
        (f"{folder}/profile.json.alarms", "/profiles/0/profile.json.alarms", False),
        (shim["environment"]["HF_HUB_CACHE"], shim["environment"]["HF_HUB_CACHE"], True),
        (f"{folder}/logs", shim["environment"]["SHIM_RECORD"].removesuffix("/decisions.log"), False),
        (str(Site("gpu").tokenizer), "/tokenizer", True),
    ]
