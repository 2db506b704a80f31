"""The pin covers every file of an encoder, the Hub is asked only once, and a failure names its cause."""

import errno
import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from hypothesis import given
from hypothesis import strategies as st

import oneletter
from oneletter.calibrate.encoder_choice import choose_encoder
from oneletter.errors import ProfileMismatch, SetupError
from oneletter.policy.encoder import DEFAULT_ENCODER, load_encoder, load_pinned_encoder
from oneletter.policy.onnx_graph import external_files
from oneletter.policy.profile import load_profile
from oneletter.progress import SILENT
from tests.support.commands import command
from tests.support.fake_hub import fake_hub
from tests.support.servers import free_port
from tests.support.tiny_encoder import TOPICS, about, write_encoder

CASES = Path(__file__).parents[1] / "cases/encoders"
NAME = "some/encoder"
TEXTS = ["billing cards", "the shipping label fell off"]


def point_at(url, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture(name="no_encoder_download")
def hub_on_loopback(tmp_path, monkeypatch):
    """This takes the place of the fixture that keeps every other test away from the Hub."""
    with fake_hub() as hub:
        hub.folder = write_encoder(tmp_path / "published")
        point_at(hub.url, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http.time, "sleep", lambda _: None)  # between retries
        yield hub
        huggingface_hub.close_session()


@pytest.fixture
def hub(no_encoder_download):
    return no_encoder_download


def snapshot(hub):
    return Path(constants.HF_HUB_CACHE, "models--some--encoder/snapshots", hub.commit)


def test_other_weights_behind_the_same_graph_are_refused():
    first, retrained = (load_encoder(str(CASES / name)) for name in ("split-weights", "split-weights-retrained"))
    assert first.pin.sha256 == retrained.pin.sha256
    assert first.pin.fingerprint != retrained.pin.fingerprint
    assert load_pinned_encoder(first.pin).uncertified is None
    with pytest.raises(ProfileMismatch, match="not those of the profile's encoder"):
        load_pinned_encoder(first.pin, retrained.pin.name)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("weights", ["model.onnx.data", "Constant_7_attr__value", "./poids é.bin", "parts/0"])
def test_weights_are_pinned_and_fetched_whatever_the_graph_calls_them(hub, weights, constant):
    whole = load_encoder(str(hub.folder)).embed(TEXTS)
    write_encoder(hub.folder, weights=weights, constant=constant)
    local, fetched = load_encoder(str(hub.folder)), load_encoder(NAME)
    assert list(local.pin.weights) == [weights]
    assert fetched.pin.fingerprint == local.pin.fingerprint
    assert np.array_equal(fetched.embed(TEXTS), whole)
    write_encoder(hub.folder, weights=weights, constant=constant, seed=1)
    with pytest.raises(ProfileMismatch):
        load_pinned_encoder(local.pin)


@pytest.mark.parametrize("constant", [False, True])
def test_weights_load_from_a_cache_whose_links_lead_to_different_folders(hub, tmp_path, constant):
    write_encoder(hub.folder, weights="weights.bin", constant=constant)
    expected = load_encoder(NAME).embed(TEXTS)
    blob = (snapshot(hub) / "weights.bin").resolve()
    blob.symlink_to(blob.rename(tmp_path / "shared-blob"))  # as the cache does with files that repositories share
    assert np.array_equal(load_encoder(NAME).embed(TEXTS), expected)


def test_missing_weights_are_named(hub):
    (write_encoder(hub.folder, weights="weights.bin") / "weights.bin").unlink()
    for name in (str(hub.folder), NAME):
        with pytest.raises(SetupError, match=r"its weights, weights\.bin, are missing"):
            load_encoder(name)


def test_a_graph_cannot_name_a_file_outside_its_folder(hub):
    write_encoder(hub.folder, weights="../elsewhere.bin")
    with pytest.raises(SetupError, match="outside its own folder"):
        load_encoder(NAME)
    assert not any("elsewhere" in path for path in hub.requests)


def test_any_damage_to_a_graph_gives_names_or_a_value_error(tmp_path):
    whole = (CASES / "split-weights/onnx/model.onnx").read_bytes()

    @given(st.integers(0, len(whole)), st.integers(0, 8), st.binary(max_size=8))
    def check(start, removed, added):
        (tmp_path / "damaged.onnx").write_bytes(whole[:start] + added + whole[start + removed :])
        try:
            names = external_files(tmp_path / "damaged.onnx")
        except ValueError:
            return
        assert len(names) <= 1

    check()


def test_the_pin_of_a_single_file_is_what_the_last_release_wrote():
    pin = load_encoder(str(CASES / "wants-position-ids")).pin
    assert list(json.loads(pin.model_dump_json())) == ["name", "revision", "sha256", "tokenizer_sha256"]
    assert pin.fingerprint == "0d4092213e42d41e"


def test_a_stored_pin_without_its_weights_loads_and_vouches_for_nothing():
    profile = load_profile(CASES / "split-weights.profile.json")
    assert (profile.hash, profile.encoder.fingerprint) == ("a49a2af13ea0bec4", profile.fingerprint)
    encoder = load_pinned_encoder(profile.encoder, str(CASES / "split-weights"))
    assert "external weights; calibrate again" in encoder.uncertified
    assert encoder.embed(TEXTS).any(axis=1).all()


@pytest.mark.parametrize("absent", [(404, "EntryNotFound"), (404, None), (403, None)])
@pytest.mark.parametrize("split", [False, True])
def test_once_cached_no_request_is_made_and_nothing_is_written(hub, absent, split):
    hub.absent = absent
    if split:
        hub.folder = CASES / "split-weights"
    pin = load_encoder(NAME).pin
    cached = sorted(Path(constants.HF_HUB_CACHE).rglob("*"))
    hub.requests.clear()
    assert load_encoder(NAME).pin == load_pinned_encoder(pin).pin == pin
    assert hub.requests == []
    assert sorted(Path(constants.HF_HUB_CACHE).rglob("*")) == cached


def test_a_cache_that_the_last_release_filled_is_enough(hub):
    for file in ("tokenizer.json", "model.onnx"):
        huggingface_hub.hf_hub_download(NAME, file)
    hub.requests.clear()
    assert load_pinned_encoder(load_encoder(NAME).pin).embed(TEXTS).any()
    assert hub.requests == []


def test_a_pinned_encoder_is_fetched_at_its_own_revision(hub):
    pin = load_encoder(NAME).pin
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.requests.clear()
    load_pinned_encoder(pin)
    assert (pin.name, pin.revision) == (NAME, hub.commit)
    assert {path.split("/")[4] for path in hub.requests} == {hub.commit}


def test_a_download_that_failed_midway_is_finished_with_its_configuration(hub):
    (hub.folder / "sentence_bert_config.json").write_text('{"max_seq_length": 32}')
    hub.refusals = {"sentence_bert_config.json": (500, None)}
    with pytest.raises(SetupError, match="the Hub answers 500"):
        load_encoder(NAME)
    hub.refusals = {}
    assert load_encoder(NAME).pin.config.window == 32


def test_a_copy_of_the_snapshot_serves_offline_with_the_same_pin(hub, tmp_path):
    write_encoder(hub.folder, weights="weights.bin")
    (hub.folder / "modules.json").write_text('[{"path": "pool", "type": "sentence_transformers.models.Pooling"}]')
    (hub.folder / "pool").mkdir()
    (hub.folder / "pool/config.json").write_text('{"pooling_mode": "max"}')
    fetched = load_encoder(NAME)
    copy = shutil.copytree(snapshot(hub), tmp_path / "copy")
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.requests.clear()
    assert fetched.pin.config.pooling == ("max",)
    assert np.array_equal(load_pinned_encoder(fetched.pin, str(copy)).embed(TEXTS), fetched.embed(TEXTS))
    assert load_encoder(str(copy)).pin.fingerprint == fetched.pin.fingerprint
    assert hub.requests == []


def publish_eight_bits(hub):
    (hub.folder / "onnx").mkdir()
    made = write_encoder(hub.folder.with_name("eight-bit"), quantized=True)
    (made / "model.onnx").rename(hub.folder / "onnx/model_quantized.onnx")


def cache_as_the_last_release_did():
    for file in ("tokenizer.json", "model.onnx"):
        huggingface_hub.hf_hub_download(DEFAULT_ENCODER, file)


def test_only_the_default_prefers_its_eight_bit_graph_and_it_fetches_no_other(hub):
    publish_eight_bits(hub)
    pin = load_encoder(DEFAULT_ENCODER).pin
    assert not any(path.endswith("/model.onnx") for path in hub.requests)
    hub.requests.clear()
    assert load_encoder(DEFAULT_ENCODER).pin == load_pinned_encoder(pin).pin == pin
    assert hub.requests == []
    others = [load_encoder(name).pin for name in (NAME, str(hub.folder))]
    assert [pin.runtime, *(other.runtime for other in others)] == ["onnx-int8", "onnx", "onnx"]
    assert pin.fingerprint != others[0].fingerprint


@pytest.mark.parametrize("runtime", ["onnx", "onnx-int8"])
def test_a_pin_gets_its_own_graph_from_the_hub_or_a_folder(hub, runtime):
    publish_eight_bits(hub)
    made = load_encoder(DEFAULT_ENCODER, runtime)
    shutil.rmtree(constants.HF_HUB_CACHE)
    load_encoder(DEFAULT_ENCODER, "onnx" if runtime == "onnx-int8" else "onnx-int8")
    for place in (None, str(hub.folder)):
        assert np.array_equal(load_pinned_encoder(made.pin, place).embed(TEXTS), made.embed(TEXTS))


def test_a_copy_of_the_eight_bit_snapshot_calibrates_and_a_float_copy_names_what_it_lacks(hub, tmp_path):
    publish_eight_bits(hub)
    pin = load_encoder(DEFAULT_ENCODER).pin
    (cached,) = Path(constants.HF_HUB_CACHE).glob("*/snapshots/*")
    assert load_encoder(str(shutil.copytree(cached, tmp_path / "copy"))).pin.fingerprint == pin.fingerprint
    with pytest.raises(SetupError, match=r"it has no onnx/model_quantized\.onnx"):
        load_pinned_encoder(pin, str(write_encoder(tmp_path / "float")))


def test_a_cache_with_only_the_float_graph_does_offline_and_gains_the_other_online(hub, monkeypatch):
    publish_eight_bits(hub)
    cache_as_the_last_release_did()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert choose_encoder(None, TOPICS, SILENT).pin.runtime == "onnx"
        with pytest.raises(SetupError, match="a file that it needs is not in the cache"):
            load_encoder(DEFAULT_ENCODER, "onnx-int8")
    hub.requests.clear()
    assert choose_encoder(None, TOPICS, SILENT).pin.runtime == "onnx-int8"
    assert {path.split("/")[4] for path in hub.requests} == {hub.commit}


@pytest.mark.parametrize("runtime", ["onnx", "onnx-int8"])
def test_a_profile_keeps_its_graph_between_the_hub_and_a_folder_but_not_for_another_encoder(hub, tmp_path, runtime):
    publish_eight_bits(hub)
    for made_from, name in [(DEFAULT_ENCODER, str(hub.folder)), (str(hub.folder), None)]:
        earlier = load_encoder(made_from, runtime).pin
        assert choose_encoder(name, TOPICS, SILENT, earlier).pin.fingerprint == earlier.fingerprint

    unrelated = load_encoder(str(write_encoder(tmp_path / "unrelated", seed=1))).pin
    assert choose_encoder(None, TOPICS, SILENT, unrelated).pin.runtime == "onnx-int8"
    assert choose_encoder(unrelated.name, TOPICS, SILENT, earlier).pin == unrelated


def test_a_profile_keeps_its_graph_and_its_questions_when_it_gains_one(hub, tmp_path):
    rows = [f"{about(TOPICS[n % 2], n)},{n % 2 == 0},{n % 2 == 1}" for n in range(200)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,billing,cards", *rows]))

    def calibrate(name, out):
        (tmp_path / "questions.json").write_text(json.dumps({name: {"type": "noul", "instructions": f"{name}?"}}))
        table = [tmp_path / "rows.csv", "--column", "text", "--questions", tmp_path / "questions.json"]
        assert command("calibrate", *table, "--steps", "encoder", "--max-error", "20%", "--out", tmp_path / out) == 0
        return load_profile(tmp_path / out)

    before = calibrate("billing", "kept.json")
    publish_eight_bits(hub)
    shutil.rmtree(constants.HF_HUB_CACHE)
    after = calibrate("cards", "kept.json")
    assert (after.encoder, len(after.questions)) == (before.encoder, 2)
    assert calibrate("cards", "new.json").encoder.runtime == "onnx-int8"


@pytest.mark.parametrize(
    ("file", "refusal", "cause"),
    [
        ("tokenizer.json", (401, "GatedRepo"), "is gated; accept its terms"),
        ("model.onnx", (403, "GatedRepo"), "is gated; accept its terms"),
        ("tokenizer.json", (401, "RepoNotFound"), "no such public repository"),
        ("tokenizer.json", (404, "RevisionNotFound"), "no revision main"),
        ("tokenizer.json", (404, "EntryNotFound"), "no tokenizer.json"),
        ("tokenizer.json", (403, None), "answers 403"),
        ("model.onnx", (404, "EntryNotFound"), "no onnx/model.onnx or model.onnx, and it lacks model.safetensors"),
    ],
)
def test_a_refusal_by_the_hub_is_named(hub, file, refusal, cause):
    hub.refusals = {file: refusal}
    with pytest.raises(SetupError, match=cause):
        load_encoder(NAME)


def test_only_a_failed_connection_is_blamed_on_the_network(monkeypatch):
    point_at(f"http://127.0.0.1:{free_port()}", monkeypatch)
    with pytest.raises(SetupError, match=r"refused.*check the network"):
        load_encoder(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=r"not in the cache .* HF_HUB_OFFLINE is set"):
        load_encoder(NAME)


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS, errno.ENOSPC])
def test_a_cache_that_cannot_be_written_is_named(monkeypatch, number):
    def refuse(path, *_, **__):  # permissions would not stop root
        raise OSError(number, os.strerror(number), path)

    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(SetupError, match=rf"cannot write to the cache .*cache \({os.strerror(number)}\); set HF_HOME"):
        load_encoder(NAME)


def test_a_missing_folder_is_not_looked_for_on_the_hub(hub, tmp_path):
    with pytest.raises(SetupError, match="there is no such folder"):
        load_encoder(str(tmp_path / "gone"))
    assert hub.requests == []


@pytest.mark.parametrize("weights_pinned", [False, True])
def test_a_stored_profile_is_certified_only_if_it_pins_the_weights(tmp_path, weights_pinned):
    folder = str(CASES / "split-weights")
    stored = json.loads((CASES / "split-weights.profile.json").read_text())
    if weights_pinned:
        stored["encoder"]["weights"] = load_encoder(folder).pin.weights
    (tmp_path / "profile.json").write_text(json.dumps(stored))
    team = oneletter.Choice(instructions="Which team?", criteria={"billing": None, "shipping": None})
    with oneletter.connect(profile=tmp_path / "profile.json", no_model=True, encoder=folder) as decider:
        answer = decider.decide("My billing statement is wrong. Case alpha.", {"team": team}).answers["team"]
    assert answer.choice == "billing"
    if weights_pinned:
        assert (answer.x_gate, answer.x_certified) == ("act", True)
    else:
        assert (answer.x_gate, answer.x_certified, answer.x_bound) == ("confirm", False, None)
        assert "external weights; calibrate again" in answer.x_uncertified
