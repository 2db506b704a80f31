"""Files that are not ours to ship: taken from a pinned commit of their repository, or from a clone of it."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

import httpx

from oneletter.deploy.overlay.manifest import PatchedFile, Pinned, Upstream, sha256
from oneletter.deploy.overlay.stock import read_file
from oneletter.errors import SetupError, UsageError

_TIMEOUT_SECONDS = 30


def fetch(upstream: Upstream, file: Pinned, clone: Path | None) -> bytes:
    """The file, with its hash checked."""
    return _download(upstream, file) if clone is None else _from_clone(upstream, file, clone)


def _download(upstream: Upstream, file: Pinned) -> bytes:
    url = f"{upstream.raw_url}/{upstream.commit}/{file.source}"
    fix = f"clone {upstream.repository} and give the clone's folder"
    try:
        # Unlike users' text, a public download may go by the proxy variables, and follow redirects.
        data = httpx.get(url, timeout=_TIMEOUT_SECONDS, follow_redirects=True).raise_for_status().content
    except httpx.HTTPError as error:
        raise SetupError(f"cannot download {url}: {str(error).partition(' for url')[0]}", fix) from None
    if not file.matches(data):
        raise SetupError(f"{url} has SHA-256 {sha256(data)[:16]}, not the pinned {file.sha256[:16]}", f"{fix}")
    return data


def _from_clone(upstream: Upstream, file: Pinned, clone: Path) -> bytes:
    if not clone.is_dir():
        raise UsageError(f"{clone} is not a folder", f"give a clone of {upstream.repository}")
    problem = "is missing"
    for data in _copies(upstream, file, clone):
        if data is None:
            continue
        # Git on Windows rewrites line ends at checkout.
        for spelling in (data, data.replace(b"\r\n", b"\n")):
            if file.matches(spelling):
                return spelling
        problem = f"has SHA-256 {sha256(data)[:16]}, not the pinned {file.sha256[:16]}"
    raise UsageError(f"{clone / file.source} {problem}", f"give a clone of {upstream.repository} at {upstream.commit}")


def _copies(upstream: Upstream, file: Pinned, clone: Path) -> Iterator[bytes | None]:
    yield read_file(clone / file.source)
    if isinstance(file, PatchedFile):
        yield read_file(clone / file.target)  # a folder that `build` wrote on another machine
    if (clone / ".git").exists():
        yield _from_history(clone, f"{upstream.commit}:{file.source}")


def _from_history(clone: Path, name: str) -> bytes | None:
    """A clone whose branch has moved on still holds the pinned commit."""
    try:
        done = subprocess.run(["git", "cat-file", "blob", name], cwd=clone, capture_output=True)
    except FileNotFoundError:
        return None
    return None if done.returncode else done.stdout
