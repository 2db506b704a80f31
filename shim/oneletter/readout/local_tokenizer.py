"""A copy of the engine's tokenizer in our own process, which saves calls to the engine on every request.

It is read from files that are already on this machine. It is used only if it gives the engine's own tokens for every
entry of its vocabulary, and for a text of awkward cases.
"""

import asyncio
import json
import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from oneletter.engines.base import Model
from oneletter.engines.checkpoints import snapshot
from oneletter.errors import ContextOverflow, UsageError
from oneletter.files import expanded

log = logging.getLogger("oneletter")

_FILE = "tokenizer.json"
_ENTRIES_PER_CALL = 4000
_TEXTS_IN_SHORT_CHECK = 3  # the awkward cases, and the last entries of the vocabulary

# Where two builds of one vocabulary can still differ: in normalising text, and in cutting it into words.
_AWKWARD_TEXT = (
    "It's 1234567.89, DON'T camelCase snake_case\t\ttabs   spaces \r\n\r\n\n  indented...!?\n"
    '{"key": [1, -2]} </p> https://example.com/a?b=c\n'
    "caf\u00e9 cafe\u0301 \ufb01 \uff21\uff11 \u00a0\u200b\u2028 \u0130\u00df \x00\x1b\n"
    "हिन्दी में प्रश्न สวัสดีครับ مَرْحَبًا 你好世界 こんにちは 안녕하세요 Привет 👩🏽‍💻 🇳🇴 "
)


class LocalTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = without_limits(tokenizer)
        # Before tokenizers 1.0, only the first of these skips the offsets.
        self._encode = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)

    def tokenize(self, text: str) -> tuple[list[int], list[str]]:
        """Return token ids and their spellings, as `Model.tokenize` does."""
        ids = self._encode([text], add_special_tokens=False)[0].ids
        return ids, [self._tokenizer.id_to_token(token) or "" for token in ids]

    async def matches(self, model: Model, max_texts: int | None = None) -> bool:
        try:
            for text in islice(self._test_texts(), max_texts):
                if self.tokenize(text) != await model.tokenize(text):
                    return False
        except ContextOverflow:  # this engine will not tokenise that much
            return False
        return True

    def _test_texts(self) -> Iterator[str]:
        yield _AWKWARD_TEXT
        yield f" {_AWKWARD_TEXT}"
        ids = range(self._tokenizer.get_vocab_size() - 1, -1, -1)  # builds differ most in their rare and added tokens
        line_break, _ = self.tokenize("\n")
        for start in range(0, len(ids), _ENTRIES_PER_CALL):
            # They are decoded together, since SentencePiece drops the leading space of an entry that stands alone.
            lines = [token for entry in ids[start : start + _ENTRIES_PER_CALL] for token in (*line_break, entry)]
            yield self._tokenizer.decode(lines, skip_special_tokens=False)


class LocalTokenizerLoader:
    """Remembers its last result, since loading takes seconds and a model is opened again after every outage."""

    def __init__(self) -> None:
        self._loaded_for: tuple[str, Path, int] | None = None
        self._local: LocalTokenizer | None = None

    async def load(self, model: Model, fingerprint: str) -> LocalTokenizer | None:
        """Return the model's tokenizer, or None where its files are not here or do not match the engine's."""
        source = model.info.tokenizer_source
        if source is None:
            return None
        try:
            file = _find_file(source)
            key = (fingerprint, file, file.stat().st_mtime_ns)
        except (OSError, UsageError):
            level = logging.INFO if source == model.info.source else logging.WARNING  # a user named this one
            log.log(level, "the engine tokenises each state: %s has no %s on this machine", source, _FILE)
            return None
        # The engine may have restarted with another build of its tokenizer, which the fingerprint need not show.
        if key == self._loaded_for and self._local and not await self._local.matches(model, _TEXTS_IN_SHORT_CHECK):
            self._loaded_for = None
        if key != self._loaded_for:
            self._local = await _load_matching(file, model)
            self._loaded_for = key
        return self._local


def _find_file(source: str) -> Path:
    """`source` is the file, its folder, or a name on the Hub. Nothing is downloaded."""
    if expanded(source).name == _FILE:
        return expanded(source)
    if expanded(source).is_dir():
        return expanded(source) / _FILE
    return snapshot(source, "main") / _FILE


async def _load_matching(file: Path, model: Model) -> LocalTokenizer | None:
    try:
        tokenizer = await asyncio.to_thread(_read, file)
        local = await asyncio.to_thread(LocalTokenizer, tokenizer)
    except Exception as error:  # the library raises no narrower class
        log.warning("the engine tokenises each state: %s cannot be read (%s)", file, error)
        return None
    is_match = await local.matches(model)
    if not is_match and getattr(tokenizer.model, "ignore_merges", False):
        tokenizer.model.ignore_merges = False  # transformers drops this switch when it rebuilds a family's tokenizer
        local = await asyncio.to_thread(LocalTokenizer, tokenizer)
        is_match = await local.matches(model)
    if not is_match:
        log.warning("the engine tokenises each state: its tokens differ from those of %s", file)
        return None
    log.info("states are tokenised here, with %s", file)
    return local


def _read(file: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(file))
    config = file.with_name("tokenizer_config.json")
    if config.is_file():  # it may list further tokens, which the engine's tokenizer has too
        entries = json.loads(config.read_bytes()).get("added_tokens_decoder", {})
        tokenizer.add_tokens([AddedToken(**entries[token_id]) for token_id in sorted(entries, key=int)])
    return tokenizer


def without_limits(saved: Any) -> Any:
    """Ready to encode, with nothing cut or padded. From tokenizers 1.0 on, that is an object of another class."""
    if hasattr(saved, "compile"):
        saved.truncation = saved.padding = None
        return saved.compile()
    saved.no_truncation()
    saved.no_padding()
    return saved
