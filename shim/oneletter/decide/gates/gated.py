"""A decider that applies a profile's corrections and policies, and gates answers: act, confirm or escalate."""

from oneletter.decide.decider import Decider, Wrapping
from oneletter.decide.gates.ascent import Ascent
from oneletter.decide.gates.correction import Correction
from oneletter.decide.gates.embedder import Embedder
from oneletter.decide.gates.encoder import Encoder
from oneletter.decide.gates.ladder import LADDER, EncoderStage, ReadStage
from oneletter.decide.gates.preflight import check_all
from oneletter.decide.gates.profile import Calibrated, Profile, question_digest
from oneletter.decide.gates.terms import rewording, uncertified
from oneletter.engines.embedded.formats import way_back
from oneletter.errors import ContextOverflow, ProfileMismatch
from oneletter.letters.answers import build_answer
from oneletter.settings import Settings, load_settings
from oneletter.wire.reply import Answer, Card, Reply, Step, Traits, Usage
from oneletter.wire.request import Options, Question, Request

_STEP_OPTIONS = ("layout", "reread", "reason", "none_of_these")
_NO_READS = Usage(x_reads=0, x_computed_tokens=0)


def _corrected(question: Question, answer: Answer, correction: Correction) -> Answer:
    if correction.kind == "none":
        return answer
    named = answer.probabilities
    return build_answer(question, correction.apply([named[each] for each in question.outcomes]).tolist(), answer)


def _overridden(policy: Calibrated, asked: Options) -> bool:
    """Whether the caller asks for a step that the policy would not always take, or forbids one that it might."""
    return any(
        (isinstance(stage, ReadStage) and (getattr(stage.options, name) or False)) != wish
        for name in _STEP_OPTIONS
        if (wish := getattr(asked, name)) is not None
        for stage in policy.stages
    )


class Gated(Wrapping):
    def __init__(self, inner: Decider, profile: Profile, settings: Settings | None = None) -> None:
        """This loads the profile's encoder, and may download it."""
        super().__init__(inner)
        self._profile = profile
        self._hash = profile.hash
        self._alone = profile.stands_alone
        self._policies = {policy.digest: policy for policy in profile.questions}
        self._ids = {policy.id: policy for policy in profile.questions}
        self._card: Card | None = None
        self._embedder: Embedder | None = None
        if profile.encoder:
            settings = settings or load_settings()
            encoder = Encoder.pinned(profile.encoder, settings.encoder)
            self._embedder = Embedder(encoder, settings.max_queue)

    async def decide(self, request: Request) -> Reply:
        if request.x_options.raw:
            return await self._inner.decide(request)
        if self._card is None:  # another model may not even take the policy's steps, and would say only that
            await self.describe(request.model)
        if self._reworded(request.x_options):
            return await self._inner.decide(request)
        return (await self._follow(request)).model_copy(update={"x_profile": self._hash})

    async def describe(self, model: str | None = None) -> Card:
        card = await self._inner.describe(model)
        self._check(card.model, card.fingerprint, card.traits)
        self._card = card
        columns = {
            each.digest: each.state.column for each in self._profile.questions if each.state and each.state.column
        }
        rules = {each.digest: 1 if each.read_as_before else 2 for each in self._profile.questions}
        terms = {"columns": columns or None, "table_rules": rules if 1 in rules.values() else None}
        return card.model_copy(update={"settings": card.settings | {"profile": self._hash}, **terms})

    async def aclose(self) -> None:
        if self._embedder:
            await self._embedder.aclose()
        await self._inner.aclose()

    def _reworded(self, asked: Options) -> bool:
        """Whether the caller asks for another wording than the profile's, to which nothing in it applies."""
        if asked.wording is None or self._card is None or self._alone:
            return False
        return self._card.wordings.get(asked.wording) != self._profile.fingerprint

    def _climbs(self, request: Request) -> dict[str, Ascent]:
        """The questions that can be answered just as they were in calibration."""
        if request.images or request.assets:
            return {}
        climbs = {
            name: Ascent(question, policy)
            for name, question in request.questions.items()
            if (policy := self._policies.get(question_digest(question))) and not _overridden(policy, request.x_options)
        }
        if not self._profile.joint:
            return climbs
        names = {climb.policy.digest: name for name, climb in climbs.items()}
        if len(names) == len(request.questions) == len(self._policies):
            return {names[known]: climbs[names[known]] for known in self._policies}  # in calibration's order
        return {}

    async def _follow(self, request: Request) -> Reply:
        climbs = self._climbs(request)
        answers: dict[str, Answer] = {}
        replies: list[Reply] = []
        usual = {name: question for name, question in request.questions.items() if name not in climbs}
        await self._embed(request, climbs)
        ahead = _first_reads(climbs, request)
        if len(ahead) + bool(usual) > 1:  # a lone request refuses for itself, as do the usual questions, which go first
            await check_all(self._inner, request, ahead)
        if usual:
            replies.append(await self._ask(request, usual, request.x_options))
            for name, question in usual.items():
                tempered = Correction(temperature=self._profile.temperatures.get(question.type, 1.0))
                answer = _corrected(question, replies[-1].answers[name], tempered)
                answers[name] = answer.model_copy(update={"x_certified": False, "x_gate": None, "x_bound": None})
        for step in LADDER:
            for options, group in _waiting(climbs, step).items():
                if reply := await self._read(request, climbs, group, _for(request, options)):
                    replies.append(reply)
        answers |= {name: climb.gated() for name, climb in climbs.items()}
        answers = {name: self._honest(request, name, answers[name], climbs.get(name)) for name in request.questions}
        if not replies:
            assert self._card is not None
            origin = {"x_fingerprint": self._card.fingerprint, "x_traits": self._card.traits or None}
            return Reply(model=self._card.model, answers=answers, usage=_NO_READS).model_copy(update=origin)
        counted_again = sum(reply.state_tokens for reply in replies[1:])
        usage = sum((reply.usage for reply in replies), Usage.of(-counted_again, 0))
        return replies[0].model_copy(update={"answers": answers, "usage": usage})

    async def _read(
        self, request: Request, climbs: dict[str, Ascent], group: dict[str, ReadStage], options: Options
    ) -> Reply | None:
        """A question with no room for a later step keeps its answer, so that no read is followed by a refusal."""
        while group:
            # A joint model's answer depends on the other questions, even on those that the encoder has settled.
            sent = {name: climbs[name].question for name in (climbs if self._profile.joint else group)}
            try:
                reply = await self._ask(request, sent, options)
            except ContextOverflow as error:
                named = [name for name in group if error.problems[0].loc == ("questions", name)]
                stuck = [name for name in named or group if climbs[name].was_read]
                if not stuck:
                    raise
                for name in stuck:
                    climbs[name].halt(f"the state leaves no room for the step {group[name].step}")
                group = {name: stage for name, stage in group.items() if name not in stuck}
            else:
                for name, stage in group.items():
                    climbs[name].take_read(stage, reply.answers[name])
                return reply
        return None

    def _honest(self, request: Request, name: str, answer: Answer, climb: Ascent | None) -> Answer:
        """Where the request is not what was calibrated, the answer promises nothing, and says why."""
        why = None
        if climb and climb.policy.state:
            why = climb.policy.state.departure(request.state)
        elif not climb and name in self._ids and question_digest(request.questions[name]) not in self._policies:
            why = rewording(request.questions[name], self._ids[name].outcomes, self._ids[name].instructions)
        return uncertified(answer, why) if why else answer

    async def _embed(self, request: Request, climbs: dict[str, Ascent]) -> None:
        """Once, for all the questions that start at the encoder."""
        starting = [(climb, climb.ahead) for climb in climbs.values() if isinstance(climb.ahead, EncoderStage)]
        if starting and self._embedder:
            embedding = await self._embedder.embed(request.state, request.x_options.priority)
            for climb, stage in starting:
                climb.take_embedding(stage, embedding)

    async def _ask(self, request: Request, questions: dict[str, Question], options: Options) -> Reply:
        reply = await self._inner.decide(request.model_copy(update={"questions": questions, "x_options": options}))
        # The engine can be restarted with another model while we run.
        fingerprint = reply.x_fingerprint or (await self._inner.describe(request.model)).fingerprint
        self._check(reply.model, fingerprint, reply.x_traits or {})
        return reply

    def _check(self, model: str, fingerprint: str, traits: Traits) -> None:
        profile = self._profile
        if profile.suits(fingerprint, traits) or self._alone:
            return
        fix = "run `oneletter calibrate` again, or serve without it"
        if model != profile.model:
            cause = f"the model {profile.model}, and this server runs {model}"
        elif fingerprint == profile.fingerprint or (profile.traits or {}).get("dtype") != traits.get("dtype"):
            cause = f"{model} with {_in_words(profile.traits)}, and this server runs it with {_in_words(traits)}"
            fix = f"{back}; or {fix}" if (back := way_back(profile.traits, traits)) else fix
        else:
            cause = f"another prompt or build of {model} (fingerprint {profile.fingerprint}, now {fingerprint})"
        raise ProfileMismatch(f"the profile was made for {cause}", fix)


def _in_words(traits: Traits | None) -> str:
    return ", ".join(f"{name} {value}" for name, value in (traits or {}).items()) or "plain, exact reads"


def _for(request: Request, stage: Options) -> Options:
    """A stage's options, with what the caller still decides."""
    return stage.model_copy(update={"priority": request.x_options.priority, "truncate": request.x_options.truncate})


def _first_reads(climbs: dict[str, Ascent], request: Request) -> dict[Options, dict[str, Question]]:
    """The requests that the climbs cannot do without."""
    groups: dict[Options, dict[str, Question]] = {}
    for name, climb in climbs.items():
        for stage in climb.policy.reads[:1] if climb.ahead else ():
            groups.setdefault(stage.options, {})[name] = climb.question
    return {_for(request, options): group for options, group in groups.items()}


def _waiting(climbs: dict[str, Ascent], step: Step) -> dict[Options, dict[str, ReadStage]]:
    """The questions whose next stage is `step`, grouped so that each group is one request."""
    groups: dict[Options, dict[str, ReadStage]] = {}
    for name, climb in climbs.items():
        stage = climb.ahead
        if isinstance(stage, ReadStage) and stage.step == step:
            groups.setdefault(stage.options, {})[name] = stage
    return groups
