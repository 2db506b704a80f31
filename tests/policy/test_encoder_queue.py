"""States take turns at the encoder by window, and its queue is bounded by work."""

import asyncio
import threading

import numpy as np
import pytest

from oneletter.errors import Overloaded, SetupError
from oneletter.policy.encoder import MAX_CHARACTERS, load_encoder
from oneletter.policy.encoder_queue import MAX_BULK_BYTES, MAX_QUEUED_BYTES, BatchingEncoder
from tests.support.tiny_encoder import TOPICS, about, write_encoder

LONGEST = "x" * MAX_CHARACTERS


class Held:
    """Holds the encoder in its first turn until `release` is set, and records each turn's windows."""

    def __init__(self, encoder, monkeypatch):
        self.turns = []
        self.started, self.release = threading.Event(), threading.Event()
        self._embed_windows = encoder.embed_windows
        monkeypatch.setattr(encoder, "embed_windows", self._turn)

    def _turn(self, windows):
        self.turns.append(windows)
        self.started.set()
        assert self.release.wait(10)
        return self._embed_windows(windows)


@pytest.fixture
def encoder(tmp_path):
    return load_encoder(str(write_encoder(tmp_path / "tiny", quantized=True)))


@pytest.fixture
def held(encoder, monkeypatch):
    held = Held(encoder, monkeypatch)
    yield held
    held.release.set()


async def submitted(queue, texts, priority="normal"):
    tasks = [asyncio.create_task(queue.submit(text, priority)) for text in texts]
    await asyncio.sleep(0)
    return tasks


def refusals(tasks):
    return [task.done() and isinstance(task.exception(), Overloaded) for task in tasks]


async def test_a_queued_state_gets_the_vector_that_it_gets_alone(encoder):
    texts = [about(TOPICS[n % 4], n, words=n * n) for n in range(20)] + ["x" + LONGEST]
    vectors = await asyncio.gather(*await submitted(BatchingEncoder(encoder), texts))
    assert np.array_equal(np.concatenate(vectors), np.concatenate([encoder.embed([text]) for text in texts]))


async def test_states_that_come_meanwhile_share_a_turn_and_the_loop_goes_on(encoder, held):
    queue = BatchingEncoder(encoder, max_queue=4)
    first = await submitted(queue, ["billing"])
    await asyncio.to_thread(held.started.wait)
    bulk = await submitted(queue, ["weather"], "bulk")
    left, *rest = await submitted(queue, TOPICS)
    with pytest.raises(Overloaded):
        await queue.submit("one too many")
    left.cancel()
    held.release.set()
    await asyncio.gather(*first, *rest, *bulk)
    expected = [["billing"], TOPICS[1:], ["weather"]]
    assert held.turns == [[encoder.split(text)[0] for text in texts] for texts in expected]


@pytest.mark.parametrize("priority", ["normal", "bulk"])
async def test_a_short_state_waits_for_one_window_of_each_long_one(encoder, held, priority):
    queue = BatchingEncoder(encoder)
    long = await submitted(queue, [f"{topic} " * 500 for topic in TOPICS], priority)
    await asyncio.to_thread(held.started.wait)
    short = await submitted(queue, ["weather"])
    held.release.set()
    await asyncio.gather(*long, *short)
    windows = [window for turn in held.turns for window in turn]
    assert len(windows) > 100
    assert windows.index(encoder.split("weather")[0]) == len(TOPICS)


async def test_a_long_state_whose_caller_has_left_takes_no_more_turns(encoder, held):
    queue = BatchingEncoder(encoder)
    (long,) = await submitted(queue, ["cards " * 500])
    await asyncio.to_thread(held.started.wait)
    long.cancel()
    held.release.set()
    await queue.aclose()
    assert len(held.turns) == 1


@pytest.mark.parametrize(("character", "taken"), [("x", 12), ("語", 4)])
async def test_long_states_are_refused_at_once_and_leave_room_for_short_ones(encoder, held, character, taken):
    queue = BatchingEncoder(encoder)
    long = await submitted(queue, [character * MAX_CHARACTERS] * 200)
    assert refusals(long) == [False] * taken + [True] * (200 - taken)
    short = await submitted(queue, ["x" * 500] * 300)
    assert refusals(short).count(False) * 500 + taken * len(character.encode()) * MAX_CHARACTERS == MAX_QUEUED_BYTES

    # Both an answer and a caller that leaves give the room back.
    long[0].cancel()
    held.release.set()
    await asyncio.wait([*long, *short])
    again = await submitted(queue, [character * MAX_CHARACTERS] * taken)
    assert all(vector.any() for vector in await asyncio.gather(*again))


@pytest.mark.parametrize(("max_queue", "taken"), [(4096, MAX_BULK_BYTES // len(LONGEST)), (0, 1)])
async def test_bulk_states_have_a_bounded_queue_of_their_own(encoder, held, max_queue, taken):
    queue = BatchingEncoder(encoder, max_queue)
    bulk = await submitted(queue, [LONGEST] * 300, "bulk")
    assert refusals(bulk) == [False] * taken + [True] * (300 - taken)
    (normal,) = await submitted(queue, [LONGEST])
    for task in bulk[1:]:
        task.cancel()
    held.release.set()
    assert (await normal).any() and (await bulk[0]).any()
    assert (await queue.submit(LONGEST, "bulk")).any()


async def test_a_state_that_the_encoder_fails_on_does_not_fail_those_that_share_its_turn(encoder, monkeypatch):
    texts = ["billing", "weather", "cards " * 40]
    expected = encoder.embed(texts)
    (broken,) = encoder.split("weather")
    run = encoder._run
    monkeypatch.setattr(encoder, "_run", lambda windows: run(windows) * (np.nan if broken in windows else 1))
    first, failed, last = await asyncio.gather(
        *await submitted(BatchingEncoder(encoder), texts), return_exceptions=True
    )
    assert isinstance(failed, SetupError)
    assert np.array_equal(np.concatenate([first, last]), expected[[0, 2]])


async def test_a_failed_turn_fails_its_callers_only(encoder, monkeypatch):
    queue = BatchingEncoder(encoder)
    with monkeypatch.context() as patch:
        patch.setattr(encoder, "_run", lambda windows: np.full((len(windows), encoder.width), np.nan))
        with pytest.raises(SetupError, match="not finite"):
            await queue.submit("cards")
    assert (await queue.submit("cards")).any()
