"""Which encoding a text file has, found without holding the file in memory."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from oneletter.errors import UsageError
from oneletter.files import Utf8Tally

MAX_LINE_CHARACTERS = 16 << 20
_CHUNK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Western text has accents here and there. Whole words of high bytes are another script's code page.
_OTHER_SCRIPT = re.compile(rb"[\xc0-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|(?:[\xb0-\xff][\xa1-\xff]){3}")


def find_encoding(path: Path, given: str | None) -> str:
    """An encoding in which the whole file can be read."""
    with path.open("rb") as file:
        head = file.read(4096)
    encoding = _checked(given) if given else _evident(head)
    line = _first_bad_line(path, encoding or "utf-8")
    if line is None:
        return encoding or "utf-8"
    guess = None
    if not encoding:
        tally, western = Utf8Tally.of(_chunks(path)), not any(map(_OTHER_SCRIPT.search, _chunks(path)))
        if western and tally.another_encoding:
            return "cp1252"
        if western and tally.telling <= tally.invalid:
            guess = "cp1252"
        elif best := charset_normalizer.from_bytes(next(_chunks(path))).best():
            guess = best.encoding
    raise UsageError(
        f"{path}:{line}: not valid {encoding or 'UTF-8'}",
        f"repair that line, or name the file's encoding with --encoding{f' (perhaps {guess})' if guess else ''}",
    )


def lines(path: Path, encoding: str) -> Iterator[str]:
    """Each line with its own ending, and without a byte-order mark."""
    with path.open(encoding=encoding, newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UsageError(f"{path}:{number}: the line is over {MAX_LINE_CHARACTERS:,} characters")
            yield line.lstrip("\ufeff") if number == 1 else line


def _checked(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise UsageError(f"--encoding {encoding!r} is unknown; examples are utf-8, cp1252 and shift_jis") from None
    return codecs.lookup(encoding).name


def _evident(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if b"\0" in head[:2]:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return None


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_CHUNK), b"")


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    except UnicodeError:
        return line
    return None
