"""Saying why nothing is certified, and what it would take."""

import math
from collections.abc import Sequence

import numpy as np

from oneletter.calibrate.misses import rows_of
from oneletter.calibrate.predictions import SKIPPED, CalibrationData, Predictions
from oneletter.calibrate.risk_control import p_value, rows_needed
from oneletter.calibrate.thresholds import Goal, Thresholds, count_misses, reaches
from oneletter.policy.cascade import Mask
from oneletter.report.blocks import as_percent


def why_untestable(data: CalibrationData, held_out: Mask, goal: Goal, most_share: float) -> str | None:
    """Why these rows could certify nothing, whatever the model says. None if they could.

    `most_share` is the largest share of a plain table that would be held out.
    """
    return _too_few_rows(data, goal, most_share) or _too_few_rare_rows(data, held_out, goal)


def why_failed(held_out: Predictions, first_step: Thresholds, goal: Goal, names: Sequence[str]) -> str:
    """Which bound the first step of the test did not show."""
    for target, count in zip(goal.misses, count_misses(held_out, first_step, goal), strict=True):
        if p_value(count) > goal.risk:
            return (
                f"even at the strictest thresholds, {count.losses} of {count.rows} held out of "
                f"{rows_of(target.options(names))} were missed, which does not show {as_percent(target.max_miss)}; "
                "label more rows"
            )
    wrong = held_out.wrong[reaches(held_out, first_step)]
    if not len(wrong):
        return "no held-out answer was sure enough to act on; label more rows"
    needed = rows_needed(goal.max_error, goal.risk)
    return (
        f"{wrong.sum()} of the {len(wrong)} surest held-out answers were wrong, which does not show "
        f"{as_percent(goal.max_error)} (that takes {needed} with none wrong, and more with some); "
        "label more rows or accept more error"
    )


def _too_few_rows(data: CalibrationData, goal: Goal, most_share: float) -> str | None:
    needed = rows_needed(goal.max_error, goal.risk)
    needed_in_all = math.ceil(needed / most_share)
    if data.certifying is not None:
        needed_in_all = 2 * needed  # every other row of a sample is a certifying one
    need = (
        f"a bound of {as_percent(goal.max_error)} needs at least {needed_in_all} independent rows "
        f"({needed} held out, all right), and more if the model makes mistakes"
    )

    labels = np.unique(data.labels[data.is_random & (data.labels != SKIPPED)])
    if len(labels) == 0:
        return f"rows picked for review are not a fair sample; drawn at random, {need}"
    if len(labels) == 1:
        return f"every row has the label {data.names[labels[0]]!r}; with at least two labels among them, {need}"
    if goal.test_rows < needed:
        return f"there are {data.is_random.sum()} independent rows, and {need}"
    return None


def _too_few_rare_rows(data: CalibrationData, held_out: Mask, goal: Goal) -> str | None:
    """Too few rows for the default bound are also too few to certify the rare answers alone, at up to 20% error."""
    labels = data.labels[data.is_random]
    for target in goal.misses:
        needed = rows_needed(target.max_miss, goal.risk)
        present = int(target.rows(data.labels[held_out]).sum())
        if present >= needed:
            continue
        more = math.ceil((needed - present) * len(labels) / goal.test_rows)
        reason = (
            f"to miss at most {as_percent(target.max_miss)} of {rows_of(target.options(data.names))}, {needed} of "
            f"them must be held out, not {present}; label at least {more:,} more of them"
        )
        share = float(target.rows(labels).mean())
        if share:
            reason += f", which is about {math.ceil(more / share):,} more random rows"
        return reason
    return None
