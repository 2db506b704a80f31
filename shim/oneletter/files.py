"""Files: reading those that users write by hand, finding those that we ship, and writing one safely."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import charset_normalizer
import filelock
import yaml

from oneletter.documents import TOO_DEEP, from_json_text, from_yaml_text
from oneletter.errors import UsageError

_MAX_DOCUMENT_BYTES = 32 << 20
# It ends on a whole character. With its first byte apart, `re` skips over ASCII several times as fast.
_FIRST_ACCENTS = re.compile(rb"[\x80-\xff][\x80-\xff]{0,63}.{0,10}[\x80-\xbf]{0,3}")
# Two bytes of a UTF-8 character. Those that also spell a letter before closing punctuation, as in ß“, are left out.
_UTF8_PAIR = re.compile(
    rb"[\xc2\xc3\xe2][\x80-\xbf]|[\xc4-\xf4][\x80-\x84\x86-\x90\x98\x9a\x9c-\x9f\xb5-\xba\xbc-\xbf]"
)


def shipped(folder: str) -> Path:
    """`assets` or `patches`: inside the package when installed, and beside `shim/` in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parents[1] / folder


def expanded(path: str | Path) -> Path:
    """With the home folder in place of `~` or `~user`. A file whose name merely starts with `~` keeps it."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        if os.path.lexists(path):
            return Path(path)
        raise UsageError(f"{path}: there is no home folder for {Path(path).parts[0]}", "give the full path") from None


def encoding_of(data: bytes) -> str:
    """A form of Unicode, or Windows-1252. Decoding is strict, so damage and other scripts' code pages fail there."""
    unicode = json.detect_encoding(data)
    found = None if data.isascii() else _FIRST_ACCENTS.search(data)
    # The library weighs how messy text looks, and would garble some valid UTF-8. ASCII around the sample dilutes that.
    if unicode != "utf-8" or not found or found[0].decode(errors="ignore").encode() == found[0]:
        return unicode
    if _UTF8_PAIR.search(data):  # damaged UTF-8, which the library often takes for Windows-1252
        return unicode
    sample = data[max(found.start() - 10, 0) : found.end()]
    return "cp1252" if charset_normalizer.from_bytes(sample, threshold=0.4, cp_isolation=["cp1252"]) else unicode


def decode(data: bytes) -> str:
    """Text as editors save it. Raises UnicodeError."""
    return data.decode(encoding_of(data))


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_DOCUMENT_BYTES + 1)
        if len(data) > _MAX_DOCUMENT_BYTES:
            raise UsageError(f"{path} is over {_MAX_DOCUMENT_BYTES >> 20} MiB")
        return decode(data)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not text", "save it as UTF-8") from None


def read_document(path: Path) -> Any:
    """A JSON or YAML file."""
    return parse_document(read_text(path), path)


def parse_document(text: str, path: Path) -> Any:
    """`path` tells JSON from YAML, and is named in a complaint."""
    try:
        return from_json_text(text) if path.suffix.lower() == ".json" else from_yaml_text(text)
    except UnicodeError:
        raise UsageError(f"{path} holds half of a surrogate pair, which is not text", "repair that escape") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except RecursionError:
        raise UsageError(f"{path}: {TOO_DEEP}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UsageError(f"{path}: {str(error).splitlines()[0]}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write, which then takes the place of `path`: the file appears whole or not at all.

    A file that is replaced keeps its group and its permissions, and its draft is private meanwhile.
    """
    draft = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        earlier = path.stat() if path.is_file() else None
        if earlier:
            draft.touch(0o600, exist_ok=False)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if earlier:
            _keep_access(earlier, draft)
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()


def _keep_access(earlier: os.stat_result, draft: Path) -> None:
    mode = earlier.st_mode & 0o777
    if draft.stat().st_gid != earlier.st_gid:
        try:
            os.chown(draft, -1, earlier.st_gid)
        except OSError:
            mode &= ~0o070  # what one group was allowed must not pass to another
    with suppress(OSError):  # some file systems have no permissions
        draft.chmod(mode)


@contextmanager
def locked(path: Path, fix: str) -> Iterator[None]:
    """Be the only writer of `path`. The lock lies beside it, where every writer looks, and dies with its process."""
    real = path.resolve()
    try:
        held = filelock.FileLock(real.with_name(f".{real.name}.lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"another run is using {path}", fix) from None
    with held:
        yield


def check_outputs(written: Sequence[Path], read: Sequence[Path] = ()) -> None:
    """Refuse to write over a file that the run needs, by whatever name or link, or where nothing can be written."""
    for position, path in enumerate(written):
        for other in (*read, *written[:position]):
            if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
                raise UsageError(f"writing {path} would overwrite {other}, which this run needs", "choose another name")
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot write {path}: it is not a file", "name a file")
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise UsageError(f"cannot write {path}: its folder does not exist, or is read-only", "choose another")


def check_version(where: object, found: object, known: int) -> None:
    """Refuse a format that is newer than ours. A version that is no number is for the format's own model to refuse."""
    if isinstance(found, int) and found > known:
        raise UsageError(f"{where} has format version {found} and this release reads {known}", "upgrade oneletter")


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: object) -> str:
    """A hash of JSON data, in which the order of keys counts."""
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()[:32]
