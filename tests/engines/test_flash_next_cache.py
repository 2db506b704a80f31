"""What a table costs on Flash-Next's real cache and scheduler, with the `spark` recipe and default settings."""

import math
from contextlib import aclosing

import pytest

from benchmarks.rig import post
from benchmarks.states import Workload
from oneletter.calibrate.wide_tokens import choose_wide_tokens
from oneletter.engines.vllm import VllmEngine
from oneletter.http import Http
from oneletter.readout.local_tokenizer import LocalTokenizerLoader
from oneletter.schemas.reply import ModelStatus
from oneletter.schemas.request import Noul
from oneletter.settings import Settings
from tests.support.asking import decide, request
from tests.support.dry import dry_vllm
from tests.support.servers import client, running_shim

ROWS = 64  # the cache holds about 40 prompts


@pytest.fixture(scope="module")
def spark():
    with dry_vllm("spark") as url:
        yield url


def test_the_recipe_gives_a_whole_wide_read_in_one_call(spark):
    with running_shim(vllm=spark, tokenizer="none") as url, client(url) as shim:
        tokens = choose_wide_tokens(Noul(), ModelStatus.model_validate(shim.get("/health").json()))
        reply = decide(shim, request(x_options={"wide": tokens}))
    assert (len(tokens), reply["usage"]["x_reads"]) == (200, 1)
    dry_logprobs = [-math.log((token + 1) * (token + 2)) for token in tokens]
    assert reply["answers"]["q"]["x_wide"] == pytest.approx(dry_logprobs, abs=0.01)


async def test_the_copy_of_its_tokenizer_passes_the_comparison(spark):
    async with aclosing(VllmEngine(spark, Settings())) as engine:
        assert await LocalTokenizerLoader().load(await engine.model(), "any fingerprint")


@pytest.mark.parametrize("way", ["--endpoint", "--vllm", "ordinary requests"])
async def test_a_state_is_paid_for_once_under_load_and_after_it(spark, way):
    with running_shim(vllm=spark, tokenizer="none") as url, client(spark) as vllm:
        table = Workload(vllm.get("/v1/models").json()["data"][0]["id"], ROWS, 700, 4)
        before = vllm.get("/dry").json()["tokens_computed"]
        if way == "ordinary requests":
            await table.send(url, ROWS)
        else:
            await table.batch([way, url if way == "--endpoint" else spark], ROWS)
        assert (vllm.get("/dry").json()["tokens_computed"] - before) / ROWS <= 1350
        async with aclosing(Http(url, timeout_s=120)) as shim:
            usage = (await post(shim, table.bodies()[0]))["usage"]
        assert usage["x_computed_tokens"] <= usage["input_tokens"] + 3 * 64
