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
_WHOLE, _TRIAL = "whole", "trial"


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
def keeping_edits(path: Path, progress: Progress, *, remakeable: bool = True, trial: bool = False) -> Iterator[None]:
    """Replace `path` in this block. What was there stays beside it, unless it is known to be our own untouched file.

    A file that is `remakeable` gets its hash as an extended attribute, by which the next run knows it. Where a copy
    or a file system loses that, the worst that follows is a spare file. A `trial` cannot remake a whole run's file.
    """
    filled = path.is_file() and path.stat().st_size
    made_by = _made_by(path) if filled else None
    copy = copy_beside(path) if filled and (made_by is None or (trial and made_by != _TRIAL)) else None
    try:
        yield
    finally:
        if copy and path.is_file() and filecmp.cmp(copy, path, shallow=False):
            copy.unlink()
        elif copy:
            why = "may have been edited" if made_by is None else "had a whole run's answers"
            progress.say(f"{path} {why}, so what it held is kept as {copy}.")
    if remakeable and sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, _ATTRIBUTE, f"{file_hash(path)} {_TRIAL if trial else _WHOLE}".encode())


def _made_by(path: Path) -> str | None:
    """The kind of run that wrote it, if it is untouched since."""
    if sys.platform == "linux":
        with suppress(OSError):
            written, _, kind = os.getxattr(path, _ATTRIBUTE).decode(errors="replace").partition(" ")
            return kind if written == file_hash(path) else None
    return None
