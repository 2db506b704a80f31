"""Checkpoints: finding one, downloading what is missing, and the model folder that vLLM is pointed at."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError

from oneletter.deploy.recipe import Repository, Weights
from oneletter.engines import checkpoints
from oneletter.engines.checkpoints import INDEX as INDEX
from oneletter.engines.checkpoints import hub_cache as hub_cache
from oneletter.engines.checkpoints import snapshot
from oneletter.errors import SetupError
from oneletter.files import read_document, replacing

PREVIEW_TYPE = "qwen3_8_flash_next"
CURRENT_TYPE = "qwen4_exp"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_OTHER_FORMATS = ("*.gguf", "*.onnx", "*.onnx_data", "*.h5", "*.msgpack", "*.pth", "onnx/*", "original/*", "metal/*")


@dataclass(frozen=True)
class Snapshot:
    """The files of one revision that vLLM needs, with their sizes."""

    commit: str
    sizes: dict[str, int]


def candidate_folders(weights: Weights) -> list[Path]:
    """Where a copy may be on this machine: the given folder, or each source's snapshot in the Hub's cache."""
    if weights.folder:
        return [weights.folder]
    return [snapshot(source.repo, source.revision) for source in weights.sources]


def find_whole(weights: Weights) -> Path | None:
    """A complete copy on this machine, from whichever source."""
    return next((folder for folder in candidate_folders(weights) if not gaps(folder, weights)), None)


def gaps(folder: Path, weights: Weights) -> list[str]:
    return checkpoints.gaps(folder, weights.files)


def index_sha256(folder: Path) -> str | None:
    index = folder / INDEX
    if not index.is_file():
        return None
    return hashlib.sha256(index.read_bytes()).hexdigest()


class DownloadError(SetupError):
    """The Hub refused a source, or could not be reached."""


@contextmanager
def _explain_hub_errors(weights: Weights) -> Iterator[None]:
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
        raise DownloadError(f"{source} answers {status}", fix) from None
    except Exception as error:  # the hub's client raises its transport's errors and hf_xet's as they are
        cause = f"cannot download {source} ({getattr(error, 'strerror', None) or type(error).__name__})"
        raise DownloadError(cause, "run this again, as finished files are kept, or give --model FOLDER") from None


def listing(weights: Weights) -> Snapshot:
    """Ask the first source. A gated repository lists its files to anyone, so one of them is asked for too."""
    source = weights.sources[0]
    with _explain_hub_errors(weights):
        info = hub.HfApi().model_info(source.repo, revision=source.revision, files_metadata=True, timeout=30)
        hub.get_hf_file_metadata(hub.hf_hub_url(source.repo, "config.json", revision=info.sha), timeout=30)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    skipped = list(_OTHER_FORMATS)
    if any(name.endswith(".safetensors") for name in sizes):
        skipped.append("*.bin")
    wanted = {name: size for name, size in sizes.items() if not any(fnmatch(name, pattern) for pattern in skipped)}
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
    """The free space on the disk that would hold `path`, which need not exist yet."""
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    return shutil.disk_usage(existing).free / 2**30


def fetch(weights: Weights, say: Callable[[str], None]) -> Path:
    """A whole checkpoint. Files come one at a time, so that Ctrl-C stops at once and loses only the one in hand."""
    whole = find_whole(weights)
    if whole:
        return whole
    folder = weights.folder or _download(weights, say)
    problems = gaps(folder, weights)
    if problems:
        raise SetupError(f"{folder} is not a whole checkpoint: {problems[0]}", "delete or replace that file")
    return folder


def _download(weights: Weights, say: Callable[[str], None]) -> Path:
    source, files = weights.sources[0], listing(weights)
    folder, todo = snapshot(source.repo, files.commit), missing(source, files)
    left = sum(todo.values())
    for number, (name, size) in enumerate(todo.items(), start=1):
        say(f"Downloading {name}: file {number} of {len(todo)}, {left / 2**30:.1f} GiB to go")
        with _explain_hub_errors(weights):
            hub.hf_hub_download(source.repo, name, revision=source.revision, force_download=(folder / name).exists())
        left -= size
    return folder


def read_config(checkpoint: Path) -> dict[str, Any]:
    config = read_document(checkpoint / "config.json")
    if not isinstance(config, dict):
        raise SetupError(f"{checkpoint / 'config.json'} is not a model's config", "download it again")
    return config


def with_current_names(config: dict[str, Any]) -> dict[str, Any]:
    """Flash-Next was published under names that only the preview image knows. --hf-overrides comes too late for it."""
    if config.get("model_type") != PREVIEW_TYPE:
        return config
    renamed = config | {"model_type": CURRENT_TYPE, "architectures": ["Qwen4ExpForConditionalGeneration"]}
    for part in ("text", "vision"):
        inner = config.get(f"{part}_config")
        if isinstance(inner, dict):
            renamed[f"{part}_config"] = inner | {"model_type": f"{CURRENT_TYPE}_{part}"}
    return renamed


def build_model_dir(checkpoint: Path, model_dir: Path, *, rename: bool) -> set[Path]:
    """Write the folder that vLLM loads: a link to each of the checkpoint's files, and a copy of its config.

    Returns the real files behind the links. The container must see those at the same paths.
    """
    config = read_config(checkpoint)
    if rename:
        config = with_current_names(config)
    if model_dir.exists():
        shutil.rmtree(model_dir)
    model_dir.mkdir(parents=True)
    targets = set()
    for file in checkpoint.rglob("*"):
        name = file.relative_to(checkpoint)
        if file.is_file() and name != Path("config.json") and not name.parts[0].startswith("."):
            link = model_dir / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.resolve())
            targets.add(file.resolve())
    with replacing(model_dir / "config.json") as draft:
        draft.write_text(json.dumps(config, indent=2))
    return targets


def copy_tokenizer(checkpoint: Path, folder: Path) -> None:
    """Copies that any user can read, so that the shim's container needs no access to the weights."""
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o755)
    for name in _TOKENIZER_FILES:
        copy = folder / name
        copy.unlink(missing_ok=True)  # it may be another model's
        if (checkpoint / name).is_file():
            with replacing(copy) as draft:
                shutil.copyfile(checkpoint / name, draft)
            copy.chmod(0o644)
