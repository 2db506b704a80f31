"""`oneletter label` in Chromium."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import pytest
from playwright.sync_api import expect

from oneletter.annotate import calibration
from oneletter.annotate.api import AnnotationApi, Config
from oneletter.annotate.app import page_app
from oneletter.calibrate import outputs
from oneletter.decide.factory import Server
from oneletter.policy.profile import load_profile
from oneletter.progress import SILENT
from oneletter.tables.layouts import DRAWN, LABELLER
from tests.annotate.kit import FILES, TEAM, label, labelling, read, set_up, truth, write
from tests.support.servers import client, free_port, running, running_shim, shim_process
from tests.support.tiny_encoder import TOPICS, write_encoder

URGENT = {"type": "noul", "instructions": "Is it urgent?"}
PHONE = {"width": 360, "height": 640}
SETTLED_MS = 400


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def serve(tmp_path):
    encoder = str(write_encoder(tmp_path / "encoder"))
    with ExitStack() as stack:

        def start(key=None, server=None):
            api = AnnotationApi(labelling().sample, Config(0.15, Path("p.json"), encoder, server), SILENT)
            return stack.enter_context(running(page_app(api, key)))

        yield start


def command(*more):
    """The real command, with a folder that holds no encoder."""
    line = ["t.csv", *FILES.split(), "--out", "out.csv", "--encoder", ".", *more]
    return shim_process(*line, command=(sys.executable, "-m", "oneletter", "label"))


def join(page, url, name="Ana"):
    page.goto(url)
    page.locator("#name").fill(name)
    page.keyboard.press("Enter")


def saved(page, rows):
    expect(page.locator("#saved")).to_have_text(re.compile(rf"^{rows} rows? saved"))


def labels(column="team"):
    return [row[column] for row in read("out.csv")]


def hold_saves(page):
    """Saves wait until the function that this gives is called."""
    held = []
    page.route("**/label", lambda route: held.append(route), times=1)

    def release():
        while not held:
            page.wait_for_timeout(10)
        held.pop().continue_()

    return release


def test_the_command_is_worked_by_keyboard_and_resumes_after_a_kill(page):
    set_up(20, {"team": TEAM, "urgent": URGENT})
    with command() as server:
        join(page, server.url)
        saved(page, 0)
        for key in ("2", "y", "s", "n", "4", "4", "u", "3", "ArrowRight"):  # no waiting, and a key that means nothing
            page.keyboard.press(key)
        saved(page, 3)
        expect(page.locator("#forecast")).to_contain_text("No estimate")
        shown = page.locator("#text").inner_text()
        page.reload()
        expect(page.locator("#text")).to_have_text(shown)
        expect(page.locator("#who")).to_have_text("Ana")
        server.process.kill()
        server.process.wait()
        page.keyboard.press("1")
        expect(page.locator("#fault")).to_contain_text("Not saved")
    assert [(row["team"], row["urgent"]) for row in read("out.csv")] == [("cards", "yes"), ("", "no"), ("loans", "")]
    assert labelling().next_assignment().item.state == shown


@pytest.mark.slow
def test_five_people_label_at_once_through_a_kill(browser):
    set_up(200)
    port = str(free_port())
    given = {}

    def label_a_row_each(pages):
        shown = {name: page.locator("#text").inner_text() for name, page in pages.items()}
        assert len(set(shown.values())) == len(pages) and given.keys().isdisjoint(shown.values())
        for name, page in pages.items():
            page.keyboard.press(str(TOPICS.index(truth(shown[name])) + 1))
        for name, page in pages.items():
            expect(page.locator("#last")).to_contain_text(shown[name])
            expect(page.locator("#fault")).to_be_hidden()
            given[shown[name]] = name

    with ExitStack() as stack:
        names = ["Ana", "Bo", "Cy", "<b>Di</b>", "=Ed"]
        pages = {name: stack.enter_context(browser.new_context()).new_page() for name in names}
        with command("--port", port) as server:
            for name, page in pages.items():
                join(page, server.url, name)
                saved(page, 0)
            expect(pages["Ana"].locator("#others")).to_have_text("with <b>Di</b>, =Ed, Bo, Cy")
            for _ in range(4):
                label_a_row_each(pages)
            server.process.kill()
            server.process.wait()
        pages["Bo"].keyboard.press("1")
        expect(pages["Bo"].locator("#fault")).to_contain_text("Not saved")
        for page in pages.values():
            expect(page.locator("#saved")).to_have_text("Not connected")

        with command("--port", port):
            for page in pages.values():
                saved(page, 20)
            expect(pages["Bo"].locator("#fault")).to_contain_text("give that label again")
            for _ in range(2):
                label_a_row_each(pages)

            undone = [state for state, name in given.items() if name == "Cy"][-1]
            pages["Cy"].keyboard.press("u")
            expect(pages["Cy"].locator("#text")).to_have_text(undone)
            del given[undone]
            pages.pop("Cy").goto("about:blank")
            expect(pages["Ana"].locator("#others")).not_to_contain_text("Cy")
            for _ in range(3):
                label_a_row_each(pages)

    rows = [row for row in read("out.csv") if row["team"]]
    assert undone in given and len(rows) == len(given) == 41
    assert {row["text"]: row[LABELLER + "team"].removeprefix("'") for row in rows} == given
    assert all(row["team"] == truth(row["text"]) for row in rows)


def test_a_double_click_gives_one_label_and_the_page_says_which(page, serve):
    set_up()
    join(page, serve())
    saved(page, 0)
    first = page.locator("#text").inner_text()
    # The page's clock stands still, so a slow machine cannot stretch the gap between two clicks.
    page.clock.install(time=0)
    page.clock.pause_at(60)
    for done, gap_ms in enumerate([80, 250], 1):
        page.locator("#choices").get_by_text("loans").click()
        saved(page, done)
        page.clock.run_for(gap_ms)
        page.locator("#choices").get_by_text("loans").click()
        page.clock.run_for(SETTLED_MS)
    page.locator("#skip").click()
    expect(page.locator("#last")).to_contain_text("Last: skip")
    assert labels() == ["loans", "loans", ""]

    for _ in range(3):
        page.keyboard.press("u")
    expect(page.locator("#last")).to_have_text(f"Took back: loans for {first}")
    expect(page.locator("#text")).to_have_text(first)
    expect(page.locator("#undo")).to_be_disabled()


def test_keys_that_are_pressed_during_a_save_wait_their_turn(page, serve):
    set_up(questions={"team": TEAM | {"criteria": [f"option_{number}" for number in range(77)]}})
    join(page, serve())
    saved(page, 0)
    release = hold_saves(page)
    page.keyboard.type("option 11\noption 22\n")
    for key in ("ArrowRight", "3", "4", "Backspace", "3", "Enter", "ArrowLeft", "4", "ArrowDown", "Enter", "5"):
        page.keyboard.press(key)
    release()
    expect(page.locator("#search")).to_have_value("5")
    assert labels() == ["option_11", "option_22", "", "option_14"]


def test_a_long_list_is_searched_and_any_text_stays_text_on_a_phone(page, serve):
    names = [*(f"option_{number}" for number in range(60)), "<i>退款</i>", "Café order"]
    set_up(questions={"team": TEAM | {"criteria": dict.fromkeys(names)}})
    texts = ["<img src=x onerror=alert(1)>", "مرحبا، أين طلبي؟", "x" * 3000]
    write("t.csv", [["text"], *([text] for text in texts)])
    page.set_viewport_size(PHONE)
    join(page, serve())
    shown = []
    for done, (typed, keys) in enumerate([("cafe", []), ("option 1", ["ArrowDown"]), ("退", [])]):
        saved(page, done)
        shown.append(page.locator("#text").inner_text())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.keyboard.type(typed)
        for key in [*keys, "Enter"]:
            page.keyboard.press(key)
    expect(page.locator("#text")).to_contain_text("No rows are left.")
    assert sorted(shown) == sorted(texts)
    assert labels() == ["Café order", "option_10", "<i>退款</i>"]


@pytest.mark.parametrize("size", [PHONE, {"width": 1280, "height": 720}])
def test_the_text_and_a_fault_stay_in_view_beside_77_options(page, serve, size):
    set_up(questions={"team": TEAM | {"criteria": [f"option_{number}" for number in range(77)]}})
    page.set_viewport_size(size)
    join(page, serve())
    page.route("**/label", lambda route: route.abort())
    page.get_by_text("option_76").click()
    expect(page.locator("#fault")).to_contain_text("Not saved")
    for part in ("#text", "#question", "#fault", "#undo"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)


def test_keys_follow_a_scales_own_numbers(page, serve):
    mood = {"type": "score", "criteria": ["0 calm", "1 tense", "2 cross", "3 angry", "4 furious"]}
    rating = {"type": "score", "criteria": [f"{number} of 10" for number in range(1, 11)]}
    set_up(questions={"mood": mood, "rating": rating})
    join(page, serve())
    saved(page, 0)
    page.keyboard.type("310\n01\n")
    saved(page, 2)
    assert (labels("mood"), labels("rating")) == (["3 angry", "0 calm"], ["10 of 10", "1 of 10"])
    expect(page.locator("#last b")).to_have_text("1 of 10")


def test_tags_are_ticked_together_and_undone_together(page, serve):
    set_up(questions={"topics": {"type": "tags", "criteria": list(TOPICS)}})
    join(page, serve())
    saved(page, 0)
    page.keyboard.type("\n1242\n0")  # the first Enter has nothing to save
    saved(page, 2)
    assert labels("topics") == [f"{TOPICS[0]};{TOPICS[3]}", "none"]
    expect(page.locator("#last b")).to_have_text("none of these")

    page.keyboard.type("uu")
    expect(page.get_by_role("button", pressed=True)).to_have_count(2)
    page.wait_for_timeout(SETTLED_MS)
    page.locator("#choices").get_by_text(TOPICS[0]).click()
    page.get_by_role("button", name="Save 1 tag").click()
    saved(page, 1)
    assert labels("topics") == [TOPICS[3]]


@pytest.mark.slow
def test_only_picked_rows_have_a_suggestion_and_one_button_calibrates(page, serve):
    set_up()
    label(labelling(), 200)
    join(page, serve("secret") + "/#secret")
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

    with page.expect_popup() as opened:
        page.get_by_role("link", name="Open the report").click()
    expect(opened.value.get_by_role("heading", name="Calibration", exact=True)).to_be_visible()
    opened.value.close()
    page.keyboard.press("1")
    expect(page.locator("#result-title")).to_contain_text("Earlier result, from 201 rows")
    expect(page.locator("#result-lines")).to_be_hidden()


def test_a_calibration_shows_its_progress_and_is_stopped_while_the_model_hangs(
    page, serve, fake, shim_url, monkeypatch
):
    monkeypatch.setattr(calibration, "_SERVER_SILENT_S", 0.1)
    set_up()
    label(labelling(), 40)
    join(page, serve(server=Server(shim_url)))
    fake.paused = True
    try:
        page.get_by_role("button", name="Calibrate").click()
        expect(page.locator("#progress")).to_be_visible()
        expect(page.locator("#stalled")).to_contain_text("Waiting for the model's server")
        page.keyboard.press("1")
        saved(page, 41)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#ended")).to_contain_text("Stopped")
    finally:
        fake.paused = False
    expect(page.get_by_role("button", name="Calibrate")).to_be_enabled()
    assert not Path("p.json").exists()


@pytest.mark.model
def test_the_button_calibrates_on_a_real_model(page, serve, monkeypatch):
    monkeypatch.setattr(outputs, "write_report", lambda *_: None)
    texts = {f"Parcel {number} never came.": "n" for number in range(12)}
    texts |= {f"Thank you for parcel {number}!": "y" for number in range(12, 24)}
    set_up(questions={"happy": {"type": "noul", "instructions": "Is the customer happy?"}})
    write("t.csv", [["text"], *([text] for text in texts)])
    with running_shim(model="HuggingFaceTB/SmolLM2-135M-Instruct") as url:
        join(page, serve(server=Server(url)))
        for done in range(len(texts)):
            saved(page, done)
            page.keyboard.press(texts[page.locator("#text").inner_text()])
        saved(page, len(texts))
        page.get_by_role("button", name="Calibrate").click()
        expect(page.locator("#result")).to_contain_text("Nothing is certified yet", timeout=240_000)
    assert "SmolLM2-135M" in load_profile(Path("p.json")).model


def test_an_open_page_follows_a_restart_with_a_new_key_and_new_questions(page, serve):
    def lead_to(url):
        page.unroute_all(behavior="ignoreErrors")
        page.route("**/*", lambda route: route.fulfill(response=route.fetch(url=urljoin(url, action_of(route)))))

    def action_of(route):
        return urlsplit(route.request.url).path

    set_up(questions={"mood": {"type": "score", "criteria": ["calm", "furious"]}})
    url = serve("old")
    join(page, f"{url}/#old")
    saved(page, 0)
    page.route("**/*", lambda route: route.abort())
    page.keyboard.press("0")
    expect(page.locator("#fault")).to_contain_text("Not saved. The command is not answering")

    set_up(questions={"mood": {"type": "score", "criteria": ["furious", "calm"]}})
    lead_to(serve("new"))
    expect(page.locator("#fault")).to_contain_text(re.compile("Not saved.*new key"))
    page.goto(f"{url}/#new")
    expect(page.locator("#choices b").first).to_have_text("furious")
    page.keyboard.press("0")
    saved(page, 1)
    assert labels("mood") == ["furious"]
    page.unroute_all(behavior="ignoreErrors")


def test_other_sites_and_callers_without_the_key_get_no_row(page, serve):
    set_up()
    url = serve()
    join(page, url.replace("127.0.0.1", "rebound.test"))
    expect(page.locator("#fault")).to_contain_text("another site")
    with client(url) as caller:
        assert "frame-ancestors 'none'" in caller.get("/").headers["content-security-policy"]
        assert caller.get("/turn").status_code == 405
        assert caller.get("/report/guess").status_code == 404
        assert caller.post("/undo", json={}, headers={"Origin": "http://other.test"}).status_code == 403
        assert caller.post("/label", content=b"[").status_code == 400
    url = serve("secret")
    join(page, url)
    expect(page.locator("#fault")).to_contain_text("whole address")
    page.goto(f"{url}/#secret")
    saved(page, 0)
    expect(page.locator("#text")).not_to_be_empty()
