"""`batch --match`: the encoder is taught within the run, and then stands in for the model."""

import asyncio
import json

from oneletter.batch.job import Item, Job
from oneletter.batch.journal import Journal
from oneletter.batch.run import MATCHED, Pace, decide_rows
from oneletter.calibrate.match import fewest_rows
from oneletter.calibrate.matching import Distributions, Matching, check_teacher
from oneletter.calibrate.reading import identify
from oneletter.decide.decider import Decider, Wrapping
from oneletter.decide.gates.gated import Gated
from oneletter.decide.gates.ladder import ReadStage
from oneletter.decide.gates.profile import Profile
from oneletter.decide.worded import Worded
from oneletter.errors import UsageError
from oneletter.files import digest
from oneletter.progress import Progress
from oneletter.wire.reply import Answer, Reply
from oneletter.wire.request import Options, Request

_LEARNED = "the encoder's profile"


async def decide_matching(
    matching: Matching, job: Job, journal: Journal, decider: Decider, pace: Pace, progress: Progress
) -> None:
    """As `batch.run.decide_rows`. The journal keeps the model's distributions, and then what was learned."""
    if journal.has_verdicts() and not journal.fact(MATCHED):
        raise UsageError(f"{journal.path} is from a run without --match", "leave it out, or give --restart")
    journal.bind({MATCHED: f"{matching.agreement}", "--encoder": matching.encoder})
    card = await decider.describe(job.model)
    check_teacher(card)
    if "profile" in card.settings:
        raise UsageError("--match needs the model's own answers, and a profile stands before it", "run without it")

    async def ask(items: list[Item]) -> list[Distributions]:
        await decide_rows(job, journal, _Noting(decider, journal), pace, progress, only=items)
        return [json.loads(journal.fact(_note(item.state)) or "{}") for item in items]

    if not journal.fact(_LEARNED):
        reads = dict.fromkeys(job.questions, ReadStage(step="read", options=Options()))  # as any batch asks
        found = await matching.learn(job, await identify(decider, job.model), reads, ask, progress, for_table=True)
        for line in (
            found.lines if found else [f"Too few rows for --match: it takes {fewest_rows(matching.agreement)}."]
        ):
            progress.say(line)
        journal.bind({_LEARNED: found.profile.model_dump_json() if found and found.profile.encoder else "null"})
        journal.save()
    if (learned := journal.fact(_LEARNED)) != "null":
        decider = await asyncio.to_thread(_StandingIn, decider, Profile.model_validate_json(learned or ""))
    await decide_rows(job, journal, decider, pace, progress)


def _note(state: object) -> str:
    return f"what the model said of {digest(state)}"


class _Noting(Wrapping):
    """Keeps each whole distribution, of which a verdict has only the top."""

    def __init__(self, inner: Decider, journal: Journal) -> None:
        super().__init__(inner)
        self._journal = journal

    async def decide(self, request: Request) -> Reply:
        reply = await self._inner.decide(request)
        if not self._journal.fact(_note(request.state)):
            named = {name: answer.probabilities for name, answer in reply.answers.items()}
            said = {name: [named[name][each] for each in asked.outcomes] for name, asked in request.questions.items()}
            self._journal.bind({_note(request.state): json.dumps(said)})
        return reply


class _StandingIn(Wrapping):
    """Follows the profile, and still passes for the model that the run is bound to, which has no profile or gates."""

    def __init__(self, inner: Decider, profile: Profile) -> None:
        super().__init__(inner)
        self._gated = Gated(Worded(inner, profile.fingerprint), profile)

    async def decide(self, request: Request) -> Reply:
        reply = await self._gated.decide(request)
        answers = {name: _ungated(answer) for name, answer in reply.answers.items()}
        return reply.model_copy(update={"answers": answers, "x_profile": None})


def _ungated(answer: Answer) -> Answer:
    """The encoder's step says who answered. A read's steps would be taken for the server's own defaults."""
    steps = answer.x_steps if answer.x_steps == ["encoder"] else None
    return answer.model_copy(update={"x_gate": None, "x_certified": None, "x_steps": steps})
