import pytest

from tests.support.servers import client, running_shim

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="package")
def small_model():
    return SMALL


@pytest.fixture(scope="package")
def embedded():
    with running_shim(model=SMALL, dtype="float") as url, client(url) as shim:
        yield shim
