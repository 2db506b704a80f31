"""Installing an overlay: as a folder to mount, or over an installed vLLM.

Each stock file is kept beside its replacement. The files' hashes are the only state, so after an interruption
either command can be run to finish the job.
"""

import base64
import importlib.util
import json
import re
import shutil
import subprocess
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from oneletter.deploy.docker import last_error_line
from oneletter.deploy.overlay.manifest import MAX_FILE_BYTES, Overlay, PatchedFile, fetch, read_file, sha256
from oneletter.errors import OneletterError, SetupError, UsageError
from oneletter.files import replacing

BACKUP_SUFFIX = ".oneletter-stock"
_HUNK = re.compile(rb"^@@ -(\d+),0 \+\d+(?:,\d+)? @@.*\n((?:\+.*\n)+)", re.MULTILINE)
_VERSION_FILE = "_version.py"
_VERSION = re.compile(rb"^__version__ = .*?['\"]([\w.+]+)['\"]", re.MULTILINE)
_PACKAGE_PATTERNS = ("vllm", "lib/python3*/site-packages/vllm", "lib/python3*/dist-packages/vllm")

# Runs inside the image. It finds vLLM without importing it, which would take a GPU and many seconds.
_PROBE = """\
import base64, importlib.util, json, os, sys
sys.path = [entry for entry in sys.path if entry]
spec = importlib.util.find_spec("vllm")
if spec is None or spec.origin is None:
    sys.exit("its python3 has no vLLM")
package = os.path.dirname(spec.origin)
paths = {name: os.path.join(package, name) for name in sys.argv[1:]}
files = {n: base64.b64encode(open(p, "rb").read()).decode() for n, p in paths.items() if os.path.isfile(p)}
print(json.dumps({"package": package, "files": files}))
"""


@dataclass(frozen=True)
class Stock:
    """What one copy of vLLM holds at an overlay's targets, and in its version file. `files` omits any it lacks."""

    origin: str
    package: str
    files: Mapping[str, bytes]

    @property
    def version(self) -> str | None:
        """A source tree that was never built has none."""
        match = _VERSION.search(self.files.get(_VERSION_FILE, b""))
        return match[1].decode() if match else None


def _stock_names(manifest: Overlay) -> list[str]:
    return [_VERSION_FILE, *(file.target for file in manifest.files)]


def find_package(path: Path | None) -> Path:
    """The `vllm` package at `path`, which may be its parent or its environment; without a path, this Python's."""
    if path is None:
        spec = importlib.util.find_spec("vllm")
        if spec is None or spec.origin is None:
            raise UsageError("vLLM is not installed beside oneletter", "say where it is (see --help)")
        return Path(spec.origin).parent
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    candidates = [path]
    for pattern in _PACKAGE_PATTERNS:
        candidates += sorted(path.glob(pattern))
    for folder in candidates:
        if (folder / "__init__.py").is_file() and (folder / "model_executor").is_dir():
            return folder
    raise UsageError(f"{path} holds no vLLM", "give the `vllm` package folder, its parent or its virtual environment")


def read_path(manifest: Overlay, path: Path | None) -> Stock:
    """From a wheel, or from the installation that `find_package` finds."""
    if path is not None and path.is_file():
        return Stock(str(path), manifest.package, _read_wheel(manifest, path))
    package = find_package(path)
    found = {name: read_file(package / name) for name in _stock_names(manifest)}
    return Stock(str(package), str(package), {name: data for name, data in found.items() if data is not None})


def _read_wheel(manifest: Overlay, path: Path) -> dict[str, bytes]:
    files = {}
    try:
        with zipfile.ZipFile(path) as wheel:
            members = set(wheel.namelist())
            for name in _stock_names(manifest):
                if f"vllm/{name}" in members:
                    with wheel.open(f"vllm/{name}") as member:
                        files[name] = member.read(MAX_FILE_BYTES)
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise UsageError(f"{path} is not a whole wheel", f"download vLLM {manifest.vllm} again") from None
    return files


def read_image(manifest: Overlay, image: str) -> Stock:
    """From a container that lives for a moment, without a network or a GPU. Docker pulls the image if it must."""
    if image.startswith("-"):
        raise UsageError(f"{image!r} is not the name of an image")
    command = ["docker", "run", "--rm", "--network", "none", "--entrypoint", "python3", image, "-c", _PROBE]
    command += _stock_names(manifest)
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise SetupError(f"reading {image} needs Docker, and `docker` is not on the PATH", "install it") from None
    if done.returncode:
        reason = last_error_line(done.stderr) or f"docker ended with status {done.returncode}"
        raise SetupError(f"cannot read {image}: {reason}")
    try:
        reply = json.loads(done.stdout.splitlines()[-1])
        return Stock(image, reply["package"], {name: base64.b64decode(data) for name, data in reply["files"].items()})
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"cannot read {image}: its python3 did not list vLLM's files") from None


class PatchMount(NamedTuple):
    host: Path
    target: str


def mounts(manifest: Overlay, folder: Path, package: str | None = None) -> list[PatchMount]:
    """What to mount where. Reads nothing, so a dry run can list a folder that is not built yet."""
    return [
        PatchMount(folder.absolute() / file.target, f"{package or manifest.package}/{file.target}")
        for file in manifest.files
    ]


def check_stock(manifest: Overlay, stock: Stock) -> None:
    """Refuses a vLLM other than the one that the overlay was made for. One that already carries it passes."""
    if stock.version and _without_build(stock.version) != _without_build(manifest.vllm):
        raise SetupError(
            f"the `{manifest.name}` overlay is only for vLLM {manifest.vllm}, and {stock.origin} has {stock.version}",
            f"use {manifest.image}, or run this vLLM without the overlay",
        )
    problems = []
    for file in manifest.files:
        data = stock.files.get(file.target)
        if not file.is_stock(data) and not file.matches(data):
            problems.append(_mismatch(file, data, file.stock_sha256))
    if problems:
        raise SetupError(
            f"{stock.origin} does not fit the `{manifest.name}` overlay: {_summary(problems)}",
            f"use an unedited vLLM {manifest.vllm} ({manifest.image})",
        )


def _without_build(version: str) -> str:
    """0.35.0+cu130 is a build of 0.35.0."""
    return version.partition("+")[0]


def verify(manifest: Overlay, folder: Path) -> None:
    """Refuses a folder unless it holds every patched file, byte for byte."""
    problems = []
    for file in manifest.files:
        data = read_file(folder / file.target)
        if not file.matches(data):
            problems.append(_mismatch(file, data, file.sha256))
    if problems:
        raise SetupError(
            f"{folder} is not the `{manifest.name}` overlay: {_summary(problems)}",
            f"write it with `oneletter overlay build {manifest.name}`",
        )


def build(manifest: Overlay, out: Path, *, source: Path | None = None, image: str | None = None) -> list[PatchMount]:
    """Writes the patched files into `out`, once every hash has matched.

    Our own edits go onto the vLLM in `image`, or else at `source`, or else beside us. An upstream's files come from
    the clone at `source`, or else by download. Either way, `image` is checked, and the mounts follow its layout.
    """
    stock = None
    if image is not None:
        stock = read_image(manifest, image)
        check_stock(manifest, stock)
    files = patched_files(manifest, source, stock)
    if any(file.is_stock(read_file(out / file.target)) for file in manifest.files):
        raise UsageError(f"{out} holds vLLM's own files", "choose another folder, or use `oneletter overlay apply`")
    for target, data in files.items():
        _write(out / target, data)
    return mounts(manifest, out, stock.package if stock else None)


def prepare(manifest: Overlay, folder: Path, image: str, *, clone: Path | None = None) -> list[PatchMount]:
    """The mounts for `image`, with every hash checked on both sides. A sound folder is reused without a download."""
    sound = all(file.matches(read_file(folder / file.target)) for file in manifest.files)
    return build(manifest, folder, source=folder if sound else clone, image=image)


def fetch_draft_vocabulary(manifest: Overlay, path: Path, *, clone: Path | None = None) -> None:
    """Puts the draft vocabulary that the overlay's upstream pins at `path`, unless it is there already."""
    if manifest.upstream is None or manifest.upstream.draft_vocabulary is None:
        raise UsageError(f"the `{manifest.name}` overlay pins no draft vocabulary", "build one with `oneletter vocab`")
    pinned = manifest.upstream.draft_vocabulary
    if not pinned.matches(read_file(path)):
        _write(path, fetch(manifest.upstream, pinned, clone))


def patched_files(manifest: Overlay, source: Path | None, stock: Stock | None) -> dict[str, bytes]:
    """Every patched file by its target, each with its hash checked."""
    if manifest.upstream is not None:
        return {file.target: fetch(manifest.upstream, file, source) for file in manifest.files}
    stock = stock or read_path(manifest, source)
    check_stock(manifest, stock)
    return {file.target: _edited(manifest, file, stock.files[file.target]) for file in manifest.files}


def _edited(manifest: Overlay, file: PatchedFile, data: bytes) -> bytes:
    if file.matches(data):
        return data  # it is patched already
    diff = manifest.folder / file.source
    data = insert(data, diff.read_bytes())
    if not file.matches(data):
        raise SetupError(f"{diff} gives SHA-256 {sha256(data)}, not the pinned one", "install oneletter again")
    return data


def _write(path: Path, data: bytes) -> None:
    if read_file(path) == data:
        return  # a running container may have this very file mounted
    if path.is_dir():
        path.rmdir()  # Docker leaves an empty folder where it was told to mount a file that did not exist
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(data)


def _mismatch(file: PatchedFile, data: bytes | None, expected: str) -> str:
    if data is None:
        return f"{file.target} is missing"
    return f"{file.target} has SHA-256 {sha256(data)[:16]}, not {expected[:16]}"


def _summary(problems: list[str]) -> str:
    if len(problems) > 1:
        return f"{problems[0]} (and {len(problems) - 1} more)"
    return problems[0]


def insert(stock: bytes, diff: bytes) -> bytes:
    """Our diffs have no context and only add lines, so they hold none of vLLM's code. Hashes catch any other."""
    lines = stock.splitlines(keepends=True)
    for after, added in reversed(_HUNK.findall(diff.replace(b"\r\n", b"\n"))):
        lines[int(after) : int(after)] = [line[1:] for line in added.splitlines(keepends=True)]
    return b"".join(lines)


def apply(manifest: Overlay, vllm: Path | None, *, clone: Path | None = None) -> list[Path]:
    """Replaces every target or none, and returns those that changed."""
    package = find_package(vllm)
    stock = read_path(manifest, package)
    check_stock(manifest, stock)
    pending = [file for file in manifest.files if not file.matches(stock.files[file.target])]
    if not pending:
        return []
    patched = patched_files(manifest, clone, stock)
    try:
        for file in pending:
            path = package / file.target
            _put(_backup(path), stock.files[file.target], like=path)
            _put(path, patched[file.target], like=path)
    except BaseException:
        for file in pending:
            with suppress(OSError, OneletterError):  # the first failure is the one to report
                _restore(file, package / file.target)
        raise
    return [package / file.target for file in pending]


def undo(manifest: Overlay, vllm: Path | None) -> list[Path]:
    """Puts back every stock file or none, and returns those that changed."""
    package = find_package(vllm)
    for file in manifest.files:
        _check_restorable(manifest, file, package / file.target)
    return [package / file.target for file in manifest.files if _restore(file, package / file.target)]


def _check_restorable(manifest: Overlay, file: PatchedFile, path: Path) -> None:
    data, kept = read_file(path), read_file(_backup(path))
    if file.matches(data):
        if not file.is_stock(kept):
            raise SetupError(f"{_backup(path)}, the stock copy, is missing or damaged", "install vLLM again")
    elif kept is not None and not file.is_stock(data):
        raise SetupError(
            f"{path} has changed since the `{manifest.name}` overlay was applied, and undoing would lose that; "
            f"to keep the change, delete {_backup(path).name}; to drop it, move that file over this one"
        )


def _restore(file: PatchedFile, path: Path) -> bool:
    if not file.matches(read_file(path)):
        _backup(path).unlink(missing_ok=True)
        return False
    _backup(path).replace(path)
    _drop_bytecode(path)
    return True


def _put(path: Path, data: bytes, *, like: Path) -> None:
    # A new file, never a write into the old one: uv and conda hard-link packages to a cache that others share.
    with replacing(path) as draft:
        draft.write_bytes(data)
        shutil.copymode(like, draft)
    _drop_bytecode(path)


def _drop_bytecode(path: Path) -> None:
    """Python never compares bytecode of the `unchecked-hash` kind with its source."""
    for cached in (path.parent / "__pycache__").glob(f"{path.stem}.*.pyc"):
        cached.unlink()


def _backup(path: Path) -> Path:
    return path.with_name(path.name + BACKUP_SUFFIX)
