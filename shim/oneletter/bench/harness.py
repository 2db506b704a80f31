"""The JevBench harness's rules: what it sends, what it accepts, and when it gives up."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from oneletter.bench.rows import ResultRow
from oneletter.bench.tasks import Task
from oneletter.letters.answers import top_outcome

QUESTION = "decision"
TIMEOUT_S = 120
MAX_STREAK = 3
_STRICT_SUM, _LENIENT_SUM = 0.001, 0.02


def request_body(task: Task, model: str) -> dict[str, Any]:
    question = {"type": task.type, "instructions": task.question.get("instructions")}
    if task.question.get("criteria") is not None:
        question["criteria"] = task.question["criteria"]
    return {"state": task.state, "model": model, "questions": {QUESTION: question}}


@dataclass(frozen=True)
class Returned:
    """What a reply with status 200 held: probabilities that are still unchecked, or why there are none."""

    probabilities: dict[str, Any] | None = None
    error: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    hit_cap: bool | None = None


def strict_json(data: str | bytes) -> object:
    """The value, or None where it is not JSON. NaN and Infinity, which would crash the harness, are not."""
    try:
        body = json.loads(data)
        json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return body


def _is_probability(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1


def read_reply(task: Task, body: dict[str, Any]) -> Returned:
    """The first stage. A miss here is a failure, and counts towards a stop."""
    answers = body.get("answers")
    answer = answers.get(QUESTION) if isinstance(answers, dict) else None
    if not isinstance(answer, dict) or answer.get("type") != task.type:
        return Returned(error=f"the reply has no {task.type} answer at answers.{QUESTION}")
    extras = {name: value for name, value in answer.items() if name.startswith("x_")}
    if task.type == "noul":
        if not _is_probability(yes := answer.get("noul")):
            return Returned(error="noul is not a number from 0 to 1")
        return Returned({"yes": yes, "no": 1 - yes}, extras=extras)
    if task.type == "choice" and answer.get("choice") not in task.labels:
        return Returned(error="choice is not one of the labels")
    if not isinstance(answer.get("probabilities"), dict):
        return Returned(error="probabilities is not an object")
    return Returned(answer["probabilities"], extras=extras)


def _schema_error(labels: Sequence[str], returned: dict[str, Any]) -> str | None:
    if set(returned) != set(labels):
        return "the keys are not exactly the labels"
    if not all(map(_is_probability, returned.values())):
        return "a value is not a number from 0 to 1"
    if abs((total := math.fsum(returned.values())) - 1) > _LENIENT_SUM:
        return f"the probabilities sum to {total:.4g}"
    return None


def judge(task: Task, returned: dict[str, Any] | None) -> dict[str, Any]:
    """The second stage, as fields of a row. A distribution that misses here is invalid, and so wrong."""
    error = None if returned is None else _schema_error(task.labels, returned)
    if returned is None or error:
        return {"valid": False, "correct": False, "strict_valid": False, "renormalized": False, "schema_error": error}
    total = math.fsum(returned.values())
    strict = abs(total - 1) <= _STRICT_SUM
    probs = {label: float(p) if strict else p / total for label, p in returned.items()}
    predicted = top_outcome(probs)
    return {
        "valid": True,
        "correct": None if task.expected is None else predicted == str(task.expected),
        "predicted": predicted,
        "ordinal_ev": math.fsum(int(level) * p for level, p in probs.items()) if task.type == "score" else None,
        "probs": probs,
        "strict_valid": strict,
        "renormalized": not strict,
    }


class StopRules:
    """A refusal costs one item. A 401, 403 or 429 ends the run, as do three other failures in a row."""

    def __init__(self) -> None:
        self._streak = 0

    def verdict(self, row: ResultRow) -> str | None:
        """Why the run must stop after this row, if it must."""
        if row.status_code in (401, 403, 429):
            fix = "wait, or lower --concurrency" if row.status_code == 429 else "set SHIM_API_KEY to the server's key"
            return f"{row.error} ({fix})"
        # A written answer that cannot be read is the model's doing, and says nothing against the server.
        reached_model = row.ok or row.hit_cap is not None
        self._streak = 0 if reached_model or row.status_code == 422 else self._streak + 1
        return f"{MAX_STREAK} failures in a row, the last: {row.error}" if self._streak >= MAX_STREAK else None
