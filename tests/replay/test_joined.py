import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from oneletter.replay import Log
from tests.support.servers import ROOT

FIRST = json.loads((ROOT / "tests/samples/decisions-v1.jsonl").read_bytes().splitlines()[0])


def line(name):
    """Its state starts as a record does, and is not ASCII."""
    request = FIRST["request"] | {"state": {"format": "oneletter-decisions", "text": "é🙂" * 40}}
    return json.dumps(FIRST | {"id": name, "request": request}, separators=(",", ":"), ensure_ascii=False).encode()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("joined") / "log.jsonl"


@given(st.lists(st.integers(1, len(line("cut")) - 1), min_size=1, max_size=2))
@example([len(line("cut"))])
@example([line("cut").index(b'"state":') + 8])
def test_logs_cut_anywhere_and_joined_with_cat_keep_every_whole_record(path, cuts):
    ends = [line("cut")[:cut] for cut in cuts]
    path.write_bytes(line("one") + b"\n" + b"".join(ends) + line("two") + b"\n")
    log, whole = Log(path), ends.count(line("cut"))
    assert [record.id for _, record in log] == ["one", *["cut"] * whole, "two"]
    assert (log.count, set(log.cut_lines)) == (2 + whole, set() if whole == len(cuts) else {2})
