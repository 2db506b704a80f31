"""The Decider that reads option letters from a language model."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from oneletter.concurrency import Shared, all_of
from oneletter.decide.admission import Admission, Ticket
from oneletter.decide.readout.asking import Asking, Planned
from oneletter.decide.readout.effort import Effort, describe_defaults, resolve_effort
from oneletter.decide.readout.images import MAX_IMAGES, has_images
from oneletter.decide.readout.prompter import Prompter
from oneletter.decide.readout.reader import Reader
from oneletter.decide.readout.template import Prepared, prepare
from oneletter.engines.confirming import confirmed
from oneletter.engines.engine import Engine, Model, Prompt
from oneletter.errors import ContextOverflow, InvalidRequest
from oneletter.letters.orders import plan_orders
from oneletter.letters.wording import NONE_OF_THESE, option_texts
from oneletter.settings import Settings
from oneletter.wire.reply import Card, InspectedQuestion, Inspection, Limits, Reply
from oneletter.wire.request import MAX_LEVELS, MAX_QUESTIONS, Choice, Question, Request

_POSED_AT_ONCE = 8  # a large request must leave the tokenizer free for others
_INSPECTED_AT_ONCE = 2
_INSPECTED_CHARACTERS = 8_000_000  # 1,000 copies of a long state would be gigabytes; later prompts are left out


class Readout:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine = engine
        self._settings = settings
        self._admission = Admission(settings.max_reads, settings.bulk_reads, settings.max_queue)
        bulk_thoughts = min(settings.bulk_reads or settings.max_reads, max(1, settings.reason_concurrency - 1))
        self._thinkers = Admission(settings.reason_concurrency, bulk_thoughts, settings.max_reads + settings.max_queue)
        self._inspectors = Admission(_INSPECTED_AT_ONCE, _INSPECTED_AT_ONCE, settings.max_queue)
        self._preparing: tuple[Model, Shared[Prepared]] | None = None
        self._prepared: Prepared | None = None

    async def decide(self, request: Request) -> Reply:
        started = asyncio.get_running_loop().time()
        effort = resolve_effort(request.x_options, self._settings)
        if effort.thinking and has_images(request):
            raise InvalidRequest.at(("x_options", "reason"), "Reasoning does not take images; set it to false")
        count, priority = len(request.questions), request.x_options.priority
        with (
            self._admission.admit(count, priority) as ticket,
            self._thinkers.admit(count if effort.thinking else 0, priority) as thinker,
        ):
            return await self._confirmed(partial(self._decide, request, effort, ticket, thinker, started))

    async def _decide(
        self, request: Request, effort: Effort, ticket: Ticket, thinker: Ticket, started: float, prepared: Prepared
    ) -> Reply:
        prompter, limit = await self._begin(prepared, request, effort), prepared.model.info.context - 1
        # Where the state alone is too long, one question is enough to give a count.
        posed = list(request.questions.items())[: 1 if prompter.state_length > limit else None]
        plans = await _plan(prepared, prompter, effort, posed)
        for planned in plans:
            if planned.length > limit:
                loc = ("state",) if prompter.state_length > limit else ("questions", planned.name)
                raise ContextOverflow(loc, planned.length, limit, exact=planned.poses[0].exact)
        reader = Reader(prepared.model, ticket)
        reader.input_tokens = prompter.common_length
        try:
            await _warm(prepared, prompter, plans, reader)
            asking = Asking(prepared, effort, prompter, reader, ticket, thinker, started)
            answers = await all_of([partial(asking.answer, planned) for planned in plans])
        finally:
            ticket.let_go()  # the next state need not wait for our confirmation
        return Reply(
            model=prepared.model.info.name,
            answers=dict(zip(request.questions, answers, strict=True)),
            usage=reader.usage(),
            x_fingerprint=prepared.template.fingerprint,
            x_traits=prepared.model.info.traits or None,
        )

    async def inspect(self, request: Request) -> Inspection:
        """It costs the engine's tokenizer and our own CPU, so it takes turns too, apart from reads."""
        with self._inspectors.admit(len(request.questions), request.x_options.priority) as ticket:
            async with ticket.slot():
                return await self._inspect(request, await self._current())

    async def _inspect(self, request: Request, prepared: Prepared) -> Inspection:
        effort = resolve_effort(request.x_options, self._settings)
        prompter = await self._begin(prepared, request, effort)
        plans = await _plan(prepared, prompter, effort, request.questions.items())
        limit = prepared.model.info.context - 1
        questions, room = {}, _INSPECTED_CHARACTERS
        for planned in plans:
            posed, outcomes = planned.poses[0], planned.question.outcomes
            letters = dict(zip(posed.order, (label.letters for label in prepared.template.labels), strict=False))
            text = prompter.text(posed) if room > 0 else None
            room -= len(text or "")
            questions[planned.name] = InspectedQuestion(
                tokens=planned.length,
                fits=planned.length <= limit,
                prefix_tokens=prompter.common_length - prompter.state_length + len(posed.before),
                prompt=text,
                labels={outcome: letters[index] for index, outcome in enumerate(outcomes)},
            )
        common = prompter.common_length
        return Inspection(
            model=prepared.model.info.name,
            x_fingerprint=prepared.template.fingerprint,
            fits=all(question.fits for question in questions.values()),
            max_prompt_tokens=limit,
            state_tokens=prompter.state_length,
            input_tokens=common + sum(max(0, planned.poses[0].length - common) for planned in plans),
            questions=questions,
        )

    async def describe(self, model: str | None = None) -> Card:
        prepared = await self._current()
        info = prepared.model.info
        limits = Limits(
            context_tokens=info.context,
            questions=MAX_QUESTIONS,
            options=min(self._settings.max_options, prepared.max_labels),
            levels=min(MAX_LEVELS, prepared.max_labels),
            images=MAX_IMAGES if info.vision else 0,
        )
        return Card(
            model=info.name,
            fingerprint=prepared.template.fingerprint,
            limits=limits,
            engine=info.engine,
            read="exact" if info.exact else "top-k",
            settings=describe_defaults(self._settings),
            traits=info.traits,
        )

    async def aclose(self) -> None:
        if self._preparing:
            await self._preparing[1].aclose()
        await self._engine.aclose()

    async def _confirmed(self, work: Callable[[Prepared], Awaitable[Reply]]) -> Reply:
        return await confirmed(self._current, work, lambda prepared: self._engine.confirm(prepared.model))

    async def _current(self) -> Prepared:
        model = await self._engine.model()
        if self._prepared is None or self._prepared.model is not model:
            if self._preparing is None or self._preparing[0] is not model:
                self._preparing = model, Shared(partial(prepare, model, self._settings))
            self._prepared = await self._preparing[1]()
        return self._prepared

    async def _begin(self, prepared: Prepared, request: Request, effort: Effort) -> Prompter:
        for name, question in request.questions.items():
            self._check_size(prepared, name, question, effort)
        prompter = Prompter(prepared.model, prepared.template, prepared.tokenizer, effort.layout)
        await prompter.take_state(request)
        return prompter

    def _check_size(self, prepared: Prepared, name: str, question: Question, effort: Effort) -> None:
        count, covered = len(question.outcomes), prepared.max_labels - effort.none_of_these
        if isinstance(question, Choice) and count > self._settings.max_options:
            reason = f"the limit is {self._settings.max_options} (SHIM_MAX_OPTIONS)"
        elif count > covered and prepared.model.info.exact:
            reason = f"this model's tokenizer has labels for {covered}"
        elif count > covered:
            reason = (
                f"this vLLM ignores logprob_token_ids, so a read covers {covered}; "
                "upgrade it to 0.26 or later, or raise its --max-logprobs and SHIM_TOP_LOGPROBS"
            )
        else:
            return
        raise InvalidRequest.at(
            ("questions", name, question.type, "criteria"), f"{count} options: {reason}", "too_long"
        )


async def _plan(
    prepared: Prepared, prompter: Prompter, effort: Effort, questions: Iterable[tuple[str, Question]]
) -> list[Planned]:
    """Pose every question before any is read, so that a request that must be refused costs the engine nothing."""
    reserve = prepared.thinking_reserve if effort.thinking else 0
    return await all_of([partial(_pose, prompter, effort, reserve, *each) for each in questions], _POSED_AT_ONCE)


async def _pose(prompter: Prompter, effort: Effort, reserve: int, name: str, question: Question) -> Planned:
    options = option_texts(question)
    orders = [list(range(len(options)))]
    if effort.orders > 1 and isinstance(question, Choice):  # reordering yes/no or a scale makes answers worse
        orders = plan_orders(question.outcomes, effort.orders)
    if effort.none_of_these:
        orders = [[*order, len(options)] for order in orders]
        options.append(NONE_OF_THESE)
    return Planned(name, question, [await prompter.pose(question, options, order) for order in orders], reserve)


async def _warm(prepared: Prepared, prompter: Prompter, plans: list[Planned], reader: Reader) -> None:
    shared = prompter.shared_length
    if not shared or len(plans) + len(plans[0].poses) < 3 or not await prepared.warming.pays(shared):
        return
    prompt = prompter.prompt(plans[0].poses[0])
    assert isinstance(prompt, Prompt)  # a prompt with images shares nothing
    await reader.warm(prepared.warming, prompt, prepared.template.labels[0].token, len(plans))
