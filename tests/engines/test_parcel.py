"""A real decision on real text, on each engine. It takes SmolLM2-1.7B-Instruct or SmolLM3-3B; smaller ones guess."""

import os

import pytest

from tests.support.asking import DAMAGED, answer


@pytest.mark.parametrize(
    ("setting", "variable"),
    [
        pytest.param("vllm", "ONELETTER_TEST_ABLE_VLLM", marks=pytest.mark.live),
        pytest.param("model", "ONELETTER_TEST_ABLE_MODEL", marks=pytest.mark.model),
    ],
)
def test_an_intact_parcel_is_told_from_a_smashed_one(start_shim, setting, variable):
    shim = start_shim(**{"vllm": None, setting: os.environ.get(variable) or pytest.skip(f"set {variable}")})
    intact, smashed = (answer(shim, DAMAGED, f"The parcel arrived {how}.")["noul"] for how in ("intact", "smashed"))
    assert intact < 0.5 < smashed
