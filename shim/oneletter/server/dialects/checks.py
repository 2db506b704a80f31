"""What can be checked in an answer without a model: its quotations, numbers, citations and JSON."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

from oneletter.errors import InvalidRequest
from oneletter.server.dialects.evaluation import Check, Checked, EvaluateRequest
from oneletter.unicode import normalize

MAX_PASSAGES = 500  # each is a search through all the evidence

_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)
_FENCED = re.compile(r"\s*```\w*\n(.*)```\s*", re.DOTALL)
# A straight mark after a letter or digit is inches or seconds, and a single one between letters is an apostrophe.
_QUOTATION = re.compile(
    r'(?<![A-Za-z0-9])"([^"]+)"|„([^„“”]+)[“”]|“([^“”]+)”|«([^«»]+)»|「([^「」]+)」'
    r"|(?<!\w)‘((?:[^‘’]|(?<=\w)’(?=\w))+)’(?!\w)|^ {0,3}>[ >]+(.+)",
    re.MULTILINE,
)
_OMISSION = re.compile(r"\[[^\[\]]*\]|\. ?\. ?\.|…")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts that put no space between words
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963]|(?<=\w)['’](?=t\b))++")
_PIECE = re.compile(r".{1,4000}\S{0,4000}", re.DOTALL)  # it ends between words, unless one is absurdly long

_URL = re.compile(r"https?://[^\s<>\"`\[\]]*[^\s<>\"`\[\]().,;:!?'’”*]")
_BRACKETED = re.compile(r"\[([^\[\]\n]{1,200})\](?!\()|【([^【】\n]{1,200})】")
_NOT_A_CITATION = re.compile(r"\W*|sic|x", re.IGNORECASE)
_SOURCE_WORD = re.compile(r"\^|(?:source|document|doc|evidence|ref)s?\b[.:# ]*", re.IGNORECASE)
_RANGE = re.compile(r"([0-9]{1,3}) ?[-–] ?([0-9]{1,3})")

_LIST_MARKER = re.compile(r"^[ \t#*]*\d{1,2}[.)](?=\**\s)", re.MULTILINE)
_NUMBER = re.compile(r"((?<![\w%)-])[-−][$€£]?)?(\d+(?:[.,]\d+)*|(?<![\w.)\]])\.\d+)")
_DECIMAL = re.compile(r"(\d{1,3}(?:,\d{3})+|\d*)(?:\.(\d+))?")


def run_checks(asked: EvaluateRequest) -> dict[Check, Checked]:
    prose, sources = _prose(asked.answer), asked.sources
    checks: dict[Check, Callable[[], Checked]] = {
        "quotations": lambda: _quotations(prose, sources),
        "numbers": lambda: _numbers(prose, sources),
        "citations": lambda: _citations(prose, sources),
        "json": lambda: _json(asked.answer),
    }
    return {name: checks[name]() for name in dict.fromkeys(asked.checks)}


def _tally(found: Iterable[str], holds: Callable[[str], bool]) -> Checked:
    distinct = dict.fromkeys(found)
    failures = [each for each in distinct if not holds(each)]
    return Checked(passed=not failures, checked=len(distinct), failures=failures)


def _not_a_number(literal: str) -> NoReturn:
    raise ValueError(f"{literal} is not a JSON value")


def _load(text: str) -> object:
    """Numbers stay as they were spelled, and an object is its values: a repeated key hides none of them."""
    return json.loads(
        text,
        parse_int=str,
        parse_float=str,
        parse_constant=_not_a_number,
        object_pairs_hook=lambda pairs: [value for _, value in pairs],
    )


def _json(answer: str) -> Checked:
    try:
        _load(answer)
    except (ValueError, RecursionError) as error:
        why = "nested too deeply" if isinstance(error, RecursionError) else str(error)
        return Checked(passed=False, checked=1, failures=[why])
    return Checked(passed=True, checked=1, failures=[])


def _prose(answer: str) -> list[str]:
    """The answer's text. Of JSON that is its values, since its own quote marks and brackets claim nothing."""
    fenced = _FENCED.fullmatch(answer)
    try:
        pending = [_load(fenced[1] if fenced else answer)]
    except (ValueError, RecursionError):
        return [answer]
    if not isinstance(pending[0], list):
        return [answer]
    texts = []
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += reversed(value)
        elif isinstance(value, str):
            texts.append(value.encode(errors="replace").decode())  # an escape can spell half a surrogate pair
    return texts


def _words(text: str) -> str:
    """Text without its case, spacing and punctuation, each word between spaces.

    In pieces: each call holds the GIL until it returns, and one character can normalise to eighteen.
    """
    pieces = (_WORD.findall(normalize("NFKC", piece[0]).casefold()) for piece in _PIECE.finditer(text))
    words = " ".join(" ".join(found) for found in pieces if found)
    return f" {words} ".replace("’", "'") if words else ""


def _quotations(prose: list[str], sources: dict[str, str]) -> Checked:
    quoted = (found[found.lastindex or 0] for text in prose for found in _QUOTATION.finditer(_CODE.sub(" ", text)))
    passages = {text: parts for text in quoted if (parts := list(filter(None, map(_words, _OMISSION.split(text)))))}
    if sum(map(len, passages.values())) > MAX_PASSAGES:
        raise InvalidRequest.at(("answer",), f"It quotes over {MAX_PASSAGES} passages; grade it in parts", "too_long")
    texts = [_words(text) for text in sources.values()] if passages else []
    return _tally(passages, lambda quotation: any(_in_order(passages[quotation], text) for text in texts))


def _in_order(parts: list[str], text: str) -> bool:
    start = 0
    for part in parts:
        if (start := text.find(part, start)) < 0:
            return False
        start += len(part) - 1
    return True


def _cited(inside: str, sources: dict[str, str]) -> Iterator[str]:
    """The ids in one pair of brackets."""
    for item in [inside] if inside in sources else map(str.strip, re.split("[,;]", inside)):
        word = _SOURCE_WORD.match(item)
        name = item[word.end() :] if word and item not in sources and word.end() < len(item) else item
        if name in sources:
            yield name
        elif (span := _RANGE.fullmatch(name)) and int(span[1]) < int(span[2]):
            yield from (str(int(end)) for end in span.groups())
        elif not _NOT_A_CITATION.fullmatch(name):
            yield name


def _citations(prose: list[str], sources: dict[str, str]) -> Checked:
    names: list[str] = []
    urls: list[str] = []
    for text in (_CODE.sub(" ", text) for text in prose):
        urls += _URL.findall(text)
        unquoted = _QUOTATION.sub(lambda found: found[0] if found[0].lstrip()[0] == ">" else " ", text)
        for found in _BRACKETED.finditer(unquoted):  # in a quotation, brackets hold an editor's words
            names += _cited(found[1] or found[2], sources)
    known = {*sources, *(url for text in (*sources, *sources.values()) for url in _URL.findall(text))}
    spellings = {name.casefold().rstrip("/") for name in known}
    return _tally([*names, *urls], lambda name: name.casefold().rstrip("/") in spellings)


def _value(number: str) -> str:
    """One spelling for each value: 1,200.50 and 01200.5 are the same. What is not one decimal stays as written."""
    found = _NUMBER.fullmatch(number)
    assert found
    digits = "".join(str(unicodedata.decimal(each, each)) for each in found[2])
    if decimal := _DECIMAL.fullmatch(digits):
        whole, fraction = decimal[1].replace(",", "").lstrip("0") or "0", (decimal[2] or "").rstrip("0")
        digits = f"{whole}.{fraction}" if fraction else whole
    return f"-{digits}" if found[1] else digits


def _numbers(prose: list[str], sources: dict[str, str]) -> Checked:
    def uncited(found: re.Match[str]) -> str:
        is_citation = all(name in sources or name.isdecimal() for name in _cited(found[1] or found[2], sources))
        return " " if is_citation else found[0]

    def claims(text: str) -> str:
        return _BRACKETED.sub(uncited, _LIST_MARKER.sub(" ", _URL.sub(" ", text)))

    stated = {found[0] for text in sources.values() for found in _NUMBER.finditer(text)}
    # 12,34,56 is a row of cells, and 24.12.2026 a date.
    runs = [number for number in stated if not _DECIMAL.fullmatch(number.lstrip("-−$€£"))]
    cells = {cell for run in runs for cell in run.split("," if "," in run else ".")}
    known = set(map(_value, stated | cells))
    claimed = (found[0] for text in prose for found in _NUMBER.finditer(claims(text)))
    return _tally(claimed, lambda number: _value(number) in known)
