"""Reading a long list: pages of a few options each, then a final among every page's best.

Small models seldom choose a label past Z, and find an option more often on a short page than on a full one.
"""

import math
from collections.abc import Mapping, Sequence

from oneletter.letters.answers import logsumexp

MOST_UNPAGED = 26
PAGE = 13
FINALISTS_A_PAGE = 2
MOST_FINALISTS = 25  # so that "none of these" is Z at the latest
RULE = (MOST_UNPAGED, PAGE, FINALISTS_A_PAGE, MOST_FINALISTS)

Scores = Mapping[int, float]
"""Logprobs, by option."""


def deal(names: Sequence[str]) -> list[list[int]]:
    """The pages, as indexes into `names`.

    The sorted names are dealt out like cards. So where an option was listed does not matter, and look-alikes land on
    different pages, to meet in the final.
    """
    ranked = sorted(range(len(names)), key=names.__getitem__)
    count = math.ceil(len(names) / PAGE)
    return [ranked[first::count] for first in range(count)]


def finalists(names: Sequence[str], pages: Sequence[Scores]) -> list[int]:
    """Each page's best, sorted by name. Where the runners-up do not all fit, the most probable of them."""
    entrants = [
        (place, -page[option], names[option], option)
        for page in map(_normalised, pages)
        for place, option in enumerate(sorted(page, key=lambda each: (-page[each], names[each]))[:FINALISTS_A_PAGE])
    ]
    return sorted((option for *_, option in sorted(entrants)[:MOST_FINALISTS]), key=names.__getitem__)


def combine(pages: Sequence[Scores], final: Scores) -> list[float]:
    """A logit for every option, in the question's order.

    A page's finalists tie it to the final: an option that went no further stands to them as it did on its page.
    """
    logits: dict[int, float] = {}
    for page in pages:
        through = [option for option in page if option in final]
        shift = logsumexp([final[option] for option in through]) - logsumexp([page[option] for option in through])
        for option, logprob in page.items():
            logits[option] = final.get(option, logprob + shift)
    return [logits[option] for option in range(len(logits))]


def _normalised(page: Scores) -> Scores:
    total = logsumexp(list(page.values()))
    return {option: logprob - total for option, logprob in page.items()}
