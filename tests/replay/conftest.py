import pytest


@pytest.fixture
def log(tmp_path):
    return tmp_path / "decisions.jsonl"


@pytest.fixture
def recording(start_shim, log):
    return start_shim(record=log)
