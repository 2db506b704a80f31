"""Sentence encoders: states of any length in, unit vectors out.

`load_encoder` and `load_pinned_encoder` are the only places that choose between ONNX and safetensors.
"""

import asyncio
import json
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, model_serializer

from oneletter.errors import Message, OneletterError, ProfileMismatch, SetupError, printable
from oneletter.files import digest, file_hash
from oneletter.policy.encoder_config import EncoderConfig, Pooling, read_config, tokenizer_window
from oneletter.policy.encoder_files import EncoderFiles, Runtime, Unusable, locate
from oneletter.policy.encoder_onnx import OnnxNetwork
from oneletter.policy.vocabulary import Vocabulary
from oneletter.progress import Progress
from oneletter.schemas.request import Text

Vectors = NDArray[np.float32]

DEFAULT_ENCODER = "Xenova/all-MiniLM-L6-v2"
MAX_CHARACTERS = 32_000
"""A longer state is not embedded: it would hold up every other for seconds, and its mean would say little."""
_TOKENS_AT_ONCE = 256  # larger runs are no quicker on a CPU, and need more memory
_STATES_IN_A_JOB = 256
_DEFAULT_CONFIG = EncoderConfig()
_UNPINNED_WEIGHTS = "the profile does not pin its encoder's external weights; calibrate again"


class Encoder(Protocol):
    """Texts in, unit vectors out. A text's vector does not depend on the texts that are embedded with it."""

    pin: "EncoderPin"
    width: int
    vocabulary: Vocabulary
    uncertified: str | None
    """None if the pin covers every file that was loaded. Otherwise, why no answer from these vectors is certified."""

    def embed(self, states: Sequence[Text]) -> Vectors:
        """Return a row for each state. One past `MAX_CHARACTERS` gets zeros, which are unlike every other text."""


class Network(Protocol):
    """What runs an encoder's weights."""

    pools: bool
    parallel_runs: int
    """How many calls of `run` at once it takes to keep the CPUs busy."""

    def run(self, windows: list[list[int]]) -> Vectors:
        """Return a vector for each token, or for each window if the network pools. The windows are of one length."""

    def project(self, pooled: Vectors) -> Vectors:
        """Apply the layers that follow pooling."""


class EncoderPin(BaseModel, frozen=True, extra="forbid"):
    """Which encoder a profile's probes were fitted on, and how it was run."""

    name: str = Field(description="A repository on the Hugging Face Hub, or a folder.")
    revision: str | None = None
    sha256: str = Field(description="Of the ONNX graph, or of the config.json that goes with safetensors.")
    tokenizer_sha256: str
    weights: dict[str, str] | None = Field(default=None, description="The SHA-256 of each other file of the network.")
    config: EncoderConfig | None = Field(default=None, description="Set where it differs from the defaults.")
    runtime: Runtime = "onnx"

    @property
    def fingerprint(self) -> str:
        parts: list[object] = [self.sha256, self.tokenizer_sha256]
        if self.weights:
            parts.append(sorted(self.weights.items()))
        if self.config:
            parts.append(self.config.model_dump(mode="json", exclude_defaults=True))
        return digest(parts)[:16]

    @model_serializer(mode="wrap")
    def _without_unused_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out the later fields where they are at their defaults, so that a stored pin keeps its form."""
        fields = EncoderPin.model_fields
        unused = [name for name in ("weights", "config", "runtime") if getattr(self, name) == fields[name].default]
        return {name: value for name, value in serialize(self).items() if name not in unused}


def load_encoder(name: str, runtime: Runtime | None = None) -> "SentenceEncoder":
    """Load an encoder to be run as its own files say, and pin it. This may download it."""
    files = locate(name, runtime=runtime)
    with _starting(files.name):
        network = _open_network(files)
        usual_window = tokenizer_window(json.loads(files.tokenizer.read_bytes()))
        config = read_config(files.folder, usual_window=usual_window, graph_pools=network.pools, dense=files.dense)
        return SentenceEncoder(network, files.tokenizer, _pin(files, config))


def load_pinned_encoder(pin: EncoderPin, elsewhere: str | None = None) -> "SentenceEncoder":
    """Load the very encoder that a profile was made with, from where it was then or from `elsewhere`.

    It is run as the pin says, whatever configuration files lie beside it now.
    """
    name = elsewhere or pin.name
    files = locate(name, pin.revision if name == pin.name else None, pin.runtime)
    with _starting(name):
        found = _pin(files)
        same_graph_and_tokenizer = (found.sha256, found.tokenizer_sha256) == (pin.sha256, pin.tokenizer_sha256)
        if not same_graph_and_tokenizer or pin.weights not in (None, found.weights):
            raise ProfileMismatch(
                f"the files of {printable(name)} are not those of the profile's encoder, {printable(pin.name)}",
                Message("give {encoder} a folder that has them, or calibrate again"),
            )
        uncertified = None
        if found.weights and not pin.weights:
            uncertified = _UNPINNED_WEIGHTS
        return SentenceEncoder(_open_network(files), files.tokenizer, pin, uncertified)


async def embed_all(encoder: Encoder, states: Sequence[Text], progress: Progress) -> Vectors:
    """Embed a job's states a part at a time, so that Ctrl-C need not wait for them all."""
    vectors = np.empty((len(states), encoder.width), dtype=np.float32)
    with progress.counting("Embedding", len(states)) as advance:
        for start in range(0, len(states), _STATES_IN_A_JOB):
            part = states[start : start + _STATES_IN_A_JOB]
            vectors[start : start + len(part)] = await asyncio.to_thread(encoder.embed, part)
            advance(len(part))
    return vectors


def plain_text(state: object) -> str:
    """Write a state without JSON's punctuation, which would drown a short text in its mean."""
    if isinstance(state, dict):
        return "\n".join(f"{key}: {plain_text(value)}" for key, value in state.items())
    if isinstance(state, list):
        return "\n".join(map(plain_text, state))
    if isinstance(state, str):
        return state
    return json.dumps(state)


def unit(vectors: Vectors) -> Vectors:
    """Scale each row to length 1. A row of zeros stays as it is."""
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


class CachingEncoder:
    """An `Encoder` that keeps every vector, for work that fits again and again on the same rows."""

    def __init__(self, encoder: Encoder) -> None:
        self.pin = encoder.pin
        self.width = encoder.width
        self.vocabulary = encoder.vocabulary
        self.uncertified = encoder.uncertified
        self._encoder = encoder
        self._vectors: dict[str, Vectors] = {}

    def embed(self, states: Sequence[Text]) -> Vectors:
        texts = [plain_text(state) for state in states]
        new = [text for text in dict.fromkeys(texts) if text not in self._vectors]
        self._vectors.update(zip(new, self._encoder.embed(new), strict=True))
        return np.array([self._vectors[text] for text in texts], dtype=np.float32).reshape(len(texts), self.width)


class SentenceEncoder:
    """An `Encoder` that runs a network. A long text is split into windows, whose vectors are added."""

    def __init__(self, network: Network, tokenizer: Path, pin: EncoderPin, uncertified: str | None = None) -> None:
        self.pin = pin
        self.uncertified = uncertified
        self._network = network
        self._config = pin.config or _DEFAULT_CONFIG
        self._windows = Windows(tokenizer, self._config)
        self.vocabulary = self._windows.vocabulary
        self.width: int = self._run(self._windows.of("a")).shape[1]

    def embed(self, states: Sequence[Text]) -> Vectors:
        split = [self.split(plain_text(state)) for state in states]
        rows = [row for row, windows in enumerate(split) for _ in windows]
        sums = np.zeros((len(states), self.width), dtype=np.float32)
        np.add.at(sums, rows, self.embed_windows([window for windows in split for window in windows]))
        return unit(sums)

    def split(self, text: str) -> list[list[int]]:
        """Return a text's windows of token ids. One past `MAX_CHARACTERS` has none."""
        if len(text) > MAX_CHARACTERS:
            return []
        return [window for window in self._windows.of(text) if window]

    def embed_windows(self, windows: list[list[int]]) -> Vectors:
        """Return a row for each window. A text's vector is the sum of its windows' rows, scaled to length 1."""
        vectors = np.zeros((len(windows), self.width), dtype=np.float32)

        def run(batch: list[int]) -> None:
            vectors[batch] = self._run([windows[index] for index in batch])

        batches = _batches_of_equal_length(windows)
        threads = min(self._network.parallel_runs, len(batches))
        if threads > 1:
            with ThreadPoolExecutor(threads, "encoder") as pool:
                list(pool.map(run, batches))
        else:
            for batch in batches:
                run(batch)
        if not np.isfinite(vectors).all():
            raise SetupError(f"the encoder {printable(self.pin.name)} gave a number that is not finite")
        return vectors

    def _run(self, windows: list[list[int]]) -> Vectors:
        found = self._network.run(windows)
        if found.ndim != 3:
            return np.asarray(found, dtype=np.float32)
        pooled = [_pool(found, mode, self._windows.unpooled) for mode in self._config.pooling]
        return self._network.project(np.concatenate(pooled, axis=1))


class Windows:
    """Text to token ids, in as many windows as it takes, each between the encoder's own opening and closing tokens."""

    def __init__(self, path: Path, config: EncoderConfig = _DEFAULT_CONFIG) -> None:
        from tokenizers import Tokenizer

        self._config = config
        described = json.loads(path.read_bytes())
        window = config.window or tokenizer_window(described)
        tokenizer = Tokenizer.from_str(json.dumps(described | {"truncation": None, "padding": None}))
        # A state that spells [SEP] is text. tokenizers 1.0 says so for each call, and earlier ones once.
        if hasattr(tokenizer, "compile"):
            self._encode, self._as_text = tokenizer.compile().encode, {"encode_special_tokens": True}
        else:
            tokenizer.encode_special_tokens = True
            self._encode, self._as_text = tokenizer.encode, {}
        self.vocabulary = Vocabulary(described, self._ids)
        bare, framed = self._ids("a"), self._encode("a").ids
        start = framed.index(bare[0])
        self._opening, self._closing = framed[:start], framed[start + len(bare) :]
        self._prompt = self._ids(config.prompt) if config.prompt else []
        self._room = window - len(self._opening) - len(self._prompt) - len(self._closing)
        if self._room < 1:
            raise ValueError(f"a window of {window} tokens leaves no room for text")

    @property
    def unpooled(self) -> int:
        """How many tokens at the start of each window are left out of pooling."""
        return 0 if self._config.include_prompt else len(self._opening) + len(self._prompt)

    def of(self, text: str) -> list[list[int]]:
        """The windows are of about equal length, so that none holds only the last few words. Each has the prompt."""
        ids = self._ids(self._config.prompt + text)
        shared = 0  # the prompt's last token, often a space, may have joined the first word
        while shared < min(len(ids), len(self._prompt)) and ids[shared] == self._prompt[shared]:
            shared += 1
        opening, ids = self._opening + ids[:shared], ids[shared:]
        count = max(1, math.ceil(len(ids) / self._room))
        edges = [len(ids) * index // count for index in range(count + 1)]
        return [opening + ids[edges[index] : edges[index + 1]] + self._closing for index in range(count)]

    def _ids(self, text: str) -> list[int]:
        if self._config.lowercase:
            text = text.lower()
        return list(self._encode(text, add_special_tokens=False, **self._as_text).ids)


def _pool(tokens: Vectors, mode: Pooling, unpooled: int) -> Vectors:
    """Make one vector of each window's tokens, leaving out the first `unpooled`."""
    length = tokens.shape[1]
    start = min(unpooled, length - 1)
    kept = tokens[:, start:]
    ways: dict[Pooling, Callable[[], Any]] = {
        "cls": lambda: kept[:, 0],
        "lasttoken": lambda: kept[:, -1],
        "max": lambda: kept.max(axis=1),
        "mean": lambda: kept.mean(axis=1),
        "mean_sqrt_len_tokens": lambda: kept.mean(axis=1) * np.sqrt(length - start),
        "weightedmean": lambda: np.average(kept, axis=1, weights=np.arange(start + 1, length + 1)),
    }
    return np.asarray(ways[mode](), dtype=np.float32)


def _batches_of_equal_length(windows: list[list[int]]) -> list[list[int]]:
    """Batch the windows' indices by length. With no padding, no work is wasted and none changes a vector."""
    by_length: dict[int, list[int]] = {}
    for index, window in enumerate(windows):
        by_length.setdefault(len(window), []).append(index)
    batches = []
    for length, indices in by_length.items():
        size = max(1, _TOKENS_AT_ONCE // length)
        batches += [indices[start : start + size] for start in range(0, len(indices), size)]
    return batches


def _open_network(files: EncoderFiles) -> Network:
    if files.runtime != "torch":
        return OnnxNetwork(files)
    from oneletter.policy.encoder_torch import TorchNetwork

    return TorchNetwork(files)


def _pin(files: EncoderFiles, config: EncoderConfig = _DEFAULT_CONFIG) -> EncoderPin:
    return EncoderPin(
        name=files.name,
        revision=files.revision,
        sha256=file_hash(files.network),
        tokenizer_sha256=file_hash(files.tokenizer),
        weights={name: file_hash(path) for name, path in files.weights.items()} or None,
        config=None if config == _DEFAULT_CONFIG else config,
        runtime=files.runtime,
    )


@contextmanager
def _starting(name: str) -> Iterator[None]:
    """Explain a failure to start an encoder. Its libraries raise bare Exceptions."""
    try:
        yield
    except OneletterError:
        raise
    except Exception as error:
        raise Unusable(name, error) from None
