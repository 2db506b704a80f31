"""A model swapped behind a router, under the same name and with no failed connection, never answers as the old one."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from oneletter.concurrency import FreshSingleFlight
from tests.support.asking import decide, on_reads, post, request
from tests.support.fake_vllm import FakeVllm
from tests.support.servers import eventually, running


@dataclass
class Proxy:
    """It sends each call to the application that `pick(path, headers)` gives."""

    pick: object

    async def __call__(self, scope, receive, send):
        await self.pick(scope["path"], dict(scope["headers"]))(scope, receive, send)


def twins(*, tokenizer_too=False, **differences):
    """Two servers of one name. The first says yes about a damaged parcel, and the second no."""
    old, new = FakeVllm(), FakeVllm(position_bias=-9, **differences)
    if tokenizer_too:
        new.encode(" ".join(f"pad{a}{b}" for a in "abcdefghijklmnopqrstuvwxyz" for b in "abcdefghijklmnopqrstuvwxyz"))
    else:
        new.ids, new.spellings = old.ids, old.spellings
    return old, new


def seen(reply):
    return reply["x_fingerprint"], reply["answers"]["q"]["noul"] > 0.5


@pytest.mark.parametrize(
    "differences", [{"root": "other"}, {"root": "other", "tokenizer_too": True}, {"tokenizer_too": True}]
)
def test_queued_requests_name_the_model_that_read_them(start_shim, differences):
    old, new = twins(**differences)
    proxy = Proxy(lambda *_: old)
    with running(proxy) as url, ThreadPoolExecutor(20) as pool:
        shim = start_shim(vllm=url, max_reads=4)
        before = seen(decide(shim, request()))
        old.paused = True
        replies = [pool.submit(decide, shim, request()) for _ in range(20)]
        eventually(lambda: old.running == 4)
        proxy.pick, old.paused = lambda *_: new, False
        during = {seen(each.result()) for each in replies}
        after = seen(decide(start_shim(vllm=url), request()))
    assert (before[1], after[1]) == (True, False) and before[0] != after[0]
    assert during == {after}


def test_a_model_that_keeps_changing_gives_no_answer(shim, fake):
    decide(shim, request())
    numbers = itertools.count()
    fake.tamper = on_reads(lambda *reply: setattr(fake, "root", f"weights-{next(numbers)}") or reply)
    response = post(shim, request())
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert "changed" in response.text


def test_an_answer_that_cannot_be_confirmed_is_withheld(shim, fake):
    decide(shim, request())
    fake.tamper = lambda path, _, *reply: (502, b"") if path == "/v1/models" and len(fake.reads()) > 1 else reply
    response = post(shim, request())
    assert response.status_code == 503 and "confirmed" in response.text


@pytest.mark.parametrize(("root", "status"), [("other", 503), (None, 200)])
def test_a_replica_that_no_look_reaches_is_known_by_its_stamp(start_shim, root, status):
    """Replicas of one model on different hardware bear different stamps too, and may differ in their context."""
    looked_at, reading = twins(root=root, context=4096)
    looked_at.system_fingerprint = "vllm-0.35.0-aaaaaaaa"
    reading.system_fingerprint = "vllm-0.35.0-tp2-bbbbbbbb"
    with running(Proxy(lambda _, headers: reading if b"x-session-id" in headers else looked_at)) as url:
        shim = start_shim(vllm=url)
        assert [post(shim, request()).status_code for _ in range(3)] == [status] * 3
        reading.calls.clear()
        post(shim, request())
    if status == 200:
        assert "/v1/models" not in [path for path, *_ in reading.calls]


def test_a_router_that_ignores_affinity_cannot_pass_off_another_model(start_shim):
    """One call says which model a replica has, and another gives its stamp. They may reach different replicas."""
    ours, other = twins(root="other")
    ours.system_fingerprint, other.system_fingerprint = "vllm-0.35.0-aaaaaaaa", "vllm-0.35.0-bbbbbbbb"
    listings = itertools.cycle([ours, ours, other])

    def pick(path, headers):
        if b"x-session-id" not in headers:
            return ours
        return next(listings) if path == "/v1/models" else other

    with running(Proxy(pick)) as url:
        shim = start_shim(vllm=url)
        assert [post(shim, request()).status_code for _ in range(3)] == [503] * 3


def test_another_context_costs_no_second_read(shim, fake):
    decide(shim, request())
    fake.tamper = on_reads(lambda *reply: setattr(fake, "context", 4096) or reply)
    decide(shim, request())
    assert len(fake.reads()) == 2
    assert shim.get("/health").json()["limits"]["context_tokens"] == 4096


def test_a_read_with_no_mass_on_its_labels_is_broken(shim, fake):
    decide(shim, request())
    fake._next_token = lambda _: {0: 0.0}
    response = post(shim, request())
    assert response.status_code == 502 and "option letters" in response.text


async def test_those_who_wait_share_a_look_but_never_one_that_has_begun():
    numbers, finish = itertools.count(1), asyncio.Event()

    async def look():
        number = next(numbers)
        await finish.wait()
        return number

    afresh = FreshSingleFlight(look)
    first = asyncio.create_task(afresh())
    await asyncio.sleep(0.01)
    later = [asyncio.create_task(afresh()) for _ in range(50)]
    await asyncio.sleep(0)
    later.pop().cancel()
    finish.set()
    assert (await first, set(await asyncio.gather(*later))) == (1, {2})
    await afresh.aclose()
