"""Laying an overlay over an installed vLLM, and taking it off again: for hosts that cannot mount files.

Each stock file is kept beside its replacement. The files' hashes are the only state, so after an interruption
either command can be run to finish the job.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from oneletter.deploy.overlay.folder import check_stock, patched_files
from oneletter.deploy.overlay.manifest import Overlay, PatchedFile
from oneletter.deploy.overlay.stock import find_package, read_file, read_path
from oneletter.errors import OneletterError, SetupError
from oneletter.files import replacing

BACKUP_SUFFIX = ".oneletter-stock"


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
