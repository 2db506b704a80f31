"""Asking about one row: whose fault a failure is."""

import json
from collections.abc import Callable, Mapping

from oneletter.batch.job import Job
from oneletter.batch.verdict import BLANK, NOT_TEXT, Verdict
from oneletter.decide.retrying import PROBE, Retrying
from oneletter.errors import InvalidRequest, TooLarge, Unanswerable, UsageError
from oneletter.tables.cells import as_text
from oneletter.tables.state import is_blank
from oneletter.wire.reply import Reply, Traits
from oneletter.wire.request import Text

MODEL = "the model or its prompt"
PROFILE = "the server's profile"
_TRAITS = "the model's checkpoint, or how it is read,"


def _spelt(traits: Traits | None) -> str:
    return json.dumps(traits or {}, sort_keys=True)


def _origin(reply: Reply) -> dict[str, str]:
    """A proxy can move a run to another server with no failure, so each reply is held to what the run began with."""
    facts = {"the model that replies": reply.x_fingerprint or reply.model, _TRAITS: _spelt(reply.x_traits)}
    # A server of the first release gates its answers without naming the profile.
    if reply.x_profile or not any(answer.x_gate or answer.x_certified is False for answer in reply.answers.values()):
        facts[PROFILE] = reply.x_profile or ""
    return facts


def unaskable(state: Text) -> Verdict | None:
    """The verdict on a state that cannot be sent at all."""
    if is_blank(state):
        return BLANK
    try:
        (state if isinstance(state, str) else as_text(state)).encode()
    except UnicodeEncodeError:
        return NOT_TEXT
    return None


class Asker:
    """`bind` is told what answers, and raises if that is not what answered before."""

    def __init__(self, job: Job, decider: Retrying, bind: Callable[[Mapping[str, str]], None]) -> None:
        self._job = job
        self._decider = decider
        self._bind = bind
        self._questions_work = False
        decider.recheck = self.identify

    async def identify(self) -> None:
        card = await self._decider.describe(self._job.model)
        self._bind(
            {
                MODEL: f"{card.model} {card.fingerprint}",
                PROFILE: str(card.settings.get("profile") or ""),
                "a setting of the server": json.dumps(card.settings, sort_keys=True),
                _TRAITS: _spelt(card.traits),
            }
        )

    async def verdict(self, state: Text) -> Verdict:
        """Raises where the fault is not this row's, and waiting has not helped or cannot."""
        if verdict := unaskable(state):
            return verdict
        try:
            return await self._decide(state)
        except Unanswerable as error:
            return Verdict(error=error.message, retry=True)
        except (InvalidRequest, TooLarge) as error:
            if not self._questions_work:
                await self._check_questions()
            return Verdict(error=error.message)

    async def _decide(self, state: Text) -> Verdict:
        reply = await self._decider.decide(self._job.request(state))
        self._bind(_origin(reply))
        self._questions_work = True
        return Verdict.of(reply, self._job.questions)

    async def _check_questions(self) -> None:
        try:
            await self._decide(PROBE)
        except (InvalidRequest, TooLarge) as error:
            raise UsageError(f"these questions are refused, whatever the row: {error.message}") from None
