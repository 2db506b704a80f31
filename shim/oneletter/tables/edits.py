"""Writing over a file that someone may have worked on since we wrote it."""

import filecmp
import itertools
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from oneletter.errors import UsageError
from oneletter.files import file_hash
from oneletter.progress import Progress

_ATTRIBUTE = "user.oneletter.sha256"


def copy_beside(path: Path) -> Path:
    """`answered.csv` as `answered.kept-1.csv`, or under the next number that is free."""
    endings = "".join(path.suffixes[-2:]) if path.suffix.lower() == ".gz" else path.suffix
    names = (path.with_name(f"{path.name.removesuffix(endings)}.kept-{n}{endings}") for n in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    try:
        shutil.copy2(path, copy)
    except OSError as error:
        with suppress(OSError):
            copy.unlink()
        raise UsageError(f"cannot keep a copy of {path}: {error.strerror}", "move it, or choose another name") from None
    return copy


@contextmanager
def keeping_edits(path: Path, progress: Progress, *, remakeable: bool = True) -> Iterator[None]:
    """Replace `path` in this block. What was there stays beside it, unless it is known to be our own untouched file.

    A file that is `remakeable` gets its hash as an extended attribute, by which the next run knows it. Where a copy
    or a file system loses that, the worst that follows is a spare file.
    """
    doubtful = path.is_file() and path.stat().st_size and not _untouched(path)
    copy = copy_beside(path) if doubtful else None
    try:
        yield
    finally:
        if copy and path.is_file() and filecmp.cmp(copy, path, shallow=False):
            copy.unlink()
        elif copy:
            progress.say(f"{path} may have been edited, so what it held is kept as {copy}.")
    if remakeable and sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, _ATTRIBUTE, file_hash(path).encode())


def _untouched(path: Path) -> bool:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, _ATTRIBUTE).decode(errors="replace") == file_hash(path)
    return False
