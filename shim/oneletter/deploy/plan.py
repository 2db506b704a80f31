"""A recipe on one machine: the exact container, and the shim in front of it. Making a plan changes nothing."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from pydantic import JsonValue

from oneletter.deploy import overlay
from oneletter.deploy.docker import Container, Mount
from oneletter.deploy.machine import SPARK_TOTAL_GIB, Machine, safe_share
from oneletter.deploy.recipe import Recipe, Weights
from oneletter.deploy.weights import hub_cache
from oneletter.errors import Message, SetupError, UsageError
from oneletter.files import expanded, replacing
from oneletter.policy.encoder import EncoderPin, load_pinned_encoder
from oneletter.policy.profile import load_profile
from oneletter.schemas.backends import VERSION as BACKENDS_VERSION
from oneletter.settings import Settings, load_settings, spellings

KEY_VARIABLE = "VLLM_API_KEY"
_CONTAINER_PREFIX = "oneletter-"
# Kept between starts, so that kernels compile once. With compilation off, vLLM leaves Triton's where Triton puts it.
_COMPILER_CACHES = {
    "vllm": "/root/.cache/vllm",
    "flashinfer": "/root/.cache/flashinfer",
    "triton": "/root/.triton",
    "humming": "/root/.humming",
}
_CACHE_VARIABLES = {"VLLM_CACHE_ROOT": "vllm", "TRITON_CACHE_DIR": "triton/cache"}  # where nothing can be mounted
_SHIM_FLAGS = ("host", "port", "profile")  # the other settings reach the shim as variables
_JSON_LISTS = ("allowed-origins", "allowed-methods", "allowed-headers")


def home() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return expanded(os.environ.get("ONELETTER_HOME") or Path(cache, "oneletter")).absolute()


def without_home(json_text: str) -> str:
    return json_text.replace(json.dumps(f"{Path.home()}/")[1:-1], "~/")


@dataclass(frozen=True)
class Site:
    """What one deployment keeps on this machine. It goes by its recipe's name."""

    name: str

    @property
    def container(self) -> str:
        return _CONTAINER_PREFIX + self.name

    @property
    def folder(self) -> Path:
        return home() / "deployments" / self.name

    @property
    def overlay(self) -> Path:
        return self.folder / "overlay"

    @property
    def backends(self) -> Path:
        return self.folder / "backends.json"

    @property
    def tokenizer(self) -> Path:
        """A copy of the checkpoint's tokenizer, for the shim."""
        return self.folder / "tokenizer"

    @property
    def low_memory_note(self) -> Path:
        """The memory watch's note of why it stopped the container."""
        return self.folder / "low-memory.txt"


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """The recipe, with a Spark's memory budget and environment added where they apply."""
    spark_gib: float | None
    """The memory that the GPU shares with the host, on a Spark."""
    shim: Settings
    package: str | None = None
    """Where the image keeps vLLM, if that is known to differ from the overlay's manifest."""
    linked: tuple[Path, ...] = ()
    """Files that the checkpoint links to outside its own folder."""

    @property
    def site(self) -> Site:
        return Site(self.recipe.name)

    @property
    def model_dir(self) -> Path:
        """The folder that vLLM loads: links to the checkpoint's files, and its config."""
        return self.site.folder / _model_dir_name(self.recipe.weights)

    @property
    def vllm_url(self) -> str:
        return _url(self.recipe.flags.host, self.recipe.flags.port)

    @property
    def shim_url(self) -> str:
        return _url(self.shim.host, self.shim.port)

    @property
    def weights_root(self) -> Path:
        """The whole cache, since a snapshot is links into blobs that repositories may share."""
        return self.recipe.weights.folder or hub_cache()

    @property
    def draft_vocab(self) -> Path | None:
        if self.recipe.draft_vocab.pinned and not self.recipe.draft_vocab.file:
            return home() / "draft-vocab.txt"
        return self.recipe.draft_vocab.file

    @property
    def tokenizer(self) -> Path | None:
        """The folder of the shim's own tokenizer. vLLM names a path inside its container, so `auto` would find none."""
        if self.recipe.relay or self.shim.tokenizer == "none":
            return None
        if self.shim.tokenizer == "auto":
            return self.site.tokenizer
        return expanded(self.shim.tokenizer).absolute()

    @property
    def caches(self) -> list[Mount]:
        return [Mount(home() / "kernels" / name, target, writable=True) for name, target in _COMPILER_CACHES.items()]

    @property
    def fingerprint(self) -> str:
        """A hash of the settings that need a new container when they change. It ignores the home folder's path."""
        settings = {"image", "gpus", "overlay", "weights", "served_name", "ple_table", "draft_vocab", "env"}
        if self.recipe.docker:
            settings.add("docker")
        flags = sorted(_flag_words(flag, value) for flag, value in self.recipe.args.items())
        text = json.dumps([self.recipe.model_dump(mode="json", include=settings), flags], sort_keys=True)
        return hashlib.sha256(without_home(text).encode()).hexdigest()[:12]

    def with_linked_files(self, files: Iterable[Path]) -> "Plan":
        return replace(self, linked=tuple(sorted(file for file in files if not file.is_relative_to(self.weights_root))))

    def container(self, *, mounted: bool = True) -> Container:
        """Without `mounted`, paths are this machine's own: for a pod, which is the container already."""
        recipe = self.recipe
        mounts = [Mount(path, str(path)) for path in (self.weights_root, *self.linked)]

        def mount(host: Path, target: str) -> str:
            mounts.append(Mount(host, target))
            return target if mounted else str(host)

        args = [mount(self.model_dir, f"/{self.model_dir.name}"), "--served-model-name", recipe.model]
        args += [word for flag, value in recipe.args.items() for word in _flag_words(flag, value)]
        env = {}
        if not mounted:
            env = {name: str(home() / "kernels" / part) for name, part in _CACHE_VARIABLES.items()}
        env |= recipe.env
        env.setdefault("VLLM_NO_USAGE_STATS", "1")  # also for a recipe that extends none of ours
        if recipe.ple_table:
            env["VLLM_PLE_PACKED_TABLE_DIR"] = mount(recipe.ple_table.folder, "/ple-table")
        if self.draft_vocab and recipe.draft_vocab.variable:
            env[recipe.draft_vocab.variable] = mount(self.draft_vocab, "/draft-vocab.txt")
        if recipe.overlay:
            patched = overlay.mounts(overlay.load(recipe.overlay), self.site.overlay, self.package)
            mounts += [Mount(host, target) for host, target in patched]
        return Container(
            name=self.site.container,
            recipe=recipe.name,
            fingerprint=self.fingerprint,
            image=recipe.image,
            gpus=recipe.gpus,
            env=env,
            secrets=(KEY_VARIABLE,),
            mounts=(*mounts, *self.caches),
            args=tuple(args),
            flags=recipe.docker,
        )

    def shim_args(self, backends: str | None = None, profiles: Sequence[str] | None = None) -> list[str]:
        """`backends` and `profiles` are the paths at which a container sees those files."""
        engine = ["--vllm", self.vllm_url, "--model", self.recipe.model]
        if self.recipe.relay:
            engine = ["--backends", backends or str(self.site.backends)]
        if profiles is None:
            profiles = [str(path) for path in self.shim.profile]
        profile_flags = [word for path in profiles for word in ("--profile", path)]
        return ["serve", *engine, *profile_flags, "--host", self.shim.host, "--port", str(self.shim.port)]

    def write_backends(self) -> None:
        if self.recipe.relay:
            with replacing(self.site.backends) as draft:
                draft.write_text(backends_file(self.vllm_url, self.recipe))

    def shim_env(self, tokenizer: str | Path | None = None) -> dict[str, str]:
        """`tokenizer` is the path at which the shim sees that folder, if it does."""
        given: dict[str, Any] = {name: value for name, value in self.recipe.shim.items() if name not in _SHIM_FLAGS}
        if self.shim.encoder:
            given["encoder"] = self.shim.encoder
        if tokenizer:
            given["tokenizer"] = str(tokenizer)
        return {spellings(name.replace("-", "_"))[1]: _text(value) for name, value in given.items()}


def backends_file(url: str, recipe: Recipe, *, keyed: bool = True) -> str:
    """The shim's file of back ends, for a Clef model that vLLM serves on its own decision route."""
    entry = {"kind": "clef", "url": url, "model": recipe.model}
    if not recipe.weights.folder:  # vLLM sees only the model folder, so it cannot say which weights these are
        entry["revision"] = recipe.weights.sources[0].revision
    if keyed and os.environ.get(KEY_VARIABLE):
        entry["key_env"] = KEY_VARIABLE
    return json.dumps({"version": BACKENDS_VERSION, "models": {recipe.model: entry}}, indent=2)


def make_plan(recipe: Recipe, machine: Machine) -> Plan:
    spark_gib = None
    env, args = dict(recipe.env), dict(recipe.args)
    if machine.is_spark or recipe.needs.spark:
        spark_gib = SPARK_TOTAL_GIB
        if machine.is_spark and machine.memory:
            spark_gib = machine.memory.total
        env = recipe.on_spark.env | env
        safe = safe_share(spark_gib, recipe.on_spark)
        if recipe.on_spark.max_share and safe:
            args.setdefault("gpu-memory-utilization", min(recipe.on_spark.max_share, safe))
    if recipe.draft_vocab_wanted:  # 0.35.0 refuses this option for Flash-Next unless the overlay has a vocabulary
        args["speculative-config"] = recipe.flags.speculative_config | {"use_local_argmax_reduction": True}
    return Plan(recipe.model_copy(update={"env": env, "args": args}), spark_gib, _shim_settings(recipe), recipe.package)


def alarms_folder(profile: Path) -> Path:
    return profile.with_name(f"{profile.name}.alarms")


def encoder_folders(shim: Settings) -> list[Path]:
    """The folders that the shim loads encoders from. Any other encoder comes from the Hub's cache."""
    names = [shim.encoder] if shim.encoder else [pin.name for pin in encoder_pins(shim)]
    return sorted({Path(name) for name in names if _is_folder(name)})


def prepare_profiles(shim: Settings) -> None:
    """Make the folders that a container mounts, and put each Hub encoder in this machine's cache."""
    for pin in encoder_pins(shim):
        load_pinned_encoder(pin, shim.encoder)
    folders = [alarms_folder(profile) for profile in shim.profile if profile.parent.is_dir()]
    if shim.profile:
        folders.append(hub_cache())
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot make {folder}: {error.strerror}", "make it, and let this user write") from None


def encoder_pins(shim: Settings) -> list[EncoderPin]:
    """A profile that does not exist yet has none: commands may be printed before it is calibrated."""
    profiles = [load_profile(path) for path in shim.profile if path.exists()]
    return [profile.encoder for profile in profiles if profile.encoder]


def _is_folder(name: str) -> bool:
    """It goes by the name alone, since the folder may be on another machine. No Hub name is an absolute path."""
    return PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute()


def _shim_settings(recipe: Recipe) -> Settings:
    """The shim's settings. They are checked now, so that a mistake does not show after twenty minutes of loading."""
    given = {name.replace("-", "_"): value for name, value in recipe.shim.items()}
    unknown = given.keys() - Settings.model_fields.keys()
    if unknown:
        raise UsageError(f"shim.{min(unknown)} is not a setting; `oneletter serve --help` lists them")
    reserved = given.keys() & {"vllm", "model", "backends"}
    if reserved:
        raise UsageError(f"shim.{min(reserved)} is set for you; for more, run `oneletter serve` yourself")
    settings = load_settings(**given)
    if settings.port in (0, recipe.flags.port):
        raise UsageError(f"the shim cannot listen on port {settings.port}", Message("give another with {port}"))
    profiles = tuple(expanded(path).absolute() for path in settings.profile)
    return settings.model_copy(update={"profile": profiles, "encoder": _absolute_encoder(settings.encoder)})


def _absolute_encoder(name: str | None) -> str | None:
    """A folder gets its full path, which a container can mount. A name on the Hub stays as it is."""
    if name and expanded(name).is_dir():
        return str(expanded(name).resolve())
    return name


def _model_dir_name(weights: Weights) -> str:
    """vLLM reports this path, and the shim's fingerprint includes it: other weights must not pass for these."""
    origin = without_home(json.dumps(str(weights.folder or weights.sources[0])))
    return f"model-{hashlib.sha256(origin.encode()).hexdigest()[:12]}"


def _flag_words(flag: str, value: JsonValue) -> list[str]:
    """vLLM takes a list as one word for each item, but for a few flags that have parsers of their own."""
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if not isinstance(value, list) or flag in _JSON_LISTS:
        return [f"--{flag}", _text(value)]
    items = [_text(item) for item in value]
    if flag == "middleware":
        return [word for item in items for word in (f"--{flag}", item)]
    if flag == "disable-access-log-for-endpoints":
        return [f"--{flag}", ",".join(items)]
    return [f"--{flag}", *items]


def _text(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}"
