"""Each known failure is brought about, and `doctor` must name it with its fix."""

import json
import math
import random
import socket
from types import SimpleNamespace

import psutil
import pytest

from oneletter.deploy.doctor import probes
from oneletter.deploy.doctor.config import PREVIEW_VERSION
from oneletter.deploy.doctor.probes import is_outlier
from oneletter.deploy.recipe import Selection, load
from oneletter.prompts.answers import logsumexp
from oneletter.readout import loaded_model as template
from tests.deploy.overlay import toys
from tests.deploy.world import CHECKPOINT, FIRST, SECOND, SHARDS
from tests.support.fake_vllm import FakeVllm
from tests.support.servers import running


def caught(report, check, status="fail"):
    """The finding's words, once it is seen to have this status and a fix."""
    assert (report[check]["status"], bool(report[check]["fix"])) == (status, True), report[check]
    return f"{report[check]['detail']}; {report[check]['fix']}"


def faults(report):
    return {check for check, finding in report.items() if finding["status"] in ("warn", "fail")}


def changed(*overrides):
    return [word for override in overrides for word in ("--set", override)]


class TestMachine:
    @pytest.mark.parametrize(
        ("gpu", "recipe"), [("nvl", "h100"), ("spark", "spark"), ("h100-80", "gemma-4-31b"), ("t4", "gpu")]
    )
    def test_a_sound_machine_has_no_fault_with_the_recipe_that_suits_it(self, world, gpu, recipe):
        world.become(gpu)
        (world.folder / "pulled").touch()
        result = world.oneletter("doctor", *world.ports)
        assert (result.status, result.out.split(":")[0], "fix:" in result.out) == (0, recipe, False), result.out
        assert (world.hub.sent, world.containers()) == ([], {})

    @pytest.mark.parametrize(
        ("override", "check", "said"),
        [
            ("args.gpu-memory-utilization=0.8", "memory-budget", "args.gpu-memory-utilization=0.786"),
            ("args.gpu-memory-utilization=0.6", "memory-budget", "between 0.683 and 0.786"),
            ("on_spark.max_share=null", "memory-budget", "with no budget set"),
            ("args.engram-config=null", "table-offload", "disk_offload"),
            ("args.engram-config.disk_offload=no", "table-offload", "disk_offload"),
            ("args.safetensors-load-strategy=eager", "table-offload", "lazy"),
            ("env.MAX_JOBS=20", "compiler-jobs", "MAX_JOBS=2"),
            ("args.host=0.0.0.0", "exposure", "127.0.0.1"),
            ("shim.host=0.0.0.0", "exposure", "SHIM_API_KEY"),
            ("args.api_key=k", "exposure", "export VLLM_API_KEY"),
        ],
    )
    def test_settings_that_freeze_or_expose_a_spark(self, world, monkeypatch, override, check, said):
        monkeypatch.setattr("oneletter.deploy.doctor.host.port_is_free", lambda *_: True)  # bind nothing but loopback
        world.become("spark")
        report = world.doctor("spark", "--set", override)
        assert said in caught(report, check) and faults(report) - {"host-memory"} == {check}

    @pytest.mark.parametrize(
        ("gpu", "words", "check", "said"),
        [
            ("h100-80", ["h100"], "gpu-memory", "90 GiB or more, or a smaller model: `oneletter up gemma-4-31b`"),
            ("t4", ["gemma-4-31b"], "gpu-memory", "65 GiB or more, or a smaller model: `oneletter up gpu --model"),
            ("nvl", ["h100", *changed("args.gpu-memory-utilization=0.786")], "gpu-memory", "utilization=0.87 or more"),
            ("spark", ["h100-filed"], "image-architecture", "is for amd64"),
            ("nvl", ["spark"], "gpu", "not a DGX Spark"),
            ("b300", ["h100-filed"], "gpu", "no code for"),
            ("nvl", ["h100", *changed("gpus=3")], "gpu", "no GPU is called 3"),
            (None, ["gpu"], "gpu", "shows no GPU"),
            ("v100", ["gpu"], "gpu", "compute capability 7.0, and this recipe needs 7.5"),
            ("t4", ["gpu", "--with", "repeatable"], "gpu", "needs 8.0"),
            ("nvl", ["h100", *changed("env.VLLM_BATCH_INVARIANT=1")], "repeatability", "--with repeatable"),
            ("nvl", ["h100-filed", *changed("overlay=null")], "image-files", "nine patched files"),
        ],
    )
    def test_the_wrong_card_or_image(self, world, gpu, words, check, said):
        world.become(gpu)
        assert said in caught(world.doctor(*words), check)

    def test_an_old_driver_and_a_docker_that_is_down(self, world):
        world.become("nvl", driver="470.57.02")
        world.docker(daemon_down=True)
        report = world.doctor("h100")
        assert "driver 580" in caught(report, "gpu") and "Cannot connect" in caught(report, "docker")

    @pytest.mark.parametrize("limited", ["ram", "cgroup"])
    def test_a_host_too_small_to_pin_the_table(self, world, limited):
        if limited == "ram":
            world.memory(48, 46)
        else:
            (world.folder / "memory.max").write_text(str(48 << 30))
        assert "48 GiB of RAM, of which the PLE table may pin 36" in caught(world.doctor("h100"), "host-memory")
        assert faults(world.doctor("h100", "--with", "disk-table")) == set()

    def test_other_work_on_a_spark(self, world):
        world.become("spark", job="GPU-1, 4242, 21000, comfyui")
        world.memory(121.69, 95)
        with socket.create_server(("127.0.0.1", world.vllm_port)):
            report = world.doctor("spark")
        assert "comfyui (pid 4242)" in caught(report, "gpu-free") and "--vllm-port" in caught(report, "ports")
        assert "already uses 26.7 GiB" in caught(report, "host-memory")

    @pytest.mark.parametrize(("mib", "status"), [("176", "warn"), ("[N/A]", "fail")])
    def test_a_desktops_daemon_on_a_spark_is_a_warning_if_it_is_seen_to_be_small(self, world, mib, status):
        world.become("spark", job=f"GPU-1, 77, {mib}, /usr/libexec/gnome-remote-desktop-daemon")
        assert "gnome-remote-desktop-daemon" in caught(world.doctor("spark"), "gpu-free", status)

    def test_what_the_preview_image_gets_wrong(self, world):
        assert faults(world.doctor("h100-filed")) == set()
        report = world.doctor("h100-filed", "--with", "mtp", *changed("args.enable-prefix-caching=null"))
        assert "--no-enable-prefix-caching" in caught(report, "preview-cache", "warn")
        assert "beside a generation" in caught(report, "exact-reads", "warn")

    def test_port_8888_on_a_spark(self, world, monkeypatch):
        monkeypatch.setattr("oneletter.deploy.doctor.host.port_is_free", lambda *_: True)
        world.become("spark")
        assert "comfy-h3.service" in caught(world.doctor("spark", "--vllm-port", 8888), "ports", "warn")

    def test_an_image_that_is_not_the_recipes(self, world):
        (world.folder / "pulled").touch()
        (world.site / "vllm-0.35.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.29.0\n")
        assert "vLLM 0.29.0" in caught(world.doctor("gpu"), "image-files", "warn")
        (world.site / "vllm/model_executor/layer.py").write_text("older")
        assert "layer.py has SHA-256" in caught(world.doctor("h100"), "image-files")
        (world.site / "vllm/_version.py").write_text("__version__ = version = '0.36.0'\n")
        assert "only for vLLM 9.9, and vllm/vllm-openai:v0.35.0 has 0.36.0" in caught(
            world.doctor("h100"), "image-files"
        )
        world.docker(architecture="arm64")
        assert "is for arm64" in caught(world.doctor("h100"), "image-architecture")

    def test_the_json_report_holds_no_key_and_no_home_folder(self, world, monkeypatch):
        monkeypatch.setenv("HOME", str(world.folder))
        monkeypatch.setenv("VLLM_API_KEY", "secret-1")
        keys = changed("args.api-key=secret-2", "env.HF_TOKEN=secret-3", "shim.api-key=secret-4")
        keys += changed("env.MINE=secret-5", 'args.hf-overrides={"a": ["secret-6"]}', "docker.label=secret-7")
        keys += changed("summary=secret-8", "gpus=GPU-1", "draft_vocab.file=/secret-9/ids", "served_name=m")
        keys += ["--with", "mtp", "--model", "/data/secret-10"]
        text = world.oneletter("doctor", "h100", *world.ports, *keys, "--json").out
        assert not any(private in text for private in ("secret-", str(world.folder), "GPU-1"))
        report = json.loads(text)
        assert (report["version"], report["ok"], report["machine"]["gpus"][0]["name"]) == (1, False, "NVIDIA H100 NVL")
        assert report["recipe"]["args"].items() >= {"moe-backend": "marlin", "port": world.vllm_port}.items()


class TestWeights:
    def test_config_names_that_the_image_does_not_know(self, world):
        assert "weights.rename=true" in caught(world.doctor("gpu", "--model", world.weights()), "config-names")
        assert world.doctor("h100", "--model", world.weights())["config-names"]["status"] == "ok"
        renamed = world.weights(**{"config.json": b'{"model_type": "qwen4_exp"}'})
        assert "old names" in caught(world.doctor("h100-filed", "--model", renamed), "config-names")

    @pytest.mark.parametrize("refusal", [{"gated": True}, {"refuses": {FIRST: 401}}], ids=["gated", "private"])
    def test_a_source_that_refuses(self, world, refusal):
        vars(world.hub).update(refusal)
        assert f"--model {SECOND}" in caught(world.doctor("h100"), "weights-access")

    @pytest.mark.parametrize(
        ("name", "content", "said"),
        [
            (SHARDS[1], None, f"{SHARDS[1]} is missing"),
            (SHARDS[1], CHECKPOINT[SHARDS[1]][:-1], f"has {len(CHECKPOINT[SHARDS[1]]) - 1} of its"),
            (SHARDS[0], b"version 1 of a Git LFS pointer", "no safetensors header"),
            (SHARDS[0], b"", "no safetensors header"),
            ("model.safetensors.index.json", None, "index of shards"),
            ("model.safetensors.index.json", b'{"weight_map": {"a"', "index of shards"),
            ("tokenizer.json", None, "tokenizer is missing"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_an_interrupted_download(self, world, name, content, said):
        folder = world.weights(**{name: content or b""})
        if content is None:
            (folder / name).unlink()
        assert said in caught(world.doctor("h100", "--model", folder), "weights-complete")

    def test_clef_without_its_head_would_be_another_model(self, world):
        assert "joint_head" in caught(world.doctor("clef-flash", "--model", world.weights()), "weights-complete")

    def test_a_revision_that_can_move_and_an_index_that_has(self, world):
        cache = world.folder / "hub" / f"models--{SECOND.replace('/', '--')}"
        pinned = load(Selection("h100", model=SECOND)).weights.sources[0].revision
        toys.write_tree(cache / "snapshots" / pinned, CHECKPOINT)
        toys.write_tree(cache, {"refs/main": pinned.encode()})
        assert f"--model {SECOND}@{pinned}" in caught(world.doctor("gpu", "--model", SECOND), "weights-pinned", "warn")
        assert "not 435eef76fc10fc6e" in caught(world.doctor("h100"), "weights-pinned")

    def test_a_full_disk(self, world, monkeypatch):
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1 << 20))
        assert "HF_HOME" in caught(world.doctor("h100"), "disk")

    def test_the_packed_table_must_be_whole(self, world):
        world.become("spark")
        table = world.folder / "ple/ple.ngram_embedding.packed_u8"

        def report():
            return world.doctor("spark-filed", "--ple-table", table.parent, *changed("ple_table.bytes=90"))

        assert "MiaAI Lab's recipe" in caught(report(), "ple-table")
        toys.write_tree(table.parent, {table.name: bytes(45)})
        assert ".json is missing" in caught(report(), "ple-table")
        toys.write_tree(table.parent, {f"{table.name}.json": b"{}"})
        assert "45 of its 90 bytes" in caught(report(), "ple-table")
        table.write_bytes(bytes(90))
        assert report()["ple-table"]["status"] == "ok"


class Attentive(FakeVllm):
    """The fake's toy model goes by shared words. This one also heeds a denial, and can think or waver."""

    mass = 0.9
    wobble = 0.0
    version = "0.35.0"
    forgets = False
    """A long hit in the cache restores the wrong state."""
    processed = False
    """As under --logprobs-mode processed_logprobs, with `penalty` as the server's default."""
    penalty = 1

    async def _route(self, path, body, headers, receive):
        if path == "/version":
            return 200, {"version": self.version}
        if path == "/metrics":
            return 200, f'vllm:cache_config_info{{enable_prefix_caching="{bool(self.cache_step)}"}} 1.0'.encode()
        self._body = body
        return await super()._route(path, body, headers, receive)

    def _recall(self, *prompt):
        self._cached = super()._recall(*prompt)
        return self._cached

    def _next_token(self, prompt):
        self.position_bias = -self.position_bias or self.wobble
        if self.forgets and self._cached > 3000:
            prompt = prompt.replace("sent to Oslo", "")
        known = super()._next_token(prompt.replace("invoice has not been paid", ""))
        if self.processed:
            power = self._body.get("repetition_penalty", self.penalty) / (self._body["temperature"] or 1)
            total = logsumexp([logprob * power for logprob in known.values()])
            return {token: logprob * power - total for token, logprob in known.items()}
        return {token: logprob + math.log(self.mass / 0.9) for token, logprob in known.items()}


class TestLive:
    @pytest.fixture
    def examine(self, bare_world):
        def examine(fake, *words):
            with running(fake) as url:
                return bare_world.doctor("--vllm", url, *words)

        return examine

    def test_a_sound_server_passes_every_check(self, examine):
        checks = ["model", "exposure", "context", "exact-reads", "thinking-off", "control-tokens", "opposites"]
        checks += ["prefix-cache", "repeatability", "raw-logprobs", "cached-reads", "long-lists"]
        assert {check: each["status"] for check, each in examine(Attentive()).items()} == dict.fromkeys(checks, "ok")

    @pytest.mark.parametrize(
        ("fault", "check", "status", "said"),
        [
            ({"context": 4096}, "context", "warn", "--max-model-len 16384"),
            ({"context": 2048}, "context", "fail", "2,048 tokens"),
            ({"id_cap": None}, "exact-reads", "warn", "20 options at most"),
            ({"mass": 0.01}, "thinking-off", "fail", "enable_thinking=false"),
            ({"wobble": 1.0}, "repeatability", "warn", "--with repeatable"),
            ({"cache_step": None}, "prefix-cache", "warn", "--enable-prefix-caching"),
            ({"forgets": True}, "cached-reads", "fail", "--no-enable-prefix-caching"),
            ({"forgets": True, "wobble": 0.02}, "cached-reads", "fail", "a cached read's probabilities are 0.5"),
            ({"processed": True}, "raw-logprobs", "warn", "--logprobs-mode raw_logprobs"),
            ({"processed": True, "penalty": 1.5}, "raw-logprobs", "fail", "move a letter's logprob by"),
            ({"version": PREVIEW_VERSION}, "preview-cache", "warn", "--no-enable-prefix-caching"),
        ],
    )
    def test_one_fault_gives_one_finding(self, examine, fault, check, status, said):
        vars(fake := Attentive()).update(fault)
        report = examine(fake)
        assert said in caught(report, check, status) and faults(report) == {check}

    def test_it_says_how_long_lists_should_be_read(self, examine, monkeypatch):
        assert "pairs suits" in examine(Attentive())["long-lists"]["detail"]
        vars(vague := Attentive()).update(mass=0.6)
        assert "pages, the default, suit" in examine(vague)["long-lists"]["detail"]
        monkeypatch.setenv("SHIM_WORDING", "pairs")
        assert "--wording pages" in caught(examine(vague), "long-lists", "warn")

    def test_a_model_that_cannot_tell_opposites_apart(self, examine):
        assert "loaded wrongly" in caught(examine(FakeVllm()), "opposites")

    def test_a_template_that_a_state_can_imitate(self, examine, monkeypatch):
        monkeypatch.setattr(template, "CANDIDATES", template.CANDIDATES[:26])  # here each label takes its own calls

        class Plain(Attentive):
            def _render(self, body):
                text = super()._render(body)
                return (
                    text
                    and text.replace("<|im_start|>", "Speaker ").replace("<|im_end|>", "\n").partition("<think>")[0]
                )

        assert "ordinary text" in caught(examine(Plain()), "control-tokens", "warn")

    def test_the_cache_is_judged_by_five_cold_reads_of_4000_tokens_and_one_cached(self, examine):
        examine(fake := Attentive())
        salted = [body for body in fake.reads() if "cache_salt" in body and len(body["prompt"]) > 3000]
        assert (len(salted), len({body["cache_salt"] for body in salted})) == (6, 5)
        assert len({tuple(body["prompt"]) for body in salted}) == 1 and 3900 < len(salted[0]["prompt"]) < 4300

    def test_cached_reads_are_not_judged_without_a_cache_or_where_cold_reads_vary_as_much(self, examine):
        vars(preview := Attentive(cache_step=None)).update(version=PREVIEW_VERSION)
        report = examine(preview)
        assert (report["cached-reads"]["status"], faults(report)) == ("skip", set())
        assert max(len(body["prompt"]) for body in preview.reads()) < 1000
        vars(noisy := Attentive()).update(wobble=3.0)
        assert examine(noisy)["cached-reads"]["status"] == "ok"

    def test_no_prompt_is_short_enough_to_be_taken_for_a_decode_step(self, examine):
        examine(fake := Attentive(hybrid=True))
        assert min(len(body["prompt"]) for path, body, _ in fake.calls if path == "/v1/completions") > 8

    def test_a_failure_can_be_ignored(self, examine):
        vars(fake := Attentive()).update(forgets=True)
        assert examine(fake, "--ignore", "cached-reads")["cached-reads"]["status"] == "fail"  # and the status is 0

    @pytest.mark.parametrize("noise", [0.01, 0.05, 0.2])
    def test_noise_alone_almost_never_fails_a_cached_read(self, noise):
        dice = random.Random(0)
        trials = [[[dice.gauss(0.5, noise)] for _ in range(6)] for _ in range(2000)]
        assert sum(is_outlier(reads[0], reads[1:], probes._ROUNDING) for reads in trials) <= 4

    @pytest.mark.live
    def test_a_real_models_cached_read_and_logprobs_pass(self, bare_world, live_url, monkeypatch):
        monkeypatch.setattr(probes, "_LONG_TOKENS", 300)  # a CPU would take minutes over 4,000
        report = bare_world.doctor("--vllm", live_url)
        checks = ("exact-reads", "control-tokens", "raw-logprobs", "prefix-cache", "cached-reads")
        assert {check: report[check]["status"] for check in checks} == dict.fromkeys(checks, "ok")

    def test_another_model_a_missing_key_and_no_server(self, examine, bare_world, monkeypatch):
        assert "does not serve other" in caught(examine(Attentive(), "--model", "other"), "model")
        assert "VLLM_API_KEY" in caught(examine(Attentive(key="k")), "model")
        monkeypatch.setenv("VLLM_API_KEY", "k")
        assert faults(examine(Attentive(key="k"))) == set()
        assert "not reachable" in caught(bare_world.doctor("--vllm", f"127.0.0.1:{bare_world.vllm_port}"), "model")

    @pytest.mark.parametrize(("key", "status"), [(None, "fail"), ("k", "warn")])
    def test_a_server_that_listens_on_every_address(self, bare_world, monkeypatch, key, status):
        address = SimpleNamespace(ip="0.0.0.0", port=bare_world.vllm_port)  # as the kernel would report it
        monkeypatch.setattr(psutil, "net_connections", lambda _: [SimpleNamespace(status="LISTEN", laddr=address)])
        monkeypatch.setenv("VLLM_API_KEY", "k")
        with running(Attentive(key=key), bare_world.vllm_port) as url:
            assert "--host 127.0.0.1" in caught(bare_world.doctor("--vllm", url), "exposure", status)
