"""What each job does when its server stumbles, and when it stays down."""

import itertools
import json
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.asking import DAMAGED, decide, request
from tests.support.commands import command
from tests.support.servers import running_shim

ROWS = 6
TABLE = ["t.csv", "--questions", "q.json", "--column", "text"]
JOBS = {
    "batch": ["batch", *TABLE, "--out", "out.csv", "--prefix", "x"],
    "dry run": ["batch", *TABLE, "--dry-run", "--prefix", "x"],
    "calibrate": ["calibrate", *TABLE, "--out", "p.json", "--max-error", "10%", "--steps", "read"],
    "replay": ["replay", "log.jsonl", "--check"],
}


class Stumbling:
    """The shim, behind a proxy that fails the calls to one route that it is told to."""

    def __init__(self, app):
        self.app, self.statuses, self.passed = app, iter(()), 0
        self.route = None

    async def __call__(self, scope, receive, send):
        watched = scope.get("path", "") == self.route
        if watched and (status := next(self.statuses, None)):
            await send({"type": "http.response.start", "status": status, "headers": [(b"retry-after", b"0")]})
            await send({"type": "http.response.body", "body": b""})
            return
        self.passed += watched
        await self.app(scope, receive, send)


@pytest.fixture
def job(fake_url, start_shim, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("oneletter.calibrate.outputs.write_report", lambda *_: None)
    Path("q.json").write_text(json.dumps({"q": DAMAGED}))
    Path("t.csv").write_text("text,q\n" + "".join(f"row {n},{'yes' if n % 2 else 'no'}\n" for n in range(ROWS)))
    recording = start_shim(record=tmp_path / "log.jsonl")
    for number in range(ROWS):
        decide(recording, request(f"row {number}"))

    create, proxies = servers.create_app, []
    monkeypatch.setattr(servers, "create_app", lambda *given: proxies.append(Stumbling(create(*given))) or proxies[0])
    with running_shim(vllm=fake_url) as url:

        def run(arguments, statuses):
            proxies[0].statuses, proxies[0].passed = iter(statuses), 0
            proxies[0].route = "/inspect" if "--dry-run" in arguments else "/v1/systemone"
            status = command(*arguments, "--endpoint", url, "--concurrency", "1")
            return status, capsys.readouterr().err, proxies[0].passed

        yield run


@pytest.mark.parametrize("name", JOBS)
def test_a_job_outlasts_a_passing_failure_and_logs_its_progress(job, name, monkeypatch):
    monkeypatch.setattr("oneletter.progress._LOG_EVERY_S", 0)
    code, said, answered = job(JOBS[name], [429, None, 502, None, 503, None, 429])
    assert (code, answered) == (0, ROWS), said
    assert f"{ROWS} of {ROWS}" in said


@pytest.mark.parametrize("name", JOBS)
def test_a_lasting_failure_stops_a_job_and_loses_nothing(job, name):
    code, said, _ = job([*JOBS[name], "--retry-for", "0.2"], itertools.chain([None, None], itertools.repeat(502)))
    assert code == 1 and "stopped after 0.2 s" in said
    code, _, answered = job(JOBS[name], [])
    assert (code, answered) == (0, ROWS - 2 if name in ("batch", "calibrate") else ROWS)


@pytest.mark.parametrize("name", JOBS)
def test_a_wrong_key_is_not_waited_out(job, name):
    code, said, answered = job(JOBS[name], [401])
    assert (code, answered) == (1, 0) and "401" in said


def test_bench_never_asks_twice_by_the_harnesss_rule(job):
    bench = ["bench", "--tasks", *TABLE, "--results", "run.jsonl"]
    code, _, answered = job(bench, [None, 502, None, 429])
    statuses = [json.loads(line)["status_code"] for line in Path("run.jsonl").read_text().splitlines()]
    assert (code, answered, statuses) == (3, 2, [200, 502, 200, 429])
