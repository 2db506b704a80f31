"""What we learn once of the model being served: its tokenizer, its chat template and its option letters."""

import asyncio
import hashlib
import json
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

from oneletter.concurrency import SingleFlight, all_of
from oneletter.engines.base import Model, Tokens
from oneletter.errors import ContextOverflow, SetupError
from oneletter.prompts.chat_template import SLOT, Frame, break_up, find_frame, is_control
from oneletter.prompts.format import (
    ANSWER_CUE,
    CANDIDATES,
    SYSTEM,
    THINKING_SYSTEM,
    WORDINGS,
    Label,
    Wording,
    shared_words,
)
from oneletter.prompts.option_order import MAX_UNPAGED
from oneletter.readout.local_tokenizer import LocalTokenizer, LocalTokenizerLoader
from oneletter.readout.prefix_cache import PrefixCache
from oneletter.schemas.request import MAX_OPTIONS
from oneletter.settings import Settings

_MAX_LABELS = MAX_OPTIONS + 1  # one more for "none of these"
_MIN_LABELS = 26
_REPLIES_PER_CALL = 128

_CALLS_AT_ONCE = 32
# Long texts queue apart, so that a short one never waits for them all.
_LONG_CALLS_AT_ONCE = 2
_LONG_CHARACTERS = 20_000
_CACHE_CHARACTERS = 2_000_000
_CACHE_ENTRY_CHARACTERS = 500  # added for each entry, so that a stream of tiny questions is bounded too
_SAMPLE_CHARACTERS = 200_000
_CUT_TOKENS = 64  # cutting a text can add a few tokens at the cut


@dataclass(frozen=True)
class Template:
    """The chat template's tokens around the user's turn, and the letters that can follow them."""

    head: Tokens
    tail: Tokens
    frame: Frame
    """The same as text."""
    system: str | None
    """The system turn. None where the template has no such role, and the head has those words in the user's turn."""
    labels: tuple[Label, ...]
    fingerprint: str


@dataclass(frozen=True)
class ReasoningTemplate:
    """The model reasons after `tail` until it writes `stop`. Then `close` is added, and the letters are read."""

    head: Tokens
    tail: Tokens
    stop: str
    close: Tokens
    frame: Frame
    """`head` and `tail` as text."""
    close_text: str


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    template: Template
    reasoning_templates: Mapping[str | None, ReasoningTemplate]
    """By each reasoning effort that a wording has."""
    tokenizer: "PlainTokenizer"
    prefix_cache: PrefixCache

    @property
    def max_labels(self) -> int:
        """The most options that one prompt can have."""
        if self.model.info.exact:
            return len(self.template.labels)
        return min(len(self.template.labels), self.model.info.max_ids)

    @cached_property
    def max_token_id(self) -> int:
        """The highest id that spells a label. vLLM does not give its vocabulary's size, and this is near it."""
        return max(max(label.token, label.variant or 0) for label in self.template.labels)

    @property
    def reads_images(self) -> bool:
        """Images travel as a chat, to which the engine applies the template itself. So we cannot add a lead to it."""
        return self.model.info.vision and not self.template.frame.lead

    def max_options(self, wording: Wording) -> int:
        """The most options that a question can have, counting "none of these". Pages need no label past Z."""
        if wording.paged and self.max_labels > MAX_UNPAGED:
            return _MAX_LABELS
        return self.max_labels

    def fingerprint(self, wording: Wording) -> str:
        return wording.fingerprint(self.template.fingerprint)

    def reasoning_overhead(self, wording: Wording) -> int:
        """How many tokens longer than a plain prompt one for reasoning is, with one token of reasoning."""
        reasoning = self.reasoning_templates[wording.reasoning_effort]
        reasoning_length = len(reasoning.head) + len(reasoning.tail) + 1 + len(reasoning.close)
        return max(0, reasoning_length - len(self.template.head) - len(self.template.tail))


async def load_model(model: Model, settings: Settings, tokenizers: LocalTokenizerLoader) -> LoadedModel:
    template = await build_template(model)
    efforts = {wording.reasoning_effort for wording in WORDINGS.values()}
    reasoning_templates = {effort: await _build_reasoning_template(model, template, effort) for effort in efforts}
    prefix_cache = PrefixCache(model, settings.warm_prefix, [label.token for label in template.labels])
    tokenizer = PlainTokenizer(model, await tokenizers.load(model, template.fingerprint))
    return LoadedModel(model, template, reasoning_templates, tokenizer, prefix_cache)


class PlainTokenizer:
    """Tokenises users' text as text: where it spells a control token, it gets ordinary tokens for those characters."""

    def __init__(self, model: Model, local: LocalTokenizer | None = None) -> None:
        self._model = model
        self._local = local
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._long_calls = asyncio.Semaphore(_LONG_CALLS_AT_ONCE)
        self._ordinary_tokens: set[int] = set()
        self._spelled_out: dict[int, Tokens] = {}  # by control token
        self._cache: OrderedDict[str, Tokens | SingleFlight[Tokens]] = OrderedDict()
        self._cache_characters = 0

    async def encode(self, text: str) -> Tokens:
        if not text:
            return ()
        await self._refuse_if_far_too_long(text)
        if self._local and len(text) <= _LONG_CHARACTERS:  # a longer text would hold up the event loop
            ids, spellings = self._local.tokenize(text)
        else:
            ids, spellings = await self._tokenize(text)
        control = self._control_tokens(text, ids, spellings)
        if not control:
            return tuple(ids)
        for token, spelling in control.items():
            if token not in self._spelled_out:
                self._spelled_out[token] = await self.encode(spelling[0]) + await self.encode(spelling[1:])
        plain: list[int] = []
        for token in ids:
            if token in control:
                plain += self._spelled_out[token]
            else:
                plain.append(token)
        return tuple(plain)

    async def encode_cached(self, text: str) -> Tokens:
        """Encode a question, which callers send again and again. States are never cached."""
        if text not in self._cache:
            self._cache[text] = SingleFlight(partial(self.encode, text))
            self._cache_characters += len(text) + _CACHE_ENTRY_CHARACTERS
        self._cache.move_to_end(text)
        entry = self._cache[text]
        while self._cache_characters > _CACHE_CHARACTERS:
            oldest, _ = self._cache.popitem(last=False)
            self._cache_characters -= len(oldest) + _CACHE_ENTRY_CHARACTERS
        if isinstance(entry, tuple):
            return entry
        tokens = await entry()
        if text in self._cache:
            self._cache[text] = tokens
        return tokens

    async def escape(self, text: str) -> str:
        """Return the text with its control tokens broken up, for an engine that has to be given text.

        The engine will tokenise that text, so only its own tokenizer can say what is a control token.
        """
        await self._refuse_if_far_too_long(text)
        while True:
            ids, spellings = await self._tokenize(text)
            control = self._control_tokens(text, ids, spellings)
            if not control:
                return text
            text = break_up(text, set(control.values()))

    async def _tokenize(self, text: str) -> tuple[list[int], list[str]]:
        calls = self._long_calls if len(text) > _LONG_CHARACTERS else self._calls
        async with calls:
            return await self._model.tokenize(text)

    def _control_tokens(self, text: str, ids: list[int], spellings: list[str]) -> dict[int, str]:
        """Return the spelling of each control token among `ids`."""
        if self._ordinary_tokens.issuperset(ids):
            return {}
        spelling_of = dict(zip(ids, spellings, strict=True))
        suspects = {token: spelling for token, spelling in spelling_of.items() if is_control(spelling)}
        self._ordinary_tokens.update(spelling_of.keys() - suspects.keys())
        # Byte tokens such as <0x0A> look the same, but the text does not spell them.
        return {token: spelling for token, spelling in suspects.items() if spelling in text}

    async def _refuse_if_far_too_long(self, text: str) -> None:
        """Tokenising megabytes takes many seconds, and their start is enough to show that they cannot fit."""
        info = self._model.info
        characters = max(_SAMPLE_CHARACTERS, 6 * info.context)
        while characters < len(text):
            ids, _ = await self._tokenize(text[:characters])
            count = len(ids) - _CUT_TOKENS
            if count > info.max_prompt_tokens:
                raise ContextOverflow(("state",), count, info.max_prompt_tokens, exact=False)
            characters *= 4


async def build_template(model: Model) -> Template:
    frame, system = await _find_frame(model, SYSTEM, thinking=False)
    await _check_frame(model, frame)
    # After "Assistant:" a reply starts with a space. After a line break or a control token it does not.
    space = " " if frame.tail.endswith(":") else ""
    # The tail is cut from a real reply, since a tokenizer may spell its last line break differently before a letter.
    tail = (await _token_ids(model, f"{frame.tail}{space}A"))[:-1]
    labels = await _find_labels(model, frame.tail, tail, space)
    head = await _token_ids(model, frame.head)
    return Template(head, tail, frame, system, labels, _fingerprint(model, head, tail, labels))


def _fingerprint(model: Model, head: Tokens, tail: Tokens, labels: Sequence[Label]) -> str:
    """Hash the model and its prompt. Stored files hold this value, so the keys and their order must never change."""
    hashed_labels = [
        {"letters": label.letters, "token": label.token, "variant": label.variant, "spaced": label.spaced}
        for label in labels
    ]
    identity = [model.info.name, model.info.source, head, tail, hashed_labels, shared_words()]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


async def _build_reasoning_template(model: Model, plain: Template, effort: str | None) -> ReasoningTemplate:
    if effort and await model.render(None, SLOT, thinking=True, effort=effort) is None:
        effort = None  # this template knows other levels
    frame, _ = await _find_frame(model, THINKING_SYSTEM, thinking=True, effort=effort)
    if "</think>" in plain.frame.tail:
        tail = frame.tail.split("<think>")[0] + "<think>\n"
        stop = "</think>"
        close = f"\n</think>\n\n{ANSWER_CUE}"
    else:
        tail = frame.tail
        stop = ANSWER_CUE
        close = f"\n\n{ANSWER_CUE}"
    return ReasoningTemplate(
        head=await _token_ids(model, frame.head),
        tail=await _token_ids(model, tail),
        stop=stop,
        close=await _token_ids(model, close),
        frame=Frame(frame.head, tail),
        close_text=close,
    )


async def _token_ids(model: Model, text: str) -> Tokens:
    """Tokenise our own text, in which control tokens are meant."""
    if not text:
        return ()
    ids, _ = await model.tokenize(text)
    return tuple(ids)


async def _find_frame(
    model: Model, instructions: str, *, thinking: bool, effort: str | None = None
) -> tuple[Frame, str | None]:
    """Return the frame and the system turn. Where a template drops that turn, the instructions open the user's."""
    for system, user in ((instructions, SLOT), (None, f"{instructions}\n\n{SLOT}")):
        frame = find_frame(await model.render(system, user, thinking=thinking, effort=effort) or "")
        if frame and frame.tail and instructions in frame.head:
            return frame, system
    raise SetupError(f"{model.info.name} has no usable chat template", "serve a chat or instruct model")


async def _check_frame(model: Model, frame: Frame) -> None:
    name = model.info.name
    fix = "serve it with a chat template that ends where the answer starts, or another model"
    if frame.open_thought:
        raise SetupError(f"{name}'s chat template ends inside a thought ({frame.open_thought}) with thinking off", fix)
    for marker in re.findall(r"<\|\w+\|>", frame.lead):  # a template may only look like that of a family we know
        if len(await _token_ids(model, marker)) != 1:
            raise SetupError(f"{name}'s chat template stops short of the answer, and it has no {marker} token", fix)


async def _find_labels(model: Model, tail_text: str, tail: Tokens, space: str) -> tuple[Label, ...]:
    """Find the candidate letters that are a single token where the answer starts."""
    other_space = "" if space else " "
    replies = [start + letters for letters in CANDIDATES for start in (space, other_space)]
    # A control token ends whatever came before it, so where the tail starts with one, many replies fit in one call.
    _, tail_spellings = await model.tokenize(tail_text)
    size = _REPLIES_PER_CALL if is_control(tail_spellings[0]) else 1
    batches = [replies[start : start + size] for start in range(0, len(replies), size)]
    results = await all_of([partial(_reply_tokens, model, tail_text, tail, batch) for batch in batches], _CALLS_AT_ONCE)
    tokens = [token for result in results for token in result]
    labels = []
    for letters, token, variant in zip(CANDIDATES, tokens[::2], tokens[1::2], strict=True):
        if token is not None:
            labels.append(Label(letters, token, None if variant == token else variant, spaced=bool(space)))
    if len(labels) < _MIN_LABELS or len({label.token for label in labels}) < len(labels):
        raise SetupError(f"{model.info.name} does not spell option letters as single tokens", "serve another model")
    return tuple(labels[:_MAX_LABELS])


async def _reply_tokens(model: Model, tail_text: str, tail: Tokens, replies: Sequence[str]) -> list[int | None]:
    """Return the one token that each reply becomes where the answer starts, or None where it is not one token."""
    ids = await _token_ids(model, "".join(tail_text + reply for reply in replies))
    turns = [ids]
    if len(replies) > 1:
        turns = _split_turns(ids, tail)
    if len(turns) != len(replies):
        raise SetupError(f"{model.info.name}'s tokenizer does not keep its control tokens whole", "serve another model")
    # A turn that is the tail and one token more has spelled its reply as that token.
    return [turn[-1] if turn[:-1] == tail else None for turn in turns]


def _split_turns(ids: Tokens, tail: Tokens) -> list[Tokens]:
    """Cut where each copy of the tail starts. Its first token may come again inside it."""
    first_token = tail[0]
    places = [index for index, token in enumerate(ids) if token == first_token]
    starts = places[:: tail.count(first_token)]
    return [ids[start:end] for start, end in pairwise([*starts, len(ids)])]
