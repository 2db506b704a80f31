"""Recipes, and the container that each makes on a given machine."""

import json
from itertools import chain, pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oneletter.deploy import overlay
from oneletter.deploy.doctor.config import check_flags
from oneletter.deploy.machine import Gpu, Machine, Memory, first_shortage
from oneletter.deploy.plan import Site, make_plan
from oneletter.deploy.recipe import Selection, load, names
from oneletter.deploy.weights import copy_tokenizer
from oneletter.errors import UsageError
from tests.deploy.overlay.toys import read_tree, write_tree
from tests.deploy.world import SECOND

SAMPLE = Path(__file__).parents[1] / "samples/recipe-v1.yaml"
LAPTOP = Machine("amd64", None)


def spark(gib):
    return Machine("arm64", Memory(gib, gib, gib), gpus=(Gpu("0", "GPU-1", "NVIDIA GB10", None, "580"),))


def container(name, *switches, machine=LAPTOP, **choices):
    return make_plan(load(Selection(name, switches, **choices)), machine).container()


def flag(made, name):
    return made.args[made.args.index(name) + 1] if name in made.args else None


def test_large_models_read_a_long_list_at_once_and_other_models_in_pages():
    wordings = {name: make_plan(load(Selection(name)), LAPTOP).shim.wording for name in names()}
    assert {name for name in wordings if wordings[name] != "pairs"} == {"gpu", "clef-flash"}


@pytest.mark.parametrize("name", names())
def test_every_recipe_pins_its_weights_binds_loopback_and_writes_only_to_kernel_caches(name):
    made = container(name)
    assert all(source.pinned for source in load(Selection(name)).weights.sources)
    assert (flag(made, "--host"), made.secrets) == ("127.0.0.1", ("VLLM_API_KEY",))
    caches = {"/root/.cache/vllm", "/root/.cache/flashinfer", "/root/.triton", "/root/.humming"}
    assert {mount.target for mount in made.mounts if mount.writable} == caches


@pytest.mark.parametrize(
    ("name", "kind"), [("spark", "current"), ("h100", "current"), ("spark-filed", "filed"), ("h100-filed", "filed")]
)
def test_flash_next_gets_its_overlay_and_context_and_drafts_only_if_asked(name, kind):
    made, manifest = container(name), overlay.load(kind)
    patched = [mount.target for mount in made.mounts if mount.target.endswith(".py")]
    assert patched == [f"{manifest.package}/{file.target}" for file in manifest.files]
    assert (flag(made, "--max-model-len"), flag(made, "--speculative-config")) == ("16384", None)
    assert "--language-model-only" not in container(name, "vision").args

    drafting = container(name, "mtp", "draft-vocab")
    variable = {"current": "ONELETTER_DRAFT_VOCAB", "filed": "VLLM_MTP_DRAFT_VOCAB"}[kind]
    assert drafting.env[variable] in [mount.target for mount in drafting.mounts]
    assert json.loads(flag(drafting, "--speculative-config"))["use_local_argmax_reduction"]


@pytest.mark.parametrize("name", ["spark-filed", "h100-filed"])
def test_the_preview_image_gets_its_capabilities_and_no_prefix_cache(name):
    made = container(name)
    assert "--no-enable-prefix-caching" in made.args
    assert {"--cap-add=SYS_PTRACE", "--cap-add=SYS_NICE", "--ulimit=stack=67108864"} <= {*chain(*made.run_words())}


def test_any_docker_flag_can_be_added_and_ours_replaced():
    changes = ["docker.shm_size=16g", "docker.--cpus=1", "docker.init=true", "docker.tty=false", "docker.ipc=private"]
    made = container("h100", overrides=[*changes, 'docker.device=["/dev/a", "/dev/b"]'])
    words = [*chain(*made.run_words())]
    added = ["--shm-size=16g", "--cpus=1", "--init", "--tty=false", "--device=/dev/a", "--device=/dev/b"]
    assert {*words} - {*chain(*container("h100").run_words())} >= {*added, "--ipc=private"}
    assert ("--ipc=host" in words, words[-1]) == (False, made.image)
    assert made.fingerprint != container("h100").fingerprint


def test_a_version_2_file_has_docker_flags_and_a_cluster():
    recipe = load(Selection(str(SAMPLE.with_name("recipe-v2.yaml"))))
    assert (recipe.docker, recipe.kubernetes.replicas) == ({"shm-size": "16g", "cap-add": ("IPC_LOCK",)}, 3)


def test_spark_filed_mounts_the_packed_table_and_has_swanones_budget_at_most():
    made = container("spark-filed", overrides=["ple_table.folder=/tables/ple"])
    assert {mount.target: mount.host for mount in made.mounts}[made.env["VLLM_PLE_PACKED_TABLE_DIR"]] == Path(
        "/tables/ple"
    )
    budgets = [
        flag(container("spark-filed", machine=spark(gib)), "--gpu-memory-utilization") for gib in (121.69, 200, 119)
    ]
    assert budgets == ["0.786", "0.786", "0.781"]


@settings(max_examples=30)
@given(st.sampled_from(["spark", "spark-filed", "gpu", "clef-flash"]), st.floats(30, 300), st.booleans())
def test_on_a_spark_of_any_size_the_host_keeps_its_reserve(name, gib, drafts):
    drafts = drafts and name.startswith("spark")
    made = container(name, *["mtp"] * drafts, machine=spark(gib))
    assert gib * (1 - float(flag(made, "--gpu-memory-utilization"))) >= (28 if drafts else 26) - 1e-9
    assert made.env["MAX_JOBS"] == "2"


@pytest.mark.parametrize(
    ("samples", "stops"),
    [
        ([(5.9, 5)] * 5, True),
        ([(9, 1.9)] * 5, True),
        ([(40, 0.5)] * 20, False),  # weights are loading through the page cache
        ([(9, 3)] * 20, False),
        (([(5, 5)] * 4 + [(20, 5)]) * 3, False),
    ],
)
def test_the_watch_stops_after_five_low_samples_in_a_row(samples, stops):
    assert bool(first_shortage(Memory(121.69, *sample) for sample in samples)) == stops


def test_a_recipe_file_extends_ours_with_paths_beside_itself():
    plan = make_plan(load(Selection(str(SAMPLE))), LAPTOP)
    made = plan.container()
    assert (made.name, made.gpus, made.env["ONELETTER_REPEATABLE"]) == ("oneletter-office", "1", "1")
    assert (flag(made, "--max-model-len"), flag(made, "--moe-backend")) == ("32768", "marlin")
    assert "--language-model-only" not in made.args
    assert plan.weights_root == SAMPLE.parent.resolve() / "models/flash next"
    assert plan.shim.port == 8100
    assert plan.shim_env() == {"SHIM_WORDING": "pairs"}
    assert ("--profile", str(SAMPLE.parent / "tickets.profile.json")) in pairwise(plan.shim_args())
    assert flag(container(str(SAMPLE), "short", "mtp"), "--max-model-len") == "4096"


@pytest.mark.parametrize(
    ("override", "name", "value"),
    [
        ("args.max-model-len=8192", "--max-model-len", "8192"),
        ("args.max_model_len=8192", "--max-model-len", "8192"),
        ("args.--max-model-len=8k", "--max-model-len", "8k"),
        ("args.moe-backend=null", "--moe-backend", None),
        ("args.engram-config.use_thp=true", "--engram-config", '{"cpu_offload":true,"use_thp":true}'),
        ("args.engram-config.cpu_offload=False", "--engram-config", '{"cpu_offload":false}'),
        ("args.chat-template=a=b c", "--chat-template", "a=b c"),
    ],
)
def test_an_override_replaces_its_flag(override, name, value):
    made = container("h100", overrides=[override])
    assert (flag(made, name), made.args.count(name)) == (value, value is not None)


def test_false_turns_a_flag_off_and_a_variable_stays_text():
    made = container("h100", overrides=["args.enable-prefix-caching=false", "env.A=true", "env.B=1.10"])
    assert "--no-enable-prefix-caching" in made.args and (made.env["A"], made.env["B"]) == ("true", "1.10")


def test_the_second_source_keeps_its_pin_and_another_model_gets_its_own_name():
    assert [each.revision for each in load(Selection("h100", model=SECOND)).weights.sources] == [
        "ada4da32a583a78aa47299f45a70603c950490b8"
    ]
    assert flag(container("gpu", model="org/model@v2"), "--served-model-name") == "org/model"


def test_other_weights_under_the_same_name_get_another_path_and_so_another_decision_fingerprint():
    models = (None, "org/a", "org/b", "org/a@v2", "/data/a/final", "/data/b/final")
    plans = [make_plan(load(Selection("h100", model=model)), LAPTOP) for model in models]
    for mounted in (True, False):
        assert len({plan.container(mounted=mounted).args[0] for plan in plans}) == len(models)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *((f"allowed-{what}", ['["a","b"]']) for what in ("origins", "methods", "headers")),
        ("middleware", ["a", "--middleware", "b"]),
        ("disable-access-log-for-endpoints", ["a,b"]),
        ("lora-modules", ["a", "b"]),
    ],
)
def test_a_list_takes_the_form_that_its_flag_needs(name, words):
    args = container("h100", overrides=[f'args.{name}=["a", "b"]']).args
    assert list(args[args.index(f"--{name}") + 1 :]) == words


@pytest.mark.parametrize(
    "selection",
    [Selection("~nouser/r.yaml"), Selection("gpu", model="~nouser/w"), Selection("gpu", overrides=["clone=~nouser"])],
)
def test_an_unknown_users_home_is_named(selection):
    with pytest.raises(UsageError, match="no home folder for ~nouser"):
        load(selection)


@pytest.mark.parametrize(
    ("override", "status"),
    [
        ("kv-cache-memory-bytes=60G", "fail"),
        ("kv-cache-memory=64.5g", "fail"),
        (f"kv-cache-memory-bytes={21 << 30}", "fail"),
        ("kv-cache-memory-bytes=16G", "ok"),
        ("kv-cache-memory-bytes=4G", "ok"),
    ],
)
def test_a_fixed_kv_cache_counts_towards_a_sparks_memory(override, status):
    plan = make_plan(load(Selection("spark", overrides=[f"args.{override}"])), LAPTOP)
    (found,) = [finding for finding in check_flags(plan) if finding.check == "memory-budget"]
    assert (found.status, "kv-cache-memory-bytes=20G" in (found.fix or "")) == (status, status == "fail")


def test_only_what_the_container_uses_changes_its_fingerprint(monkeypatch):
    plain = container("spark-filed").fingerprint
    assert container("spark-filed", overrides=["shim.port=9000"]).fingerprint == plain
    assert container("spark-filed", "mtp").fingerprint != plain
    monkeypatch.setenv("HOME", "/srv/someone else")
    assert container("spark-filed").fingerprint == plain


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        (Selection("h200"), "the recipes are clef-flash, gemma-4-31b, gpu, h100"),
        (Selection("_current"), "no recipe or file"),
        (Selection("h100", ["images"]), "no switch 'images'; it has .*vision"),
        (Selection("h100", ["draft-vocab"]), "--with mtp"),
        (Selection("h100", overrides=["max-model-len=8192"]), "flags go under args"),
        (Selection("h100", overrides=["args.max-model-len"]), "PATH=VALUE"),
        (Selection("h100", overrides=["args.gpu-memory-utilization=90"]), "args.gpu-memory-utilization"),
        (Selection("h100", overrides=["args.gpu-memory-utilization=NaN"]), "args.gpu-memory-utilization"),
        (Selection("h100", overrides=["args.revision=main"]), "use --model"),
        (Selection("h100", overrides=["name=../other"]), "name: String should match"),
        (Selection("h100", overrides=["image=--privileged"]), "image: String should match"),
        (Selection("h100", overrides=["shim.colour=red"]), "shim.colour is not a setting"),
        (Selection("h100", overrides=["shim.port=8890"]), "cannot listen on port 8890"),
        (Selection("h100", overrides=["shim.vllm=http://127.0.0.1:1"]), "shim.vllm is set for you"),
        (Selection("h100", overrides=["overlay=mine"]), "no overlay 'mine'"),
        (Selection("h100", overrides=["docker.gpus=all"]), "use the setting gpus"),
        (Selection("h100", overrides=["docker.-v=/a:/a"]), "give its long name"),
        (Selection("gpu", model="not a name"), "weights.sources.0.repo"),
    ],
)
def test_a_mistake_is_named(selection, cause):
    with pytest.raises(UsageError, match=cause):
        make_plan(load(selection), LAPTOP).container()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a recipe"),
        ("version: 3", "upgrade oneletter"),
        ("version: 1\nextends: mine.yaml", "extends itself"),
        ("version: 1\nimage: x\nweights: {}", "names no weights"),
        ("version: 1\nextends: gpu\nargs: [a]", "args: Input should be"),
        ("version: 1\nextends: gpu\n\targs: {}", "mine.yaml:3: not valid YAML"),
    ],
)
def test_a_file_that_is_no_recipe_is_refused(tmp_path, text, cause):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        load(Selection(str(tmp_path / "mine.yaml")))


def test_a_recipe_may_list_profiles_and_name_an_encoder_beside_it(tmp_path):
    (tmp_path / "encoder").mkdir()
    recipe = {"version": 2, "extends": "gpu", "shim": {"profile": ["a.json", "b/c.json"], "encoder": "encoder"}}
    (tmp_path / "mine.json").write_text(json.dumps(recipe))
    plan = make_plan(load(Selection(str(tmp_path / "mine.json"))), LAPTOP)
    profiles = [value for word, value in pairwise(plan.shim_args()) if word == "--profile"]
    assert profiles == [str(tmp_path / "a.json"), str(tmp_path / "b/c.json")]
    assert plan.shim_env() == {"SHIM_ENCODER": str(tmp_path.resolve() / "encoder")}


def test_no_container_sends_usage_statistics(tmp_path):
    own = {"version": 2, "image": "vllm/vllm-openai:v0.35.0", "weights": {"sources": [{"repo": "a/b"}]}}
    (tmp_path / "own.json").write_text(json.dumps(own))
    for name in [*names(), str(tmp_path / "own.json")]:
        assert container(name).env["VLLM_NO_USAGE_STATS"] == "1"


def test_a_version_1_recipe_loads_as_the_same_recipe_of_today(tmp_path):
    loaded = []
    for version in (1, 2):
        (tmp_path / "mine.yaml").write_text(f"version: {version}\nextends: h100\nargs:\n  max-model-len: 4096\n")
        loaded.append(load(Selection(str(tmp_path / "mine.yaml"))))
    assert loaded[0] == loaded[1]


def test_the_shim_gets_a_copy_of_the_tokenizer_unless_the_user_chose_otherwise(tmp_path, monkeypatch):
    def chosen(name, *overrides):
        plan = make_plan(load(Selection(name, overrides=overrides)), LAPTOP)
        return plan.shim_env(plan.tokenizer).get("SHIM_TOKENIZER")

    assert chosen("gpu") == str(Site("gpu").tokenizer)
    assert (chosen("gpu", "shim.tokenizer=none"), chosen("clef-flash")) == ("none", None)
    monkeypatch.setenv("SHIM_TOKENIZER", str(tmp_path))
    assert chosen("gpu") == str(tmp_path)


def test_the_tokenizers_copy_is_readable_by_all_and_never_an_earlier_models(tmp_path):
    checkpoint, copy = tmp_path / "checkpoint", tmp_path / "copy"
    write_tree(checkpoint, {"tokenizer.json": b"first", "tokenizer_config.json": b"{}", "config.json": b"{}"})
    (checkpoint / "tokenizer.json").chmod(0o600)
    copy.mkdir(mode=0o700)
    copy_tokenizer(checkpoint, copy)
    assert read_tree(copy) == {"tokenizer.json": b"first", "tokenizer_config.json": b"{}"}
    assert [path.stat().st_mode & 0o7 for path in (copy, copy / "tokenizer.json")] == [0o5, 0o4]

    (checkpoint / "tokenizer.json").unlink()
    copy_tokenizer(checkpoint, copy)
    assert "tokenizer.json" not in read_tree(copy)
