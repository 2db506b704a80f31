import numpy as np
import pytest

from oneletter.errors import ProfileMismatch, SetupError
from oneletter.policy.encoder import (
    DEFAULT_ENCODER,
    MAX_CHARACTERS,
    CachingEncoder,
    Windows,
    load_encoder,
    load_pinned_encoder,
)
from oneletter.policy.encoder_queue import BatchingEncoder
from tests.support.tiny_encoder import TOPICS, about, write_encoder


@pytest.fixture
def folder(tmp_path):
    return write_encoder(tmp_path / "tiny")


@pytest.fixture
def encoder(folder):
    return load_encoder(str(folder))


@pytest.mark.parametrize("count", [0, 1, 14, 15, 28, 29, 500])
def test_every_token_is_in_exactly_one_window(folder, count):
    windows = Windows(folder / "tokenizer.json")
    words = about("cards", count, clear=0, words=count).split()
    found = windows.of(" ".join(words))
    assert [token for window in found for token in window[1:-1]] == [windows.of(word)[0][1] for word in words]
    assert all(len(window) <= 16 and (window[0], window[-1]) == (1, 2) for window in found)


def test_a_state_that_spells_a_special_token_stays_text(folder):
    assert Windows(folder / "tokenizer.json").of("cards [SEP] loans")[0].count(2) == 1


def test_the_end_of_a_long_state_counts_and_one_past_the_limit_is_not_cut(encoder):
    long, fraud, endless = encoder.embed(["cards " * 20 + "fraud " * 200, "fraud", "cards " * MAX_CHARACTERS])
    assert long @ fraud > 0.95
    assert not endless.any()


@pytest.mark.parametrize("wrap", [lambda encoder: encoder, BatchingEncoder, CachingEncoder])
def test_an_encoder_keeps_the_contract(encoder, wrap):
    check_contract(wrap(encoder))


def check_contract(encoder):
    states = [{"subject": "loans", "lines": ["fraud", 3]}, *(about(TOPICS[n % 4], n, words=n) for n in range(40))]
    vectors = encoder.embed(states)
    assert (vectors.shape, vectors.dtype) == ((len(states), encoder.width), np.float32)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert encoder.embed([]).shape == (0, encoder.width)
    assert not encoder.embed(["x" * (MAX_CHARACTERS + 1)]).any()

    # A vector does not depend on its neighbours.
    assert vectors == pytest.approx(np.concatenate([encoder.embed([state]) for state in states]), abs=1e-6)

    # The pin is enough to get the same vectors again.
    assert encoder.uncertified is None
    assert np.array_equal(load_pinned_encoder(encoder.pin).embed(states), vectors)


def test_the_pin_finds_a_moved_encoder_and_refuses_another(encoder, folder, tmp_path):
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(SetupError, match="--encoder a folder"):
        load_pinned_encoder(encoder.pin)
    assert load_pinned_encoder(encoder.pin, str(moved)).pin == encoder.pin
    for other in ({"seed": 1}, {"window": 8}):
        with pytest.raises(ProfileMismatch, match="not those of the profile's encoder"):
            load_pinned_encoder(encoder.pin, str(write_encoder(moved, **other)))


@pytest.mark.parametrize("file", ["model.onnx", "tokenizer.json"])
def test_a_damaged_encoder_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:100])
    with pytest.raises(SetupError, match="does not run as a sentence encoder"):
        load_encoder(str(folder))


@pytest.mark.parametrize("threads", ["1", "3"])
def test_a_quantised_graph_gives_a_text_the_same_vector_among_any_neighbours(tmp_path, monkeypatch, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    encoder = load_encoder(str(write_encoder(tmp_path / "tiny", quantized=True)))
    check_contract(encoder)
    texts = [about(TOPICS[n % 4], n, words=1 + n % 3 * 20) for n in range(60)]
    check_independence(encoder, texts)

    # The graph itself is not independent.
    monkeypatch.setattr(encoder._network, "_runs_singly", False)
    with pytest.raises(AssertionError):
        check_independence(encoder, texts)


def check_independence(encoder, texts):
    alone = np.concatenate([encoder.embed([text]) for text in texts])
    draw = np.random.default_rng(0)
    for size in (2, 17, len(texts)):
        rows = draw.choice(len(texts), size)
        assert np.array_equal(encoder.embed([texts[row] for row in rows]), alone[rows])


@pytest.mark.model
def test_the_default_encoder_is_quantised_and_independent_of_neighbours(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    encoder = load_encoder(DEFAULT_ENCODER)
    assert encoder.pin.runtime == "onnx-int8"
    texts = [about(TOPICS[n % 4], n, words=n % 4) for n in range(30)]
    check_independence(encoder, [*texts, "I lost my card. " * 60, "?!" * 20])


@pytest.mark.model
def test_the_default_encoder_knows_what_is_alike():
    card, lost, rain, long = load_encoder(DEFAULT_ENCODER).embed(
        ["I lost my card", "My bank card has gone missing", "It will rain", "I lost my card. " * 300]
    )
    assert min(card @ lost, card @ long) > card @ rain + 0.3
