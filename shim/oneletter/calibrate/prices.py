"""What each step costs, from the prompts' lengths and before anything is read.

The engine's own count of computed tokens depends on what happened to be in its cache. A price is what a server under
steady traffic computes for a new state: every token from the state on, since what comes before it is always the same.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean

from oneletter.calibrate.journal import ReadsFile
from oneletter.calibrate.reading import Query
from oneletter.concurrency import all_of
from oneletter.decide.decider import Decider
from oneletter.errors import InvalidRequest
from oneletter.wire.reply import ReadStep
from oneletter.wire.request import Request, Text

_ROWS_PRICED = 32
_AT_ONCE = 8
_LEAST_SHARE = 0.2
_LEAST_ORDERS = 2


async def quote(decider: Decider, query: Query, states: Sequence[Text], sharing: int, journal: ReadsFile) -> None:
    """Note the mean price of one read. `sharing` questions are asked of a state, and compute it once between them."""
    assert journal.source is not None
    model, options = journal.source.model, query.options.model_copy(update={"priority": "bulk"})

    async def price(state: Text) -> float | None:
        request = Request(state=state, model=model, questions=dict(query.questions), x_options=options)
        try:
            seen = await decider.inspect(request)
        except InvalidRequest:  # reading the row will say why
            return None
        prefix = seen.questions[query.name].prefix_tokens
        if prefix is None or not seen.fits:
            return None
        # A reread follows the read, which has left the state in the cache.
        share = 0 if options.reread else 1 if options.reason or options.layout == "options-first" else 1 / sharing
        again = (seen.questions[query.name].pages or 0) if options.layout == "options-first" else 0  # after each page
        return seen.input_tokens - prefix - (1 - share - again) * seen.state_tokens

    found = await all_of([partial(price, state) for state in states[:_ROWS_PRICED]], _AT_ONCE)
    if prices := [each for each in found if each is not None]:
        journal.set_price(query.key, round(fmean(prices), 2))


def affordable(
    asked: Mapping[ReadStep, Query], plain: Query, journal: ReadsFile, budget: float | None, *, encoder: bool
) -> dict[ReadStep, Query]:
    """The steps that the budget could give to a fifth of the rows. Calibrating a step reads every row with it."""
    unit, prices = journal.price(plain.key), {step: journal.price(query.key) for step, query in asked.items()}
    if budget is None or not unit or None in prices.values():
        return dict(asked)
    costs = {step: (price or 0) / unit for step, price in prices.items()}
    if "reread" in costs:
        costs["reread"] = _LEAST_ORDERS * costs["reread"] + costs.get("read", 0)
    first = min(costs, key=costs.__getitem__)
    spare = budget if encoder else budget - costs[first]
    return {
        step: query
        for step, query in asked.items()
        if _LEAST_SHARE * costs[step] <= spare or (step == first and not encoder)
    }
