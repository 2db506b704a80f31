"""`python -m benchmarks.page`, which measures docs/performance.md."""

import importlib.util
import re
import sys

import pytest

from benchmarks import page
from tests.support.servers import listens

STAND_IN = """\
import http.server, sys

class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(200)

http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Healthy).serve_forever()
"""


def test_every_section_is_a_benchmark():
    for section in page.SECTIONS.values():
        assert importlib.util.find_spec(f"benchmarks.{section.command.split()[0]}")


@pytest.mark.slow
def test_it_goes_on_after_a_failure_and_stops_its_engines(tmp_path, monkeypatch, capfd):
    (tmp_path / "engine.py").write_text(STAND_IN)
    monkeypatch.setenv("ONELETTER_TEST_VLLM_SERVE", f"{sys.executable} {tmp_path / 'engine.py'}")
    monkeypatch.delenv("ONELETTER_TEST_DRY_CHECKPOINT", raising=False)
    monkeypatch.setitem(page.SECTIONS, "broken", page.Section("count --vllm {vllm.url}"))

    assert page.run(["broken", "wide", "count"], trial=True) == ["broken", "wide"]
    printed = capfd.readouterr().out
    assert "unrecognized arguments: --vllm" in printed
    assert "ONELETTER_TEST_DRY_CHECKPOINT is not set" in printed
    assert re.search(r"\| 2,000 \|.*\n\ncount: \d+ s with its engines; \d+ CPUs, .* commit \w+", printed)
    assert not listens(int(re.search(r"127\.0\.0\.1:(\d+)", printed)[1]))
