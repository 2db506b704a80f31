"""Reading the files that an overlay replaces: from a wheel, an installed vLLM or a Docker image."""

import base64
import importlib.util
import json
import subprocess
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from oneletter.deploy.overlay.manifest import Overlay
from oneletter.errors import SetupError, UsageError

# Far above any file of vLLM's. What is longer is cut short here, and so fails its hash.
MAX_FILE_BYTES = 8 << 20

_PACKAGE_PATTERNS = (".", "vllm", "lib/python3*/site-packages/vllm", "lib/python3*/dist-packages/vllm")

# Runs inside the image. It finds vLLM without importing it, which would take a GPU and many seconds.
_PROBE = """\
import base64, importlib.util, json, os, sys
sys.path = [entry for entry in sys.path if entry]
spec = importlib.util.find_spec("vllm")
if spec is None or spec.origin is None:
    sys.exit("its python3 has no vLLM")
package = os.path.dirname(spec.origin)
paths = {name: os.path.join(package, name) for name in sys.argv[1:]}
files = {n: base64.b64encode(open(p, "rb").read()).decode() for n, p in paths.items() if os.path.isfile(p)}
print(json.dumps({"package": package, "files": files}))
"""


@dataclass(frozen=True)
class Stock:
    """What one copy of vLLM holds at an overlay's targets. A target that it lacks is not in `files`."""

    origin: str
    package: str
    files: Mapping[str, bytes]


def read_file(path: Path) -> bytes | None:
    """The file's bytes, or None where there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return file.read(MAX_FILE_BYTES)


def find_package(path: Path | None) -> Path:
    """The `vllm` package at `path`, which may be its parent or its environment; without a path, this Python's."""
    if path is None:
        spec = importlib.util.find_spec("vllm")
        if spec is None or spec.origin is None:
            raise UsageError("vLLM is not installed beside oneletter", "say where it is (see --help)")
        return Path(spec.origin).parent
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    for pattern in _PACKAGE_PATTERNS:
        for folder in [path] if pattern == "." else sorted(path.glob(pattern)):
            if (folder / "__init__.py").is_file() and (folder / "model_executor").is_dir():
                return folder
    raise UsageError(f"{path} holds no vLLM", "give the `vllm` package folder, its parent or its virtual environment")


def read_path(manifest: Overlay, path: Path | None) -> Stock:
    """From a wheel, or from the installation that `find_package` finds."""
    if path is not None and path.is_file():
        return Stock(str(path), manifest.package, _read_wheel(manifest, path))
    package = find_package(path)
    found = {file.target: read_file(package / file.target) for file in manifest.files}
    return Stock(str(package), str(package), {target: data for target, data in found.items() if data is not None})


def _read_wheel(manifest: Overlay, path: Path) -> dict[str, bytes]:
    files = {}
    try:
        with zipfile.ZipFile(path) as wheel:
            members = set(wheel.namelist())
            for file in manifest.files:
                if (name := f"vllm/{file.target}") in members:
                    with wheel.open(name) as member:
                        files[file.target] = member.read(MAX_FILE_BYTES)
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise UsageError(f"{path} is not a whole wheel", f"download vLLM {manifest.vllm} again") from None
    return files


def read_image(manifest: Overlay, image: str) -> Stock:
    """From a container that lives for a moment, without a network or a GPU. Docker pulls the image if it must."""
    if image.startswith("-"):
        raise UsageError(f"{image!r} is not the name of an image")
    command = ["docker", "run", "--rm", "--network", "none", "--entrypoint", "python3", image, "-c", _PROBE]
    command += [file.target for file in manifest.files]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise SetupError(f"reading {image} needs Docker, and `docker` is not on the PATH", "install it") from None
    if done.returncode:
        # Docker's last line is often only a pointer to its help.
        said = [line for line in done.stderr.splitlines() if line.strip() and "--help" not in line]
        raise SetupError(f"cannot read {image}: {said[-1] if said else f'docker ended with status {done.returncode}'}")
    try:
        reply = json.loads(done.stdout.splitlines()[-1])
        return Stock(image, reply["package"], {name: base64.b64decode(data) for name, data in reply["files"].items()})
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"cannot read {image}: its python3 did not list vLLM's files") from None
