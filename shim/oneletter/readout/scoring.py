"""From a request's prompts to its answers: reading the letters' logprobs, checking them, and counting the cost."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

from oneletter.concurrency import all_of
from oneletter.engines.base import Chat, Generation, Logprobs, Prompt, Tokens, TokenUsage
from oneletter.errors import ContextOverflow, EngineError
from oneletter.prompts import option_order
from oneletter.prompts.answers import build_answer, logsumexp, softmax
from oneletter.prompts.format import Label
from oneletter.prompts.option_order import Scores
from oneletter.readout.prefix_cache import WarmPrefix
from oneletter.readout.prompt_builder import PromptBuilder, QuestionPlan, QuestionPrompt, ReasoningBudget
from oneletter.readout.scheduler import Ticket
from oneletter.readout.trace import Tracer
from oneletter.schemas.reply import Answer, Extras, Step, Usage

_MAX_LOG_MASS = 0.05  # how far past certainty bfloat16 can push a sum of probabilities, in log space
_WIDE_DECIMALS = 3  # finer than any engine repeats itself
_MIN_LABEL_MASS = 1e-9  # far under what a model that knew nothing would give a letter


@dataclass(frozen=True)
class LabelRead:
    """The result of reading one prompt."""

    logprobs: Scores
    """By option, in the order of the question's outcomes."""
    mass: float | None
    """The probability that fell on the letters. None where the engine renormalises it."""
    wide: list[float]
    """The logprob of each further token that the request named."""


@dataclass
class UsageCounter:
    """Adds up what one request costs."""

    input_tokens: int
    """As the caller is charged: the state once, and the rest of each prompt that was read."""
    reads: int = 0
    reasoning_tokens: int | None = None
    engine_calls: list[TokenUsage] = field(default_factory=list)
    """Reads, warm-ups and reasoning."""

    def total(self) -> Usage:
        cached_tokens = computed_tokens = None
        reported = [call.cached for call in self.engine_calls if call.cached is not None]
        if reported:
            cached_tokens = sum(reported)
            computed_tokens = sum(call.prompt for call in self.engine_calls) - cached_tokens
        return Usage.of(
            self.input_tokens,
            sum(call.generated for call in self.engine_calls),
            x_reads=self.reads,
            x_computed_tokens=computed_tokens,
            x_cached_tokens=cached_tokens,
            x_reasoning_tokens=self.reasoning_tokens,
        )


class RequestScorer:
    """Answers the questions of one request. Every read of theirs goes through here, and is counted."""

    def __init__(self, builder: PromptBuilder, ticket: Ticket, reasoning_ticket: Ticket, started_at: float) -> None:
        """`started_at` is on the event loop's clock. Reasoning's deadline runs from then, so it covers any queueing."""
        self._builder = builder
        self._loaded = builder.loaded
        self._model = builder.loaded.model
        self._options = builder.options
        self._ticket = ticket
        self._reasoning_ticket = reasoning_ticket
        self._started_at = started_at
        self._usage = UsageCounter(builder.common_length)
        self._warm_prefix: WarmPrefix | None = None
        self._tracer = Tracer(builder) if builder.options.trace else None

    async def answer_all(self, plans: list[QuestionPlan]) -> dict[str, Answer]:
        try:
            await self._warm_state(plans)
            answers = await all_of([partial(self._answer, plan) for plan in plans])
        finally:
            self._ticket.unpin_prefix()  # the next state need not wait for our identity check
        return {plan.name: answer for plan, answer in zip(plans, answers, strict=True)}

    def usage(self) -> Usage:
        return self._usage.total()

    async def _warm_state(self, plans: list[QuestionPlan]) -> None:
        """Send the state ahead of its questions, where several reads share it and the engine needs the help."""
        prefix_length = self._builder.prefix_length
        reads = len(plans) + sum(len(plan.pages) for plan in plans if plan.page_builder is self._builder)
        is_shared = reads > 1 or len(plans[0].prompts) > 1
        if not prefix_length or not is_shared or not await self._loaded.prefix_cache.should_warm(prefix_length):
            return
        prompt = self._builder.engine_prompt(plans[0].prompts[0])
        assert isinstance(prompt, Prompt)  # a prompt with images has no prefix
        await self._ticket.pin_prefix(len(prompt.prefix), reads)
        self._warm_prefix = WarmPrefix(self._loaded.prefix_cache, prompt, self._usage.engine_calls.append)
        async with self._ticket.slot():
            await self._warm_prefix.ensure_cached()

    async def _answer(self, plan: QuestionPlan) -> Answer:
        steps: list[Step] = ["options-first" if self._options.layout == "options-first" else "read"]
        extras: dict[str, object] = {}

        wide = self._options.wide
        prompts = plan.prompts
        page_reads: list[LabelRead] = []
        pages: list[Scores] = []
        if plan.pages:
            page_reads = await all_of([partial(self._read, plan.page_builder, page, wide) for page in plan.pages])
            pages = [read.logprobs for read in page_reads]
            prompts = await self._build_final(plan, pages)
            extras["x_pages"] = len(pages)

        reads = await self._read_orders(prompts, () if pages else wide)
        if wide:  # a page's letters mean the same for every state, and the final's do not
            extras["x_wide"] = _mean_wide(page_reads or reads[:1])
        if len(reads) > 1:
            steps.append("reread")
            extras["x_orders"] = len(reads)
            extras["x_disagreement"] = option_order.disagreement(_rows(reads))
        trace = None
        if self._tracer:
            trace = await self._tracer.reads(plan, prompts[: len(reads)])

        budget = self._options.reasoning
        if budget:
            steps.append("reason")
            try:
                async with asyncio.timeout_at(self._started_at + budget.deadline_s):
                    read, generation = await self._reason(prompts[0], budget)
                reads = [read]
                extras["x_reason"] = "finished" if generation.finished else "budget"
                if self._tracer and trace:
                    trace.append(self._tracer.reasoning(plan, prompts[0], generation.text.rstrip()))
            except TimeoutError:
                extras["x_reason"] = "deadline"

        extras["x_steps"] = steps
        extras["x_trace"] = trace
        return self._build_answer(plan, pages, reads, extras)

    async def _build_final(self, plan: QuestionPlan, pages: list[Scores]) -> list[QuestionPrompt]:
        """Build the prompts that compare the best options of each page."""
        finalists = option_order.finalists(plan.question.outcomes, pages)
        final = replace(plan, prompts=await self._builder.build_orders(plan.question, finalists))
        limit = self._model.info.max_prompt_tokens
        if final.length > limit:  # the options with the most characters need not be those with the most tokens
            raise ContextOverflow(("questions", plan.name), final.length, limit)
        return final.prompts

    async def _read_orders(self, prompts: list[QuestionPrompt], wide: Tokens) -> list[LabelRead]:
        """Read one order after another, until they clearly agree. Only the first is read wide."""
        reads = [await self._read(self._builder, prompts[0], wide)]
        for prompt in prompts[1:]:
            reads.append(await self._read(self._builder, prompt))
            if option_order.is_clear(_rows(reads)):
                break
        return reads

    async def _read(self, builder: PromptBuilder, prompt: QuestionPrompt, wide: Tokens = ()) -> LabelRead:
        async with self._ticket.slot():
            if prompt.rebuild:
                prompt = await prompt.rebuild()
            labels = self._loaded.template.labels[: len(prompt.order)]
            read = await self._read_labels(builder.engine_prompt(prompt), labels, prompt.order, wide)
        self._usage.input_tokens += builder.own_length(prompt)
        return read

    async def _reason(self, question: QuestionPrompt, budget: ReasoningBudget) -> tuple[LabelRead, Generation]:
        """Let the model reason, and read the letters after that. Also return its reasoning."""
        template = self._loaded.reasoning_templates[self._options.wording.reasoning_effort]
        prompt = self._builder.between(template.head, question, template.tail)
        room = self._model.info.max_prompt_tokens - len(prompt) - len(template.close)
        async with self._reasoning_ticket.slot():
            self._ticket.unpin_prefix()  # reasoning is slow, and its prompt starts differently
            generation = await self._model.generate(prompt, min(budget.max_tokens, room), template.stop)
            self._usage.engine_calls.append(generation.cost)
            self._usage.reasoning_tokens = (self._usage.reasoning_tokens or 0) + generation.cost.generated
        # The reasoning may quote the state, so it too is tokenised as plain text.
        reasoning = await self._loaded.tokenizer.encode(generation.text.rstrip())
        self._usage.input_tokens += len(prompt) + len(template.close)
        prompt = replace(prompt, suffix=prompt.suffix + reasoning[:room] + template.close)
        labels = [label.after_a_word() for label in self._loaded.template.labels[: len(question.order)]]
        async with self._ticket.slot():
            read = await self._read_labels(prompt, labels, question.order)
        return read, generation

    async def _read_labels(
        self, prompt: Prompt | Chat, labels: Sequence[Label], order: Sequence[int], wide: Tokens = ()
    ) -> LabelRead:
        """Read each label's logprob. A label's two spellings are summed, provided that all fit in one read."""
        info = self._model.info
        tokens = [label.token for label in labels]
        variants = {index: label.variant for index, label in enumerate(labels) if label.variant is not None}
        if not info.exact or len(tokens) + len(variants) > info.max_ids:
            variants = {}
        by_token = await self._read_tokens(prompt, [*tokens, *variants.values(), *wide])
        logprobs = [by_token[token] for token in tokens]
        for index, variant in variants.items():
            logprobs[index] = logsumexp((logprobs[index], by_token[variant]))
        mass = min(1.0, math.exp(logsumexp(logprobs)))
        if mass < _MIN_LABEL_MASS:
            cause = f"the model gave the option letters a probability of {mass:.0e} between them"
            raise EngineError(cause, "check that it is a chat model, served with its own tokenizer")
        by_option = dict(sorted(zip(order, logprobs, strict=True)))
        return LabelRead(by_option, mass if info.exact else None, [by_token[token] for token in wide])

    async def _read_tokens(self, prompt: Prompt | Chat, tokens: list[int]) -> dict[int, float]:
        """Read the tokens' logprobs. If that takes several calls they go in turn, to find the prompt cached."""
        tokens = list(dict.fromkeys(tokens))  # a wide token may also be a letter
        logprobs: list[float] = []
        max_ids = self._model.info.max_ids
        for start in range(0, len(tokens), max_ids):
            result = await self._call_engine(prompt, tokens[start : start + max_ids])
            self._usage.reads += 1
            self._usage.engine_calls.append(result.cost)
            logprobs += result.logprobs
        if not all(map(math.isfinite, logprobs)) or logsumexp(logprobs) > _MAX_LOG_MASS:
            raise EngineError("the engine's numbers are not logprobs", "check its --logprobs-mode and its dtype")
        return dict(zip(tokens, logprobs, strict=True))

    async def _call_engine(self, prompt: Prompt | Chat, tokens: list[int]) -> Logprobs:
        if self._warm_prefix and isinstance(prompt, Prompt) and prompt.prefix == self._warm_prefix.tokens:
            return await self._warm_prefix.read(prompt, tokens)
        return await self._model.read(prompt, tokens)

    def _build_answer(
        self, plan: QuestionPlan, pages: list[Scores], reads: list[LabelRead], extras: dict[str, object]
    ) -> Answer:
        rows = _rows(reads)
        logits = rows[0] if len(rows) == 1 else option_order.pool(rows)
        if self._options.none_of_these:  # it is the last option
            extras["x_none"] = softmax(logits)[-1]
            logits = logits[:-1]
        if pages:
            final = dict(zip(reads[0].logprobs, logits, strict=False))  # this leaves out "none of these"
            logits = option_order.combine(pages, final)
        masses = [read.mass for read in reads if read.mass is not None]
        if masses:
            extras["x_label_mass"] = sum(masses) / len(masses)
        else:
            extras["x_read"] = "top-k"
        return build_answer(plan.question, softmax(logits), Extras.model_validate(extras))


def _mean_wide(reads: Sequence[LabelRead]) -> list[float]:
    columns = zip(*(read.wide for read in reads), strict=True)
    return [round(fmean(column), _WIDE_DECIMALS) for column in columns]


def _rows(reads: Sequence[LabelRead]) -> list[list[float]]:
    """Return a row of logprobs for each read, with a column for each option."""
    return [list(read.logprobs.values()) for read in reads]
