"""Teach the encoder to stand in for a model, and test how often they agree. No file is touched here.

It learns from a random sample, and then from the rows that it is least sure of, which would go to the model anyway.
Only then is a second random sample asked about: its size was fixed at the start, and it is tested once.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr
from scipy.stats import hypergeom

from oneletter.calibrate.certificate import CONFIDENCE, errors_allowed, plan_thresholds, rows_needed
from oneletter.calibrate.fitting import MIN_ROWS, Ints
from oneletter.calibrate.heads import Embedded, fit_encoder
from oneletter.calibrate.policy import Answers, automated, most_probable
from oneletter.calibrate.procedure import Evidence
from oneletter.decide.gates.correction import Floats
from oneletter.decide.gates.ladder import EncoderStage, Hunch
from oneletter.decide.gates.profile import Match
from oneletter.wire.reply import Agreement

_ROUNDS = 3
_ROWS_AN_OUTCOME = 8
_FIRST_ROWS = (200, 3000)
_DIFFERENCES_HELD = 40  # at the bound; a rate three quarters as high then passes about half of the time
_NO_ANSWER = -1

Teacher = Callable[[Ints], Awaitable[Mapping[str, Floats]]]
"""The model's distributions on these rows, for each question. A row that it cannot answer has zeros."""


@dataclass(frozen=True)
class Sizes:
    first: int
    """The first sample, and the most in each later round."""
    held: int

    @classmethod
    def of(cls, rows: int, outcomes: int, agreement: float) -> "Sizes | None":
        """None for a table too small to show that agreement and still have rows left."""
        if rows < fewest_rows(agreement):
            return None
        first = min(max(_FIRST_ROWS[0], _ROWS_AN_OUTCOME * outcomes, rows // 50), _FIRST_ROWS[1], rows // 4)
        wanted = max(rows // 12, 3 * rows_needed(1 - agreement))
        return cls(first, min(wanted, round(_DIFFERENCES_HELD / (1 - agreement)), rows // 3))

    @property
    def most_asked(self) -> int:
        return (1 + _ROUNDS) * self.first + self.held


def fewest_rows(agreement: float) -> int:
    return max(4 * rows_needed(1 - agreement), 10 * MIN_ROWS)


@dataclass(frozen=True)
class Pupil:
    """One question, with every row that was drawn."""

    outcomes: tuple[str, ...]
    embedded: Embedded


@dataclass(frozen=True)
class Draws:
    """Two independent random orders of the table's rows, or their beginnings."""

    to_learn: Ints
    to_test: Ints
    for_table: bool
    """Whether the promise is for the table's own remaining rows, or for new ones from the same source."""


@dataclass(frozen=True)
class Taught:
    """`stage` stops the rows that `match` covers. Without a match, the encoder has earned nothing."""

    stage: EncoderStage | None
    match: Match | None
    fitted_rows: int


async def teach(
    pupils: Mapping[str, Pupil], draws: Draws, sizes: Sizes, agreement: float, teacher: Teacher
) -> dict[str, Taught]:
    # New rows are like the table's as they were before the hard ones were picked out, so theirs are set aside first.
    pool = draws.to_learn if draws.for_table else _without(draws.to_learn, draws.to_test[: sizes.held])
    allowed = errors_allowed(sizes.held, 1 - agreement)
    asked = pool[: sizes.first]
    said = dict(await teacher(asked))
    for rounds_left in range(_ROUNDS, -1, -1):
        fits = {name: await asyncio.to_thread(_fit, pupils[name], asked, said[name], sizes.first) for name in pupils}
        unsure = _least_sure(pupils, fits, _without(pool, asked), allowed, sizes)
        if not rounds_left or len(unsure) < MIN_ROWS:
            break
        more = await teacher(unsure)
        asked, said = np.append(asked, unsure), {name: np.concatenate([said[name], more[name]]) for name in said}
    held = _without(draws.to_test, asked)[: sizes.held]
    said = dict(await teacher(held))
    left = _without(_without(pool, asked), held) if draws.for_table else None
    return {
        name: Taught(*_test(pupils[name], fit, held, said[name], left, agreement), len(asked))
        if fit
        else Taught(None, None, len(asked))
        for name, fit in fits.items()
    }


_Fitted = tuple[EncoderStage, Answers]


def _without(rows: Ints, others: Ints) -> Ints:
    return rows[~np.isin(rows, others)]


def _against(pupil: Pupil, hunch: Hunch, said: Floats) -> Answers:
    """The encoder's answers, of which those are wrong that are not the model's."""
    labels = np.where(said.any(axis=1), most_probable(said, pupil.outcomes), _NO_ANSWER)
    return Evidence(pupil.outcomes, labels, np.ones(len(labels), dtype=np.bool_), {}).guesses(hunch)


def _fit(pupil: Pupil, rows: Ints, said: Floats, fair: int) -> _Fitted | None:
    """The stage, and its cross-validated answers on the first sample: the later rows are no fair measure."""
    answered = np.asarray(said.any(axis=1))
    fair = int(answered[:fair].sum())
    if fair < MIN_ROWS:
        return None
    stage, hunch = fit_encoder(pupil.embedded[rows[answered]], said[answered])
    return stage, _against(pupil, Hunch(hunch.probabilities[:fair], hunch.unfamiliar[:fair]), said[answered][:fair])


def _gating(pupil: Pupil, stage: EncoderStage, rows: Ints) -> Floats:
    hunch = stage.judge(pupil.embedded.vectors[rows])
    return np.where(hunch.unfamiliar, 0, hunch.probabilities.max(axis=1))


def _least_sure(
    pupils: Mapping[str, Pupil], fits: Mapping[str, _Fitted | None], rows: Ints, allowed: Ints, sizes: Sizes
) -> Ints:
    """Up to half of the rows that the encoder looks set to pass on, and never so many that too few are left to test."""
    shares = {name: automated(fit[1], allowed) for name, fit in fits.items() if fit}
    hopeful = [name for name in shares if shares[name]] or list(shares)
    if not hopeful:
        return rows[:0]
    tops = [_gating(pupils[name], fit[0], rows) for name in hopeful if (fit := fits[name])]
    passed_on = (1 - min(shares[name] for name in hopeful)) * len(rows)
    count = min(sizes.first, int(passed_on / 2), max(len(rows) - 2 * sizes.held, 0))
    return rows[np.argsort(np.min(tops, axis=0), kind="stable")[:count]]


def _test(
    pupil: Pupil, fit: _Fitted, held: Ints, said: Floats, left: Ints | None, agreement: float
) -> tuple[EncoderStage | None, Match | None]:
    """Thresholds in an order that was planned without the held-out rows, until one fails."""
    stage, unseen = fit
    allowed = errors_allowed(len(held), 1 - agreement)
    answers = _against(pupil, stage.judge(pupil.embedded.vectors[held]), said)
    others = None if left is None else _gating(pupil, stage, left)
    promise = Agreement(min_agreement=agreement, confidence=CONFIDENCE, rows=len(held))
    best: tuple[EncoderStage | None, Match | None] = None, None
    for threshold in plan_thresholds(unseen.gating, unseen.wrong, allowed, len(pupil.outcomes)):
        taken = answers.gating >= threshold
        match = Match(agreement=promise, answered=int(taken.sum()), differed=int(answers.wrong[taken].sum()))
        if _luck(match, None if others is None else int((others >= threshold).sum())) > 1 - CONFIDENCE:
            break
        best = stage.model_copy(update={"stop": threshold}), match
    return best


def _luck(match: Match, left: int | None) -> float:
    """The chance of so few differences, were the promise only just broken: on new rows, or on the `left` of a table."""
    share = 1 - match.agreement.min_agreement
    chance = float(bdtr(match.differed, match.answered, share))
    if not left:
        return chance
    # A lucky sample leaves more than its share of the differences in the rest of a small table.
    differing = match.differed + math.floor(share * left + 1e-9) + 1
    return max(chance, float(hypergeom.cdf(match.differed, match.answered + left, differing, match.answered)))
