"""The manifests and diffs that we ship."""

import shutil
import subprocess

import pytest

from oneletter.deploy import overlay
from oneletter.files import shipped
from scripts.manifests import render

CURRENT, FILED = overlay.load("current"), overlay.load("filed")


def test_the_page_is_generated_from_the_manifests():
    page = (shipped("patches") / "MANIFEST.md").read_text()
    assert page == render(map(overlay.load, overlay.names())), "the command that renews it is at its top"
    for file in CURRENT.files + FILED.files:
        assert all(fact in page for fact in (file.target, file.stock_sha256, file.sha256, file.why))


def test_each_of_the_nine_has_a_successor():
    assert len({file.target for file in FILED.files}) == 9
    assert [each.filed for each in CURRENT.successors] == [file.target for file in FILED.files]


def test_nothing_of_the_filed_overlay_is_shipped_but_its_manifest():
    assert [path.name for path in FILED.folder.iterdir()] == ["manifest.yaml"]


@pytest.mark.parametrize("file", CURRENT.files, ids=lambda file: file.source)
def test_a_diff_holds_only_added_lines(file):
    _, _, hunks = (CURRENT.folder / file.source).read_text().partition(f"+++ b/vllm/{file.target}\n")
    assert {line[0] for line in hunks.splitlines()} == {"@", "+"}


def test_the_successors_are_in_vllm_and_the_offload_worker_is_not(stock_vllm):
    for each in CURRENT.successors:
        assert all((stock_vllm / name).is_file() for name in each.files)
        assert each.state != "gone" or not (stock_vllm / each.filed).exists()


@pytest.fixture
def copy_of_vllm(stock_vllm, tmp_path):
    for name in ["__init__.py", "_version.py", *(file.target for file in CURRENT.files)]:
        (tmp_path / "vllm" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(stock_vllm / name, tmp_path / "vllm" / name)
    return tmp_path / "vllm"


@pytest.mark.skipif(not shutil.which("patch"), reason="needs the `patch` program")
def test_the_patch_program_gives_the_same_files(copy_of_vllm):
    for file in CURRENT.files:
        subprocess.run(["patch", "-p1", "-i", CURRENT.folder / file.source], cwd=copy_of_vllm.parent, check=True)
    overlay.verify(CURRENT, copy_of_vllm)


def test_current_goes_onto_the_real_files_and_comes_off(copy_of_vllm, stock_vllm):
    assert len(overlay.apply(CURRENT, copy_of_vllm)) == 4
    overlay.verify(CURRENT, copy_of_vllm)
    overlay.undo(CURRENT, copy_of_vllm)
    assert overlay.read_path(CURRENT, copy_of_vllm).files == overlay.read_path(CURRENT, stock_vllm).files
