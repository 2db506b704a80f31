"""A dry run: what a table would cost, and which rows would fail. The model reads nothing."""

import asyncio
from dataclasses import dataclass, field

from oneletter.batch.asker import unaskable
from oneletter.batch.job import Item, Job
from oneletter.batch.journal import scratch
from oneletter.batch.output import Output
from oneletter.batch.run import Pace, checked_items
from oneletter.concurrency import for_each
from oneletter.decide.connect import Target, open_decider
from oneletter.decide.decider import Decider
from oneletter.decide.retrying import Retrying
from oneletter.errors import InvalidRequest, TooLarge, UsageError
from oneletter.progress import Progress


@dataclass(frozen=True, slots=True)
class Misfit:
    row: int
    reason: str


@dataclass
class Estimate:
    rows: int = 0
    distinct: int = 0
    input_tokens: int = 0
    """For one read of each question, over the distinct rows that fit."""
    misfits: list[Misfit] = field(default_factory=list)


def estimate(job: Job, output: Output | None, target: Target, pace: Pace, progress: Progress) -> Estimate:
    found = Estimate()
    reasons: dict[bytes, str] = {}

    def is_first(item: Item) -> bool:
        found.rows += 1
        return (item.row.number,) in db.execute("SELECT row FROM firsts WHERE key = ?", (item.key,))

    async def inspect_all() -> None:
        async def inspect(item: Item) -> None:
            if isinstance(cost := await _cost(job, decider, item), int):
                found.input_tokens += cost
            else:
                reasons[item.key] = cost
            advance()

        async with open_decider(target) as opened:
            decider = Retrying(opened, pace.retry_for_s, progress)
            await decider.describe(job.model)
            with progress.counting("Counting", found.distinct) as advance:
                await for_each(job.items(), inspect, pace.concurrency, wanted=is_first, gradually=True)

    with scratch() as db:
        db.execute("CREATE TABLE firsts (key BLOB PRIMARY KEY, row INTEGER) WITHOUT ROWID")
        pairs = ((item.key, item.row.number) for item in checked_items(job, output))
        found.distinct = db.executemany("INSERT OR IGNORE INTO firsts VALUES (?, ?)", pairs).rowcount
        asyncio.run(inspect_all())
    if reasons:
        found.misfits = [Misfit(item.row.number, reasons[item.key]) for item in job.items() if item.key in reasons]
    return found


async def _cost(job: Job, decider: Decider, item: Item) -> int | str:
    """The row's tokens, or why it cannot be decided."""
    if verdict := unaskable(item.state):
        return str(verdict.error)
    try:
        inspection = await decider.inspect(job.request(item.state))
    except InvalidRequest as error:
        if any(problem.type == "not_inspectable" for problem in error.problems):
            raise UsageError("this model's prompt is written by another server, so --dry-run cannot count it") from None
        return error.message
    except TooLarge as error:
        return error.message
    if inspection.fits:
        return inspection.input_tokens
    longest = max(question.tokens for question in inspection.questions.values())
    return f"the prompt is {longest} tokens and the limit is {inspection.max_prompt_tokens}"
