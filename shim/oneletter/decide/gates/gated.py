"""A decider that applies a profile's corrections and policies, and gates answers: act, confirm or escalate."""

from dataclasses import dataclass, field

from oneletter.decide.decider import Decider, Wrapping
from oneletter.decide.gates.correction import Correction
from oneletter.decide.gates.own import gate
from oneletter.decide.gates.profile import LADDER, Calibrated, Profile, Stage, question_digest
from oneletter.errors import ProfileMismatch
from oneletter.letters.answers import build_answer
from oneletter.wire.reply import Answer, Card, Reply, Step, Usage
from oneletter.wire.request import Options, Question, Request

_STEP_OPTIONS = ("layout", "reread", "reason", "none_of_these")


def _top(answer: Answer) -> float:
    return max(answer.probabilities.values())


def _corrected(question: Question, answer: Answer, correction: Correction) -> Answer:
    if correction.kind == "none":
        return answer
    named = answer.probabilities
    return build_answer(question, correction.apply([named[each] for each in question.outcomes]).tolist(), answer)


def _overridden(policy: Calibrated, asked: Options) -> bool:
    """Whether the caller asks for a step that the policy would not always take, or forbids one that it might."""
    return any(
        (getattr(stage.options, name) or False) != wish
        for name in _STEP_OPTIONS
        if (wish := getattr(asked, name)) is not None
        for stage in policy.stages
    )


@dataclass
class _Climb:
    """One question on its way up its policy's stages."""

    question: Question
    policy: Calibrated
    ahead: list[Stage]
    steps: list[Step] = field(default_factory=list)
    answer: Answer | None = None

    def take(self, read: Answer) -> None:
        stage = self.ahead.pop(0)
        if read.x_reason == "deadline":  # this stage's correction was fitted to finished thoughts
            self.answer = (self.answer or read).model_copy(update={"x_reason": "deadline"})
            self.steps = self.steps or ["read"]
            return
        self.answer = _corrected(self.question, read, stage.correction)
        self.steps.append(stage.step)
        if _top(self.answer) >= stage.stop:
            self.ahead.clear()

    def gated(self) -> Answer:
        assert self.answer is not None
        certificate = None if self.answer.x_reason == "deadline" else self.policy.certificate
        marks = {
            "x_steps": self.steps,
            "x_gate": gate(self.answer, certificate.act if certificate else None, self.policy.confirm),
            "x_certified": certificate is not None,
            "x_bound": certificate.bound if certificate else None,
        }
        return self.answer.model_copy(update=marks)


class Gated(Wrapping):
    def __init__(self, inner: Decider, profile: Profile) -> None:
        super().__init__(inner)
        self._profile = profile
        self._hash = profile.hash
        self._policies = {policy.digest: policy for policy in profile.questions}
        self._checked = False

    async def decide(self, request: Request) -> Reply:
        if request.x_options.raw:
            return await self._inner.decide(request)
        if not self._checked:  # another model may not even take the policy's steps, and would say only that
            await self.describe(request.model)
        return await self._follow(request)

    async def describe(self, model: str | None = None) -> Card:
        card = await self._inner.describe(model)
        _check(self._profile, card.model, card.fingerprint)
        self._checked = True
        return card.model_copy(update={"settings": card.settings | {"profile": self._hash}})

    def _climbs(self, request: Request) -> dict[str, _Climb]:
        """The questions that can be answered just as they were in calibration."""
        if request.images or request.assets:
            return {}
        climbs = {
            name: _Climb(question, policy, list(policy.stages))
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
        if usual := {name: question for name, question in request.questions.items() if name not in climbs}:
            replies.append(await self._ask(request, usual, request.x_options))
            for name, question in usual.items():
                tempered = Correction(temperature=self._profile.temperatures.get(question.type, 1.0))
                answer = _corrected(question, replies[-1].answers[name], tempered)
                answers[name] = answer.model_copy(update={"x_certified": False, "x_gate": None, "x_bound": None})
        for step in LADDER:
            for options, group in _waiting(climbs, step).items():
                asked = options.model_copy(update={"priority": request.x_options.priority})
                replies.append(await self._ask(request, group, asked))
                for name in group:
                    climbs[name].take(replies[-1].answers[name])
        answers |= {name: climb.gated() for name, climb in climbs.items()}
        usage = sum((reply.usage for reply in replies), Usage())
        return replies[0].model_copy(update={"answers": {n: answers[n] for n in request.questions}, "usage": usage})

    async def _ask(self, request: Request, questions: dict[str, Question], options: Options) -> Reply:
        reply = await self._inner.decide(request.model_copy(update={"questions": questions, "x_options": options}))
        # The engine can be restarted with another model while we run.
        fingerprint = reply.x_fingerprint or (await self._inner.describe(request.model)).fingerprint
        _check(self._profile, reply.model, fingerprint)
        return reply


def _waiting(climbs: dict[str, _Climb], step: Step) -> dict[Options, dict[str, Question]]:
    """The questions whose next stage is `step`, grouped so that each group is one request."""
    groups: dict[Options, dict[str, Question]] = {}
    for name, climb in climbs.items():
        if climb.ahead and climb.ahead[0].step == step:
            groups.setdefault(climb.ahead[0].options, {})[name] = climb.question
    return groups


def _check(profile: Profile, model: str, fingerprint: str) -> None:
    if fingerprint == profile.fingerprint:
        return
    if model != profile.model:
        cause = f"the model {profile.model}, and this server runs {model}"
    else:
        cause = f"another prompt or build of {model} (fingerprint {profile.fingerprint}, now {fingerprint})"
    raise ProfileMismatch(f"the profile was made for {cause}", "run `oneletter calibrate` again, or serve without it")
