"""An overlay's folder: the patched files, laid out as in the `vllm` package, ready to mount."""

import re
from pathlib import Path
from typing import NamedTuple

from oneletter.deploy.overlay import upstream
from oneletter.deploy.overlay.manifest import Overlay, PatchedFile, sha256
from oneletter.deploy.overlay.stock import Stock, read_file, read_image, read_path
from oneletter.errors import SetupError, UsageError
from oneletter.files import replacing

_HUNK = re.compile(rb"^@@ -(\d+),0 \+\d+(?:,\d+)? @@.*\n((?:\+.*\n)+)", re.MULTILINE)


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
    problems = [
        _mismatch(file, data, file.stock_sha256)
        for file in manifest.files
        if not (file.is_stock(data := stock.files.get(file.target)) or file.matches(data))
    ]
    if problems:
        raise SetupError(
            f"{stock.origin} does not fit the `{manifest.name}` overlay: {_summary(problems)}",
            f"use an unedited vLLM {manifest.vllm} ({manifest.image})",
        )


def verify(manifest: Overlay, folder: Path) -> None:
    """Refuses a folder unless it holds every patched file, byte for byte."""
    problems = [
        _mismatch(file, data, file.sha256)
        for file in manifest.files
        if not file.matches(data := read_file(folder / file.target))
    ]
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
    if manifest.upstream is None or (pinned := manifest.upstream.draft_vocabulary) is None:
        raise UsageError(f"the `{manifest.name}` overlay pins no draft vocabulary", "build one with `oneletter vocab`")
    if not pinned.matches(read_file(path)):
        _write(path, upstream.fetch(manifest.upstream, pinned, clone))


def patched_files(manifest: Overlay, source: Path | None, stock: Stock | None) -> dict[str, bytes]:
    """Every patched file by its target, each with its hash checked."""
    if manifest.upstream is not None:
        return {file.target: upstream.fetch(manifest.upstream, file, source) for file in manifest.files}
    stock = stock or read_path(manifest, source)
    check_stock(manifest, stock)
    return {file.target: _edited(manifest, file, stock.files[file.target]) for file in manifest.files}


def _edited(manifest: Overlay, file: PatchedFile, data: bytes) -> bytes:
    diff = manifest.folder / file.source
    if not file.matches(data) and not file.matches(data := insert(data, diff.read_bytes())):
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
    return problems[0] + (f" (and {len(problems) - 1} more)" if len(problems) > 1 else "")


def insert(stock: bytes, diff: bytes) -> bytes:
    """Our diffs have no context and only add lines, so they hold none of vLLM's code. Hashes catch any other."""
    lines = stock.splitlines(keepends=True)
    for after, added in reversed(_HUNK.findall(diff.replace(b"\r\n", b"\n"))):
        lines[int(after) : int(after)] = [line[1:] for line in added.splitlines(keepends=True)]
    return b"".join(lines)
