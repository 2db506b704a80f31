"""A real decision on real text, on both engines. It needs a model that can read: the smallest has 1.7B parameters."""

import os

import pytest

from tests.support.asking import DAMAGED, answer


@pytest.mark.live
@pytest.mark.model
def test_both_engines_tell_an_intact_parcel_from_a_smashed_one(start_shim):
    url = os.environ.get("ONELETTER_TEST_ABLE_VLLM") or pytest.skip(
        "set ONELETTER_TEST_ABLE_VLLM to the URL of a vLLM that serves SmolLM2-1.7B-Instruct or SmolLM3-3B"
    )

    def damaged(shim):
        return [answer(shim, DAMAGED, f"The parcel arrived {how}.")["noul"] for how in ("intact", "smashed")]

    served = start_shim(vllm=url)
    on_vllm = damaged(served)
    on_embedded = damaged(start_shim(vllm=None, model=served.get("/health").json()["model"], dtype="bfloat16"))
    assert on_vllm[0] < 0.5 < on_vllm[1]
    assert on_embedded[0] < 0.5 < on_embedded[1]
    assert on_embedded == pytest.approx(on_vllm, abs=0.05)
