"""The page's Calibrate button."""

import asyncio
import os
import threading
from pathlib import Path

import pytest

import oneletter
from oneletter.annotate import calibration
from oneletter.annotate.api import AnnotationApi, Config, LabelAction
from oneletter.calibrate import outputs
from oneletter.decide.factory import Server
from oneletter.policy.profile import load_profile
from oneletter.progress import SILENT
from tests.annotate.kit import FILES, label, labelling, read

ACTION = LabelAction()


def open_page(rows, max_error=0.15, profile="p.json", server=None):
    work = labelling()
    label(work, rows)
    return AnnotationApi(work.sample, Config(max_error, Path(profile), os.environ["SHIM_ENCODER"], server), SILENT)


async def until(api, holds):
    async with asyncio.timeout(120):
        while True:
            run = (await api.poll(ACTION))["calibration"]
            if holds(run):
                return run
            await asyncio.sleep(0.01)


async def ended(api):
    return await until(api, lambda run: run["state"] != "running")


async def press(api):
    await api.calibrate(ACTION)
    return await ended(api)


async def test_the_button_leaves_a_certificate_that_it_cannot_renew_and_says_so():
    assert "oneletter serve" in (await press(open_page(200)))["message"]
    before = Path("p.json").read_bytes()
    shown = await press(open_page(0, max_error=0.001))
    assert Path("p.json").read_bytes() == before
    assert "The earlier certificate stays" in str(shown["questions"])
    assert "p.json is unchanged" in shown["message"]


async def test_a_profile_with_no_certificate_is_not_offered_for_serving():
    api = open_page(60)
    shown = await press(api)
    assert "Nothing is certified" in shown["message"] and "serve" not in shown["message"]
    assert api.report(shown["id"]) == Path("p.html")
    assert api.report("another é") is None

    assert not shown["outdated"]
    await api.label(LabelAction(turn=(await api.turn(ACTION))["turn"], outcome="cards"))
    assert (await ended(api))["outdated"]


def test_nor_does_the_command_offer_it(run):
    label(labelling(), 60)
    said = run(f"calibrate out.csv {FILES} --max-error 15% --steps encoder --out p.json").err
    assert "never `act`" in said and "oneletter serve" not in said
    run("batch t.csv --column text --no-model --profile p.json --out answered.csv")
    assert {row["team_gate"] for row in read("answered.csv")} <= {"confirm", "escalate"}


async def test_a_run_that_has_begun_to_write_shows_what_it_wrote(monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()

    def write_report(*_):
        has_begun.set()
        may_end.wait(120)

    monkeypatch.setattr(outputs, "write_report", write_report)
    api = open_page(40)
    await api.calibrate(ACTION)
    await until(api, lambda _: has_begun.is_set())
    await api.stop(ACTION)
    may_end.set()
    assert (await ended(api))["state"] == "done"


async def test_a_run_is_stopped_while_the_model_hangs_and_labelling_goes_on(fake, shim_url, monkeypatch):
    monkeypatch.setattr(calibration, "_SERVER_SILENT_S", 0.01)
    api = open_page(40, server=Server(shim_url))
    fake.paused = True
    try:
        first = (await api.calibrate(ACTION))["calibration"]
        await until(api, lambda _: fake.running)
        await until(api, lambda run: "Waiting for the model's server" in run["delay"])
        assert (await api.calibrate(ACTION))["calibration"]["id"] == first["id"]
        assert (await api.label(LabelAction(turn=(await api.turn(ACTION))["turn"], outcome="cards")))["done"] == 41
        assert (await api.forecast(ACTION))["lines"]
        await api.stop(ACTION)
        assert (await ended(api))["state"] == "stopped"
    finally:
        fake.paused = False
    assert not Path("p.json").exists()


async def test_a_server_that_never_answers_fails_the_run(fake, shim_url):
    fake.paused = True
    try:
        shown = await press(open_page(40, server=Server(shim_url, timeout_s=0.5)))
    finally:
        fake.paused = False
    assert shown["state"] == "failed" and shim_url in shown["message"]


@pytest.mark.parametrize("with_model", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_page_the_command_and_the_library_make_the_same_profile(run, shim_url, with_model):
    server = Server(shim_url) if with_model else None
    steps = "encoder,options-first,read,reread" if with_model else "encoder"

    asyncio.run(press(open_page(200, profile="page.json", server=server)))
    ended = run(f"calibrate out.csv {FILES} --max-error 15% --steps {steps} --endpoint {shim_url} --out command.json")
    assert ended.code == 0, ended.err
    with oneletter.connect(shim_url) as connection:
        connection.calibrate(read("out.csv"), "q.json", columns="text", max_error=0.15, steps=steps, out="library.json")

    assert load_profile(Path("page.json")).questions[0].certificate
    assert Path("library.reads.jsonl").exists() == with_model
    assert Path("page.json").read_text() == Path("command.json").read_text() == Path("library.json").read_text()
