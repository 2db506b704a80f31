import json
import shutil

import pytest

from oneletter.deploy.overlay import manifest
from oneletter.errors import UsageError
from tests.deploy.overlay import toys
from tests.support.commands import command


@pytest.fixture
def run(current, filed, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(manifest, "shipped", lambda _: tmp_path)

    def run(*arguments, status=0):
        ended_with = command("overlay", *arguments)
        printed = capsys.readouterr()
        assert ended_with == status, printed.err
        return printed.err if status else printed.out

    return run


def test_build_prints_the_mounts_and_verify_checks_them(run, vllm, out, docker):
    assert "is missing" in run("verify", "current", out, status=1)
    printed = run("build", "current", "--from", vllm, "--out", out)
    assert printed.splitlines() == [f"{out / name}:{toys.PACKAGE}/{name}" for name in toys.STOCK]
    assert "all 2 files match `current`, and fit toy:9.9" in run("verify", "current", out, "--image", "toy:9.9")
    (vllm / next(iter(toys.STOCK))).unlink()
    assert "does not fit" in run("verify", "current", out, "--image", "toy:9.9", status=1)


def test_build_filed_with_its_vocabulary(run, clone, vllm, out, docker):
    options = ["--from", clone, "--image", "toy:9.9", "--draft-vocab", out / "ids.txt", "--json"]
    mounts = json.loads(run("build", "filed", "--out", out, *options))
    assert mounts == [{"host": str(out / name), "target": str(vllm / name)} for name in toys.STOCK]
    assert toys.read_tree(out) == toys.PATCHED | {"ids.txt": toys.VOCABULARY}


def test_another_release_is_refused_by_name_though_its_files_fit(run, vllm, out, docker, tmp_path):
    (vllm / "_version.py").write_text("__version__: str\n\n__version__ = version = '9.10'\n")
    wheel = shutil.make_archive(tmp_path / "wheel", "zip", vllm.parent)
    before = toys.read_tree(vllm)
    for words in (
        ["build", "current", "--out", out, "--from", vllm],
        ["build", "current", "--out", out, "--from", wheel],
        ["build", "current", "--out", out, "--image", "toy:9.9"],
        ["apply", "current", "--to", vllm],
    ):
        assert f"is only for vLLM 9.9, and {words[-1]} has 9.10; use toy:9.9" in run(*words, status=1)
    assert (toys.read_tree(vllm), toys.read_tree(out)) == (before, {})

    (vllm / "_version.py").write_text("__version__ = version = '9.9+cu130'\n")
    run("apply", "current", "--to", vllm)


def test_apply_and_undo(run, vllm):
    assert run("apply", "current", "--to", vllm).splitlines() == [f"patched {vllm / name}" for name in toys.STOCK]
    run("verify", "current", vllm)
    assert run("undo", "current", "--to", vllm).splitlines() == [f"restored {vllm / name}" for name in toys.STOCK]
    run("verify", "current", vllm, status=1)


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ("verify newest .", "choose current or filed"),
        ("build current --out o --from . --image toy:9.9", "not both"),
        ("build current --out o --draft-vocab v", "oneletter vocab"),
        ("build filed --out o --from nowhere", "give a clone"),
        ("apply current --from .", "--to"),
    ],
)
def test_a_mistake_gets_one_line_with_the_fix(run, arguments, fix):
    (line,) = run(*arguments.split(), status=2).splitlines()
    assert fix in line


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "format version 2 and this release reads 1"),
        ('"target": "v1', '"target": "../v1', "files.1.target"),
        ('"stock_sha256": "', '"stock_sha256": "g', "files.0.stock_sha256"),
    ],
)
def test_a_manifest_that_we_cannot_trust_is_refused(current, old, new, cause):
    path = current.folder / "manifest.yaml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UsageError, match=cause):
        manifest.read(path)
