"""What differs on Windows and on a Mac, simulated here."""

import io
import json
import os
import platform
import runpy
import socket
import sys

import pytest

from oneletter.server.run import _bind
from tests.support.asking import decide, request
from tests.support.commands import command
from tests.support.servers import ROOT


def test_the_decision_log_needs_no_call_that_windows_lacks(start_shim, tmp_path, monkeypatch):
    log = tmp_path / "log.jsonl"
    shim = start_shim(record=log)
    monkeypatch.setattr(sys, "platform", "win32")
    for name in ("geteuid", "pread", "fchmod"):
        monkeypatch.delattr(os, name)
    for state in ("first", "second"):
        decide(shim, request(state))
        log.chmod(0o666)  # the mode that Windows reports for every writable file
    assert [json.loads(line)["request"]["state"] for line in log.read_text().splitlines()] == ["first", "second"]


@pytest.mark.parametrize(("system", "reuses"), [("linux", True), ("win32", False)])
def test_on_windows_a_second_server_cannot_take_the_port(system, reuses, monkeypatch):
    monkeypatch.setattr(sys, "platform", system)
    with _bind("127.0.0.1", 0) as listener:
        assert bool(listener.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)) == reuses


def test_redirected_output_holds_labels_that_the_code_page_lacks(shim_url, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", output)
    assert command("ask", "A bill.", "Which team?", "-o", "請求", "-o", "配送", "--endpoint", shim_url) == 0
    assert "請求" in output.buffer.getvalue().decode()


@pytest.mark.parametrize(("machine", "version"), [("x86_64", "15.1"), ("arm64", "13.6")])
def test_a_mac_that_torch_has_left_behind_is_pointed_to_llama_server(machine, version, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(platform, "mac_ver", lambda: (version, ("", "", ""), machine))
    ensure = runpy.run_path(str(ROOT / "scripts/environment.py"))["ensure"]
    ensure.__globals__["FOLDER"] = tmp_path
    with pytest.raises(SystemExit, match="--llama"):
        ensure("local")
