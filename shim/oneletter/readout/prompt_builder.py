"""From a request to the prompts that a model reads.

A prompt is the chat template's head, the user's turn, and the template's tail. The user's turn is some text before the
state, the state, and some text after it. Each piece is tokenised alone, so a state is tokenised once for all questions.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Self

from oneletter.concurrency import all_of
from oneletter.engines.base import Chat, Prompt, PromptImage, Tokens
from oneletter.errors import ContextOverflow, InvalidRequest
from oneletter.prompts import option_order
from oneletter.prompts.chat_template import Frame
from oneletter.prompts.format import (
    NONE_OF_THESE,
    SYSTEM,
    WORDINGS,
    Wording,
    around_state,
    as_text,
    lettered,
    question_text,
    state_part,
)
from oneletter.readout.images import RequestImages, load_images
from oneletter.readout.loaded_model import LoadedModel
from oneletter.schemas.request import Choice, Layout, Options, Question, Reason, Request
from oneletter.settings import Settings

_PLANNED_AT_ONCE = 8  # a large request must leave the tokenizer free for others
_MAX_KEPT_CHAT_CHARACTERS = 4000  # with images, each question's conversation holds a copy of the state


@dataclass(frozen=True)
class ReasoningBudget:
    max_tokens: int
    deadline_s: float


@dataclass(frozen=True)
class ReadOptions:
    """How a request is read: its `x_options`, with the server's settings filling in the rest."""

    layout: Layout
    orders: int
    """The most option orders that a choice is read in. A plain read has one."""
    reasoning: ReasoningBudget | None
    none_of_these: bool
    wording: Wording
    wide: Tokens = ()
    """The tokens that are read beside the letters."""
    trace: bool = False
    parts: int = 1
    """How many requests `truncate` has made of the caller's. They share the limits on the prompts that are shown."""

    @classmethod
    def resolve(cls, options: Options, settings: Settings, parts: int = 1) -> Self:
        def is_on(requested: object, default: bool) -> bool:
            if requested is None:
                return default and not options.raw
            return bool(requested)

        orders = 1
        if is_on(options.reread, settings.reread):
            orders = settings.reread_orders
            if options.reread is not None and options.reread is not True:
                orders = options.reread

        reasoning = None
        if is_on(options.reason, settings.reason):
            limits = options.reason if isinstance(options.reason, Reason) else Reason()
            reasoning = ReasoningBudget(
                max_tokens=limits.max_tokens or settings.reason_tokens,
                deadline_s=limits.deadline_s or settings.reason_deadline,
            )

        default_layout: Layout = "state-first" if options.raw else settings.layout
        return cls(
            layout=options.layout or default_layout,
            orders=orders,
            reasoning=reasoning,
            none_of_these=is_on(options.none_of_these, settings.none_of_these),
            # `raw` keeps the server's wording, since the fingerprint in /health stands for it.
            wording=WORDINGS[options.wording or settings.wording],
            wide=options.wide or (),
            trace=bool(options.trace),
            parts=parts,
        )


def describe_defaults(settings: Settings) -> dict[str, str | int | float | bool]:
    """Return the settings that change the answer to a request with no `x_options`, apart from the wording."""
    options = ReadOptions.resolve(Options(), settings)
    defaults: dict[str, str | int | float | bool] = {"layout": options.layout}
    if options.orders > 1:
        defaults["reread_orders"] = options.orders
    if options.reasoning:
        defaults["reason_tokens"] = options.reasoning.max_tokens
        defaults["reason_deadline"] = options.reasoning.deadline_s
    if options.none_of_these:
        defaults["none_of_these"] = True
    return defaults


@dataclass(frozen=True)
class QuestionPrompt:
    """A question with its options in one order. It leaves out the state, so that a request holds that only once."""

    order: Sequence[int]
    """The index of the option under each letter."""
    texts: tuple[str, str]
    """The text before the state, and the text after it."""
    length: int
    """The tokens of the whole prompt, with the state."""
    before: Tokens = ()
    after: Tokens = ()
    length_is_exact: bool = True
    """False where the text was too long to count, and `length` is a lower bound."""
    chat: Chat | None = None
    """The whole prompt, for a request with images."""
    rebuild: Callable[[], Awaitable["QuestionPrompt"]] | None = None
    """Set where the tokens were dropped to save memory. It builds the prompt again, in full."""


@dataclass(frozen=True)
class QuestionPlan:
    """Every prompt that one question may need."""

    name: str
    question: Question
    prompts: list[QuestionPrompt]
    """One for each option order. With pages, these have the longest options, and stand in for the final's prompts."""
    pages: list[QuestionPrompt]
    """Empty unless the question is a long list that is read in pages."""
    page_builder: "PromptBuilder"
    """The builder of the pages, whose layout may not be the request's."""
    reasoning_tokens: int
    """How much longer a prompt becomes when the question is reasoned on."""

    @property
    def length(self) -> int:
        """The tokens of the longest prompt."""
        lengths = [prompt.length + self.reasoning_tokens for prompt in self.prompts]
        return max(lengths + [page.length for page in self.pages])


class PromptBuilder:
    """Builds the prompts of one request, around its state. Make one with `for_request`."""

    def __init__(self, loaded: LoadedModel, options: ReadOptions, state: str, images: RequestImages | None) -> None:
        self.loaded = loaded
        self.options = options
        self.state_length = 0
        self._template = loaded.template
        self._images = images
        self._state = state
        self._state_text = state_part(state, options.layout)
        self._state_tokens: Tokens = ()
        self._state_length_is_exact = True

    @classmethod
    async def for_request(cls, loaded: LoadedModel, request: Request, options: ReadOptions) -> Self:
        """Check the request's images, and tokenise its state."""
        state = as_text(request.state)
        images = None
        if request.has_images:
            if not loaded.model.info.vision:
                field = "assets" if request.assets else "images"
                raise InvalidRequest.at((field,), f"{loaded.model.info.name} reads text only; serve a vision model")
            texts = [state]
            for question in request.questions.values():
                texts += [question_text(question), *options.wording.options(question)]
            images = await load_images(request, texts)
        builder = cls(loaded, options, state, images)
        await builder._tokenize_state()
        return builder

    @property
    def common_length(self) -> int:
        """The tokens that `usage` counts once, however many questions there are."""
        return len(self._template.head) + self.state_length

    @property
    def prefix_length(self) -> int:
        """The tokens that every prompt of this request starts with."""
        if self.options.layout == "state-first" and not self._images:
            return self.common_length
        return 0

    def own_length(self, prompt: QuestionPrompt) -> int:
        """The tokens that `usage` counts for each read of a prompt."""
        return max(0, prompt.length - self.common_length)

    async def plan(self, questions: Mapping[str, Question]) -> list[QuestionPlan]:
        work = [partial(self._plan_question, name, question) for name, question in questions.items()]
        return await all_of(work, _PLANNED_AT_ONCE)

    async def plan_within_context(self, questions: Mapping[str, Question]) -> list[QuestionPlan]:
        """Plan every question before any is read, so that a request that is too long costs the model nothing."""
        limit = self.loaded.model.info.max_prompt_tokens
        state_is_too_long = self.state_length > limit
        if state_is_too_long:  # one question is enough to give the error a count
            questions = dict(islice(questions.items(), 1))
        plans = await self.plan(questions)
        for plan in plans:
            if plan.length > limit:
                location = ("state",) if state_is_too_long else ("questions", plan.name)
                raise ContextOverflow(location, plan.length, limit, exact=plan.prompts[0].length_is_exact)
        return plans

    async def build_orders(self, question: Question, included: Sequence[int]) -> list[QuestionPrompt]:
        """Build the question with the options at these indexes, in each order that it may be read in."""
        option_texts = self.options.wording.options(question)
        orders = [list(included)]
        if self.options.orders > 1 and isinstance(question, Choice):  # reordering yes/no or a scale makes answers worse
            names = question.outcomes
            shuffles = option_order.plan_orders([names[index] for index in included], self.options.orders)
            orders = [[included[place] for place in shuffle] for shuffle in shuffles]
        if self.options.none_of_these:
            orders = [[*order, len(option_texts)] for order in orders]
            option_texts.append(NONE_OF_THESE)
        prompts = [await self._build(question, option_texts, orders[0])]
        for order in orders[1:]:
            # A later order may never be read, and keeping all sixteen would take many times the request's memory.
            prompts.append(await self._build(question, option_texts, order, length_only=True))
        return prompts

    def engine_prompt(self, prompt: QuestionPrompt) -> Prompt | Chat:
        """Return the whole prompt, as an engine takes it."""
        return prompt.chat or self.between(self._template.head, prompt, self._template.tail)

    def between(self, head: Tokens, prompt: QuestionPrompt, tail: Tokens) -> Prompt:
        """Return the user's turn between the head and the tail of a chat template."""
        if self.options.layout == "state-first":
            return Prompt(head + self._state_tokens, prompt.after + tail)
        return Prompt(head + prompt.before, self._state_tokens + prompt.after + tail, prefix_is_state=False)

    def text(self, prompt: QuestionPrompt, frame: Frame | None = None) -> str:
        """Return the whole prompt as text, for /inspect and traces. `frame` replaces that of a plain read."""
        frame = frame or self._template.frame
        return frame.head + self._state_text.join(prompt.texts) + frame.tail

    async def _tokenize_state(self) -> None:
        try:
            self._state_tokens = await self.loaded.tokenizer.encode(self._state_text)
            self.state_length = len(self._state_tokens)
        except ContextOverflow as overflow:
            self.state_length = overflow.count
            self._state_length_is_exact = False

    async def _plan_question(self, name: str, question: Question) -> QuestionPlan:
        wording = self.options.wording
        reasoning_tokens = self.loaded.reasoning_overhead(wording) if self.options.reasoning else 0
        if not wording.uses_pages(question):
            prompts = await self.build_orders(question, range(len(question.outcomes)))
            return QuestionPlan(name, question, prompts, [], self, reasoning_tokens)

        option_texts = wording.options(question)
        page_orders = option_order.split_into_pages(question.outcomes)
        page_builder = await self._page_builder(sum(map(len, option_texts)) // len(page_orders))
        # The finalists are not known yet. The longest options give the longest final, which has to fit.
        lengths = [{index: len(option_texts[index]) for index in order} for order in page_orders]
        prompts = await self.build_orders(question, option_order.finalists(question.outcomes, lengths))
        pages = [await page_builder._build(question, option_texts, order) for order in page_orders]
        return QuestionPlan(name, question, prompts, pages, page_builder, reasoning_tokens)

    async def _page_builder(self, page_characters: int) -> "PromptBuilder":
        """Return the builder for pages of this length. The longer of a page and the state goes first, to be cached."""
        if self.options.layout == "options-first" or self._images or len(self._state) > page_characters:
            return self
        builder = PromptBuilder(self.loaded, replace(self.options, layout="options-first"), self._state, None)
        await builder._tokenize_state()
        return builder

    async def _build(
        self, question: Question, option_texts: Sequence[str], order: Sequence[int], *, length_only: bool = False
    ) -> QuestionPrompt:
        """Build a prompt, and drop the parts of it that would take too much memory until it is read."""
        build_in_full = partial(self._build_in_full, question, option_texts, order)
        prompt = await build_in_full()
        if length_only:
            return replace(prompt, texts=("", ""), before=(), after=(), chat=None, rebuild=build_in_full)
        if prompt.chat and len(self._state_text) > _MAX_KEPT_CHAT_CHARACTERS:
            return replace(prompt, chat=None, rebuild=build_in_full)
        return prompt

    async def _build_in_full(
        self, question: Question, option_texts: Sequence[str], order: Sequence[int]
    ) -> QuestionPrompt:
        letters = [label.letters for label in self._template.labels[: len(order)]]
        listing = lettered(letters, [option_texts[index] for index in order])
        texts = around_state(question_text(question), listing, self.options.layout)
        try:
            if self._images and self._state_length_is_exact:
                chat = await self._build_chat(self._images, self._state_text.join(texts))
                return QuestionPrompt(order, texts, await self.loaded.model.count(chat), chat=chat)
            before, after = [await self.loaded.tokenizer.encode_cached(text) for text in texts]
        except ContextOverflow as overflow:
            return QuestionPrompt(order, texts, overflow.count, length_is_exact=False)
        length = self.common_length + len(before) + len(after) + len(self._template.tail)
        return QuestionPrompt(order, texts, length, before, after, self._state_length_is_exact)

    async def _build_chat(self, images: RequestImages, user_turn: str) -> Chat:
        system = self._template.system
        if not system:
            user_turn = f"{SYSTEM}\n\n{user_turn}"
        parts: list[str | PromptImage] = []
        for part in images.interleave(user_turn):
            if isinstance(part, str):
                parts.append(await self.loaded.tokenizer.escape(part))
            else:
                parts.append(part)
        return Chat(system, tuple(parts))
