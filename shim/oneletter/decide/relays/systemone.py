"""Another server's /v1/systemone."""

from collections.abc import Sequence
from functools import partial
from urllib.parse import urlencode

from oneletter.decide.backends import Backend
from oneletter.decide.relays.link import Link, broken
from oneletter.decide.relays.peer import (
    ROUNDING,
    Counts,
    Relayed,
    Served,
    Shape,
    Spelled,
    distribution,
    find_listed,
    not_served,
    plain,
    positive,
)
from oneletter.decide.relays.window import Window
from oneletter.decide.router import names_no_model
from oneletter.errors import InvalidRequest, SetupError
from oneletter.letters.wording import question_text
from oneletter.settings import Settings
from oneletter.wire.reply import Limits, Traits, Usage
from oneletter.wire.request import Choice, Noul, Probability, Question, Text

# The fields of GET /health that llm2jev, local-jev-api and oneletter change along with their answers.
_TELLING = ("model", "revision", "backend", "temperature", "fingerprint", "settings")
# Those of strands-decider. They stay out of the fingerprint, which stored profiles hold.
_TRAITS = ("checkpoint", "base_model")


class _TheirAnswer(Shape):
    type: str | None = None
    noul: Probability | None = None
    choice: str | None = None
    probabilities: dict[str, Probability] | None = None
    x_label_mass: Probability | None = None


class _TheirReply(Shape):
    model: object = None
    answers: dict[str, _TheirAnswer]
    usage: Counts | None = None
    diagnostics: object = None


class SystemOne:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._window = Window()
        self.link = Link(backend, settings.timeout)

    async def identify(self) -> Served:
        backend, url = self._backend, self.link.http.url
        listed = await find_listed(self.link, backend.model)
        query = f"?{urlencode({'model': backend.model})}" if backend.model else ""
        health = await self.link.look(f"/health{query}") or {}
        told = {name: value for name in _TELLING if (value := health.get(name)) is not None}
        if health.get("ready") is False:
            raise SetupError(f"{url} is not ready", "wait for it to load")
        if (name := listed.name or told.get("model")) is None:
            raise SetupError(f"{url} does not say what it serves", "check its url, or state its model")
        stated = [each for each in (health.get("model"), health.get("checkpoint")) if isinstance(each, str)]
        if listed.instead or (stated and not listed.is_listed):
            _check_name(self.link, backend.model, [*listed.instead, *stated])
        window = positive(health.get("max_length"))
        is_clef = "clef" in f"{name} {listed.root} {told.get('backend')}".lower()
        if is_clef and listed.context:
            raise SetupError(f"{url} is a vLLM with Clef, which cuts long states silently", "set its kind to clef")
        limits = Limits(
            context_tokens=window or listed.context,
            questions=backend.max_questions,
            options=backend.max_options,
            levels=backend.max_levels,
        )
        identity = {"name": name, "root": listed.root, "stated": backend.revision} | told
        joint = is_clef or health.get("joint") is True
        joint = joint if backend.joint is None else backend.joint
        traits: Traits = {key: value for key in _TRAITS if isinstance(value := health.get(key), str)}
        if window:
            traits["window"] = window
        if isinstance(theirs := health.get("traits"), dict):  # another oneletter's
            traits |= {key: value for key, value in theirs.items() if isinstance(value, str | int)}
        described = bool(listed.is_listed or listed.instead or stated)
        return Served(str(name), "systemone", identity, limits, joint, traits, described)

    def objection(self, question: Question) -> str | None:
        return None

    async def ask(self, served: Served, state: Text, questions: Sequence[Question]) -> tuple[list[Relayed], Usage]:
        call = partial(exchange, self.link, served)
        if isinstance(size := served.traits.get("window"), int):
            return await self._window.ask(call, served, size, plain(state), spell(questions))
        return await call(plain(state), spell(questions))


def _check_name(link: Link, wanted: str | None, stated: list[str]) -> None:
    """Many servers answer to any name. One may also give its model's name with or without the owner or the folder."""

    def bare(name: str) -> str:
        return name.rstrip("/").rpartition("/")[2].casefold()

    if wanted and not names_no_model(wanted) and bare(wanted) not in map(bare, stated):
        raise not_served(link, wanted, stated)


def spell(questions: Sequence[Question]) -> Spelled:
    """The `questions` to send. Clef shows ids to the model, so the caller's are replaced by ones that say nothing."""
    return {f"q{number}": _spell(question) for number, question in enumerate(questions, 1)}


def _spell(question: Question) -> dict[str, object]:
    spelled: dict[str, object] = {"type": question.type, "instructions": plain(question_text(question))}
    if isinstance(question, Noul):
        sides = {side: plain(text) for side, text in question.criteria or () if text is not None}
        return spelled | {"criteria": sides} if sides else spelled
    if not isinstance(question, Choice):
        return spelled | {"criteria": [plain(level) for level in question.criteria]}
    options = {plain(name): None if text is None else plain(text) for name, text in question.criteria.items()}
    if len(options) < len(question.criteria):
        raise InvalidRequest.at(("questions",), "Two options differ only by an invisible character")
    return spelled | {"criteria": options}


async def exchange(link: Link, served: Served, state: str, questions: Spelled) -> tuple[list[Relayed], Usage]:
    reply = await link.ask("/v1/systemone", {"model": served.name, "state": state, "questions": questions}, _TheirReply)
    if not served.described and isinstance(reply.model, str):
        _check_name(link, served.name, [reply.model])
    if reply.answers.keys() != questions.keys():
        raise broken("it does not answer exactly the questions that were asked")
    relayed = [Relayed(_read(each, reply.answers[name]), _mass(reply, name)) for name, each in questions.items()]
    return relayed, (reply.usage or Counts()).usage()


def _read(question: dict[str, object], answer: _TheirAnswer) -> list[float]:
    if answer.type not in (None, question["type"]):
        raise broken("an answer is not of its question's type")
    if question["type"] == "noul":
        if answer.noul is None:
            raise broken("a yes/no answer has no probability")
        return [answer.noul, 1 - answer.noul]
    criteria, named = question["criteria"], answer.probabilities or {}
    assert isinstance(criteria, dict | list)
    outcomes = list(criteria) if isinstance(criteria, dict) else list(map(str, range(len(criteria))))
    if named.keys() != set(outcomes):
        raise broken("an answer's probabilities are not those of the options that were asked")
    if answer.choice is not None and named.get(answer.choice, -1) < max(named.values()) - ROUNDING:
        raise broken("an answer's choice is not its most probable option")
    return distribution([named[outcome] for outcome in outcomes])


def _mass(reply: _TheirReply, name: str) -> float | None:
    """As oneletter or vLLM reports it."""
    mass = reply.answers[name].x_label_mass
    if isinstance(reply.diagnostics, dict) and isinstance(told := reply.diagnostics.get(name), dict):
        mass = told.get("label_mass", mass)
    return min(1.0, mass) if isinstance(mass, float) and 0 <= mass <= 1 + ROUNDING else None
