"""Overlays: pinned replacements for a few of vLLM's files, mounted over an image or laid over an installation."""

from oneletter.deploy.overlay.folder import (
    PatchMount,
    build,
    check_stock,
    fetch_draft_vocabulary,
    mounts,
    prepare,
    verify,
)
from oneletter.deploy.overlay.inplace import apply, undo
from oneletter.deploy.overlay.manifest import Overlay, load, names
from oneletter.deploy.overlay.stock import Stock, read_image, read_path

__all__ = [
    "Overlay",
    "PatchMount",
    "Stock",
    "apply",
    "build",
    "check_stock",
    "fetch_draft_vocabulary",
    "load",
    "mounts",
    "names",
    "prepare",
    "read_image",
    "read_path",
    "undo",
    "verify",
]
