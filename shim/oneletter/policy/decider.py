"""The Decider that follows profiles: it runs each question's cascade, tells the drift monitor, and gates the answer."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from pydantic import Field

from oneletter.decide.protocol import Decider
from oneletter.engines.identity import ModelIdentity
from oneletter.errors import InvalidRequest, ProfileMismatch, printable
from oneletter.policy.drift import DriftMonitor
from oneletter.policy.encoder import load_pinned_encoder
from oneletter.policy.encoder_files import Incomplete
from oneletter.policy.encoder_queue import BatchingEncoder
from oneletter.policy.gate import gate, gate_by_thresholds, is_covered
from oneletter.policy.inspection import inspect_with_profiles, with_encoder_reads
from oneletter.policy.profile import Profile, QuestionPolicy, question_digest
from oneletter.policy.profile_set import Binding, ProfileSet
from oneletter.policy.question_run import Outcome
from oneletter.policy.runner import RequestRun
from oneletter.policy.start import start_block
from oneletter.schemas.reply import Answer, Inspection, Limits, ModelStatus, Reply
from oneletter.schemas.request import MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS, Gates, Request
from oneletter.settings import Settings, load_settings


class PolicyDecider:
    """Stands in front of a model, which is the readout, a relay or a remote server. With None, it answers alone.

    The constructor loads the profiles' encoders, and may download them.
    """

    def __init__(
        self,
        model: Decider | None,
        profiles: Sequence[Profile],
        settings: Settings | None = None,
        monitor: DriftMonitor | None = None,
    ) -> None:
        self._model = model
        self._settings = settings
        self._served = self._load(profiles, monitor or DriftMonitor({}))
        self.profile_problem: str | None = None
        """Why a changed file is not being served. The reloader sets it, and the status shows it."""

    @property
    def profile_hash(self) -> str:
        return self._served.profiles.hash

    @property
    def policies(self) -> Mapping[str, QuestionPolicy]:
        """By their questions' digests."""
        return self._served.profiles.policies

    @property
    def monitor(self) -> DriftMonitor:
        return self._served.monitor

    async def decide(self, request: Request) -> Reply:
        served = self._served  # a reload must not change it in the middle of this request
        thresholds = request.x_options.gates
        if thresholds:
            request = request.with_options(gates=None)  # so that a relay never has to know them

        binding = served.binding or await served.bind(request.model)
        if not request.x_options.raw and served.binding is None:
            # Check before reading. The wrong model might refuse a stage's options, and that error would hide the cause.
            _check(binding)

        if not _follows_profiles(request, binding):
            reply = await served.model.decide(binding.with_default_wording(request))
            if thresholds:
                return gate_by_thresholds(reply, thresholds)
            return reply

        if isinstance(request, _StartedRequest) and request.start.binding.profiles is served.profiles:
            start = request.start
        else:
            (start,) = await start_block([request], binding, served.encoders)
        run = RequestRun(request, start, served.model)
        answers = {}
        for name, outcome in (await run.run()).items():
            answers[name] = self._gate(outcome, request, served.monitor, thresholds)
        if request.x_options.trace:
            answers = await with_encoder_reads(answers, request, binding, start.followed, served.encoders)
        return run.reply(answers)

    async def prepare(self, requests: Sequence[Request]) -> Sequence[Request]:
        """Run the encoder's stage on the whole block."""
        served = self._served
        binding = served.binding or await served.bind(requests[0].model)
        if not _follows_profiles(requests[0], binding):
            return requests
        starts = await start_block(requests, binding, served.encoders)
        return [
            _StartedRequest.model_construct(**vars(request), start=start)
            for request, start in zip(requests, starts, strict=True)
        ]

    async def inspect(self, request: Request) -> Inspection:
        served = self._served
        binding = served.binding or await served.bind(request.model)
        if not _follows_profiles(request, binding):
            return await served.model.inspect(binding.with_default_wording(request))
        return await inspect_with_profiles(request, binding, served.model, served.encoders)

    async def describe(self, model: str | None = None) -> ModelStatus:
        served = self._served
        binding = await served.bind(model)
        _check(binding)

        profiles = served.profiles
        columns = {}
        certificates = {}
        for digest, policy in profiles.policies.items():
            if policy.state and policy.state.column:
                columns[digest] = policy.state.column
            if policy.certificate:
                certificates[digest] = served.monitor.status(policy)
        additions = {
            "settings": binding.status.settings | {"profile": profiles.hash},
            "profiles": profiles.hashes if len(profiles.hashes) > 1 else None,
            "questions": [policy.summary for policy in profiles.policies.values()] or None,
            "columns": columns or None,
            "raw_cells": [digest for digest, policy in profiles.policies.items() if policy.raw_cells] or None,
            "matched": [digest for digest, policy in profiles.policies.items() if policy.match] or None,
            "certificates": certificates or None,
            "alarms": served.monitor.alarms or None,
            "profile_problem": self.profile_problem,
        }
        return binding.status.model_copy(update=additions)

    async def aclose(self) -> None:
        for encoder in self._served.encoders.values():
            await encoder.aclose()
        await self._served.model.aclose()

    async def replace_profiles(self, profiles: Sequence[Profile], monitor: DriftMonitor) -> None:
        """Serve other profiles, if they are for this model. Requests that are under way finish on the earlier ones."""
        served = await asyncio.to_thread(self._load, profiles, monitor)
        _check(await served.bind(None))
        self._served = served

    async def model_identity(self) -> ModelIdentity:
        """Say which model is behind the profiles now, whether or not it is theirs."""
        return ModelIdentity.of(await self._served.model.describe())

    def _gate(self, outcome: Outcome, request: Request, monitor: DriftMonitor, thresholds: Gates | None) -> Answer:
        policy = outcome.policy
        usual = outcome.refit or outcome  # what the monitor's baseline describes, and what an audit sees
        suspended = False
        if policy and is_covered(policy, outcome.evidence):
            monitor.observe(policy, request, usual.answer)
            suspended = monitor.is_suspended(policy)
        if not thresholds:  # a caller's own thresholds may give `act` to any answer, so they never judge the refit's
            outcome = usual
        return gate(outcome.answer, policy, outcome.evidence, suspended=suspended, thresholds=thresholds)

    def _load(self, profiles: Sequence[Profile], monitor: DriftMonitor) -> "_Served":
        profile_set = ProfileSet(profiles)
        model = self._model or NoModel(profile_set)
        return _Served(profile_set, model, _load_encoders(profiles, self._settings), monitor)


class _StartedRequest(Request):
    """A request that carries its `Start`, which holds only for this state, these questions and these options."""

    start: Any = Field(exclude=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Any:
        """A copy is a plain request, so that one with changes is started afresh."""
        fields = {name: getattr(self, name) for name in Request.model_fields}
        return Request.model_construct(**fields).model_copy(update=update, deep=deep)


@dataclass
class _Served:
    """Everything that a reload replaces at once."""

    profiles: ProfileSet
    model: Decider
    encoders: dict[str, BatchingEncoder]
    monitor: DriftMonitor
    binding: Binding | None = None
    """Cached once the model matches the profiles. A mismatch is not cached, since the right model may come back."""

    async def bind(self, model_name: str | None) -> Binding:
        """Ask which model is served now, and pair the profiles with it."""
        binding = Binding(self.profiles, await self.model.describe(model_name))
        if binding.mismatch() is None:
            self.binding = binding
        return binding


def _check(binding: Binding) -> None:
    error = binding.mismatch()
    if error:
        raise error


def _follows_profiles(request: Request, binding: Binding) -> bool:
    if request.x_options.raw:
        return False
    return any(binding.applies(profile, request.x_options) for profile in binding.profiles.profiles)


def _load_encoders(profiles: Sequence[Profile], settings: Settings | None) -> dict[str, BatchingEncoder]:
    """Load each distinct encoder, and return them by fingerprint."""
    pins = {profile.encoder.fingerprint: profile.encoder for profile in profiles if profile.encoder}
    if not pins:
        return {}
    settings = settings or load_settings()
    encoders = {}
    for fingerprint, pin in pins.items():
        try:
            encoder = load_pinned_encoder(pin, settings.encoder)
        except (ProfileMismatch, Incomplete):
            if len(pins) == 1:
                raise
            encoder = load_pinned_encoder(pin)  # the setting gives the place of another profile's encoder
        encoders[fingerprint] = BatchingEncoder(encoder, settings.max_queue)
    return encoders


class NoModel:
    """Takes the model's place on a server that has none. It gets what no profile answered, and says why it cannot."""

    def __init__(self, profiles: ProfileSet) -> None:
        assert profiles.primary.encoder is not None
        self._encoder = profiles.primary.encoder
        self._profiles = profiles

    async def decide(self, request: Request) -> NoReturn:
        for name, question in request.questions.items():
            if question_digest(question) in self._profiles.policies:
                continue
            ids = dict.fromkeys(policy.id for policy in self._profiles.policies.values())
            reason = f"answers only its profile's questions ({printable(', '.join(ids))}), worded as they were then"
            change = self._profiles.describe_change(name, question)
            if change:
                reason += f"; {change}"
            _refuse(("questions", name), reason)
        if request.assets:
            _refuse(("assets",), "reads text only")
        if request.images:
            _refuse(("images",), "reads text only")
        _refuse(("x_options",), "cannot take steps that need one")

    async def inspect(self, request: Request) -> NoReturn:
        await self.decide(request)

    async def describe(self, model: str | None = None) -> ModelStatus:
        return ModelStatus(
            model=self._encoder.name,
            fingerprint=self._encoder.fingerprint,
            limits=Limits(questions=MAX_QUESTIONS, options=MAX_OPTIONS, levels=MAX_LEVELS),
            engine="encoder",
            read="none",
        )

    async def aclose(self) -> None:
        """There is nothing to close."""


def _refuse(loc: tuple[str, ...], reason: str) -> NoReturn:
    raise InvalidRequest.at(loc, f"This server runs no language model, and {reason}", "needs_model")
