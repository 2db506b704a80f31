"""The Decider that reads option letters from a language model."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from oneletter.concurrency import Shared, all_of
from oneletter.decide.admission import Admission, Ticket
from oneletter.decide.readout.asking import Asking
from oneletter.decide.readout.effort import Effort, describe_defaults, resolve_effort
from oneletter.decide.readout.images import MAX_IMAGES, has_images
from oneletter.decide.readout.planning import Planned, plan
from oneletter.decide.readout.prompter import Prompter
from oneletter.decide.readout.reader import Reader
from oneletter.decide.readout.template import Prepared, prepare
from oneletter.engines.confirming import confirmed
from oneletter.engines.engine import Engine, Model, Prompt
from oneletter.errors import ContextOverflow, InvalidRequest, SetupError
from oneletter.letters.pages import MOST_UNPAGED
from oneletter.letters.wording import WORDINGS, Wording
from oneletter.settings import Settings
from oneletter.wire.reply import Card, InspectedQuestion, Inspection, Limits, Reply
from oneletter.wire.request import MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS, Choice, Question, Request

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
            state_tokens=prompter.common_length,
            x_fingerprint=effort.wording.fingerprint(prepared.template.fingerprint),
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
            firsts, outcomes = planned.pages or planned.poses[:1], planned.question.outcomes
            labels = prepared.template.labels
            letters = {option: labels[place].letters for posed in firsts for place, option in enumerate(posed.order)}
            text = planned.pager.text(firsts[0]) if room > 0 else None
            room -= len(text or "")
            questions[planned.name] = InspectedQuestion(
                tokens=planned.length,
                fits=planned.length <= limit,
                prefix_tokens=len(prepared.template.head) + sum(len(posed.before) for posed in firsts),
                prompt=text,
                pages=len(planned.pages) or None,
                labels={outcome: letters[index] for index, outcome in enumerate(outcomes)},
            )
        common = prompter.common_length
        paged = sum(max(0, page.length - each.pager.common_length) for each in plans for page in each.pages)
        return Inspection(
            model=prepared.model.info.name,
            x_fingerprint=effort.wording.fingerprint(prepared.template.fingerprint),
            fits=all(question.fits for question in questions.values()),
            max_prompt_tokens=limit,
            state_tokens=prompter.state_length,
            input_tokens=common + paged + sum(max(0, planned.poses[0].length - common) for planned in plans),
            questions=questions,
        )

    async def describe(self, model: str | None = None) -> Card:
        prepared = await self._current()
        info = prepared.model.info
        wordings = {name: each.fingerprint(prepared.template.fingerprint) for name, each in WORDINGS.items()}
        limits = Limits(
            context_tokens=info.context,
            questions=MAX_QUESTIONS,
            options=min(self._settings.max_options, _covered(prepared, WORDINGS[self._settings.wording])),
            levels=min(MAX_LEVELS, prepared.max_labels),
            images=MAX_IMAGES if prepared.sees else 0,
        )
        return Card(
            model=info.name,
            fingerprint=wordings[self._settings.wording],
            limits=limits,
            engine=info.engine,
            read="exact" if info.exact else "top-k",
            settings=describe_defaults(self._settings),
            wordings=wordings,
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
        if has_images(request) and prepared.model.info.vision and not prepared.sees:
            raise SetupError(
                f"{prepared.model.info.name}'s chat template stops short of the answer, and images must go through it",
                "send text only, or serve it with a template that ends where the answer starts",
            )
        prompter = Prompter(prepared.model, prepared.template, prepared.tokenizer, effort.layout)
        await prompter.take_state(request, effort.wording)
        return prompter

    def _check_size(self, prepared: Prepared, name: str, question: Question, effort: Effort) -> None:
        count, covered = len(question.outcomes), _covered(prepared, effort.wording) - effort.none_of_these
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


def _covered(prepared: Prepared, wording: Wording) -> int:
    """The most options, "none of these" among them. Pages need no label past Z."""
    return MAX_OPTIONS + 1 if wording.paged and prepared.max_labels > MOST_UNPAGED else prepared.max_labels


async def _plan(
    prepared: Prepared, prompter: Prompter, effort: Effort, questions: Iterable[tuple[str, Question]]
) -> list[Planned]:
    """Pose every question before any is read, so that a request that must be refused costs the engine nothing."""
    reserve = prepared.thinking_reserve(effort.wording) if effort.thinking else 0
    return await all_of([partial(plan, prompter, effort, reserve, *each) for each in questions], _POSED_AT_ONCE)


async def _warm(prepared: Prepared, prompter: Prompter, plans: list[Planned], reader: Reader) -> None:
    shared = prompter.shared_length
    firsts = sum(1 + len(planned.pages) * (planned.pager is prompter) for planned in plans)
    if not shared or firsts + len(plans[0].poses) < 3 or not await prepared.warming.pays(shared):
        return
    prompt = prompter.prompt(plans[0].poses[0])
    assert isinstance(prompt, Prompt)  # a prompt with images shares nothing
    await reader.warm(prepared.warming, prompt, prepared.template.labels[0].token, firsts)
