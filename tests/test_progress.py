"""What a long job says in a log, what another thread can see of it, and stopping it."""

import io
import threading

import pytest
from rich.console import Console

from oneletter.errors import Stopped
from oneletter.progress import Progress, Status


class Log(Progress):
    def __init__(self):
        super().__init__()
        self.lines = []
        self.has_three = threading.Event()

    def say(self, message):
        self.lines.append(message)
        if len(self.lines) == 3:
            self.has_three.set()


def test_a_step_that_reports_nothing_is_logged_again_and_again(monkeypatch):
    monkeypatch.setattr("oneletter.progress._LOG_EVERY_S", 0)
    monkeypatch.setattr("oneletter.progress._CHECK_EVERY_S", 0.01)
    log = Log()
    threads = threading.active_count()
    with log.steps("Calibrating", 20) as begin:
        begin(3, "topic: testing")
        assert log.has_three.wait(30)
    assert log.lines[-1] == "Calibrating: 3 of 20, topic: testing"
    assert threading.active_count() <= threads


def test_a_quick_job_logs_nothing():
    log = Log()
    with log.counting("Embedding", 2) as advance:
        advance(2)
    assert log.lines == []


def test_a_job_that_is_not_shown_has_a_status_and_stops_at_its_next_report():
    progress = Progress(shown=False)
    with progress.steps("Calibrating", 2) as begin:
        begin(1, "topic")
        progress.stop()
        with pytest.raises(Stopped):
            begin(2, "urgent")
    assert progress.status == Status("Calibrating", 1, 2, "topic")
    with pytest.raises(Stopped), progress.counting("Embedding", 5):
        pass


@pytest.mark.parametrize(
    ("status", "text"),
    [
        (Status("Writing"), "Writing"),
        (Status("Tokens", 1200, None, "3.00 a second"), "Tokens: 1,200, 3.00 a second"),
        (Status("Calibrating", 0, 20), "Calibrating: 0 of 20"),
    ],
)
def test_a_status_reads_as_one_line(status, text):
    assert str(status) == text


def test_a_bar_within_a_step_takes_its_place_for_a_while(monkeypatch):
    terminal = io.StringIO()
    monkeypatch.setattr("oneletter.progress.stderr", Console(file=terminal, force_terminal=True, width=100))
    progress = Progress()
    with progress.steps("Teaching the encoder") as begin:
        with progress.counting("Reading", 2) as advance:
            advance(2)
        assert progress.status == Status("Teaching the encoder")
        begin(0, "[b]topic: testing")
    shown = terminal.getvalue()
    assert shown.rindex("2/2") < shown.rindex("[b]topic: testing")
