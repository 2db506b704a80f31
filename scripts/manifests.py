"""The manifests as a page: `python -m scripts.manifests > patches/MANIFEST.md`."""

from collections.abc import Iterable, Sequence

from oneletter.deploy.overlay.manifest import Overlay, PatchedFile, load, names

_INTRODUCTION = """\
# Overlay manifests

<!-- Generated from patches/*/manifest.yaml: python -m scripts.manifests > patches/MANIFEST.md -->

Every file that an overlay replaces, with its SHA-256 before and after. Paths are inside the `vllm` package.
[docs/deploy.md](../docs/deploy.md#overlays) says how to use them, and what has been tested."""

_STATES = {"upstream": "In vLLM", "gone": "Not needed", "ours": "Our edit"}


def render(manifests: Iterable[Overlay]) -> str:
    return "\n\n".join([_INTRODUCTION, *(block for manifest in manifests for block in _blocks(manifest))]) + "\n"


def _blocks(manifest: Overlay) -> list[str]:
    facts = [f"- For vLLM `{manifest.vllm}`, in the image `{manifest.image}`, under `{manifest.package}`."]
    if upstream := manifest.upstream:
        facts.append(f"- Taken from <{upstream.repository}> at `{upstream.commit}`.")
        if vocabulary := upstream.draft_vocabulary:
            facts.append(f"- Its draft vocabulary is `{vocabulary.source}`, SHA-256 `{vocabulary.sha256}`.")
    blocks = [f"## `{manifest.name}`", manifest.summary, "\n".join(facts)]
    for number, file in enumerate(manifest.files, 1):
        blocks += [f"### {number}. `{file.target}`", file.why, _pins(manifest, file)]
    if manifest.successors:
        rows = [
            (f"{number}. `{each.filed}`", _STATES[each.state], ", ".join(f"`{f}`" for f in each.files), each.note)
            for number, each in enumerate(manifest.successors, 1)
        ]
        table = _table(("Filed file", "Now", "Where", "Note"), rows)
        blocks += [f"### Where the `filed` patches are in vLLM {manifest.vllm}", table]
    return blocks


def _pins(manifest: Overlay, file: PatchedFile) -> str:
    source = f"`{file.source}`" if manifest.upstream else f"[{file.source}]({manifest.name}/{file.source})"
    whole = len(file.stock_sha256) == len(file.sha256)
    lines = [
        f"- Source: {source}",
        *([f"- Switched on by: `{file.switch}`"] if file.switch else []),
        f"- Stock{'' if whole else ' (only this prefix is published)'}: `{file.stock_sha256}`",
        f"- Patched: `{file.sha256}`",
    ]
    return "\n".join(lines)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    print(render(map(load, names())), end="")
