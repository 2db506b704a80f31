"""Asking a server every item of a task set, and recording each answer as the JevBench harness would."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from pydantic import ValidationError

from oneletter.bench import harness
from oneletter.bench.harness import Returned, StopRules
from oneletter.bench.journal import ResultsFile, open_results
from oneletter.bench.manifest import Hardware, Manifest, now, read_manifest
from oneletter.bench.methods import Native, Written
from oneletter.bench.rows import Method, ResultRow, task_fields
from oneletter.bench.tasks import Task, dataset_hash, recognise
from oneletter.concurrency import for_each
from oneletter.decide.remote import error_from
from oneletter.decide.worded import wording_for
from oneletter.errors import EngineError, UsageError, printable
from oneletter.files import file_hash
from oneletter.http import Http, Response
from oneletter.progress import SILENT, Progress
from oneletter.wire.reply import Card

_PROBE_TIMEOUT_S = 30


@dataclass(frozen=True)
class BenchPlan:
    tasks: Sequence[Task]
    endpoint: str
    results: Path
    files: Sequence[Path] = ()
    key: str | None = field(default=None, repr=False)
    model: str | None = None
    method: Method = "readout"
    options: dict[str, Any] = field(default_factory=dict)
    max_tokens: int = 4096
    concurrency: int = 1
    timeout_s: float = harness.TIMEOUT_S
    limit: int | None = None
    retry_failed: bool = False
    raw_dir: Path | None = None
    hardware: str | None = None


async def _card(http: Http, model: str | None) -> Card | None:
    """A oneletter server's description of the model that it answers that name with. A peer has none."""
    path = f"/health?{urlencode({'model': model})}" if model else "/health"
    try:
        return Card.model_validate_json((await http.get(path, timeout_s=_PROBE_TIMEOUT_S)).body)
    except ValidationError:
        return None


def _worded(plan: BenchPlan, card: Card | None) -> tuple[Card | None, dict[str, Any]]:
    """The card and the options in this run's wording: the one asked for, or else the one that it began with."""
    begun = read_manifest(plan.results) if plan.results.is_file() and plan.results.stat().st_size else None
    wording = card and (plan.options.get("wording") or wording_for(card, begun.fingerprint if begun else None))
    if card is None or not isinstance(wording, str) or wording not in card.wordings:
        return card, plan.options
    return card.model_copy(update={"fingerprint": card.wordings[wording]}), plan.options | {"wording": wording}


async def _chat_model(http: Http) -> str:
    match (await http.get("/v1/models", timeout_s=_PROBE_TIMEOUT_S)).json():
        case {"data": [{"id": str(name)}]}:
            return name
    raise UsageError(f"{http.url} does not list exactly one model", "name one with --model")


def _manifest(plan: BenchPlan, url: str, model: str, card: Card | None) -> Manifest:
    data_hash = dataset_hash(plan.tasks)
    hashes = [file_hash(path) for path in plan.files]
    requests = sorted(json.dumps([task.id, task.state, task.question]) for task in plan.tasks)
    return Manifest(
        dataset_hash=data_hash,
        dataset=recognise(data_hash, hashes),
        requests_hash=hashlib.sha256("\n".join(requests).encode()).hexdigest(),
        task_files={path.name: digest for path, digest in zip(plan.files, hashes, strict=True)},
        method=plan.method,
        endpoint=url,
        requested_model=model,
        fingerprint=card.fingerprint if card else None,
        server=card.model_dump(mode="json", exclude={"traits"} - card.model_fields_set) if card else None,
        request_options=plan.options,
        max_tokens=None if plan.method == "readout" else plan.max_tokens,
        concurrency=plan.concurrency,
        timeout_s=plan.timeout_s,
        hardware=Hardware.detect(plan.hardware),
        n_planned=len(plan.tasks),
        started_utc=now(),
    )


@dataclass
class _Runner:
    plan: BenchPlan
    http: Http
    asker: Native | Written
    journal: ResultsFile
    advance: Callable[[], None]
    rules: StopRules = field(default_factory=StopRules)
    stopped: str | None = None
    last_error: str | None = None

    async def work(self, task: Task) -> None:
        """One try, by the harness's rule: a failure is a result."""
        row, reply = await self._ask(task)
        self.last_error = row.error or self.last_error
        if not (stop := self.journal.stranger(row, reply)):
            self.journal.append(row)
            self.advance()
        self.stopped = self.stopped or stop or self.rules.verdict(row)

    async def _ask(self, task: Task) -> tuple[ResultRow, dict[str, Any]]:
        request, response, started = self.asker.body(task), None, time.perf_counter()
        try:
            response = await self.http.post(self.asker.path, request)
        except EngineError as error:
            body, reading = None, Returned(error=error.message)
        latency_s = time.perf_counter() - started
        if response:
            body = harness.strict_json(response.body)
            reading = self._read(task, response, body)
        said = body if isinstance(body, dict) else {}
        status = response.status if response else None
        row = ResultRow(
            **task_fields(task),
            **harness.judge(task, reading.probabilities),
            ts=time.time(),
            status="failed" if reading.error else "ok",
            ok=not reading.error,
            probs_as_returned=reading.probabilities,
            probs_source="native" if self.plan.method == "readout" else "verbalized",
            model=str(said.get("model") or request["model"]),
            error=reading.error,
            status_code=status,
            latency_s=latency_s,
            usage=said["usage"] if isinstance(said.get("usage"), dict) else {},
            raw_sha256=self._keep_raw(task, {"request": request, "response": body, "http_status": status}),
            runtime=said.get("runtime"),
            method=self.plan.method,
            concurrency=self.plan.concurrency,
            fingerprint=str(said["x_fingerprint"]) if said.get("x_fingerprint") else None,
            extras=reading.extras,
            hit_cap=reading.hit_cap,
        )
        return row, said

    def _read(self, task: Task, response: Response, body: object) -> Returned:
        if response.status != 200:
            error = error_from(self.http.url, response)
            too_long = b"max_tokens_exceeded" in response.body and "max_tokens_exceeded" not in error.message
            return Returned(error=printable(error.message, 600) + (" (max_tokens_exceeded)" if too_long else ""))
        if not isinstance(body, dict):
            return Returned(error="the reply is not a JSON object, or holds NaN or Infinity")
        return self.asker.read(task, body)

    def _keep_raw(self, task: Task, exchange: dict[str, object]) -> str:
        raw = json.dumps(exchange, ensure_ascii=False).encode()
        if self.plan.raw_dir:
            self.plan.raw_dir.mkdir(parents=True, exist_ok=True)
            path = self.plan.raw_dir / f"{hashlib.sha256(task.id.encode()).hexdigest()}.json"
            try:
                path.write_bytes(raw)
            except OSError as error:
                raise UsageError(f"cannot write {path}: {error.strerror}") from None
        return hashlib.sha256(raw).hexdigest()


def _queue(plan: BenchPlan, journal: ResultsFile) -> Iterator[Task]:
    """What is left to ask. Earlier failures come last, so that three bad items cannot stop every resumption."""
    again = journal.failed if plan.retry_failed or not journal.manifest.finished_utc else set()
    if again:
        journal.forget_failures()
    left = [task for task in plan.tasks[: plan.limit] if task.id not in journal.done]
    return iter(sorted(left, key=lambda task: task.id in again))


async def run(plan: BenchPlan, progress: Progress = SILENT) -> Manifest:
    """Start the run, or resume it. The manifest's `stopped` says why, if the stop rules ended it."""
    async with aclosing(Http(plan.endpoint, key=plan.key, timeout_s=plan.timeout_s)) as http:
        asker: Native | Written
        if plan.method == "readout":
            card, options = _worded(plan, await _card(http, plan.model))
            asker = Native(plan.model or "jev-latest", options)
        else:
            model = plan.model or await _chat_model(http)
            card, asker = None, Written(model, plan.method == "reasoned", plan.max_tokens)
        planned = _manifest(plan, http.url, asker.model, card)
        with open_results(plan.results, planned, {task.id: task for task in plan.tasks}) as journal:
            queue = _queue(plan, journal)
            if journal.manifest.dataset:
                progress.say(f"Recognised by its hash: {journal.manifest.dataset}.")
            if journal.done:
                progress.say(f"Resuming: {len(journal.done)} of {len(plan.tasks)} items have a row.")
            with progress.counting("Items", len(plan.tasks), len(journal.done)) as advance:
                runner = _Runner(plan, http, asker, journal, advance)
                try:
                    await for_each(queue, runner.work, plan.concurrency, wanted=lambda _: not runner.stopped)
                finally:
                    if journal.failed and journal.failed == journal.done:
                        runner.stopped = runner.stopped or f"no item was answered: {runner.last_error}"
                    journal.close(runner.stopped)
            return journal.manifest
