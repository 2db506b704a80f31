import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def published():
    """The folder that fetch.sh fills."""
    folder = os.environ.get("ONELETTER_TEST_VOCABULARIES")
    return Path(folder or pytest.skip("run tests/vocabularies/fetch.sh DIR, and set ONELETTER_TEST_VOCABULARIES"))
