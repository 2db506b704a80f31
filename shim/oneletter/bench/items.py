"""A run, reduced to the few numbers of each row that scores are made from, so that large runs fit in memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from oneletter.bench.manifest import Manifest, read_manifest
from oneletter.bench.rows import ResultRow, read_rows, task_fields
from oneletter.bench.tasks import QuestionType, Tags, Task, dataset_hash, recognise
from oneletter.errors import UsageError
from oneletter.jsonl import in_bulk

Outcome = Literal["answered", "invalid", "refused", "failed", "unasked"]


@dataclass(slots=True)
class ScoredItem:
    id: str
    tier: str | None
    family: str
    type: QuestionType | None
    n_labels: int
    tags: Tags
    state_hash: str | None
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
    if row.ok:
        return "answered" if row.probs else "invalid"
    return "refused" if row.refused else "failed"


def _share(value: object) -> float | None:
    return float(value) if isinstance(value, (int, float)) and 0 <= value <= 2 else None  # rounding can pass 1


def _measure(item: ScoredItem, probs: Mapping[str, float], gold_probs: Mapping[str, float] | None) -> None:
    """From the probabilities, not from what the row says of them."""
    item.top = top = max(probs.values())
    item.predicted = min([label for label, p in probs.items() if p == top])
    item.p_yes = probs["yes"] if item.type == "noul" else None
    if item.gold is None:
        return
    item.correct = item.predicted == item.gold
    item.brier = math.dist(list(probs.values()), [label == item.gold for label in probs]) ** 2
    if gold_probs:
        item.tvd = math.fsum(abs(p - gold_probs.get(label, 0)) for label, p in probs.items()) / 2
    if item.type == "score":
        item.ordinal_error = abs(math.fsum(int(level) * p for level, p in probs.items()) - int(item.gold))


def item_of(row: ResultRow) -> ScoredItem:
    counts, extras = row.counts, row.extras
    item = ScoredItem(
        id=row.task_id,
        tier=row.tier,
        family=row.family or "unnamed",
        type=row.question_type,
        n_labels=len(row.labels or ()),
        tags=row.tags,
        state_hash=row.state_hash,
        gold=row.gold,
        outcome=_outcome(row),
        latency_s=row.latency_s,
        input_tokens=counts.get("input_tokens", counts.get("prompt_tokens", row.input_tokens)),
        output_tokens=counts.get("output_tokens", counts.get("completion_tokens", row.output_tokens)),
        computed_tokens=counts.get("x_computed_tokens"),
        reads=counts.get("x_reads"),
        reasoning=ending if isinstance(ending := extras.get("x_reason"), str) else None,
        cost_usd=row.cost_usd,
        label_mass=_share(extras.get("x_label_mass")),
        none=_share(extras.get("x_none")),
        hit_cap=row.hit_cap,
        concurrency=row.concurrency,
        model=row.model if row.ok else None,
        fingerprint=row.fingerprint,
    )
    if row.ok and row.probs:
        _measure(item, row.probs, row.gold_probs)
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
        return max(len(self.items) + len(self.unasked), self.manifest.n_planned if self.manifest else 0)


@in_bulk()
def load_run(path: Path, tasks: Mapping[str, Task] | None = None) -> Run:
    items = [item_of(row) for row in read_rows(path, tasks)]
    seen = {item.id for item in items}
    absent = (task for task in (tasks or {}).values() if task.id not in seen)
    items += [item_of(ResultRow(**task_fields(task), attempted=False)) for task in absent]
    try:
        manifest = read_manifest(path)
    except UsageError:  # the harness's own manifest, say; the rows do not need one
        manifest = None
    dataset = recognise(dataset_hash(tasks.values())) if tasks and len(tasks) == 231 else None
    return Run(
        path,
        [item for item in items if item.outcome != "unasked"],
        [item for item in items if item.outcome == "unasked"],
        manifest,
        dataset or (manifest.dataset if manifest else None),
    )
