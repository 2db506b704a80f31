"""A results file while it is being written: rows are appended one by one, and a killed run is picked up again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from oneletter.bench.manifest import Manifest, manifest_path, now, read_manifest
from oneletter.bench.rows import ResultRow, read_rows
from oneletter.bench.tasks import Task
from oneletter.engines.embedded.formats import way_back
from oneletter.errors import UsageError
from oneletter.files import check_outputs, locked, replacing
from oneletter.jsonl import append_line, drop_cut_line

_ELSEWHERE = "give another --results, or delete that run"


@dataclass
class ResultsFile:
    path: Path
    manifest: Manifest
    done: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    refused: int = 0
    models: set[str] = field(default_factory=set)

    def note(self, row: ResultRow) -> None:
        self.done.add(row.task_id)
        if row.refused:
            self.refused += 1
        elif not row.ok and row.hit_cap is None:  # a written answer that is cut off or unreadable is a result
            self.failed.add(row.task_id)
        if row.ok and row.model:
            self.models.add(row.model)
        if row.fingerprint and not self.manifest.fingerprint:
            self.save(fingerprint=row.fingerprint)

    def stranger(self, row: ResultRow, reply: Mapping[str, object]) -> str | None:
        """Why the row cannot join this run, if another model, prompt or profile answered it."""
        if row.fingerprint and self.manifest.fingerprint not in (None, row.fingerprint):
            return f"the server's fingerprint changed from {self.manifest.fingerprint} to {row.fingerprint}"
        if row.ok and self.models and row.model not in self.models:
            return f"the server's model changed from {min(self.models)} to {row.model}"
        card = self.manifest.server or {}
        if row.ok and "traits" in card:  # a server of the first release names neither these nor its profile
            if (reply.get("x_traits") or {}) != card["traits"]:
                return "the model's checkpoint, or how it is read, changed"
            # A raw request follows no profile, nor does one in another wording than the profile's.
            unbound = any(map(self.manifest.request_options.get, ("raw", "wording")))
            followed = reply.get("x_profile")
            if followed != card.get("settings", {}).get("profile") and (followed or not unbound):
                return "the server's profile changed"
        return None

    def append(self, row: ResultRow) -> None:
        append_line(self.path, row.to_line())
        self.note(row)

    def save(self, **changes: object) -> None:
        counts = {"n_attempted": len(self.done), "n_refused": self.refused, "n_failed": len(self.failed)}
        progress = {**counts, "resolved_models": sorted(self.models)}
        self.manifest = self.manifest.model_copy(update=progress | changes)
        self.manifest.write(self.path)

    def close(self, stopped: str | None) -> None:
        whole = not stopped and len(self.done) == self.manifest.n_planned
        self.save(stopped=stopped, finished_utc=(self.manifest.finished_utc or now()) if whole else None)

    def forget_failures(self) -> None:
        """Take out the rows that record a fault of the server, so that their items are asked again."""
        with replacing(self.path) as draft, draft.open("wb") as file:
            file.writelines(row.to_line() + b"\n" for row in read_rows(self.path) if row.task_id not in self.failed)
        retried = self.manifest.n_retried + len(self.failed)
        self.done, self.failed = self.done - self.failed, set()
        self.save(n_retried=retried, finished_utc=None)


def _cards_differ(old: Mapping[str, object], new: Mapping[str, object]) -> bool:
    """The first release kept no traits, and kept the default model's card whichever model was asked."""
    same_model = old.get("model") == new.get("model")
    return same_model and any(old[part] != new.get(part) for part in ("settings", "traits") if part in old)


def _steps(manifest: Manifest) -> dict[str, object]:
    """The options, less the wording: the fingerprint tells that, whether it was asked for or was the default."""
    return {name: value for name, value in manifest.request_options.items() if name != "wording"}


def _difference(old: Manifest, new: Manifest, *, answered: bool) -> str | None:
    """How two runs differ. Until something has answered, a wrong address or model name may still be put right."""
    known = bool(old.fingerprint and new.fingerprint)
    differences = {
        "other tasks": old.dataset_hash != new.dataset_hash,
        "another --method": answered and old.method != new.method,
        "other --options": answered and _steps(old) != _steps(new),
        "another --max-tokens": answered and old.max_tokens != new.max_tokens,
        "another --model": answered and old.requested_model != new.requested_model,
        "the options in another order": answered and old.requests_hash != new.requests_hash,
        "another model or prompt": answered and known and old.fingerprint != new.fingerprint,
        "another --endpoint": answered and not known and old.endpoint != new.endpoint,
        "other server settings": answered and _cards_differ(old.server or {}, new.server or {}),
    }
    return next((what for what, differs in differences.items() if differs), None)


def _resume(path: Path, planned: Manifest, tasks: Mapping[str, Task]) -> ResultsFile:
    old = read_manifest(path)
    if old is None:
        raise UsageError(f"{path} exists, and without {manifest_path(path).name} it cannot be resumed", f"{_ELSEWHERE}")
    if what := _difference(old, planned, answered=False):
        raise UsageError(f"{path} holds a run with {what}", f"{_ELSEWHERE}")
    drop_cut_line(path)
    journal = ResultsFile(path, old)
    for row in read_rows(path, tasks) if path.stat().st_size else ():
        journal.note(row)
    answered = journal.done != journal.failed
    if what := _difference(journal.manifest, planned, answered=answered):
        back = way_back(*((each.server or {}).get("traits") for each in (old, planned)))
        raise UsageError(f"{path} holds a run with {what}", f"{back}; or {_ELSEWHERE}" if back else _ELSEWHERE)
    if not answered:
        journal.manifest = planned.model_copy(update={"n_retried": old.n_retried})
    elif planned.concurrency > old.concurrency and not old.finished_utc:  # the most in flight; each row has its own
        journal.manifest = journal.manifest.model_copy(update={"concurrency": planned.concurrency})
    return journal


def _check_manifest_is_free(path: Path) -> None:
    """`run` and `run.jsonl` have the same manifest, so only one of them can be a run."""
    manifest = manifest_path(path)
    ours = read_manifest(path)  # refuses a file of that name that is not ours
    stem = manifest.name.removesuffix(".manifest.json")
    for name in [f"{stem}.jsonl", stem] if ours else [f"{stem}.jsonl"]:
        if name != path.name and (other := path.parent / name).is_file():
            raise UsageError(f"{path} would share {manifest.name} with {other}", "give another --results")


@contextmanager
def open_results(path: Path, planned: Manifest, tasks: Mapping[str, Task]) -> Iterator[ResultsFile]:
    """The run at `path` if it is the planned one, or a new run if there is none. Anything else is refused."""
    path.parent.mkdir(parents=True, exist_ok=True)
    check_outputs([path])
    with locked(manifest_path(path.resolve()), "wait for it, or give another --results"):
        if path.exists() and path.stat().st_size:
            yield _resume(path, planned, tasks)
        else:
            _check_manifest_is_free(path)
            planned.write(path)
            path.touch()
            yield ResultsFile(path, planned)
