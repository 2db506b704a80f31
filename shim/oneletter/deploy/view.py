"""The folder that vLLM is pointed at: a config of its own, and links to the checkpoint, which is never edited."""

import json
import shutil
from pathlib import Path
from typing import Any

from oneletter.errors import SetupError
from oneletter.files import read_document, replacing

PREVIEW_TYPE = "qwen3_8_flash_next"
CURRENT_TYPE = "qwen4_exp"


def read_config(checkpoint: Path) -> dict[str, Any]:
    config = read_document(checkpoint / "config.json")
    if not isinstance(config, dict):
        raise SetupError(f"{checkpoint / 'config.json'} is not a model's config", "download it again")
    return config


def renamed(config: dict[str, Any]) -> dict[str, Any]:
    """Flash-Next was published under names that only the preview image knows. --hf-overrides comes too late for it."""
    if config.get("model_type") != PREVIEW_TYPE:
        return config
    new = config | {"model_type": CURRENT_TYPE, "architectures": ["Qwen4ExpForConditionalGeneration"]}
    for part in ("text", "vision"):
        if isinstance(inner := config.get(f"{part}_config"), dict):
            new[f"{part}_config"] = inner | {"model_type": f"{CURRENT_TYPE}_{part}"}
    return new


def build(checkpoint: Path, view: Path, *, rename: bool) -> set[Path]:
    """Write the view, and return the real files behind it. The container must see those at the same paths."""
    config = read_config(checkpoint)
    if view.exists():
        shutil.rmtree(view)
    view.mkdir(parents=True)
    targets = set()
    for file in checkpoint.rglob("*"):
        name = file.relative_to(checkpoint)
        if file.is_file() and name != Path("config.json") and not name.parts[0].startswith("."):
            (view / name).parent.mkdir(parents=True, exist_ok=True)
            (view / name).symlink_to(target := file.resolve())
            targets.add(target)
    with replacing(view / "config.json") as draft:
        draft.write_text(json.dumps(renamed(config) if rename else config, indent=2))
    return targets
