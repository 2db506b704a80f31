"""`oneletter label` in Chromium."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from oneletter.annotate.api import AnnotationApi, Config
from oneletter.annotate.app import page_app
from oneletter.calibrate import outputs
from oneletter.policy.profile import load_profile
from oneletter.progress import SILENT
from oneletter.tables.layouts import DRAWN
from tests.annotate.kit import FILES, TEAM, label, labelling, read, set_up, write
from tests.support.servers import client, running, shim_process
from tests.support.tiny_encoder import write_encoder

URGENT = {"type": "noul", "instructions": "Is it urgent?"}


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(outputs, "write_report", lambda *_: None)
    aim = Config(0.15, Path("p.json"), str(write_encoder(tmp_path / "encoder")))
    with ExitStack() as stack:
        yield lambda key=None: stack.enter_context(
            running(page_app(AnnotationApi(labelling().sample, aim, SILENT), key))
        )


def saved(page, rows):
    expect(page.locator("#saved")).to_have_text(re.compile(rf"^{rows} rows? saved"))


def test_the_command_is_worked_by_keyboard_and_resumes_after_a_kill(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    set_up(20, {"team": TEAM, "urgent": URGENT})
    line = ["t.csv", *FILES.split(), "--out", "out.csv", "--encoder", str(tmp_path)]
    command = (sys.executable, "-m", "oneletter", "label")
    with shim_process(*line, command=command) as server:
        page.goto(server.url)
        saved(page, 0)
        for key in ("2", "y", "s", "n", "4", "4", "u", "3", "ArrowRight"):  # no waiting, and a key that means nothing
            page.keyboard.press(key)
        saved(page, 3)
        expect(page.locator("#forecast")).to_contain_text("No estimate")
        shown = page.locator("#text").inner_text()
        server.process.kill()
        server.process.wait()
        page.keyboard.press("1")
        expect(page.locator("#fault")).to_contain_text("Not saved")
    assert [(row["team"], row["urgent"]) for row in read("out.csv")] == [("cards", "yes"), ("", "no"), ("loans", "")]
    assert labelling().next_assignment().item.state == shown


def test_a_long_list_is_searched_and_any_text_stays_text_on_a_phone(page, serve):
    names = [*(f"option_{number}" for number in range(60)), "<i>退款</i>", "Café order"]
    set_up(questions={"team": TEAM | {"criteria": dict.fromkeys(names)}})
    texts = ["<img src=x onerror=alert(1)>", "مرحبا، أين طلبي؟", "x" * 3000]
    write("t.csv", [["text"], *([each] for each in texts)])
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(serve())
    shown = []
    for done, (typed, keys) in enumerate([("cafe", []), ("option 1", ["ArrowDown"]), ("退", [])]):
        saved(page, done)
        shown.append(page.locator("#text").inner_text())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.keyboard.type(typed)
        for key in [*keys, "Enter"]:
            page.keyboard.press(key)
    expect(page.locator("#text")).to_have_text("Every row is labelled.")
    assert sorted(shown) == sorted(texts)
    assert [row["team"] for row in read("out.csv")] == ["Café order", "option_10", "<i>退款</i>"]


def test_only_picked_rows_have_a_suggestion_and_one_button_calibrates(page, serve):
    set_up()
    label(labelling(), 200)
    page.goto(serve())
    expect(page.locator("#forecast")).to_contain_text(re.compile(r"team: about \d+% automated at 15% error"))
    expect(page.get_by_text("suggested")).to_have_count(0)
    page.get_by_label("Least sure rows first").check()
    suggested = page.locator("#choices .current b")
    expect(suggested).to_be_visible()
    name = suggested.inner_text()
    page.keyboard.press("Enter")
    saved(page, 201)
    assert (read("out.csv")[-1]["team"], read("out.csv")[-1][DRAWN]) == (name, "201 picked")
    page.get_by_label("Least sure rows first").uncheck()
    expect(page.get_by_text("suggested")).to_have_count(0)
    page.get_by_role("button", name="Calibrate").click()
    expect(page.locator("#result")).to_contain_text("at no more than 15% error")
    assert load_profile(Path("p.json")).questions[0].certificate.bound.rows == 100


def test_a_stale_tab_labels_nothing(page, serve):
    set_up()
    url = serve()
    page.goto(url)
    saved(page, 0)
    with client(url) as other:
        other.post("/label", json={"turn": other.post("/turn", json={}).json()["turn"], "outcome": "fraud"})
    page.keyboard.press("1")
    expect(page.locator("#fault")).to_contain_text("nothing was saved")
    assert [row["team"] for row in read("out.csv")] == ["fraud"]


def test_other_sites_and_callers_without_the_key_get_no_row(page, serve):
    set_up()
    url = serve()
    page.goto(url.replace("127.0.0.1", "rebound.test"))
    expect(page.locator("#fault")).to_contain_text("another site")
    with client(url) as caller:
        assert "frame-ancestors 'none'" in caller.get("/").headers["content-security-policy"]
        assert caller.get("/turn").status_code == 405
        assert caller.post("/undo", json={}, headers={"Origin": "http://other.test"}).status_code == 403
        assert caller.post("/label", content=b"[").status_code == 400
    url = serve("secret")
    page.goto(url)
    expect(page.locator("#fault")).to_contain_text("whole address")
    page.goto("about:blank")
    page.goto(f"{url}/#secret")
    saved(page, 0)
