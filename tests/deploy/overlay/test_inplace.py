import py_compile
import subprocess
import sys
from pathlib import Path

import pytest

from oneletter.deploy import overlay
from oneletter.errors import SetupError, UsageError
from tests.deploy.overlay.toys import PATCHED, STOCK, read_tree, write_tree

FIRST, LAST = STOCK
KEPT = {f"{name}.oneletter-stock": data for name, data in STOCK.items()}


@pytest.fixture
def before(vllm):
    return read_tree(vllm)


@pytest.mark.parametrize("kind", ["current", "filed"])
def test_apply_and_undo_can_each_be_repeated(kind, vllm, before, request):
    manifest, targets = request.getfixturevalue(kind), [vllm / name for name in STOCK]
    (vllm / FIRST).chmod(0o444)
    assert [overlay.apply(manifest, vllm), overlay.apply(manifest, vllm)] == [targets, []]
    assert read_tree(vllm) == before | PATCHED | KEPT
    assert [overlay.undo(manifest, vllm), overlay.undo(manifest, vllm)] == [targets, []]
    assert read_tree(vllm) == before
    assert (vllm / FIRST).stat().st_mode & 0o777 == 0o444


def test_a_pod_without_a_network_applies_a_folder_built_elsewhere(filed, clone, vllm, out):
    overlay.build(filed, out)
    (clone / "patches/layer.py").unlink()
    overlay.apply(filed, vllm, clone=out)
    assert overlay.read_path(filed, vllm).files == PATCHED


def test_a_cache_that_the_installer_linked_to_is_untouched(current, vllm, tmp_path):
    (tmp_path / "cached").hardlink_to(vllm / FIRST)
    overlay.apply(current, vllm)
    assert (tmp_path / "cached").read_bytes() == STOCK[FIRST]


@pytest.mark.parametrize(("steps", "value"), [([overlay.apply], "3"), ([overlay.apply, overlay.undo], "2")])
def test_stale_bytecode_never_runs(current, vllm, steps, value):
    for step in steps:
        py_compile.compile(vllm / FIRST, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
        step(current, vllm)
    command = [sys.executable, "-S", "-c", "import layer; print(layer.B)"]
    assert subprocess.check_output(command, cwd=(vllm / FIRST).parent, text=True).strip() == value


def test_another_vllm_is_left_as_it_is(current, vllm, before):
    write_tree(vllm, {LAST: b"edited"})
    with pytest.raises(SetupError, match="does not fit"):
        overlay.apply(current, vllm)
    assert read_tree(vllm) == before | {LAST: b"edited"}


@pytest.mark.parametrize("failing", range(4))
@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_any_write_leaves_stock(current, vllm, before, monkeypatch, failing, error):
    write, count = Path.write_bytes, iter(range(4))

    def write_or_fail(path, data):
        if next(count) == failing:
            write(path, data[:3])
            raise error
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_or_fail)
    with pytest.raises((UsageError, KeyboardInterrupt)):
        overlay.apply(current, vllm)
    assert read_tree(vllm) == before


@pytest.mark.parametrize(("finish", "changes"), [(overlay.apply, PATCHED | KEPT), (overlay.undo, {})])
def test_either_command_finishes_after_a_kill(current, vllm, before, finish, changes):
    write_tree(vllm, KEPT | {FIRST: PATCHED[FIRST]})
    finish(current, vllm)
    assert read_tree(vllm) == before | changes


@pytest.mark.parametrize(
    ("damage", "cause"), [(LAST, "has changed since"), (f"{LAST}.oneletter-stock", "missing or damaged")]
)
def test_undo_loses_nobodys_work(current, vllm, damage, cause):
    overlay.apply(current, vllm)
    damaged = read_tree(write_tree(vllm, {damage: b"mine"}))
    with pytest.raises(SetupError, match=cause):
        overlay.undo(current, vllm)
    assert read_tree(vllm) == damaged
