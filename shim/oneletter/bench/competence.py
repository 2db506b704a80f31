"""JevBench's competence per question type, from version 1.5 on: 0 is chance and 100 is perfect.

Its scorer and most of its items are not public, so this follows the published method and is an estimate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from oneletter.bench.board import weighted
from oneletter.bench.items import ScoredItem
from oneletter.bench.tasks import TYPES

RULES = (
    "A yes/no answer between 0.2 and 0.8 is wrong, and a score with no valid answer has the largest error, 1."
    " v1.6 clips at 0 and measures scores against always answering mid-scale; v1.7 also fails answers after 10 s."
)
NOTE = (
    "An estimate from public items, by the published method: the board adds sealed items, and its scorer is not public."
)
_WEIGHTS = {"easy": 0.1, "standard": 0.2, "judge": 0.3, "hard": 0.4, "": 1}
_YES, _NO = 0.8, 0.2
_DEADLINE_S = 10


@dataclass(frozen=True)
class Competence:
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
        return not (item.p_yes >= _YES if item.gold == "yes" else item.p_yes <= _NO)
    return not item.correct


def _chance_loss(item: ScoredItem, version: int) -> float:
    if item.type != "score":
        return 1 - 1 / item.n_labels
    gold, last = int(item.gold or 0), item.n_labels - 1
    return (fmean(abs(level - gold) for level in range(last + 1)) if version == 15 else abs(last / 2 - gold)) / last


def _competence(tiers: dict[str, list[ScoredItem]], version: int) -> float | None:
    """Accuracy above chance and error below chance are the same sum: one less our loss over chance's."""
    values = {
        tier: 100 * (1 - sum(_loss(item, version) for item in items) / chance)
        for tier, items in tiers.items()
        if (chance := sum(_chance_loss(item, version) for item in items))
    }
    if not values:
        return None
    return weighted(values, _WEIGHTS) if version == 15 else max(0.0, weighted(values, _WEIGHTS))


def competence(items: Sequence[ScoredItem]) -> dict[str, Competence]:
    """Over the items in JevBench's tiers; if there are none, over all the items as one tier."""
    scored = [item for item in items if item.gold is not None and item.n_labels > 1]
    tiered = [item for item in scored if item.tier in _WEIGHTS]
    found: dict[str, Competence] = {}
    for kind in TYPES:
        tiers: dict[str, list[ScoredItem]] = {}
        for item in tiered or scored:
            if item.type == kind:
                tiers.setdefault((item.tier or "") if tiered else "", []).append(item)
        if tiers:
            found[kind] = Competence(sum(map(len, tiers.values())), *(_competence(tiers, v) for v in (15, 16, 17)))
    return found
