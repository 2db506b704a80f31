"""A toy vLLM of two files, with an overlay of each kind for it."""

import difflib
import json

from oneletter.deploy.overlay import manifest
from oneletter.deploy.overlay.manifest import sha256

STOCK = {"model_executor/layer.py": b"A = 1\nB = 2\n", "v1/worker/runner.py": b"def run():\n    return 1\n"}
PATCHED = {
    "model_executor/layer.py": b"# ours\nA = 1\nB = 2\nB = 3\n",
    "v1/worker/runner.py": b"def run():\n    print('ours')\n\n    return 1\n",
}
VOCABULARY = b"1\n2\n3\n"
UPSTREAM = {f"patches/{name.rpartition('/')[2]}": data for name, data in PATCHED.items()} | {"ids.txt": VOCABULARY}
PACKAGE = "/usr/lib/vllm"


def write_tree(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def read_tree(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def install_vllm(site_packages):
    return write_tree(site_packages / "vllm", STOCK | {"__init__.py": b"raise SystemExit('vLLM was imported')\n"})


def diff(stock, patched):
    before, after = stock.splitlines(keepends=True), patched.splitlines(keepends=True)
    return b"".join(difflib.diff_bytes(difflib.unified_diff, before, after, n=0))


def edits_overlay(folder):
    write_tree(folder, {f"{name}.diff": diff(STOCK[name], PATCHED[name]) for name in STOCK})
    return _manifest(folder, "current", [f"{name}.diff" for name in STOCK], None)


def upstream_overlay(folder, raw_url, commit="c" * 40):
    vocabulary = {"source": "ids.txt", "sha256": sha256(VOCABULARY)}
    upstream = {"repository": "the-recipe", "commit": commit, "raw_url": raw_url, "draft_vocabulary": vocabulary}
    return _manifest(folder, "filed", list(UPSTREAM)[:2], upstream)


def _manifest(folder, name, sources, upstream):
    files = [
        {"target": target, "source": source, "why": "A toy."}
        | {"stock_sha256": sha256(STOCK[target])[: 16 if upstream else 64], "sha256": sha256(PATCHED[target])}
        for target, source in zip(STOCK, sources, strict=True)
    ]
    data = {"format": 1, "name": name, "summary": "A toy.", "vllm": "9.9", "image": "toy:9.9", "package": PACKAGE}
    write_tree(folder, {"manifest.yaml": json.dumps(data | {"upstream": upstream, "files": files}).encode()})
    return manifest.read(folder / "manifest.yaml")
