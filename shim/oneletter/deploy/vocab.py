"""A draft vocabulary: the token ids that the MTP head may propose, chosen by their frequency in a corpus."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders

from oneletter.engines.checkpoints import snapshot
from oneletter.errors import Message, UsageError
from oneletter.files import check_outputs, encoding_of, read_document, replacing
from oneletter.progress import SILENT, Progress
from oneletter.readout.local_tokenizer import without_limits
from oneletter.tables.cells import as_text
from oneletter.tables.encoding import find_encoding, lines
from oneletter.tables.read import open_table
from oneletter.tables.state import Field, fields
from oneletter.tables.table import Hints, kind_named, listed

DEFAULT_SIZE = 48_000
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
_HELD_OUT_ONE_IN = 10
_BATCH_CHARACTERS = 500_000
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# How a byte-level tokenizer spells the 256 bytes: those that print as themselves, and the other 68 from U+0100 on.
_BYTE_LETTERS = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 256 + 68))]
_PASSAGE_CHARACTERS = 1_000
_MAX_PASSAGE_CHARACTERS = 100_000  # a tokenizer's working memory is many times its input


class Corpus:
    """A named file that cannot be read is an error. One found in a folder is left out, and `progress` is told why."""

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        column: str | None = None,
        encoding: str | None = None,
        progress: Progress = SILENT,
    ) -> None:
        for path in paths:
            if not path.exists():
                raise UsageError(f"{path} does not exist")
            if not path.is_file() and not path.is_dir():
                raise UsageError(f"{path} is neither a file nor a folder")
        self._named = {path.resolve() for path in paths}
        self.files = {file.resolve(): file for path in paths for file in _files(path)}
        self._column, self._encoding, self._progress = column, encoding, progress

    def __iter__(self) -> Iterator[str]:
        for resolved, path in self.files.items():
            try:
                texts = self._open(path)
            except UsageError as error:
                if resolved in self._named:
                    raise
                self._progress.say(f"left out: {error.message}")
                continue
            for text in texts:
                text = text.replace("\r\n", "\n").replace("\r", "\n")
                if text.strip():
                    starts = range(0, len(text), _MAX_PASSAGE_CHARACTERS)
                    yield from (text[start : start + _MAX_PASSAGE_CHARACTERS] for start in starts)

    def _open(self, path: Path) -> Iterator[str]:
        kind = kind_named(path)
        if kind and (self._column or kind != "json"):
            return self._cells(path)
        with path.open("rb") as file:
            head = file.read(4096)
            file.seek(0)
            if "\0" in head.decode(encoding_of(file), "ignore"):
                raise UsageError(f"{path} is not text", "unpack it, or save it as UTF-8")
        return _passages(lines(path, find_encoding(path, self._encoding, self._progress)))

    def _cells(self, path: Path) -> Iterator[str]:
        expect = []
        if self._column:
            expect = [self._column]
        table = open_table(path, Hints(encoding=self._encoding), expect=expect, progress=self._progress)
        if self._column is None and len(table.columns) != 1:
            fix = Message("name the one to read with {column}")
            raise UsageError(f"{path} has the columns {listed(table.columns)}", fix)
        found = [Field(0)] if self._column is None else fields(table, self._column)
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        return (as_text(field.of(row)).encode(errors="replace").decode() for row in table.rows() for field in found)


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and not (child.is_dir() and child.is_symlink()):
                yield from _files(child)


def _passages(text: Iterable[str]) -> Iterator[str]:
    """Runs of whole lines. Each ends before a line that is not blank or indented, since tokens span white space."""
    passage = ""
    for line in text:
        if line.endswith("\r\n"):
            line = line[:-2] + "\n"
        limit = _MAX_PASSAGE_CHARACTERS if line[:1].isspace() else _PASSAGE_CHARACTERS
        if len(passage) >= limit:
            yield passage
            passage = ""
        passage += line
    yield passage


@dataclass(frozen=True)
class Tokens:
    """A tokenizer, all its ids, and those to keep whatever the corpus: control tokens, and bytes to spell the rest."""

    path: Path
    tokenizer: Any
    ids: frozenset[int]
    required: frozenset[int]


@dataclass(frozen=True)
class Coverage:
    size: int
    tokenizer_size: int
    required: int
    from_corpus: int
    filled: int
    corpus_tokens: int
    held_out_tokens: int
    coverage: float
    coverage_by_size: dict[int, float]


def load_tokens(name: str, revision: str | None = None) -> Tokens:
    """`name` is a tokenizer.json, a model's folder or a Hugging Face repository."""
    path = _find_tokenizer(name, revision)
    try:
        saved = Tokenizer.from_file(str(path))
        tokenizer = without_limits(saved)
    except Exception as error:  # before 1.0, the library raises nothing narrower
        raise UsageError(f"{path} is not a tokenizer.json: {str(error).splitlines()[0]}") from None
    vocabulary: dict[str, int] = tokenizer.get_vocab()
    required = {number for token, number in vocabulary.items() if _BYTE_TOKEN.fullmatch(token)}
    if isinstance(saved.decoder, decoders.ByteLevel):
        required |= {vocabulary[letter] for letter in _BYTE_LETTERS if letter in vocabulary}
    if tokenizer is saved:  # before tokenizers 1.0
        added = tokenizer.get_added_tokens_decoder()
    else:
        added = tokenizer.added_tokens
    required |= {*added, *_added_in_config(path.with_name("tokenizer_config.json"))}
    return Tokens(path, tokenizer, frozenset(vocabulary.values()) | required, frozenset(required))


def _find_tokenizer(name: str, revision: str | None) -> Path:
    path = Path(name)
    if path.is_file():
        return path
    if not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.json)", name):
        path = snapshot(name, revision or "main")
        if not all((path / file).is_file() for file in _TOKENIZER_FILES):
            path = _download(name, revision)
    if not (path / "tokenizer.json").is_file():
        raise UsageError(
            f"found no tokenizer.json at {name}", "give that file, its folder or a Hugging Face repository"
        )
    return path / "tokenizer.json"


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=_TOKENIZER_FILES))
    except Exception as error:  # the hub's own errors, and those of whichever HTTP client it uses
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"{repository} is no folder, and cannot be downloaded: {cause}") from None


def _added_in_config(path: Path) -> list[int]:
    """Some models declare control tokens here that their tokenizer.json lacks."""
    config = read_document(path) if path.is_file() else {}
    try:
        return [int(number) for number in config.get("added_tokens_decoder", {})]
    except (AttributeError, TypeError, ValueError):
        raise UsageError(f"{path} is not a tokenizer's config", "download it again") from None


def build_vocabulary(
    tokens: Tokens,
    corpus: Corpus,
    out: Path,
    *,
    size: int = DEFAULT_SIZE,
    held_out: Corpus | None = None,
    on_progress: Callable[[int], None] = lambda _: None,
) -> Coverage:
    """Writes the vocabulary to `out`, and measures it on `held_out`, or else on a tenth of the corpus set aside."""
    _check_arguments(tokens, corpus, held_out, out, size)
    seen: Counter[int] = Counter()
    unseen: Counter[int] = Counter()
    for passage, ids in _encode(tokens.tokenizer, corpus, on_progress):
        if held_out is None and _is_set_aside(passage):
            unseen.update(ids)
        else:
            seen.update(ids)
    for _, ids in _encode(tokens.tokenizer, held_out or (), on_progress):
        unseen.update(ids)
    if held_out is None and not (seen and unseen):
        fix = Message("give more text, or other text with {held_out}")
        raise UsageError("the corpus is too small to set a tenth aside", fix)
    if not seen:
        raise UsageError("the corpus holds no text")
    if not unseen:
        raise UsageError(Message("{held_out} holds no text"))

    # Ties, and tokens that the corpus lacks, go by id: a BPE tokenizer numbers its commonest tokens first.
    ranked = sorted(tokens.ids, key=lambda token: (token not in tokens.required, -seen[token], token))
    with replacing(out) as draft:
        draft.write_bytes("".join(f"{token}\n" for token in sorted(ranked[:size])).encode())
    return _coverage(tokens, ranked, size, seen, unseen)


def _check_arguments(tokens: Tokens, corpus: Corpus, held_out: Corpus | None, out: Path, size: int) -> None:
    least, most = max(len(tokens.required), 1), len(tokens.ids)
    if not least <= size <= most:
        template = "{size} must be from {least:,} (the control and byte tokens) to {most:,} (every token)"
        raise UsageError(Message(template, least=least, most=most))
    held_files = held_out.files if held_out else {}
    shared = corpus.files.keys() & held_files
    if shared:
        template = "{path} is in both the corpus and {held_out}, which would inflate the coverage"
        raise UsageError(Message(template, path=min(shared)))
    check_outputs([out], [*corpus.files, *held_files, tokens.path])


def _is_set_aside(passage: str) -> bool:
    """By content, so that every run agrees and copies of one passage never fall on both sides."""
    return zlib.crc32(passage.strip().encode()) % _HELD_OUT_ONE_IN == 0


def _encode(
    tokenizer: Any, passages: Iterable[str], on_progress: Callable[[int], None]
) -> Iterator[tuple[str, list[int]]]:
    encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)  # 1.0 has only the fast kind
    for batch in _batches(passages):
        encoded = [encoding.ids for encoding in encode(batch, add_special_tokens=False)]
        on_progress(sum(map(len, encoded)))
        yield from zip(batch, encoded, strict=True)


def _batches(passages: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _coverage(tokens: Tokens, ranked: list[int], size: int, seen: Counter[int], unseen: Counter[int]) -> Coverage:
    required, total = len(tokens.required), unseen.total()
    coverage = {}
    for other_size in (size // 4, size // 2, size, size * 2):
        if max(required, 1) <= other_size <= len(ranked):
            coverage[other_size] = sum(unseen[token] for token in ranked[:other_size]) / total
    from_corpus = sum(token in seen for token in ranked[required:size])
    return Coverage(
        size=size,
        tokenizer_size=len(ranked),
        required=required,
        from_corpus=from_corpus,
        filled=size - required - from_corpus,
        corpus_tokens=seen.total(),
        held_out_tokens=total,
        coverage=coverage[size],
        coverage_by_size=coverage,
    )
