"""Asking about one row: whose fault a failure is."""

import json
from collections.abc import Callable, Mapping

from oneletter.batch.job import Job
from oneletter.batch.verdict import BLANK, NOT_TEXT, Verdict
from oneletter.decide.gates.terms import uncertified
from oneletter.decide.retrying import PROBE, Retrying
from oneletter.errors import InvalidRequest, TooLarge, Unanswerable, UsageError, printable
from oneletter.tables.cells import as_text, fold
from oneletter.tables.state import is_blank
from oneletter.tables.table import listed
from oneletter.wire.reply import Card, Reply, Traits
from oneletter.wire.request import Text

MODEL = "the model or its prompt"
PROFILE = "the server's profile"
TRAITS = "the model's checkpoint, or how it is read,"


def _spelt(traits: Traits | None) -> str:
    return json.dumps(traits or {}, sort_keys=True)


def _origin(reply: Reply) -> dict[str, str]:
    """A proxy can move a run to another server with no failure, so each reply is held to what the run began with."""
    facts = {"the model that replies": reply.x_fingerprint or reply.model, TRAITS: _spelt(reply.x_traits)}
    # A server of the first release gates its answers without naming the profile.
    if reply.x_profile or not any(answer.x_gate or answer.x_certified is False for answer in reply.answers.values()):
        facts[PROFILE] = reply.x_profile or ""
    for name, answer in reply.answers.items():
        # A policy's steps differ from row to row. A server's defaults do not.
        if answer.x_steps and not answer.x_gate and "encoder" not in answer.x_steps:
            facts[f"the server's way of asking {printable(name)}"] = json.dumps([answer.x_steps, answer.x_none is None])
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
        self._said: set[str] = set()
        self._misread: dict[str, str] = {}
        self._questions_work = False
        decider.recheck = self.identify

    async def identify(self) -> None:
        card = await self._decider.describe(self._job.model)
        self._bind(
            {
                MODEL: f"{card.model} {card.fingerprint}",
                PROFILE: str(card.settings.get("profile") or ""),
                "a setting of the server": json.dumps(card.settings, sort_keys=True),
                TRAITS: _spelt(card.traits),
            }
        )
        self._check_column(card)
        for name, rules in self._job.table_rules(card).items():
            if rules == 1 and self._job.before:
                self._misread[name] = "it was calibrated on cells as version 0.1 read them, and this run has today's"

    def _check_column(self, card: Card) -> None:
        """The server sees only a text, and cannot tell one column's from another's."""
        columns = self._job.states.columns
        if not card.columns or len(columns) != 1:
            return
        from oneletter.decide.gates.profile import question_digest  # loads NumPy

        for name, question in self._job.questions.items():
            then = card.columns.get(question_digest(question))
            if then is None or fold(then) == fold(columns[0]):
                continue
            why = f"it was calibrated on the column {listed([then])}, and this run reads {listed(columns)}"
            if self._job.table.find_all(then):
                self._misread[name] = why
            else:  # another export may well have another name for it
                self._say(f"The certificate of {name} holds only for the same kind of text: {why}.")

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._decider.progress.say(printable(message, 1000))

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
        if self._misread:
            withheld = {name: uncertified(reply.answers[name], why) for name, why in self._misread.items()}
            reply = reply.model_copy(update={"answers": reply.answers | withheld})
        for name, answer in reply.answers.items():
            if answer.x_uncertified and state is not PROBE:
                self._say(
                    f"The certificate of {name} does not apply, so no such row is gated act: {answer.x_uncertified}."
                )
            if answer.x_suspended:
                self._say(f"An alarm has suspended the certificate of {name}, so act is confirm: run an audit.")
        return Verdict.of(reply, self._job.questions)

    async def _check_questions(self) -> None:
        try:
            await self._decide(PROBE)
        except (InvalidRequest, TooLarge) as error:
            raise UsageError(f"these questions are refused, whatever the row: {error.message}") from None
