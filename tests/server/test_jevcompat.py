import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("engine", "keys"), [pytest.param("vllm", [None, "a-key"], marks=pytest.mark.live), ("llama", ["a-key"])]
)
def test_jevcompat_passes_every_must_and_should(request, start_shim, tmp_path, engine, keys):
    behind = {"vllm": None, engine: request.getfixturevalue("live_url" if engine == "vllm" else "quick_llama_url")}
    for key in keys:
        url = str(start_shim(**behind, api_key=key, timeout=600).base_url).rstrip("/")
        report = tmp_path / f"{key}.json"
        command = [Path(sys.executable).with_name("jevcompat"), "test", url, "--json", report, "--timeout", "600"]
        ran = subprocess.run([*command, *(["--key", key] if key else [])], capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        results = json.loads(report.read_text())["results"]
        assert not [each["id"] for each in results if each["findings"]]
        passed = [each["level"] for each in results if each["status"] == "pass"]
        # All that apply: errors.shape needs a server that refuses an unknown model, and two more need a key.
        assert (passed.count("MUST"), passed.count("SHOULD")) == (32, 14 if key else 12)
