"""From one request's state and questions to the prompts that a model reads."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from oneletter.decide.readout.images import Gallery, has_images, open_gallery
from oneletter.decide.readout.template import Template
from oneletter.decide.readout.tokenizer import PlainTokenizer
from oneletter.engines.engine import Chat, Model, Picture, Prompt, Tokens
from oneletter.errors import ContextOverflow, InvalidRequest
from oneletter.letters import wording as words
from oneletter.wire.request import Layout, Question, Request

_CHAT_KEPT_CHARACTERS = 4000  # each question's conversation holds a copy of the state


@dataclass(frozen=True)
class Posed:
    """A question with its options in one order. Its prompt is assembled on demand, so a state is held only once."""

    order: Sequence[int]
    """Which option stands under each letter."""
    texts: tuple[str, str]
    """The words before and after the state."""
    before: Tokens
    after: Tokens
    length: int
    exact: bool = True
    """False where the text was too long to count, and `length` is a lower bound."""
    chat: Chat | None = None
    again: Callable[[], Awaitable["Posed"]] | None = None
    """Set where only the length was kept. This poses it in full."""


class Prompter:
    def __init__(self, model: Model, template: Template, tokenizer: PlainTokenizer, layout: Layout) -> None:
        self._model = model
        self._template = template
        self._tokenizer = tokenizer
        self._layout = layout
        self._bare_state = self._state_text = ""
        self._state: Tokens = ()
        self._gallery: Gallery | None = None
        self._state_exact = True
        self.state_length = 0

    async def take_state(self, request: Request, wording: words.Wording) -> None:
        self._bare_state = words.as_text(request.state)
        if has_images(request):
            if not self._model.info.vision:
                field = "assets" if request.assets else "images"
                raise InvalidRequest.at((field,), f"{self._model.info.name} reads text only; serve a vision model")
            texts = [self._bare_state]
            for question in request.questions.values():
                texts += [words.question_text(question), *wording.options(question)]
            self._gallery = await open_gallery(request, texts)
        await self._encode_state()

    async def for_pages(self, characters: int) -> "Prompter":
        """The prompter for pages of this length. Whichever is longer goes first, a page or the state, to be cached."""
        if self._layout == "options-first" or self._gallery or len(self._bare_state) > characters:
            return self
        pager = Prompter(self._model, self._template, self._tokenizer, "options-first")
        pager._bare_state = self._bare_state
        await pager._encode_state()
        return pager

    async def _encode_state(self) -> None:
        self._state_text = words.state_part(self._bare_state, self._layout)
        try:
            self._state = await self._tokenizer.encode(self._state_text)
            self.state_length = len(self._state)
        except ContextOverflow as overflow:
            self.state_length, self._state_exact = overflow.count, False

    @property
    def shared_length(self) -> int:
        """How many tokens every prompt of this request starts with."""
        shares_state = self._layout == "state-first" and not self._gallery
        return len(self._template.head) + self.state_length if shares_state else 0

    @property
    def common_length(self) -> int:
        """The tokens that `usage` counts once, however many questions there are."""
        return len(self._template.head) + self.state_length

    async def pose(
        self, question: Question, options: Sequence[str], order: Sequence[int], *, spare: bool = False
    ) -> Posed:
        """A `spare` order may never be read, and keeping all sixteen would take many times the request's memory."""
        posed = await self._pose(question, options, order)
        if not spare and not (posed.chat and len(self._state_text) > _CHAT_KEPT_CHARACTERS):
            return posed
        again = partial(self._pose, question, options, order)
        return replace(posed, texts=("", "") if spare else posed.texts, before=(), after=(), chat=None, again=again)

    async def _pose(self, question: Question, options: Sequence[str], order: Sequence[int]) -> Posed:
        letters = [label.letters for label in self._template.labels[: len(order)]]
        listing = words.lettered(letters, [options[index] for index in order])
        texts = words.around_state(words.question_text(question), listing, self._layout)
        around = self.common_length + len(self._template.tail)
        try:
            if self._gallery and self._state_exact:
                chat = await self._chat(self._gallery, self._state_text.join(texts))
                return Posed(order, texts, (), (), await self._model.count(chat), chat=chat)
            before, after = [await self._tokenizer.encode_recurring(text) for text in texts]
        except ContextOverflow as overflow:
            return Posed(order, texts, (), (), overflow.count, exact=False)
        return Posed(order, texts, before, after, around + len(before) + len(after), self._state_exact)

    def prompt(self, posed: Posed) -> Prompt | Chat:
        return posed.chat or self.framed(posed, self._template.head, self._template.tail)

    def framed(self, posed: Posed, head: Tokens, tail: Tokens) -> Prompt:
        if self._layout == "state-first":
            return Prompt(head + self._state, posed.after + tail)
        return Prompt(head + posed.before, self._state + posed.after + tail, sticky=False)

    def text(self, posed: Posed) -> str:
        return self._template.frame.head + self._state_text.join(posed.texts) + self._template.frame.tail

    async def _chat(self, gallery: Gallery, turn: str) -> Chat:
        system = self._template.system
        parts = gallery.interleave(turn if system else f"{words.SYSTEM}\n\n{turn}")
        defused = [part if isinstance(part, Picture) else await self._tokenizer.defuse(part) for part in parts]
        return Chat(system, tuple(defused))
