"""Checkpoints: finding one, telling whether it is whole, and downloading what is missing."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError

from oneletter.deploy.schema import Repository, Weights
from oneletter.errors import SetupError
from oneletter.files import expanded

INDEX = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_TOKENIZERS = ("tokenizer.json", "*.model", "tekken.json", "vocab.json", "*.tiktoken")
_OTHER_FORMATS = ("*.gguf", "*.onnx", "*.onnx_data", "*.h5", "*.msgpack", "*.pth", "onnx/*", "original/*", "metal/*")


@dataclass(frozen=True)
class Snapshot:
    """The files of one revision that vLLM needs, with their sizes."""

    commit: str
    sizes: dict[str, int]


def hub_cache() -> Path:
    return expanded(constants.HF_HUB_CACHE).resolve()


def snapshot(repo: str, revision: str) -> Path:
    """Where the cache keeps this revision, or would."""
    folder = hub_cache() / f"models--{repo.replace('/', '--')}"
    ref = folder / "refs" / revision
    return folder / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)


def places(weights: Weights) -> list[Path]:
    return [weights.folder] if weights.folder else [snapshot(each.repo, each.revision) for each in weights.sources]


def find_whole(weights: Weights) -> Path | None:
    """A complete copy on this machine, from whichever source."""
    return next((folder for folder in places(weights) if not gaps(folder, weights)), None)


def gaps(folder: Path, weights: Weights) -> list[str]:
    """What is missing or cut short. Only headers are read, so this takes a moment for 100 GB."""
    if not folder.is_dir():
        return ["there is no such folder"]
    found = [f"{name} is missing" for name in ("config.json", *weights.files) if not (folder / name).is_file()]
    if not any(path.is_file() for pattern in _TOKENIZERS for path in folder.glob(pattern)):
        found.append("the tokenizer is missing")
    try:
        shards = _shards(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return [*found, "the index of shards is damaged or missing"]
    if not shards:
        found.append("there are no weight files")
    extras = [name for name in weights.files if (folder / name).is_file()]
    return found + [f"{name} {fault}" for name in sorted({*shards, *extras}) if (fault := _fault(folder / name))]


def _shards(folder: Path) -> set[str]:
    for index in (folder / INDEX, folder / "pytorch_model.bin.index.json"):
        if index.exists():
            return {str(name) for name in json.loads(index.read_bytes())["weight_map"].values()}
    names = {path.name for pattern in ("*.safetensors", "pytorch_model*.bin") for path in folder.glob(pattern)}
    if any("-of-" in name for name in names):
        raise FileNotFoundError(INDEX)
    return names


def _fault(shard: Path) -> str | None:
    if not shard.is_file():
        return "is missing"
    if shard.suffix != ".safetensors":
        return None
    size = shard.stat().st_size
    with shard.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length) if length <= _MAX_HEADER_BYTES else b"")
            ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
            expected = 8 + length + max(ends, default=0)
        except (ValueError, LookupError, TypeError, AttributeError):
            return "has no safetensors header"
    return None if size == expected else f"has {size:,} of its {expected:,} bytes"


def index_sha256(folder: Path) -> str | None:
    return hashlib.sha256((folder / INDEX).read_bytes()).hexdigest() if (folder / INDEX).is_file() else None


class Refused(SetupError):
    """The hub will not give us a source."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}; {fix}")
        self.cause = cause
        self.fix = fix


@contextmanager
def _explained(weights: Weights) -> Iterator[None]:
    source, *others = weights.sources
    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        fix = "check the name, accept its terms and set HF_TOKEN, or give a local copy with --model FOLDER"
        if status not in (401, 403, 404):
            fix = "run this again: finished files are kept"
        elif others:  # another publisher, whose terms may differ, so the choice is the user's
            fix = f"the same bytes are at {others[0]}: read the terms on its page, then add --model {others[0].repo}"
        raise Refused(f"{source} answers {status}", fix) from None
    except Exception as error:  # the hub's client raises its transport's errors and hf_xet's as they are
        cause = f"cannot download {source} ({getattr(error, 'strerror', None) or type(error).__name__})"
        raise Refused(cause, "run this again, as finished files are kept, or give --model FOLDER") from None


def listing(weights: Weights) -> Snapshot:
    """Ask the first source. A gated repository lists its files to anyone, so one of them is asked for too."""
    source = weights.sources[0]
    with _explained(weights):
        info = hub.HfApi().model_info(source.repo, revision=source.revision, files_metadata=True, timeout=30)
        hub.get_hf_file_metadata(hub.hf_hub_url(source.repo, "config.json", revision=info.sha), timeout=30)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    skipped = _OTHER_FORMATS + (("*.bin",) if any(name.endswith(".safetensors") for name in sizes) else ())
    wanted = {name: size for name, size in sizes.items() if not any(fnmatch(name, each) for each in skipped)}
    return Snapshot(str(info.sha), wanted)


def missing(source: Repository, files: Snapshot) -> dict[str, int]:
    """Shards come last, so that a copy whose shards are whole has its chat template too."""
    folder = snapshot(source.repo, files.commit)
    return {
        name: size
        for name, size in sorted(files.sizes.items(), key=lambda file: (file[0].endswith(".safetensors"), file[1]))
        if not ((folder / name).is_file() and (folder / name).stat().st_size == size)
    }


def free_gib(path: Path) -> float:
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free / 2**30


def fetch(weights: Weights, say: Callable[[str], None]) -> Path:
    """A whole checkpoint. Files come one at a time, so that Ctrl-C stops at once and loses only the one in hand."""
    if whole := find_whole(weights):
        return whole
    folder = weights.folder or _download(weights, say)
    if found := gaps(folder, weights):
        raise SetupError(f"{folder} is not a whole checkpoint: {found[0]}", "delete or replace that file")
    return folder


def _download(weights: Weights, say: Callable[[str], None]) -> Path:
    source, files = weights.sources[0], listing(weights)
    folder, todo = snapshot(source.repo, files.commit), missing(source, files)
    left = sum(todo.values())
    for number, (name, size) in enumerate(todo.items(), start=1):
        say(f"Downloading {name}: file {number} of {len(todo)}, {left / 2**30:.1f} GiB to go")
        with _explained(weights):
            hub.hf_hub_download(source.repo, name, revision=source.revision, force_download=(folder / name).exists())
        left -= size
    return folder
