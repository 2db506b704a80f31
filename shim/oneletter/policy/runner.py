"""Running one request through its questions' cascades, from their start. The answers have no gate yet."""

from dataclasses import replace

from oneletter.decide.protocol import Decider
from oneletter.engines.identity import ModelIdentity
from oneletter.errors import ContextOverflow
from oneletter.policy.cascade import STEP_ORDER, ReadStage
from oneletter.policy.estimators import Correction
from oneletter.policy.gate import Evidence
from oneletter.policy.profile import Profile, QuestionPolicy
from oneletter.policy.profile_set import Binding
from oneletter.policy.prompt_fit import check_all_fit
from oneletter.policy.question_run import Outcome, QuestionRun, in_order
from oneletter.policy.start import Start, why_bypassed
from oneletter.prompts.answers import build_answer
from oneletter.schemas.reply import Answer, Reply, Step, Usage
from oneletter.schemas.request import Options, Question, Request

_NO_READS = Usage(x_reads=0, x_computed_tokens=0)


class RequestRun:
    """Answers one request. Questions that are at the same stage share a request to the model."""

    def __init__(self, request: Request, start: Start, model: Decider) -> None:
        self._request = request
        self._start = start
        self._model = model
        self._binding = start.binding
        self._profiles = start.binding.profiles
        self._replies: list[Reply] = []

    async def run(self) -> dict[str, Outcome]:
        """Return each question's outcome, in the request's order."""
        questions = self._request.questions
        by_profile = []
        runs: dict[str, QuestionRun] = {}
        for profile, policies in self._start.followed:
            profile_runs = {}
            for name, policy in policies.items():
                profile_runs[name] = QuestionRun(questions[name], policy, self._start.encodings.get(name))
            by_profile.append((profile, profile_runs))
            runs |= profile_runs
        uncalibrated = {name: question for name, question in questions.items() if name not in runs}

        first_reads = []
        for profile, profile_runs in by_profile:
            first_reads += self._first_reads(profile, profile_runs)
        # If the model will be asked more than once, check every prompt's length first, so that a refusal costs no read.
        if len(first_reads) > 1 or (first_reads and uncalibrated):
            await check_all_fit(self._model, first_reads)

        outcomes = {}
        if uncalibrated:
            outcomes = await self._ask_uncalibrated(uncalibrated)
        if first_reads:
            for profile, profile_runs in by_profile:
                await self._read_all(profile, profile_runs)
        for name, run in runs.items():
            outcomes[name] = run.outcome(self._departure(name, run.policy))
        return {name: outcomes[name] for name in questions}

    def reply(self, answers: dict[str, Answer]) -> Reply:
        """Put the finished answers in a reply that counts everything that was read."""
        status = self._binding.status
        if not self._replies:
            return Reply(
                model=status.model,
                answers=answers,
                usage=_NO_READS,
                x_fingerprint=status.fingerprint,
                x_traits=status.traits or None,
                x_profile=self._profiles.hash,
            )

        first, *later = self._replies
        counted_again = sum(reply.state_tokens for reply in later)
        usage = sum((reply.usage for reply in self._replies), Usage.of(-counted_again, 0))
        fingerprint = first.x_fingerprint
        if len(self._profiles.profiles) > 1 and self._has_default_wording(first):
            # Profiles may differ in wording. A batch stops if the fingerprint changes, so always give that of /health.
            fingerprint = status.fingerprint
        return Reply(
            model=first.model,
            answers=answers,
            usage=usage,
            x_fingerprint=fingerprint,
            x_traits=first.x_traits,
            x_profile=self._profiles.hash,
            state_tokens=first.state_tokens,
        )

    def _has_default_wording(self, reply: Reply) -> bool:
        """Whether the caller named no wording, and the reply is from the bound model in one of its wordings."""
        return not self._request.x_options.wording and reply.x_fingerprint in self._binding.status.wordings.values()

    def _first_reads(self, profile: Profile, runs: dict[str, QuestionRun]) -> list[Request]:
        """Return the requests to the model that these runs cannot do without."""
        groups: dict[Options, dict[str, Question]] = {}
        for name, run in runs.items():
            stage = run.next_stage
            if isinstance(stage, ReadStage):
                groups.setdefault(stage.options, {})[name] = run.question
        return [
            stage_request(self._request, self._binding, profile, questions, options)
            for options, questions in groups.items()
        ]

    async def _ask_uncalibrated(self, questions: dict[str, Question]) -> dict[str, Outcome]:
        """Ask the questions that follow no policy. They get only their type's temperature."""
        primary = self._profiles.primary
        request = self._binding.with_default_wording(self._request).model_copy(update={"questions": questions})
        reply = await self._ask(request)
        temperatures = {}
        if self._binding.applies(primary, self._request.x_options):
            await self._check_model(primary, reply)
            temperatures = self._profiles.temperatures

        outcomes = {}
        for name, question in questions.items():
            answer = _with_temperature(question, reply.answers[name], temperatures.get(question.type, 1.0))
            departure = self._profiles.describe_change(name, question)
            evidence = Evidence(departure=departure, bypass=why_bypassed(question, self._request, self._binding))
            outcomes[name] = Outcome(answer, None, evidence)
        return outcomes

    async def _read_all(self, profile: Profile, runs: dict[str, QuestionRun]) -> None:
        for step in STEP_ORDER:
            for options, stages in _waiting_for(step, runs).items():
                await self._read(profile, runs, stages, options)

    async def _read(
        self, profile: Profile, runs: dict[str, QuestionRun], stages: dict[str, ReadStage], options: Options
    ) -> None:
        """Take the questions in `stages` through their stage, with one request to the model.

        A question with no room for a later stage keeps its answer, so that no read is followed by a refusal.
        """
        while stages:
            # A joint model's answer depends on the other questions, even on those that the encoder has settled.
            names = list(runs if profile.joint else stages)
            questions = {name: runs[name].question for name in names}
            request = stage_request(self._request, self._binding, profile, questions, options)
            try:
                reply = await self._ask(request)
            except ContextOverflow as error:
                blamed = [name for name in stages if error.problems[0].loc == ("questions", name)]
                halted = [name for name in blamed or stages if runs[name].was_read]
                if not halted:
                    raise
                for name in halted:
                    runs[name].halt(f"the state leaves no room for the step {stages[name].step}")
                stages = {name: stage for name, stage in stages.items() if name not in halted}
                continue

            await self._check_model(profile, reply)
            for name, stage in stages.items():
                runs[name].take_read(stage, reply.answers[name])
            return

    async def _ask(self, request: Request) -> Reply:
        reply = await self._model.decide(request)
        self._replies.append(reply)
        return reply

    async def _check_model(self, profile: Profile, reply: Reply) -> None:
        """Every reply is checked, because the engine can be restarted with another model while we run."""
        identity = ModelIdentity.of(reply)
        if identity.fingerprint is None:
            status = await self._model.describe(self._request.model)
            identity = replace(identity, fingerprint=status.in_wording(self._binding.wording(profile)).fingerprint)
        error = self._profiles.mismatch(profile, identity)
        if error:
            raise error

    def _departure(self, name: str, policy: QuestionPolicy) -> str | None:
        """Say how the state or the encoder differs from what the policy was calibrated with."""
        if policy.state:
            departure = policy.state.departure(self._request.state)
            if departure:
                return departure
        if policy.uses_encoder:
            return self._start.encodings[name].uncertified
        return None


def stage_request(
    asked: Request, binding: Binding, profile: Profile, questions: dict[str, Question], options: Options
) -> Request:
    """Build a request with a stage's options, in its profile's wording. The caller still decides three options."""
    request = asked.model_copy(update={"questions": questions, "x_options": options})
    wording = binding.wording(profile) or options.wording
    if binding.status.limits.read_tokens is None:
        request = request.with_options(wide=None)  # the letters still give an answer, though not a certified one
    caller = asked.x_options
    return request.with_options(priority=caller.priority, truncate=caller.truncate, trace=caller.trace, wording=wording)


def _waiting_for(step: Step, runs: dict[str, QuestionRun]) -> dict[Options, dict[str, ReadStage]]:
    """Group the questions whose next stage is `step`, so that each group is one request to the model."""
    groups: dict[Options, dict[str, ReadStage]] = {}
    for name, run in runs.items():
        stage = run.next_stage
        if isinstance(stage, ReadStage) and stage.step == step:
            groups.setdefault(stage.options, {})[name] = stage
    return groups


def _with_temperature(question: Question, answer: Answer, temperature: float) -> Answer:
    if temperature == 1:
        return answer
    scaled = Correction(temperature=temperature).predict_proba(in_order(question, answer))
    return build_answer(question, scaled.tolist(), answer)
