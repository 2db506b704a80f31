"""The wheel, installed with no extras and used outside the checkout, on each end of its dependencies' ranges."""

import json
import shlex
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from oneletter.cli import COMMANDS
from tests.support.asking import DAMAGED, QUEUE, data_url, decide, picture, request
from tests.support.servers import ROOT, client, shim_process

VERSIONS = {
    "pinned": ["--constraints", ROOT / "constraints.txt"],
    "newest": ["--resolution", "highest"],
    "oldest": ["--resolution", "lowest-direct"],
}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TEAMS = list(QUEUE["criteria"])
TOKENIZE = """
from pathlib import Path
from oneletter.readout.local_tokenizer import LocalTokenizer, _read
print(LocalTokenizer(_read(Path("tokenizer.json"))).tokenize("two one"))
"""


def run(*command, status=0):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, f"{command}\n{done.stdout}\n{done.stderr}"
    return done


def uv(*arguments):
    return run(sys.executable, "-m", "uv", "--system-certs", *arguments)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


class Installed:
    def __init__(self, wheel, folder, versions):
        self.python, self.program, self.used = folder / "bin/python", folder / "bin/oneletter", set()
        self._install = ["pip", "install", "--python", self.python, "--only-binary", ":all:", *VERSIONS[versions]]
        uv("venv", "--python", sys.executable, folder)
        uv(*self._install, wheel, *PROJECT["dependencies"])  # named here, they count as direct

    def __call__(self, line, status=0):
        self.used.add(line.split()[0])
        done = run(self.program, *shlex.split(line), status=status)
        return done.stdout if status == 0 else done.stdout + done.stderr

    def add_local_extra(self):
        """torch stays the pinned one, lent by this environment: any other is gigabytes."""
        uv(*self._install, *(each for each in PROJECT["optional-dependencies"]["local"] if "torch" not in each))
        (packages,) = self.python.parents[1].glob("lib/*/site-packages")
        (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))


@pytest.fixture(params=VERSIONS)
def oneletter(request, wheel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    return Installed(wheel, tmp_path / "env", request.param)


@pytest.mark.install
@pytest.mark.parametrize("system", ["x86_64-apple-darwin", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"])
def test_the_pins_have_wheels_for_other_systems(system, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "13.0")
    target = ["--python-platform", system, "--python-version", "3.12", "--only-binary", ":all:"]
    assert "onnxruntime==" in uv("pip", "compile", ROOT / "pyproject.toml", *VERSIONS["pinned"], *target).stdout


@pytest.mark.install
def test_the_wheel_holds_the_assets_and_patches(wheel):
    packed = set(zipfile.ZipFile(wheel).namelist())
    for folder in ("assets", "patches"):
        files = [file for file in (ROOT / folder).rglob("*") if file.is_file() and "__pycache__" not in file.parts]
        assert {f"oneletter/{file.relative_to(ROOT).as_posix()}" for file in files} <= packed


def serve_and_ask(oneletter, url, fake):
    with client(url) as shim:
        assert "<html" in shim.get("/").text and "paths" in shim.get("/openapi.json").json()
        assert decide(shim, request() | {"images": [data_url(picture())]})["answers"]["q"]["noul"] > 0.5
        parts = shim.post("/v1/systemone", files={"request": json.dumps(request())})
        assert parts.status_code == 200 and "decisions_total" in shim.get("/metrics").text
    asked = oneletter(f"ask 'It is damaged' 'Is it damaged?' --endpoint {url} --json")
    assert json.loads(asked)["answers"]["answer"]["noul"] > 0.5
    assert "Answers changed: 0" in oneletter(f"replay log.jsonl --check --endpoint {url}")
    script = f"import oneletter; print(oneletter.connect({url!r}).label([{{'text': 'a refund'}}], 'q.yaml'))"
    assert "'queue': 'refund'" in run(oneletter.python, "-c", script).stdout


def write_table(name, numbers):
    rows = "".join(f"café {number} about {TEAMS[number % 3]};{TEAMS[number % 3]};no\n" for number in numbers)
    Path(name).write_text(f"text;queue;damaged\n{rows}", encoding="cp1252")


def label_and_calibrate(oneletter, url):
    write_table("t.csv", range(70))
    table = f"--column text --questions q.yaml --endpoint {url}"
    oneletter(f"batch t.csv {table} --prefix a_ --out t.xlsx --review review.xlsx")
    oneletter(f"batch t.xlsx {table} --prefix b_ --out t.jsonl")
    row = json.loads(Path("t.jsonl").read_text().splitlines()[1])
    assert (row["text"], row["a_queue"], row["b_queue"]) == ("café 1 about refund", "refund", "refund")
    found = json.loads(oneletter(f"calibrate t.csv {table} --max-error 10% --out p.json --json"))
    assert found["questions"]["queue"]["certified"] and "<img" in Path("p.html").read_text()


def label_merge_and_audit(oneletter, vllm):
    """On t.csv, t.xlsx and p.json, as `label_and_calibrate` left them."""
    files = "--column text --questions q.yaml"
    assert "20 rows" in oneletter(f"label t.csv {files} --out s.xlsx --workbook --rows 20")
    line = f"t.csv {files} --out s.xlsx --encoder .".split()  # a folder with no encoder: nothing is downloaded
    with shim_process(*line, command=(oneletter.program, "label")) as page, client(page.url) as browser:
        assert all(browser.get(file).is_success for file in ("/", "/label.js", "/dom.js"))
        move = {"turn": browser.post("/start", json={}).json()["turn"], "outcome": "refund"}
        assert browser.post("/label", json=move).json()["question"] == "damaged"
    merged = oneletter("merge t.xlsx s.xlsx --questions q.yaml --prefix a_ --out merged.csv --json")
    assert (json.loads(merged)["rows"], json.loads(merged)["labels"]) == (70, 1)
    assert "Low to high" in oneletter(f"count t.xlsx --labels t.csv {files} --prefix a_ --report counts.html")
    write_table("fresh.csv", range(100, 170))
    with shim_process("--vllm", vllm, "--profile", "p.json", command=(oneletter.program, "serve")) as server:
        audited = json.loads(oneletter(f"audit fresh.csv {files} --endpoint {server.url} --json"))["questions"]["queue"]
    assert audited["verdict"] != "broken" and audited["automated"] > 0


def measure(oneletter, url):
    oneletter("suite --sizes 256 --out suite.jsonl")
    oneletter(f"bench --tasks suite.jsonl --results run.jsonl --endpoint {url}")
    assert "Accuracy" in oneletter("rescore run.jsonl --html run.html") and "<img" in Path("run.html").read_text()
    assert "No difference" in oneletter("compare run.jsonl run.jsonl")
    assert "Temperature" in oneletter("temperatures run.jsonl --out warm.json")


def deploy(oneletter, world, vllm):
    assert "docker run" in oneletter("up h100 --dry-run") and "services:" in oneletter("up spark --compose")
    oneletter(f"up gpu --model some/model --set weights.rename=true --prepare {shlex.join(world.ports)}")
    assert "model.safetensors.index.json" in world.hub.sent
    oneletter("down")
    doctor = subprocess.run([oneletter.program, "doctor", "--vllm", vllm, "--json"], capture_output=True)
    oneletter.used.add("doctor")
    assert "ok" in {finding["status"] for finding in json.loads(doctor.stdout)["findings"]}
    assert "missing" in oneletter("overlay verify current .", status=1)

    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "one", "two"]
    tokenizer = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    Path("a.txt").write_text("two two one\n")
    Path("b.txt").write_text("two\n")
    oneletter("vocab a.txt --held-out b.txt --tokenizer tokenizer.json --size 1 --out ids.txt")
    assert Path("ids.txt").read_text() == "257\n"
    assert run(oneletter.python, "-c", TOKENIZE).stdout == "([257, 256], ['two', 'one'])\n"


@pytest.mark.install
def test_the_base_install_does_real_work_with_every_command(oneletter, world, fake, fake_url):
    assert "No module named 'torch'" in subprocess.getoutput(f"{oneletter.python} -c 'import torch'")
    assert "`local` extra" in oneletter("serve --port 0", status=1)
    Path("q.yaml").write_text(json.dumps({"queue": QUEUE, "damaged": DAMAGED}))
    fake.vision = True
    with shim_process("--vllm", fake_url, "--record", "log.jsonl", command=(oneletter.program, "serve")) as server:
        serve_and_ask(oneletter, server.url, fake)
        label_and_calibrate(oneletter, server.url)
        measure(oneletter, server.url)
    label_merge_and_audit(oneletter, fake_url)
    deploy(oneletter, world, fake_url)
    assert oneletter.used == set(COMMANDS)


@pytest.mark.install
@pytest.mark.model
@pytest.mark.parametrize("oneletter", ["newest", "oldest"], indirect=True)
def test_the_local_extra_gives_the_released_answer(oneletter, monkeypatch):
    oneletter.add_local_extra()
    samples = ROOT / "tests/samples/af535a3/smollm2"
    then = json.loads((samples / "answers.jsonl").read_text().splitlines()[0])
    files = ["--questions", samples / "questions.json", "--profile", samples / "profile-v1.json"]
    monkeypatch.setenv("SHIM_DTYPE", "float32")
    now = run(oneletter.program, "ask", then["state"], *files, "--model", then["reply"]["model"], "--json").stdout
    assert json.loads(now)["answers"]["urgent"]["noul"] == pytest.approx(
        then["reply"]["answers"]["urgent"]["noul"], abs=0.005
    )


def test_serving_through_vllm_imports_nothing_heavy():
    script = "import sys, oneletter.cli.serve; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", script).stdout.split())
    assert loaded.isdisjoint({"torch", "transformers", "onnxruntime", "numpy", "scipy", "matplotlib"})
