"""Finding an encoder's files, in a folder or on the Hugging Face Hub."""

from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PureWindowsPath
from typing import Literal

from oneletter.errors import Message, SetupError, UsageError, printable
from oneletter.files import expanded, read_document
from oneletter.policy.encoder_config import config_files, dense_folders, has_modules
from oneletter.policy.onnx_graph import POOLED_OUTPUT, external_files, output_names

Runtime = Literal["onnx", "onnx-int8", "torch"]

INSTALL_TORCH = "install the `local` extra, which runs safetensors (in a clone: pip install '.[local]')"

_TOKENIZER = "tokenizer.json"
_USUAL_GRAPHS: dict[str, Runtime] = {"onnx/model.onnx": "onnx", "model.onnx": "onnx"}
_EIGHT_BIT_GRAPHS: dict[str, Runtime] = {"onnx/model_quantized.onnx": "onnx-int8"}
_PREFERS_EIGHT_BITS = ("Xenova/all-MiniLM-L6-v2",)
"""Repositories whose eight-bit graph was measured to lose under half a point of accuracy.

Its weights must also lie within ±64. With larger ones, onnxruntime's sums overflow on an x86 CPU without VNNI.
"""
_MODEL_CONFIG = "config.json"
_SAFETENSORS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class EncoderFiles:
    """Where an encoder's files are on this machine. `revision` is the Hub's commit, and None for a folder."""

    name: str
    revision: str | None
    folder: Path
    network: Path
    """The ONNX graph, or the config.json that goes with safetensors."""
    weights: dict[str, Path]
    """The network's other files, by their paths from its folder."""
    runtime: Runtime = "onnx"
    dense: tuple[str, ...] = ()
    """The folders of the Dense modules, for safetensors. An ONNX graph must hold its own."""

    @property
    def tokenizer(self) -> Path:
        return self.folder / _TOKENIZER


class Unavailable(SetupError):
    """The encoder's files cannot be had."""

    def __init__(self, name: str, cause: str, fix: str) -> None:
        fix = Message("{fix}, or give {encoder} a folder with a copy of its files", fix=fix)
        super().__init__(f"cannot get the encoder {printable(name)}: {cause}", fix)


class Incomplete(Unavailable):
    """A folder or a repository lacks a file that the encoder needs."""


class Unusable(SetupError):
    """The files are there, and they are not those of a sentence encoder."""

    def __init__(self, name: str, error: Exception) -> None:
        cause = printable(str(error).strip().partition("\n")[0])
        super().__init__(f"{printable(name)} does not run as a sentence encoder ({cause})")


def locate(name: str, revision: str | None = None, runtime: Runtime | None = None) -> EncoderFiles:
    """Find the encoder that `name` means: a folder if there is one, and otherwise a repository on the Hub.

    With no `runtime`, ONNX is taken where it holds the whole network, and otherwise safetensors.
    """
    folder = expanded(name)
    try:
        if folder.is_dir():
            return _in_folder(str(folder.resolve()), None, folder, runtime)
        return from_hub(name, revision, runtime)
    except OSError as error:
        raise Unavailable(name, f"cannot read {error.filename} ({error.strerror})", "let this user read it") from None


def from_hub(name: str, revision: str | None, runtime: Runtime | None) -> EncoderFiles:
    """Use the cache if it has the tokenizer, the graph and the weights. In that case no request is made."""
    cached = _in_cache(name, revision, runtime)
    if cached is None:
        snapshot = _download(name, revision, runtime)
        return _in_folder(name, snapshot.name, snapshot, runtime)
    if runtime is None and cached.runtime != next(iter(_graphs(name, runtime).values())):
        # Whatever filled the cache took other files: sentence-transformers, for one, takes only the safetensors.
        with suppress(Unavailable):  # with no network, they will do
            _download_onnx(name, cached.folder, runtime)
            return _in_folder(name, cached.revision, cached.folder, runtime)
    return cached


def has_torch() -> bool:
    """Whether this installation can run safetensors."""
    return all(find_spec(package) for package in ("torch", "transformers"))


def _graphs(name: str, runtime: Runtime | None) -> dict[str, Runtime]:
    """The ONNX files that would do, the preferred first, each with its runtime."""
    graphs = _USUAL_GRAPHS | _EIGHT_BIT_GRAPHS
    if name in _PREFERS_EIGHT_BITS:
        graphs = _EIGHT_BIT_GRAPHS | _USUAL_GRAPHS
    return {file: kind for file, kind in graphs.items() if runtime in (None, kind)}


def _in_cache(name: str, revision: str | None, runtime: Runtime | None) -> EncoderFiles | None:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        tokenizer = try_to_load_from_cache(name, _TOKENIZER, revision=revision)
    except HFValidationError:
        raise Unavailable(name, "there is no such folder", "check its name") from None
    if not isinstance(tokenizer, str):
        return None
    snapshot = Path(tokenizer).parent
    try:
        files = _in_folder(name, snapshot.name, snapshot, runtime)
    except Incomplete:
        return None
    if runtime is None and files.runtime == "torch" and not has_modules(snapshot):
        return None  # transformers caches safetensors without the files that say how to pool
    return files


def _in_folder(name: str, revision: str | None, folder: Path, runtime: Runtime | None) -> EncoderFiles:
    if not (folder / _TOKENIZER).is_file():
        raise Incomplete(name, f"it has no {_TOKENIZER}", "choose an encoder that has one")
    graphs = _graphs(name, runtime)
    graph = next((file for file in graphs if (folder / file).is_file()), None)
    if runtime == "torch":
        files = _as_safetensors(name, revision, folder, "the profile was made with its safetensors")
    elif graph is None and runtime:
        raise Incomplete(name, f"it has no {' or '.join(graphs)}", "put the file that the profile was made with there")
    elif graph is None:
        files = _as_safetensors(name, revision, folder, f"it has no {' or '.join(_USUAL_GRAPHS)}")
    elif runtime is None and _leaves_out_dense(name, folder, folder / graph):
        files = _as_safetensors(name, revision, folder, "its ONNX graph leaves out its Dense module")
    else:
        files = EncoderFiles(name, revision, folder, folder / graph, _weights(name, folder / graph), graphs[graph])
    for location, path in files.weights.items():
        if not path.is_file():
            raise Incomplete(name, f"its weights, {printable(location)}, are missing", "put them in its folder")
    return files


def _leaves_out_dense(name: str, folder: Path, graph: Path) -> bool:
    try:
        return bool(dense_folders(folder)) and POOLED_OUTPUT not in output_names(graph)
    except ValueError as error:
        raise Unusable(name, error) from None


def _as_safetensors(name: str, revision: str | None, folder: Path, why_not_onnx: str) -> EncoderFiles:
    if not has_torch():
        raise Incomplete(name, why_not_onnx, INSTALL_TORCH)
    has_weights = (folder / _SAFETENSORS).is_file() or (folder / _SHARD_INDEX).is_file()
    if not has_weights or not (folder / _MODEL_CONFIG).is_file():
        cause = f"{why_not_onnx}, and it lacks {_SAFETENSORS} or {_MODEL_CONFIG}"
        raise Incomplete(name, cause, "export the whole model as ONNX or as safetensors")
    weights = {location: folder / location for location in _safetensors_files(name, folder)}
    return EncoderFiles(name, revision, folder, folder / _MODEL_CONFIG, weights, "torch", dense_folders(folder))


def _safetensors_files(name: str, folder: Path) -> list[str]:
    """The transformer's weights, whole or in shards, and the files of its Dense modules."""
    locations = [_SAFETENSORS]
    if not (folder / _SAFETENSORS).is_file():
        try:
            locations = [_SHARD_INDEX, *sorted(set(read_document(folder / _SHARD_INDEX)["weight_map"].values()))]
        except (UsageError, KeyError, TypeError, AttributeError):
            raise Unusable(name, ValueError(f"{_SHARD_INDEX} is damaged")) from None
    locations += [f"{dense}/{file}" for dense in dense_folders(folder) for file in (_MODEL_CONFIG, _SAFETENSORS)]
    _check_inside(name, locations)
    return locations


def _weights(name: str, network: Path) -> dict[str, Path]:
    try:
        locations = external_files(network)
    except ValueError as error:
        raise Unusable(name, error) from None
    _check_inside(name, locations)
    return {location: network.parent / location for location in locations}


def _check_inside(name: str, locations: list[str]) -> None:
    for location in locations:
        path = PureWindowsPath(location)  # it knows both kinds of separator, and drives
        if path.anchor or ".." in path.parts:
            raise Unusable(name, ValueError(f"it names weights outside its own folder: {location}"))


def _download(name: str, revision: str | None, runtime: Runtime | None) -> Path:
    """Fill the cache with the files of one commit, and return their folder.

    The optional files come before the graph. So a download that was interrupted never looks complete without them.
    """
    tokenizer = _fetch(name, _TOKENIZER, revision, absent=(404,))
    if tokenizer is None:
        raise Incomplete(name, f"the Hub has no {_TOKENIZER} under that name", "check its name")
    snapshot = tokenizer.parent
    for file in config_files(snapshot):
        _fetch(name, file, snapshot.name)
    graph = _download_onnx(name, snapshot, runtime)
    if graph and not _leaves_out_dense(name, snapshot, graph):
        return snapshot
    if runtime in (None, "torch") and has_torch():
        _download_safetensors(name, snapshot)
    return snapshot


def _download_onnx(name: str, snapshot: Path, runtime: Runtime | None) -> Path | None:
    """Return the graph, or None if the repository has none. The cache remembers the files that it lacks."""
    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

    for file in _graphs(name, runtime):
        if try_to_load_from_cache(name, file, revision=snapshot.name) is _CACHED_NO_EXIST:
            continue
        network = _fetch(name, file, snapshot.name)
        if network:
            for path in _weights(name, network).values():
                _fetch(name, path.relative_to(snapshot).as_posix(), snapshot.name)
            return network
    return None


def _download_safetensors(name: str, snapshot: Path) -> None:
    _fetch(name, _MODEL_CONFIG, snapshot.name)
    if _fetch(name, _SAFETENSORS, snapshot.name) or _fetch(name, _SHARD_INDEX, snapshot.name):
        for location in _safetensors_files(name, snapshot):
            _fetch(name, location, snapshot.name)


def _fetch(name: str, file: str, revision: str | None, absent: tuple[int, ...] = (403, 404)) -> Path | None:
    """Download one file, or return None if the repository lacks it. Some mirrors say that with a 403."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:  # the hub's errors, and those of whichever HTTP client it uses, have no common base
        cause = _underlying(error)
        about_the_repository = isinstance(cause, RepositoryNotFoundError | RevisionNotFoundError)
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in absent and not about_the_repository:
            return None
        raise Unavailable(name, *_explain(cause, revision)) from None


def _underlying(error: BaseException) -> BaseException:
    """The hub reports most failed requests as a miss in its cache, with the real failure as the cause."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error


def _explain(error: BaseException, revision: str | None) -> tuple[str, str]:
    """Return the cause of a failed download, and its fix."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return "its repository is gated", "accept its terms on the Hub and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such folder, and no such public repository on the Hub", "check its name and HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the Hub has no revision {printable(revision or 'main')} of it", "calibrate again"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        fix = "check its name and HF_TOKEN" if status in (401, 403) else "try again"
        return f"the Hub answers {status}", fix
    if isinstance(error, errors.OfflineModeIsEnabled):
        cause = f"a file that it needs is not in the cache {constants.HF_HUB_CACHE}, and HF_HUB_OFFLINE is set"
        return cause, "unset that once"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        cause = f"cannot write to the cache {constants.HF_HUB_CACHE} ({error.strerror})"
        return cause, "set HF_HOME to a folder that this user can write to"
    detail = printable(str(error).partition("\n")[0]) or type(error).__name__
    return f"the download from the Hub failed ({detail})", "check the network"
