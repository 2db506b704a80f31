"""JevBench's four axes and its composite, as versions 1.2 and 1.3 of the board define them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Literal

from oneletter.bench.items import ScoredItem
from oneletter.report import stats

EndpointKind = Literal["gpu", "cpu", "demo", "api"]

DEFAULT_PRICE = 0.15
_WEIGHTS = {"easy": 0.14, "standard": 0.28, "judge": 0.28, "hard": 0.30}
# For each whole tier, private items included: how many items have each number of options.
_OPTION_COUNTS = {
    "easy": {2: 18, 4: 13, 5: 41},
    "standard": {2: 32, 4: 40, 5: 12, 6: 12},
    "judge": {2: 68, 9: 78},
    "hard": {2: 77, 3: 26, 4: 73, 5: 38, 6: 6},
}
_LATENCY: dict[EndpointKind, tuple[int, float, str]] = {
    "gpu": (2, 0.15, "the server is on your own GPU, so latency is doubled and 0.15 s added"),
    "cpu": (2, 0.15, "the server is on your own CPU, so latency is doubled and 0.15 s added"),
    "demo": (2, 0, "the server is a demo endpoint, so latency is doubled"),
    "api": (1, 0, "the server is a production API, so latency counts as measured"),
}


@dataclass(frozen=True)
class Assumptions:
    endpoint_kind: EndpointKind = "gpu"
    price_in_per_m: float | None = None
    price_out_per_m: float | None = None
    cost_axis: float | None = None


@dataclass(frozen=True)
class Board:
    intelligence_v12: float
    intelligence_v13: float
    ece: float | None
    mean_tvd: float | None
    calibration: float | None
    p50_s: float | None
    p95_s: float | None
    speed: float | None
    usd_per_1000: float | None
    cost_axis_from_tokens: float | None
    cost: float | None
    score_v12: float | None
    score_v13: float | None
    assumptions: list[str]


def _clip(value: float) -> float:
    return min(100.0, max(0.0, value))


def weighted(values: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """Over the tiers that there are."""
    return fmean(list(values.values()), [weights[tier] for tier in values])


def _above_chance(tier: str, accuracy: float) -> float:
    counts = _OPTION_COUNTS[tier]
    chance = fmean([1 / options for options in counts], list(counts.values()))
    return _clip(100 * (accuracy - chance) / (1 - chance))


def _calibration(ece: float | None, tvd: float | None) -> float | None:
    if ece is None:
        return None
    return stats.mean([max(0.0, 100 * (1 - 2 * ece)), None if tvd is None else 100 * (1 - tvd)])


def _speed(percentiles: Sequence[float], kind: EndpointKind) -> float:
    factor, added, _ = _LATENCY[kind]
    return fmean(_clip(100 - 20 * math.log10(max(factor * s + added, 1e-9) / 0.1)) for s in percentiles)


def _price(items: Sequence[ScoredItem], assumed: Assumptions) -> tuple[float | None, str]:
    """USD per 1,000 decisions, and where that comes from."""
    unpriced = assumed.price_in_per_m is None and assumed.price_out_per_m is None
    costs = [item.cost_usd for item in items if item.outcome == "answered"]
    if unpriced and all(costs) and (recorded := stats.mean(costs)):
        return 1000 * recorded, "the cost is the one recorded in the rows"
    read, written = stats.mean(item.input_tokens for item in items), stats.mean(item.output_tokens for item in items)
    if not read:
        return None, "the rows count no tokens, so there is no cost and no composite; assume one with --cost-axis"
    price_in = DEFAULT_PRICE if assumed.price_in_per_m is None else assumed.price_in_per_m
    price_out = assumed.price_out_per_m or 0
    said = f"a price of ${price_in:g} per million input tokens and ${price_out:g} per million output tokens"
    said += "; that is a placeholder, so give your model's list price with --price-in-per-m" if unpriced else ""
    usd = (read * price_in + (written or 0) * price_out) / 1000
    return (usd, said) if usd > 0 else (None, f"{said}, and the board cannot score a cost of zero")


def _composite(*axes: float | None) -> float | None:
    known = [max(1.0, axis) for axis in axes if axis is not None]
    return geometric_mean(known) if len(known) == len(axes) else None


def _caveats(tiers: Mapping[str, Sequence[ScoredItem]]) -> list[str]:
    absent = [tier for tier in _WEIGHTS if tier not in tiers]
    items = [item for held in tiers.values() for item in held]
    unasked = sum(item.outcome == "unasked" for item in items)
    caveats = {
        f"there is no {' or '.join(absent)} tier, so the others share its weight: this is not a board row": absent,
        f"the {unasked} items that have no row count as wrong": unasked,
        "latency was measured with several requests in flight, and the board sends one at a time": any(
            (item.concurrency or 1) > 1 for item in items
        ),
    }
    return [caveat for caveat, applies in caveats.items() if applies]


def score_board(items: Sequence[ScoredItem], assumed: Assumptions) -> Board | None:
    """None unless some items belong to JevBench's tiers. Those that were never asked count as wrong."""
    tiers = {tier: held for tier in _WEIGHTS if (held := [i for i in items if i.tier == tier and i.gold is not None])}
    if not tiers:
        return None
    accuracy = {tier: fmean(item.correct for item in held) for tier, held in tiers.items()}
    v12 = 100 * weighted(accuracy, _WEIGHTS)
    v13 = weighted({tier: _above_chance(tier, share) for tier, share in accuracy.items()}, _WEIGHTS)

    hard = tiers.get("hard", [])
    ece = stats.ece(stats.reliability((item.top, item.correct) for item in hard if item.top is not None))
    tvd = stats.mean(item.tvd for item in hard)
    calibration = _calibration(ece, tvd)

    timed = [item.latency_s for item in items if item.tier in ("standard", "judge") and item.latency_s is not None]
    percentiles = [stats.percentile(timed, q) for q in (0.5, 0.95) if timed]
    speed = _speed(percentiles, assumed.endpoint_kind) if timed else None

    usd, priced = _price([item for item in items if item.tier in _WEIGHTS], assumed)
    cost = from_tokens = None if usd is None else _clip(100 - 30 * math.log10(usd / 0.001))
    if assumed.cost_axis is not None:
        cost = assumed.cost_axis
        priced = f"a Cost axis of {cost:g}" + (f"; the tokens give {from_tokens:.2f} at {priced}" if usd else "")

    score_v13 = _composite(v13, calibration, speed, cost)
    return Board(
        intelligence_v12=v12,
        intelligence_v13=v13,
        ece=ece,
        mean_tvd=tvd,
        calibration=calibration,
        p50_s=percentiles[0] if timed else None,
        p95_s=percentiles[1] if timed else None,
        speed=speed,
        usd_per_1000=usd,
        cost_axis_from_tokens=from_tokens,
        cost=cost,
        score_v12=_composite(v12, calibration, speed, cost),
        score_v13=None if score_v13 is None else score_v13 * min(1, v13 / 50) ** 2,
        assumptions=[f"{_LATENCY[assumed.endpoint_kind][2]} (--endpoint-kind)", priced, *_caveats(tiers)],
    )
