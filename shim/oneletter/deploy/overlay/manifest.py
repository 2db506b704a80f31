"""An overlay's manifest: which of vLLM's files it replaces, and the hash of each before and after."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from oneletter.errors import UsageError, first_problem
from oneletter.files import check_version, read_document, shipped

FORMAT = 1

# No part starts with a dot, so that a path cannot leave the folder that it is joined to.
RelativePath = Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Sha256Prefix = Annotated[str, Field(pattern=r"^[0-9a-f]{16,64}$")]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Pinned(_Frozen):
    """A file known by its hash. `source` is in the upstream repository, or else our edit, beside the manifest."""

    source: RelativePath
    sha256: Sha256

    def matches(self, data: bytes | None) -> bool:
        return data is not None and sha256(data) == self.sha256


class PatchedFile(Pinned):
    target: RelativePath
    stock_sha256: Sha256Prefix
    why: str
    switch: str | None = None

    def is_stock(self, data: bytes | None) -> bool:
        return data is not None and sha256(data).startswith(self.stock_sha256)


class Upstream(_Frozen):
    """The repository that holds files which are not ours to ship."""

    repository: str
    commit: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]
    raw_url: str
    draft_vocabulary: Pinned | None = None


class Successor(_Frozen):
    """What became of one file of the `filed` overlay in this overlay's vLLM."""

    filed: RelativePath
    state: Literal["upstream", "gone", "ours"]
    files: tuple[RelativePath, ...] = ()
    note: str


class Overlay(_Frozen):
    format: Literal[1]
    name: str
    summary: str
    vllm: str
    image: str
    package: str
    upstream: Upstream | None = None
    files: Annotated[tuple[PatchedFile, ...], Field(min_length=1)]
    successors: tuple[Successor, ...] = ()
    folder: Path


def names() -> list[str]:
    return sorted(path.parent.name for path in shipped("patches").glob("*/manifest.yaml"))


def load(name: str) -> Overlay:
    if name not in names():
        raise UsageError(f"there is no overlay {name!r}", f"choose {' or '.join(names())}")
    return read(shipped("patches") / name / "manifest.yaml")


def read(path: Path) -> Overlay:
    data = read_document(path)
    if not isinstance(data, dict):
        raise UsageError(f"{path} is not an overlay's manifest")
    check_version(path, data.get("format"), FORMAT)
    try:
        return Overlay.model_validate(data | {"folder": path.parent})
    except ValidationError as error:
        raise UsageError(f"{path}: {first_problem(error)}") from None
