"""docs/clients.md: each setting that it gives brings that client here, key and all."""

import pytest

from tests.clients.kit import documented, output, run
from tests.support.servers import ROOT, running_shim

EXAMPLES = ROOT / "assets" / "examples" / "clients"


@pytest.fixture
def keyed_url(fake_url):
    with running_shim(vllm=fake_url, api_key="local") as url:
        yield url


@pytest.mark.parametrize("script", sorted(path.name for path in EXAMPLES.glob("with_*")))
def test_each_documented_command_reaches_this_server(script, keyed_url, fake, request):
    folder = request.getfixturevalue("node_project") if script.endswith(".mjs") else ROOT
    printed = output(documented("clients.md", script, {8009: keyed_url}), cwd=folder)
    assert printed == ("shipping act" if script == "with_sdk.py" else "shipping")
    assert "my parcel is lost" in fake.prompts()[-1]


def test_pydantic_ai_reaches_it_through_its_typesafe_provider_too(keyed_url, fake):
    source = (EXAMPLES / "with_pydantic_ai.py").read_text().replace("system-one:", "typesafe:")
    done = run(["python", "-"], stdin=source, TYPESAFE_BASE_URL=keyed_url, TYPESAFE_API_KEY="local")
    assert done.stdout.strip() == "shipping", done.stderr
    assert "my parcel is lost" in fake.prompts()[-1]
