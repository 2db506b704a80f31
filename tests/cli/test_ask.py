import io
import json

import pytest

from oneletter.errors import UsageError
from oneletter.http import root_url
from oneletter.settings import load_settings
from tests.support.asking import QUEUE, STATE, answer
from tests.support.commands import command
from tests.support.servers import free_port


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = command(*arguments)
        return status, *capsys.readouterr()

    return run


def test_options_and_levels_from_the_terminal(run, shim_url):
    code, out, _ = run("ask", STATE, "Which?", "-o", "billing=money", "-o", "refund", "--endpoint", shim_url)
    assert (code, out.splitlines()[0]) == (0, "answer: refund")
    out = run("ask", STATE, "How?", "-l", "calm", "-l", "refund", "--endpoint", shim_url)[1]
    assert out.splitlines()[0] == "answer: refund (score 0.95, counted from 0)"


def test_a_questions_file_and_standard_input_with_no_server(run, shim, fake_url, tmp_path, monkeypatch):
    (tmp_path / "q.json").write_text(json.dumps({"q": QUEUE}), encoding="utf-16")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(STATE.encode())))
    _, out, _ = run("ask", "-", "--questions", str(tmp_path / "q.json"), "--vllm", fake_url, "--json")
    assert json.loads(out)["answers"]["q"] == answer(shim, QUEUE)


def test_a_failure_is_one_line(run, shim, fake_url):
    for arguments, says in [
        (["ask", STATE, "Is it?", "--endpoint", f"http://127.0.0.1:{free_port()}"], "cannot connect"),
        (["ask", STATE, "--vllm", fake_url], "give a question"),
        (["ask", STATE, "Is it \udcff?", "--vllm", fake_url], "the question is not text"),
        (["ask", STATE, "--questions", "absent.yaml", "--vllm", fake_url], "absent.yaml"),
        (["serve", "--vllm", fake_url, "--port", str(shim.base_url.port)], "choose another --port"),
        (["serve", "--vllm", fake_url, "--port", "many"], "--port (SHIM_PORT)"),
    ]:
        code, out, error = run(*arguments)
        assert (code != 0, out, error.count("\n")) == (True, "", 1)
        assert says in error


def test_a_flag_outranks_a_variable(monkeypatch):
    monkeypatch.setenv("SHIM_TIMEOUT", "7")
    assert (load_settings(timeout=None).timeout, load_settings(timeout="9").timeout) == (7, 9)


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_vllm_may_be_named_by_any_of_its_urls(suffix):
    assert root_url(f"http://127.0.0.1:1/llm{suffix}") == "http://127.0.0.1:1/llm"


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "http://a:secret@127.0.0.1"])
def test_an_unusable_address_is_refused_without_being_repeated(url):
    with pytest.raises(UsageError) as refusal:
        root_url(url)
    assert "secret" not in str(refusal.value)
