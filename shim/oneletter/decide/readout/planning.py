"""Posing a question in every prompt that it may need, before any is read."""

from collections.abc import Sequence
from dataclasses import dataclass

from oneletter.decide.readout.effort import Effort
from oneletter.decide.readout.prompter import Posed, Prompter
from oneletter.letters import pages
from oneletter.letters.orders import plan_orders
from oneletter.letters.wording import NONE_OF_THESE
from oneletter.wire.request import Choice, Question


@dataclass(frozen=True)
class Planned:
    name: str
    question: Question
    poses: list[Posed]
    """One for each option order. For a long list they stand in for its final, with the longest options in it."""
    reserve: int
    """The further tokens that a prompt for reasoning needs, with one to think in."""
    pages: list[Posed]
    pager: Prompter
    """The pages' prompter, whose layout may not be the request's."""

    @property
    def length(self) -> int:
        return max([posed.length + self.reserve for posed in self.poses] + [page.length for page in self.pages])


async def plan(prompter: Prompter, effort: Effort, reserve: int, name: str, question: Question) -> Planned:
    options = effort.wording.options(question)
    everyone = range(len(options))
    if not effort.wording.pages(question):
        return Planned(name, question, await pose_orders(prompter, effort, question, everyone), reserve, [], prompter)
    dealt = pages.deal(question.outcomes)
    pager = await prompter.for_pages(sum(map(len, options)) // len(dealt))
    longest = pages.finalists(question.outcomes, [{each: len(options[each]) for each in page} for page in dealt])
    final = await pose_orders(prompter, effort, question, longest)
    return Planned(name, question, final, reserve, [await pager.pose(question, options, page) for page in dealt], pager)


async def pose_orders(prompter: Prompter, effort: Effort, question: Question, among: Sequence[int]) -> list[Posed]:
    """The question with these of its options, in each order that it may be read in."""
    options, names = effort.wording.options(question), question.outcomes
    orders = [list(among)]
    if effort.orders > 1 and isinstance(question, Choice):  # reordering yes/no or a scale makes answers worse
        shuffles = plan_orders([names[each] for each in among], effort.orders)
        orders = [[among[place] for place in shuffle] for shuffle in shuffles]
    if effort.none_of_these:
        orders = [[*order, len(options)] for order in orders]
        options.append(NONE_OF_THESE)
    return [await prompter.pose(question, options, order, spare=place > 0) for place, order in enumerate(orders)]
