import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.asking import decide, nouls, post, request
from tests.support.fake_vllm import LABEL_MASS


def test_metrics_agree_with_the_replies_and_with_the_engine(shim, fake):
    shim.get("/health")
    before = fake.computed
    usage = [decide(shim, request(**nouls(3)))["usage"] for _ in range(2)]
    post(shim, {})
    families = text_string_to_metric_families(shim.get("/metrics").text)
    seen = {(s.name.removeprefix("oneletter_"), *s.labels.values()): s.value for f in families for s in f.samples}
    assert seen["decisions_total", "/v1/systemone", "200"] == 2
    assert seen["decisions_total", "/v1/systemone", "422"] == 1
    assert seen["tokens_total", "computed"] == fake.computed - before
    assert seen["tokens_total", "cached"] == sum(each["x_cached_tokens"] for each in usage) > 0
    assert seen["queue_seconds_count",] == seen["engine_seconds_count",] == 2
    assert seen["label_mass_sum",] == pytest.approx(6 * LABEL_MASS)


def test_a_reply_says_where_its_time_went(shim):
    assert re.findall(r"(\w+);dur=[\d.]+", post(shim, request()).headers["server-timing"]) == [
        "queue",
        "engine",
        "total",
    ]
