"""Figures for each true label, and the sentences with which a summary and an audit lead."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from oneletter.errors import printable


class Judged(NamedTuple):
    """One labelled row, and what became of it."""

    label: str
    right: bool
    automated: bool


@dataclass(frozen=True)
class OptionFigures:
    """The measured rows whose true label is `option`."""

    option: str
    rows: int
    right: int
    automated: int
    wrong: int
    """Automated, with another answer: the option's misses."""

    def is_missed(self, max_error: float) -> bool:
        """Whether it mostly gets another answer, or is automated wrongly far more often than the bound suggests."""
        mostly_lost = 2 * self.right < self.rows
        far_over_bound = self.wrong > max(1, 3 * max_error * self.automated)
        return self.rows > 1 and (mostly_lost or far_over_bound)


def option_figures(outcomes: Sequence[str], judged: Iterable[Judged] | Counter[Judged]) -> list[OptionFigures]:
    counts = Counter(judged)
    figures = []
    for option in outcomes:
        right_and_automated = counts[Judged(option, right=True, automated=True)]
        wrong_and_automated = counts[Judged(option, right=False, automated=True)]
        right = right_and_automated + counts[Judged(option, right=True, automated=False)]
        wrong = wrong_and_automated + counts[Judged(option, right=False, automated=False)]
        automated = right_and_automated + wrong_and_automated
        figures.append(OptionFigures(option, right + wrong, right, automated, wrong_and_automated))
    return figures


def renamed(options: Sequence[OptionFigures], names: Mapping[str, str]) -> list[OptionFigures]:
    """The same figures, under these names where an option has one."""
    return [replace(option, option=names.get(option.option, option.option)) for option in options]


def count_missed(options: Sequence[OptionFigures], names: Sequence[str]) -> tuple[int, int]:
    """How many of these options' rows were missed, and how many rows they have."""
    chosen = [option for option in options if option.option in names]
    return sum(option.wrong for option in chosen), sum(option.rows for option in chosen)


def worst_and_commonest(options: Sequence[OptionFigures], rows: int) -> list[str]:
    """What an overall figure can hide: the option that fares worst, and the score of a model that knows nothing.

    `rows` includes those whose label is no option.
    """
    present = [option for option in options if option.rows]
    if not present:
        return []
    lines = []
    worst = max(present, key=_badness)
    if worst.right < worst.rows:
        name = printable(worst.option)
        line = f"The worst option is {name}: {worst.right:,} of its {worst.rows:,} rows were answered right"
        if any(option.automated for option in present):
            line += f", with {worst.wrong:,} automated as something else"
        lines.append(f"{line}.")
    commonest = max(present, key=lambda option: option.rows)
    share = commonest.rows / rows
    lines.append(f"Always answering {printable(commonest.option)} would be right on {share:.0%} of rows.")
    return lines


def _badness(option: OptionFigures) -> tuple[float, float]:
    """The share that is missed, and then the share that is wrong. One more row keeps a single row from deciding."""
    rows = option.rows + 1
    return option.wrong / rows, (option.rows - option.right) / rows
