"""The wheel, installed with no extras and used outside the checkout."""

import json
import subprocess
import sys
import zipfile

import pytest

from oneletter.cli import COMMANDS
from tests.support.servers import ROOT, client, shim_process


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


@pytest.mark.install
def test_the_base_install_runs_every_command(tmp_path, fake_url):
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    for folder in ("assets", "patches"):
        files = [file for file in (ROOT / folder).rglob("*") if file.is_file() and "__pycache__" not in file.parts]
        assert {f"oneletter/{file.relative_to(ROOT).as_posix()}" for file in files} <= packed

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env", check=True)
    python, oneletter = (tmp_path / "env/bin" / name for name in ("python", "oneletter"))
    run(*pip, "--python", python, "install", "--no-compile", "-c", ROOT / "constraints.txt", wheel, check=True)
    assert "No module named 'torch'" in run(python, "-c", "import torch").stderr

    listed = run(oneletter, "--help", cwd=tmp_path, check=True).stdout  # which imports each command
    assert all(f"\n  {command} " in listed for command in COMMANDS)
    assert "docker run" in run(oneletter, "up", "h100", "--dry-run", cwd=tmp_path, check=True).stdout
    embedded = run(oneletter, "serve", "--port", "0", cwd=tmp_path)
    assert (embedded.returncode, "`local` extra" in embedded.stderr) == (1, True)
    with shim_process("--vllm", fake_url, command=(oneletter, "serve"), cwd=tmp_path) as server:
        asked = run(oneletter, "ask", "It is damaged", "Is it damaged?", "--endpoint", server.url, "--json", check=True)
        assert json.loads(asked.stdout)["answers"]["answer"]["noul"] > 0.5
        with client(server.url) as shim:
            assert "<html" in shim.get("/").text


def test_serving_through_vllm_imports_nothing_heavy():
    script = "import sys, oneletter.cli.serve; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", script, check=True).stdout.split())
    assert loaded.isdisjoint({"torch", "transformers", "scipy", "matplotlib"})
