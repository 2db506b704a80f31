"""What a user asks of a calibration, checked alike for the command and the library."""

import math
import os
from collections.abc import Sequence

from oneletter.calibrate.matching import Matching
from oneletter.calibrate.procedure import Goal
from oneletter.decide.gates.encoder import DEFAULT_ENCODER
from oneletter.decide.gates.ladder import LADDER
from oneletter.errors import UsageError
from oneletter.settings import load_settings
from oneletter.wire.reply import Step


def share_from(name: str, given: str | float, most: float) -> float:
    text = str(given)
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = 0
    if not 1e-6 <= share <= most:
        raise UsageError(f"{name} must be a share above 0 and up to {most:g}, such as 0.2 or 20%")
    return share


def encoder_from(given: str | os.PathLike[str] | None) -> str:
    return os.fspath(given or load_settings().encoder or DEFAULT_ENCODER)


def matching_from(given: str | float, encoder: str | os.PathLike[str] | None) -> Matching:
    agreement = share_from("--match", given, 0.999)
    if agreement < 0.5:
        raise UsageError("--match is the share of answers that must agree with the model, such as 95%")
    return Matching(round(agreement, 6), encoder_from(encoder))


def goal_from(
    max_error: str | float, holdout: str | float, person_cost: float, budget: float | None, suspend: bool = True
) -> Goal:
    for name, reads in (("--person-cost", person_cost), ("--budget", budget or 0)):
        if not 0 <= reads < math.inf:
            raise UsageError(f"{name} must be a number, from 0 up")
    bound, held = share_from("--max-error", max_error, 0.5), share_from("--holdout", holdout, 0.9)
    return Goal(bound, held, person_cost, budget, suspends=suspend)


def steps_from(given: str | Sequence[str]) -> Sequence[Step]:
    listed = given.split(",") if isinstance(given, str) else given
    names = {name.strip().lower() for name in listed} - {"person"}
    if not names or names - set(LADDER):
        raise UsageError(f"--steps takes some of {', '.join(LADDER)}, with commas between them")
    return [step for step in LADDER if step in names]
