"""The Decider that reads the option letters' logprobs from a language model.

A request takes these steps:

1. `scheduler` admits it, or refuses it at once.
2. `prompt_builder` builds the prompts of all its questions.
3. `scoring` reads each question's logprobs from the engine, and makes the answer.
4. `engines.identity` checks that the engine still serves the same model.
"""

import asyncio
from functools import partial

from oneletter.concurrency import SingleFlight, all_of
from oneletter.engines.base import Engine, Model, Tokens
from oneletter.engines.identity import run_on_same_model
from oneletter.errors import ContextOverflow, InvalidRequest, Message, SetupError
from oneletter.prompts.format import WORDINGS
from oneletter.readout.images import MAX_IMAGES
from oneletter.readout.loaded_model import LoadedModel, load_model
from oneletter.readout.local_tokenizer import LocalTokenizerLoader
from oneletter.readout.prompt_builder import PromptBuilder, QuestionPlan, ReadOptions, describe_defaults
from oneletter.readout.scheduler import Scheduler, Ticket
from oneletter.readout.scoring import RequestScorer
from oneletter.readout.trace import Tracer
from oneletter.readout.truncation import Truncator, merge_inspections, merge_replies
from oneletter.schemas.reply import InspectedQuestion, Inspection, Limits, ModelStatus, Reply
from oneletter.schemas.request import MAX_LEVELS, MAX_QUESTIONS, Choice, Question, Request
from oneletter.settings import Settings

_INSPECTIONS_AT_ONCE = 2
_MAX_INSPECTED_CHARACTERS = 8_000_000  # 1,000 copies of a long state would be gigabytes, so later prompts are left out


class Readout:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine = engine
        self._settings = settings
        self._loaded: LoadedModel | None = None
        self._loading: tuple[Model, SingleFlight[LoadedModel]] | None = None
        self._tokenizers = LocalTokenizerLoader()
        # Reasoning and inspecting have queues of their own, so that neither can take every slot from the reads.
        self._reads = Scheduler(settings.max_reads, settings.bulk_reads, settings.max_queue)
        bulk_reasoning = min(settings.bulk_reads or settings.max_reads, max(1, settings.reason_concurrency - 1))
        reasoning_queue = settings.max_reads + settings.max_queue
        self._reasoning = Scheduler(settings.reason_concurrency, bulk_reasoning, reasoning_queue)
        self._inspections = Scheduler(_INSPECTIONS_AT_ONCE, _INSPECTIONS_AT_ONCE, settings.max_queue)

    async def decide(self, request: Request) -> Reply:
        try:
            return await self._decide_untruncated(request)
        except ContextOverflow:
            if not request.x_options.truncate:
                raise
            inspection = await self._inspect_untruncated(request)
            parts = await Truncator(request, self._inspect_untruncated).split(inspection)
            if not parts:
                raise
        replies = await all_of([partial(self._decide_untruncated, part.request, len(parts)) for part in parts])
        return merge_replies(request, parts, replies)

    async def inspect(self, request: Request) -> Inspection:
        inspection = await self._inspect_untruncated(request)
        if inspection.fits or not request.x_options.truncate:
            return inspection
        parts = await Truncator(request, self._inspect_untruncated).split(inspection)
        if not parts:
            return inspection
        inspected_parts = [await self._inspect_untruncated(part.request, len(parts)) for part in parts]
        return merge_inspections(inspection, inspected_parts)

    async def describe(self, model: str | None = None) -> ModelStatus:
        loaded = await self._current_model()
        info = loaded.model.info
        wording = WORDINGS[self._settings.wording]
        limits = Limits(
            context_tokens=info.context,
            questions=MAX_QUESTIONS,
            options=min(self._settings.max_options, loaded.max_options(wording)),
            levels=min(MAX_LEVELS, loaded.max_labels),
            images=MAX_IMAGES if loaded.reads_images else 0,
        )
        if info.exact:
            limits = limits.model_copy(update={"read_tokens": info.max_ids, "max_token_id": loaded.max_token_id})
        return ModelStatus(
            model=info.name,
            fingerprint=loaded.fingerprint(wording),
            limits=limits,
            engine=info.engine,
            read="exact" if info.exact else "top-k",
            settings=describe_defaults(self._settings),
            wordings={name: loaded.fingerprint(other) for name, other in WORDINGS.items()},
            traits=info.traits,
        )

    async def aclose(self) -> None:
        if self._loading:
            _, loading = self._loading
            await loading.aclose()
        await self._engine.aclose()

    async def _decide_untruncated(self, request: Request, parts: int = 1) -> Reply:
        started_at = asyncio.get_running_loop().time()
        options = ReadOptions.resolve(request.x_options, self._settings, parts)
        if options.reasoning and request.has_images:
            raise InvalidRequest.at(("x_options", "reason"), "Reasoning does not take images; set it to false")
        questions = len(request.questions)
        reasoned_questions = questions if options.reasoning else 0
        with (
            self._reads.admit(questions, request.x_options.priority) as ticket,
            self._reasoning.admit(reasoned_questions, request.x_options.priority) as reasoning_ticket,
        ):
            answer = partial(self._answer, request, options, ticket, reasoning_ticket, started_at)
            return await run_on_same_model(self._current_model, answer, self._confirm_model)

    async def _answer(
        self,
        request: Request,
        options: ReadOptions,
        ticket: Ticket,
        reasoning_ticket: Ticket,
        started_at: float,
        loaded: LoadedModel,
    ) -> Reply:
        builder = await self._prompt_builder(loaded, request, options)
        plans = await builder.plan_within_context(request.questions)
        scorer = RequestScorer(builder, ticket, reasoning_ticket, started_at)
        answers = await scorer.answer_all(plans)
        return Reply(
            model=loaded.model.info.name,
            answers=answers,
            usage=scorer.usage(),
            state_tokens=builder.common_length,
            x_fingerprint=loaded.fingerprint(options.wording),
            x_traits=loaded.model.info.traits or None,
        )

    async def _inspect_untruncated(self, request: Request, parts: int = 1) -> Inspection:
        """Inspecting runs no model, but it costs the engine's tokenizer and our own CPU, so it takes turns too."""
        with self._inspections.admit(len(request.questions), request.x_options.priority) as ticket:
            async with ticket.slot():
                loaded = await self._current_model()
                options = ReadOptions.resolve(request.x_options, self._settings, parts)
                builder = await self._prompt_builder(loaded, request, options)
                return _inspection(builder, await builder.plan(request.questions))

    async def _current_model(self) -> LoadedModel:
        model = await self._engine.model()
        if self._loaded is None or self._loaded.model is not model:
            if self._loading is None or self._loading[0] is not model:
                self._loading = (model, SingleFlight(partial(load_model, model, self._settings, self._tokenizers)))
            _, load = self._loading
            self._loaded = await load()
        return self._loaded

    async def _confirm_model(self, loaded: LoadedModel) -> bool:
        return await self._engine.confirm(loaded.model)

    async def _prompt_builder(self, loaded: LoadedModel, request: Request, options: ReadOptions) -> PromptBuilder:
        for name, question in request.questions.items():
            self._check_option_count(loaded, name, question, options)
        _check_wide_tokens(loaded, options.wide)
        if request.has_images and loaded.model.info.vision and not loaded.reads_images:
            raise SetupError(
                f"{loaded.model.info.name}'s chat template stops short of the answer, and images must go through it",
                "send text only, or serve it with a template that ends where the answer starts",
            )
        return await PromptBuilder.for_request(loaded, request, options)

    def _check_option_count(self, loaded: LoadedModel, name: str, question: Question, options: ReadOptions) -> None:
        count = len(question.outcomes)
        limit = loaded.max_options(options.wording) - int(options.none_of_these)
        if isinstance(question, Choice) and count > self._settings.max_options:
            reason = Message("the limit is {most} ({max_options:variable})", most=self._settings.max_options)
        elif count <= limit:
            return
        elif loaded.model.info.exact:
            reason = Message("this model's tokenizer has labels for {most}", most=limit)
        else:
            reason = Message(
                "this vLLM ignores logprob_token_ids, so a read covers {most}; "
                "upgrade it to 0.26 or later, or raise its --max-logprobs and {top_logprobs:variable}",
                most=limit,
            )
        message = Message("{count} options: {why}", count=count, why=reason)
        raise InvalidRequest.at(("questions", name, question.type, "criteria"), message, "too_long")


def _check_wide_tokens(loaded: LoadedModel, tokens: Tokens) -> None:
    if not tokens:
        return
    if not loaded.model.info.exact:
        message = "This vLLM ignores logprob_token_ids, so it reads only the letters; upgrade it to 0.26 or later"
        raise InvalidRequest.at(("x_options", "wide"), message)
    if max(tokens) > loaded.max_token_id:
        message = f"The highest token id that can be read from this model is {loaded.max_token_id}"
        raise InvalidRequest.at(("x_options", "wide"), message)


def _inspection(builder: PromptBuilder, plans: list[QuestionPlan]) -> Inspection:
    loaded = builder.loaded
    limit = loaded.model.info.max_prompt_tokens
    characters_left = _MAX_INSPECTED_CHARACTERS // builder.options.parts
    tracer = Tracer(builder)
    questions = {}
    for plan in plans:
        first_prompts = plan.pages or plan.prompts[:1]
        text = None
        if characters_left > 0:
            text = plan.page_builder.text(first_prompts[0])
            characters_left -= len(text)
        letters = {
            option: loaded.template.labels[place].letters
            for prompt in first_prompts
            for place, option in enumerate(prompt.order)
        }
        questions[plan.name] = InspectedQuestion(
            tokens=plan.length,
            fits=plan.length <= limit,
            prefix_tokens=len(loaded.template.head) + sum(len(prompt.before) for prompt in first_prompts),
            prompt=text,
            pages=len(plan.pages) or None,
            labels={outcome: letters[index] for index, outcome in enumerate(plan.question.outcomes)},
            trace=tracer.first_reads(plan) if builder.options.trace else None,
        )
    input_tokens = builder.common_length
    for plan in plans:
        input_tokens += builder.own_length(plan.prompts[0])
        input_tokens += sum(plan.page_builder.own_length(page) for page in plan.pages)
    return Inspection(
        model=loaded.model.info.name,
        x_fingerprint=loaded.fingerprint(builder.options.wording),
        fits=all(question.fits for question in questions.values()),
        max_prompt_tokens=limit,
        state_tokens=builder.state_length,
        common_tokens=builder.common_length,
        input_tokens=input_tokens,
        questions=questions,
    )
