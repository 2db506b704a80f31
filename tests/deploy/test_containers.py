"""Profiles in the image, under Compose and on Kubernetes, served as the container's user through real mounts."""

import base64
import csv
import json
import os
import random
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import kubernetes_validate
import pytest
import yaml

from oneletter.deploy.docker import Mount
from tests.deploy.containers import ONELETTER, Container, require_mounts
from tests.deploy.overlay.toys import read_tree, write_tree
from tests.support import commands, tiny_encoder
from tests.support.asking import decide
from tests.support.fake_vllm import FakeVllm
from tests.support.servers import client, eventually, running
from tests.support.tiny_encoder import STRANGE, TOPICS, about, write_encoder

HOST_USER = 12345
KEY = "caller-secret"
TEAM = {"team": {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(TOPICS)}}
INTENTS = {f"intent{number}": [f"word{number}x{letter}" for letter in "abcdef"] for number in range(77)}
INTENT = {"intent": {"type": "choice", "instructions": "Which intent?", "criteria": dict.fromkeys(INTENTS)}}


def calibrate(folder, name, questions, rows, max_error):
    (folder / f"{name}.questions.json").write_text(json.dumps(questions))
    with (folder / f"{name}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", *questions), *rows])
    words = ["calibrate", folder / f"{name}.csv", "--column", "text", "--steps", "encoder", "--max-error", max_error]
    words += ["--questions", folder / f"{name}.questions.json", "--out", folder / f"{name}.json"]
    assert commands.command(*words, "--encoder", folder / f"{next(iter(questions))}-encoder") == 0


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two profiles for one question, and a large one with an encoder of its own. Each names its encoder's folder."""
    folder = tmp_path_factory.mktemp("made")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oneletter.calibrate.outputs.write_report", lambda *_: None)
        write_encoder(folder / "team-encoder")
        rows = [(about(TOPICS[n % 4], n, clear=0.9, words=7), TOPICS[n % 4]) for n in range(400)]
        calibrate(folder, "strict", TEAM, rows, "5%")
        calibrate(folder, "loose", TEAM, rows, "20%")

        patch.setattr(tiny_encoder, "WORDS", INTENTS)
        patch.setattr(tiny_encoder, "_WIDTH", 512)
        write_encoder(folder / "intent-encoder")
        draw = random.Random(0)
        rows = [(" ".join(draw.choices(words, k=6)), name) for name, words in [*INTENTS.items()] * 8]
        calibrate(folder, "large", INTENT, rows, "20%")
    return folder


@pytest.fixture
def host(world, made):
    """A machine whose Hub has the team's encoder, and which has a profile that names that encoder by its repository."""
    world.hub.files = {f"onnx/{name}" if name == "model.onnx" else name: data for name, data in encoder(made).items()}
    world.profile = world.folder / "profiles" / "team: $1.json"
    world.profile.parent.mkdir()
    put_in_place(made / "strict.json", world.profile)
    return world


def encoder(made):
    return read_tree(made / "team-encoder")


def put_in_place(source, path):
    """By a rename, as `calibrate` does it."""
    profile = json.loads(source.read_text())
    profile["encoder"] |= {"name": "someone/tiny", "revision": "f" * 40}
    draft = path.with_name("draft")
    draft.write_text(json.dumps(profile))
    draft.replace(path)


def settings(**values):
    return [word for name, value in values.items() for word in ("--set", f"shim.{name}={value}")]


def as_list(*paths):
    return json.dumps(list(map(str, paths)))


@contextmanager
def served(container):
    """Whatever the container asks of the Hub goes to the test's own."""
    env = container.env | {"HF_ENDPOINT": os.environ["HF_ENDPOINT"], "SHIM_API_KEY": KEY}
    headers = {"Authorization": f"Bearer {KEY}"}
    with replace(container, env=env).serving() as process, client(process.url, headers=headers) as shim:
        yield shim


def team(shim, state="billing billinga billingb"):
    return decide(shim, {"state": state, "questions": TEAM})["answers"]["team"]


def intent(shim):
    return decide(shim, {"state": " ".join(INTENTS["intent70"]), "questions": INTENT})["answers"]["intent"]


def drift(shim):
    """Texts unlike the labelled ones, until whichever worker gets them raises its alarm."""
    for number in range(120):
        team(shim, " ".join(STRANGE[number >> shift & 3] for shift in (0, 2, 4, 6)))


@pytest.mark.parametrize("user", [None, f"{HOST_USER}:{HOST_USER}"])
def test_the_image_downloads_an_encoder_as_any_user_with_a_read_only_root(host, user):
    require_mounts()
    command = [*ONELETTER, "serve", "--no-model", "--port", "0", "--profile", f"/p/{host.profile.name}"]
    container = Container(command, mounts=[Mount(host.profile.parent, "/p")], user=user)
    with served(container) as shim:
        assert team(shim)["x_gate"] == "act"
    assert "onnx/model.onnx" in host.hub.sent
    assert "Read-only file system" in replace(container, command=["touch", "/home/file"]).run().stderr


def compose_shim(world, monkeypatch, *words):
    """The shim's service, after the step that the file asks for, for a user whose files nobody else can read."""
    words = ["gpu", "--model", world.weights(), "--set", "served_name=fake", "--set", "weights.rename=true", *words]
    subprocess.run([*ONELETTER, "up", *map(str, words), *world.ports, "--prepare"], check=True)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: HOST_USER)
        patch.setattr(os, "getgid", lambda: HOST_USER)
        service = yaml.safe_load(world.up(*words, "--compose").out.replace("$$", "$"))["services"]["shim"]
    assert service["read_only"]
    mounts = [Mount(volume["source"], volume["target"], not volume["read_only"]) for volume in service["volumes"]]
    for mount in mounts:
        make_private(mount.host)
    env = {name: value for name, value in service["environment"].items() if not name.endswith("KEY")}
    return Container([*ONELETTER, *service["command"]], env, mounts, service["user"])


def make_private(path):
    subprocess.run(["chown", "-R", f"{HOST_USER}:{HOST_USER}", path], check=True)
    subprocess.run(["chmod", "-R", "go=", path], check=True)


def fake_vllm(port=0):
    return running(FakeVllm(model="fake"), port)


@pytest.mark.slow
def test_compose_takes_up_a_new_profile_and_keeps_its_alarms_on_the_host(host, made, monkeypatch):
    require_mounts()
    container = compose_shim(host, monkeypatch, *settings(profile=as_list(host.profile)))
    host.hub.asked.clear()
    with fake_vllm(host.vllm_port):
        with served(container) as shim:
            assert team(shim)["x_bound"]["max_error"] == 0.05
            put_in_place(made / "loose.json", host.profile)
            make_private(host.profile)
            eventually(lambda: team(shim)["x_bound"]["max_error"] == 0.2)
            assert team(shim)["x_gate"] == "act"
            drift(shim)
        with served(container) as restarted:
            assert team(restarted)["x_suspended"]
    alarms = host.profile.with_name(f"{host.profile.name}.alarms")
    assert [json.loads(data)["alarm"]["question"] for data in read_tree(alarms).values()] == ["team"]
    assert [mount.host for mount in container.mounts if mount.writable] == [str(alarms)]
    assert host.hub.asked == []


def test_compose_serves_several_profiles_each_with_the_folder_that_it_names(host, made, monkeypatch, tmp_path):
    require_mounts()
    shutil.copytree(made / "intent-encoder", tmp_path / "encoder")
    large = json.loads((made / "large.json").read_text())
    large["encoder"]["name"] = str(tmp_path / "encoder")
    write_tree(tmp_path / "other", {"large.json": json.dumps(large).encode()})
    profiles = as_list(host.profile, tmp_path / "other/large.json")
    container = compose_shim(host, monkeypatch, *settings(profile=profiles))
    with fake_vllm(host.vllm_port), served(container) as shim:
        assert (team(shim)["x_gate"], intent(shim)["choice"]) == ("act", "intent70")


def test_compose_serves_offline_from_a_copied_folder(host, made, monkeypatch):
    require_mounts()
    write_tree(host.folder / "copied", encoder(made))
    monkeypatch.chdir(host.folder)
    container = compose_shim(host, monkeypatch, *settings(profile=as_list(host.profile), encoder="copied"))
    with fake_vllm(host.vllm_port), served(container) as shim:
        assert team(shim)["x_gate"] == "act"
    assert host.hub.asked == []


def test_compose_needs_no_user_ids_and_refuses_a_link_that_leaves_its_mount(host, monkeypatch):
    link = host.folder / "link.json"
    link.symlink_to(host.profile)
    refused = host.up("gpu", "--compose", *settings(profile=link))
    assert (refused.status, "could not follow" in refused.last) == (2, True)
    with monkeypatch.context() as windows:
        windows.delattr(os, "getuid")
        result = host.up("gpu", "--compose", *settings(profile=as_list(host.profile), record="log"))
    assert "user" not in yaml.safe_load(result.out)["services"]["shim"]


def test_an_encoder_that_needs_torch_is_refused_early_where_there_is_none(host, monkeypatch):
    profile = json.loads(host.profile.read_text())
    profile["encoder"]["runtime"] = "torch"
    host.profile.write_text(json.dumps(profile))
    words = ["gpu", *settings(profile=as_list(host.profile))]

    def doctors_status():
        report = host.oneletter("doctor", *words, "--json").out
        assert "someone/tiny" not in report
        return [finding["status"] for finding in json.loads(report)["findings"] if finding["check"] == "encoder"]

    monkeypatch.setattr("oneletter.deploy.doctor.config.has_torch", lambda: True)
    assert doctors_status() == ["warn"]
    for output in ("--compose", "--kubernetes"):
        refused = host.oneletter("up", *words, output)
        assert (refused.status != 0, refused.out, "--encoder an ONNX export" in refused.err) == (True, "", True)
        assert host.oneletter("up", *words, output, "--ignore", "encoder").status == 0

    monkeypatch.setattr("oneletter.deploy.doctor.config.has_torch", lambda: False)
    assert doctors_status() == ["fail"]
    refused = host.up(*words)
    assert (refused.status != 0, "install the `local` extra" in refused.last) == (True, True)
    assert "Starting" not in refused.err


def manifests(world, *words):
    result = world.oneletter("up", "gpu", "--set", "served_name=fake", *words, "--kubernetes")
    assert result.status == 0, result.err
    objects = {(found["kind"], found["metadata"]["name"]): found for found in yaml.safe_load_all(result.out)}
    for found in objects.values():
        kubernetes_validate.validate(found, "1.32", strict=True)
        assert len(json.dumps(found)) < 256 * 1024  # `kubectl apply` copies it into an annotation of that size
    return objects


def start_pod(objects, cluster, name, vllm_url):
    """Do a kubelet's work for one of the shim's pods: make its volumes, run its steps, and give its container."""
    pod = objects["Deployment", "oneletter"]["spec"]["template"]["spec"]
    group = pod["securityContext"]["fsGroup"]
    folders = {volume["name"]: make_volume(objects, volume, cluster, name, group) for volume in pod["volumes"]}

    def container(spec):
        command = spec.get("command") or [*ONELETTER, *spec["args"]]
        env = {variable["name"]: variable["value"] for variable in spec.get("env", ()) if "value" in variable}
        env |= {"SHIM_VLLM": vllm_url, "SHIM_HOST": "127.0.0.1", "SHIM_PORT": "0"}
        mounts = [Mount(folders[m["name"]], m["mountPath"], not m.get("readOnly")) for m in spec["volumeMounts"]]
        return Container(command, env, mounts, groups=[group])

    for step in pod["initContainers"]:
        done = container(step).run()
        assert done.returncode == 0, done.stderr
    return container(*pod["containers"])


def make_volume(objects, volume, cluster, pod_name, group):
    if "hostPath" in volume:
        return volume["hostPath"]["path"]
    folder = cluster / pod_name / volume["name"]
    if "persistentVolumeClaim" in volume:
        claim = objects["PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]]
        folder = cluster / claim["metadata"]["name"]
    folder.mkdir(parents=True, exist_ok=True)
    os.chown(folder, 0, group)
    folder.chmod(0o2775)
    for source in volume.get("projected", {}).get("sources", ()):
        files = objects["ConfigMap", source["configMap"]["name"]]["binaryData"]
        write_tree(folder, {name: base64.b64decode(text) for name, text in files.items()})
    return folder


@pytest.mark.slow
def test_kubernetes_pods_share_their_alarms_and_their_encoder_and_a_new_pod_has_both(host, tmp_path):
    require_mounts()
    objects = manifests(host, *settings(profile=as_list(host.profile)))
    with fake_vllm() as url:
        with ExitStack() as pods:
            one, other = [pods.enter_context(served(start_pod(objects, tmp_path, name, url))) for name in "ab"]
            assert team(other)["x_gate"] == "act"
            drift(one)
            eventually(lambda: team(other).get("x_suspended"))
        host.hub.asked.clear()
        with served(start_pod(objects, tmp_path, "c", url)) as later:
            assert team(later)["x_suspended"]
    assert host.hub.asked == []


def test_kubernetes_serves_a_large_profile_beside_another_with_encoders_on_the_node(host, made, tmp_path):
    require_mounts()
    assert (made / "large.json").stat().st_size > 1_000_000
    objects = manifests(host, *settings(profile=as_list(made / "strict.json", made / "large.json"), workers=1))
    assert sum("binaryData" in found for found in objects.values()) > 2  # the large one is in several parts
    with fake_vllm() as url, served(start_pod(objects, tmp_path, "a", url)) as shim:
        assert (team(shim)["x_gate"], intent(shim)["choice"]) == ("act", "intent70")
    assert (tmp_path / "a/profiles/1.json").read_bytes() == (made / "large.json").read_bytes()
    assert host.hub.asked == []


def test_kubernetes_serves_offline_from_a_folder_that_only_the_nodes_have(host, made, tmp_path):
    require_mounts()
    objects = manifests(host, *settings(profile=as_list(host.profile), encoder=tmp_path / "copied", workers=1))
    write_tree(tmp_path / "copied", encoder(made))
    with fake_vllm() as url, served(start_pod(objects, tmp_path, "a", url)) as shim:
        assert team(shim)["x_gate"] == "act"
    assert host.hub.asked == []


@pytest.mark.parametrize(("storage_class", "mode"), [("null", "ReadWriteOnce"), ("nfs", "ReadWriteMany")])
def test_kubernetes_keeps_the_pods_on_one_node_unless_their_volume_can_be_shared(host, storage_class, mode):
    words = [*settings(profile=as_list(host.profile)), "--set", f"kubernetes.shared_storage_class={storage_class}"]
    objects = manifests(host, *words)
    assert objects["PersistentVolumeClaim", "oneletter-state"]["spec"]["accessModes"] == [mode]
    pod = objects["Deployment", "oneletter"]["spec"]["template"]["spec"]
    assert ("podAffinity" in pod.get("affinity", {})) == (mode == "ReadWriteOnce")


def test_kubernetes_replaces_the_pods_when_and_only_when_a_profile_changes(host, made):
    def template():
        return manifests(host, *settings(profile=as_list(host.profile)))["Deployment", "oneletter"]["spec"]["template"]

    before = template()
    assert template() == before
    put_in_place(made / "loose.json", host.profile)
    assert template() != before
