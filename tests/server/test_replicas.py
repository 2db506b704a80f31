import contextlib
import re

import kubernetes_validate
import pytest
import yaml

from oneletter.settings import Settings, spellings
from tests.support.asking import decide, nouls, request
from tests.support.fake_vllm import FakeVllm
from tests.support.router import NGINX, router
from tests.support.servers import ROOT, running

SCALE = ROOT / "assets/scale"


@pytest.mark.skipif(not NGINX, reason="needs nginx")
def test_the_router_keeps_a_state_on_one_replica_and_outlives_the_other(start_shim):
    one, other = FakeVllm(), FakeVllm()
    other.ids, other.spellings = one.ids, one.spellings  # one tokenizer
    doomed = contextlib.ExitStack()
    with doomed, running(one) as first, router([first, doomed.enter_context(running(other))]) as url:
        shim = start_shim(vllm=url)
        bodies = [request(f"State {index}, number", **nouls(4)) for index in range(24)]
        before = [decide(shim, body)["answers"] for body in bodies]
        states = [{re.search(r"State \d+", prompt)[0] for prompt in each.prompts()} for each in (one, other)]
        assert all(states)
        assert states[0].isdisjoint(states[1])
        doomed.close()
        assert [decide(shim, body)["answers"] for body in bodies] == before


def test_the_manifests_match_kubernetes_schemas_and_each_other():
    files = yaml.safe_load((SCALE / "kustomization.yaml").read_text())["resources"]
    objects = [each for name in files for each in yaml.safe_load_all((SCALE / name).read_text())]
    for each in objects:
        kubernetes_validate.validate(each, "1.32", strict=True)
    services = {f"{o['metadata']['name']}:{o['spec']['ports'][0]['port']}" for o in objects if o["kind"] == "Service"}
    replicas = re.findall(r"server (\S+:\d+)", (SCALE / "nginx.conf").read_text())
    assert {*replicas, re.search(r"http://([\w:]+)", (SCALE / "shim.yaml").read_text())[1]} <= services
    assert len(replicas) == next(each["spec"]["replicas"] for each in objects if each["kind"] == "StatefulSet")
    variables = set(re.findall(r"SHIM_\w+", (SCALE / "shim.yaml").read_text()))
    assert variables <= {spellings(name)[1] for name in Settings.model_fields}
