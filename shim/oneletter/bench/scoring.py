"""JevBench's scores of a run: its items, its competence per type, and the board's composite.

Its scorer and most of its items are not public, so this follows the published method and is an estimate.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Literal

from oneletter.bench.results import Manifest, ResultRow, read_manifest, read_rows, task_fields
from oneletter.bench.tasks import TYPES, QuestionType, Tags, Task, dataset_hash, recognise
from oneletter.errors import UsageError
from oneletter.jsonl import in_bulk
from oneletter.report import stats

Outcome = Literal["answered", "invalid", "refused", "failed", "unasked"]


@dataclass(slots=True)
class ScoredItem:
    """A results row, scored against its gold answer."""

    id: str
    tier: str | None
    family: str
    type: QuestionType | None
    n_labels: int
    tags: Tags
    state_hash: str | None
    levels: dict[str, str] | None
    gold: str | None
    outcome: Outcome
    latency_s: float | None
    input_tokens: int | None
    output_tokens: int | None
    computed_tokens: int | None
    reads: int | None
    reasoning: str | None
    cost_usd: float | None
    label_mass: float | None
    none: float | None
    hit_cap: bool | None
    concurrency: int | None
    model: str | None
    fingerprint: str | None
    # The rest needs a valid answer, and the errors need a gold one too.
    predicted: str | None = None
    correct: bool = False
    top: float | None = None
    p_yes: float | None = None
    brier: float | None = None
    tvd: float | None = None
    ordinal_error: float | None = None


def _outcome(row: ResultRow) -> Outcome:
    if not row.attempted:
        return "unasked"
    if row.ok and row.probs:
        return "answered"
    if row.ok:
        return "invalid"
    if row.refused:
        return "refused"
    return "failed"


def _share(value: object) -> float | None:
    if isinstance(value, (int, float)) and 0 <= value <= 2:  # rounding can pass 1
        return float(value)
    return None


def _score_probabilities(item: ScoredItem, probs: Mapping[str, float], gold_probs: Mapping[str, float] | None) -> None:
    """Fill in the prediction and its errors. They are computed again, whatever the row recorded."""
    item.top = top = max(probs.values())
    item.predicted = min([label for label, p in probs.items() if p == top])
    if item.type == "noul":
        item.p_yes = probs["yes"]
    if item.gold is None:
        return
    item.correct = item.predicted == item.gold
    item.brier = math.dist(list(probs.values()), [label == item.gold for label in probs]) ** 2
    if gold_probs:
        item.tvd = math.fsum(abs(p - gold_probs.get(label, 0)) for label, p in probs.items()) / 2
    if item.type == "score":
        item.ordinal_error = abs(math.fsum(int(level) * p for level, p in probs.items()) - int(item.gold))


def score_row(row: ResultRow) -> ScoredItem:
    counts, extras = row.counts, row.extras
    reasoning = extras.get("x_reason")
    if not isinstance(reasoning, str):
        reasoning = None
    item = ScoredItem(
        id=row.task_id,
        tier=row.tier,
        family=row.family or "unnamed",
        type=row.question_type,
        n_labels=len(row.labels or ()),
        tags=row.tags,
        state_hash=row.state_hash,
        levels=row.levels,
        gold=row.gold,
        outcome=_outcome(row),
        latency_s=row.latency_s,
        input_tokens=counts.get("input_tokens", counts.get("prompt_tokens", row.input_tokens)),
        output_tokens=counts.get("output_tokens", counts.get("completion_tokens", row.output_tokens)),
        computed_tokens=counts.get("x_computed_tokens"),
        reads=counts.get("x_reads"),
        reasoning=reasoning,
        cost_usd=row.cost_usd,
        label_mass=_share(extras.get("x_label_mass")),
        none=_share(extras.get("x_none")),
        hit_cap=row.hit_cap,
        concurrency=row.concurrency,
        model=row.model if row.ok else None,
        fingerprint=row.fingerprint,
    )
    if row.ok and row.probs:
        _score_probabilities(item, row.probs, row.gold_probs)
    return item


@dataclass(frozen=True)
class Run:
    path: Path
    items: list[ScoredItem]
    unasked: list[ScoredItem]  # known only where the tasks are given
    manifest: Manifest | None
    dataset: str | None

    @property
    def planned(self) -> int:
        known = len(self.items) + len(self.unasked)
        if self.manifest:
            return max(known, self.manifest.n_planned)
        return known


@in_bulk()
def load_run(path: Path, tasks: Mapping[str, Task] | None = None) -> Run:
    items = [score_row(row) for row in read_rows(path, tasks)]
    seen = {item.id for item in items}
    absent = (task for task in (tasks or {}).values() if task.id not in seen)
    items += [score_row(ResultRow(**task_fields(task), attempted=False)) for task in absent]
    try:
        manifest = read_manifest(path)
    except UsageError:  # the harness's own manifest, say; the rows do not need one
        manifest = None
    dataset = None
    if tasks and len(tasks) == 231:  # hashing is slow, and only JevBench's 231 public items can be recognised
        dataset = recognise(dataset_hash(tasks.values()))
    if manifest and not dataset:
        dataset = manifest.dataset
    return Run(
        path,
        [item for item in items if item.outcome != "unasked"],
        [item for item in items if item.outcome == "unasked"],
        manifest,
        dataset,
    )


RULES = (
    "A yes/no answer between 0.2 and 0.8 is wrong, and a score with no valid answer has the largest error, 1."
    " v1.6 clips at 0 and measures scores against always answering mid-scale; v1.7 also fails answers after 10 s."
)
NOTE = (
    "An estimate from public items, by the published method: the board adds sealed items, and its scorer is not public."
)
_COMPETENCE_WEIGHTS = {"easy": 0.1, "standard": 0.2, "judge": 0.3, "hard": 0.4, "": 1}
_YES, _NO = 0.8, 0.2
_DEADLINE_S = 10


@dataclass(frozen=True)
class Competence:
    """The score on `n` items under the rules of JevBench v1.5, v1.6 and v1.7."""

    n: int
    v15: float | None
    v16: float | None
    v17: float | None


def _loss(item: ScoredItem, version: int) -> float:
    if item.outcome != "answered" or (version >= 17 and (item.latency_s or 0) > _DEADLINE_S):
        return 1
    if item.ordinal_error is not None:
        return item.ordinal_error / (item.n_labels - 1)
    if item.p_yes is not None:
        if item.gold == "yes":
            return item.p_yes < _YES
        return item.p_yes > _NO
    return not item.correct


def _chance_loss(item: ScoredItem, version: int) -> float:
    """The loss of guessing. For a score, v1.5 guesses any level, and later versions guess the middle."""
    if item.type != "score":
        return 1 - 1 / item.n_labels
    gold = int(item.gold or 0)
    last = item.n_labels - 1
    if version == 15:
        return fmean(abs(level - gold) for level in range(last + 1)) / last
    return abs(last / 2 - gold) / last


def _competence(tiers: dict[str, list[ScoredItem]], version: int) -> float | None:
    """One minus the ratio of our loss to chance's. That is accuracy above chance, or a score's error below it."""
    values = {}
    for tier, items in tiers.items():
        chance_loss = sum(_chance_loss(item, version) for item in items)
        if chance_loss:
            loss = sum(_loss(item, version) for item in items)
            values[tier] = 100 * (1 - loss / chance_loss)
    if not values:
        return None
    score = _weighted_mean(values, _COMPETENCE_WEIGHTS)
    if version == 15:
        return score
    return max(0.0, score)


def competence(items: Sequence[ScoredItem]) -> dict[str, Competence]:
    """Over the items in JevBench's tiers; if there are none, over all the items as one tier."""
    scored = [item for item in items if item.gold is not None and item.n_labels > 1]
    tiered = [item for item in scored if item.tier in _COMPETENCE_WEIGHTS]
    found: dict[str, Competence] = {}
    for kind in TYPES:
        tiers: dict[str, list[ScoredItem]] = {}
        for item in tiered or scored:
            if item.type != kind:
                continue
            tier = ""
            if tiered and item.tier:
                tier = item.tier
            tiers.setdefault(tier, []).append(item)
        if tiers:
            count = sum(map(len, tiers.values()))
            found[kind] = Competence(count, _competence(tiers, 15), _competence(tiers, 16), _competence(tiers, 17))
    return found


EndpointKind = Literal["gpu", "cpu", "demo", "api"]

DEFAULT_PRICE = 0.15
_AXIS_WEIGHTS = {"easy": 0.14, "standard": 0.28, "judge": 0.28, "hard": 0.30}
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
    """The four axes of JevBench's leaderboard and their composite, under the rules of v1.2 and v1.3."""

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


def _weighted_mean(values: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """A tier that is absent from `values` gives its weight to the others."""
    return fmean(list(values.values()), [weights[tier] for tier in values])


def _above_chance(tier: str, accuracy: float) -> float:
    counts = _OPTION_COUNTS[tier]
    chance = fmean([1 / options for options in counts], list(counts.values()))
    return _clip(100 * (accuracy - chance) / (1 - chance))


def _calibration(ece: float | None, tvd: float | None) -> float | None:
    if ece is None:
        return None
    from_ece = max(0.0, 100 * (1 - 2 * ece))
    if tvd is None:
        return from_ece
    return fmean([from_ece, 100 * (1 - tvd)])


def _speed(percentiles: Sequence[float], kind: EndpointKind) -> float:
    factor, added, _ = _LATENCY[kind]
    return fmean(_clip(100 - 20 * math.log10(max(factor * s + added, 1e-9) / 0.1)) for s in percentiles)


def _price(items: Sequence[ScoredItem], assumed: Assumptions) -> tuple[float | None, str]:
    """USD per 1,000 decisions, and where that comes from."""
    unpriced = assumed.price_in_per_m is None and assumed.price_out_per_m is None
    costs = [item.cost_usd for item in items if item.outcome == "answered"]
    recorded = stats.mean(costs)
    if unpriced and all(costs) and recorded:
        return 1000 * recorded, "the cost is the one recorded in the rows"

    input_tokens = stats.mean(item.input_tokens for item in items)
    output_tokens = stats.mean(item.output_tokens for item in items) or 0
    if not input_tokens:
        return None, "the rows count no tokens, so there is no cost and no composite; assume one with --cost-axis"
    price_in = DEFAULT_PRICE if assumed.price_in_per_m is None else assumed.price_in_per_m
    price_out = assumed.price_out_per_m or 0
    basis = f"a price of ${price_in:g} per million input tokens and ${price_out:g} per million output tokens"
    if unpriced:
        basis += "; that is a placeholder, so give your model's list price with --price-in-per-m"
    usd = (input_tokens * price_in + output_tokens * price_out) / 1000
    if usd <= 0:
        return None, f"{basis}, and the board cannot score a cost of zero"
    return usd, basis


def _composite(*axes: float | None) -> float | None:
    known = [max(1.0, axis) for axis in axes if axis is not None]
    if len(known) < len(axes):
        return None
    return geometric_mean(known)


def _caveats(tiers: Mapping[str, Sequence[ScoredItem]]) -> list[str]:
    caveats = []
    absent = [tier for tier in _AXIS_WEIGHTS if tier not in tiers]
    if absent:
        caveats.append(
            f"there is no {' or '.join(absent)} tier, so the others share its weight: this is not a board row"
        )
    items = [item for members in tiers.values() for item in members]
    unasked = sum(item.outcome == "unasked" for item in items)
    if unasked:
        caveats.append(f"the {unasked} items that have no row count as wrong")
    if any((item.concurrency or 1) > 1 for item in items):
        caveats.append("latency was measured with several requests in flight, and the board sends one at a time")
    return caveats


def score_board(items: Sequence[ScoredItem], assumed: Assumptions) -> Board | None:
    """None unless some items belong to JevBench's tiers. Those that were never asked count as wrong."""
    tiers = {}
    for tier in _AXIS_WEIGHTS:
        members = [item for item in items if item.tier == tier and item.gold is not None]
        if members:
            tiers[tier] = members
    if not tiers:
        return None
    accuracy = {tier: fmean(item.correct for item in members) for tier, members in tiers.items()}
    v12 = 100 * _weighted_mean(accuracy, _AXIS_WEIGHTS)
    v13 = _weighted_mean({tier: _above_chance(tier, share) for tier, share in accuracy.items()}, _AXIS_WEIGHTS)

    hard = tiers.get("hard", [])
    ece = stats.ece(stats.reliability((item.top, item.correct) for item in hard if item.top is not None))
    tvd = stats.mean(item.tvd for item in hard)
    calibration = _calibration(ece, tvd)

    latencies = [item.latency_s for item in items if item.tier in ("standard", "judge") and item.latency_s is not None]
    p50 = p95 = speed = None
    if latencies:
        p50 = stats.percentile(latencies, 0.5)
        p95 = stats.percentile(latencies, 0.95)
        speed = _speed([p50, p95], assumed.endpoint_kind)

    usd, price_basis = _price([item for item in items if item.tier in _AXIS_WEIGHTS], assumed)
    cost_from_tokens = None
    if usd is not None:
        cost_from_tokens = _clip(100 - 30 * math.log10(usd / 0.001))
    cost, cost_basis = cost_from_tokens, price_basis
    if assumed.cost_axis is not None:
        cost = assumed.cost_axis
        cost_basis = f"a Cost axis of {cost:g}"
        if cost_from_tokens is not None:
            cost_basis += f"; the tokens give {cost_from_tokens:.2f} at {price_basis}"

    score_v13 = _composite(v13, calibration, speed, cost)
    if score_v13 is not None:
        score_v13 *= min(1, v13 / 50) ** 2  # v1.3's penalty for an Intelligence under 50
    return Board(
        intelligence_v12=v12,
        intelligence_v13=v13,
        ece=ece,
        mean_tvd=tvd,
        calibration=calibration,
        p50_s=p50,
        p95_s=p95,
        speed=speed,
        usd_per_1000=usd,
        cost_axis_from_tokens=cost_from_tokens,
        cost=cost,
        score_v12=_composite(v12, calibration, speed, cost),
        score_v13=score_v13,
        assumptions=[f"{_LATENCY[assumed.endpoint_kind][2]} (--endpoint-kind)", cost_basis, *_caveats(tiers)],
    )
