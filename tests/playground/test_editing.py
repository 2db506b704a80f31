"""The playground as a new user tries it."""

import json
import logging
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.playground.test_page import button, decide, field
from tests.support.servers import free_port, running, running_shim

CASES = Path(__file__).parents[1] / "cases"
TOPICS = [f"topic{number:02}" for number in range(77)]


def paste(page, name, text):
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    field(page, name).last.press("Control+v")


def blank(page, url, kind):
    """A draft with one empty question of that kind."""
    page.goto(url)
    expect(page.locator("#server")).to_contain_text("fake-model")
    button(page, "Blank").click()
    field(page, "State").fill("about topic70")
    field(page, "Type").select_option(kind)


def sent(page):
    return decide(page).request.post_data_json["questions"]


def answer_with(page, **answer):
    """The server's reply, with these fields in each answer."""

    def rewrite(route):
        reply = route.fetch().json()
        route.fulfill(json=reply | {"answers": {name: each | answer for name, each in reply["answers"].items()}})

    page.route("**/v1/systemone", rewrite)


def test_a_pasted_list_becomes_rows_and_its_winner_comes_first(page, shim_url):
    blank(page, shim_url, "choice")
    paste(page, "Name of option 1", "\r\n".join(TOPICS) + "\r\n")
    answer_with(page, probabilities=dict.fromkeys(TOPICS, 0.001) | {"topic70": 0.924}, choice="topic70")
    assert list(sent(page)["question_1"]["criteria"]) == TOPICS
    expect(page.locator(".verdict")).to_have_text("topic70")
    expect(page.locator(".verdict")).to_be_in_viewport()
    expect(page.locator(".outcome").first).to_have_text("topic70")
    expect(page.locator(".outcome").first).to_be_in_viewport()
    expect(page.locator(".bar:visible")).to_have_count(5)
    page.get_by_text("72 more, 7.2% in all").click()
    expect(page.locator(".bar:visible")).to_have_count(77)
    button(page, "Undo").click()
    expect(page.locator(".row")).to_have_count(2)


@pytest.mark.parametrize(
    ("kind", "name", "text", "criteria"),
    [
        ("choice", "Name of option 1", "a\tone\nb", {"a": "one", "b": None}),
        ("choice", "Meaning of option 1", "1. a: one\n\n2. b: two: more", {"a": "one", "b": "two: more"}),
        ("score", "Meaning of level 0", "- 1: calm\n- 2: cross", ["1: calm", "2: cross"]),
        ("choice", "Name of option 1", "a: one\nb\nc:\n9:30", {"a": "one", "b": None, "c": None, "9:30": None}),
        ("choice", "Name of option 1", 'a\t"x\r\n""y"""\r\nb: c\t\r\n', {"a": 'x\n"y"', "b: c": None}),
        ("choice", "Meaning of option 1", 'Name\tMeaning\na\t5" nail\nb\ttwo', {"a": '5" nail', "b": "two"}),
        ("choice", "Name of option 1", "\ta\tone\n\tb\ttwo\tmore", {"a": "one", "b": "two; more"}),
        ("choice", "Name of option 1", "•\ta: one\r\n\uf0b7\tb\r\n", {"a": "one", "b": None}),
        ("choice", "Name of option 1", "1.\ta\tone\n2.\tb\ttwo", {"a": "one", "b": "two"}),
        ("choice", "Name of option 1", '"a\nb"\tone\nc\ttwo', {"a b": "one", "c": "two"}),
        ("score", "Meaning of level 0", "1.\tcalm\n2.\tcross", ["1. calm", "2. cross"]),
        ("score", "Meaning of level 0", "1\tcalm\n2\tcross", ["1: calm", "2: cross"]),
    ],
)
def test_lists_as_people_copy_them(page, shim_url, kind, name, text, criteria):
    blank(page, shim_url, kind)
    paste(page, name, text)
    assert sent(page)["question_1"]["criteria"] == criteria


def test_a_description_may_have_several_lines(page, shim_url):
    page.goto(shim_url)
    field(page, "Meaning of option 1").clear()
    paste(page, "Meaning of option 1", "one\n\ttwo")
    assert sent(page)["team"]["criteria"]["billing"] == "one\n\ttwo"


def test_two_columns_are_rows_wherever_they_are_pasted(page, shim_url):
    page.goto(shim_url)
    paste(page, "Meaning of option 3", "a\tone\nb\ttwo")
    paste(page, "Name of option 5", "c\tthree")
    criteria = sent(page)["team"]["criteria"]
    assert list(criteria.items())[2:] == [
        ("technical", "Bugs and trouble signing in"),
        ("a", "one"),
        ("b", "two"),
        ("c", "three"),
    ]


def test_undo_goes_step_by_step_and_redo_comes_back(page, shim_url):
    def form():
        return page.locator("#questions :is(input, textarea, select)").evaluate_all("all => all.map(f => f.value)")

    blank(page, shim_url, "choice")
    edits = [
        lambda: paste(page, "Name of option 1", "a\nb\nc"),
        lambda: field(page, "Meaning of option 1").press_sequentially("first"),
        lambda: field(page, "Meaning of option 2").press_sequentially("second"),
        button(page, "Move option 3 up").click,
        button(page, "Remove option 1").click,
        button(page, "Add a question: Score").click,
    ]
    forms = [form()]
    for edit in edits:
        edit()
        forms.append(form())
    for earlier in forms[-2::-1]:
        button(page, "Undo").click()
        assert form() == earlier
    for later in forms[1:]:
        page.keyboard.press("Control+Shift+Z")
        assert form() == later
    expect(button(page, "Redo")).to_be_disabled()

    page.keyboard.press("Control+z")
    field(page, "Meaning of option 1").press_sequentially("third")
    expect(button(page, "Redo")).to_be_disabled()
    assert sent(page) == {"question_1": {"type": "choice", "criteria": {"c": "third", "b": "second"}}}


@pytest.mark.parametrize(
    ("kind", "name", "count", "message"),
    [
        ("choice", "Name of option 1", 1, "Give “question_1” a second option"),
        ("score", "Meaning of level 0", 1, "Give “question_1” a second level"),
        ("choice", "Name of option 1", 256, "has 256 options, and this server takes 255. Remove 1."),
        ("score", "Meaning of level 0", 30, "has 30 levels, and this server takes 26. Remove 4."),
    ],
)
def test_too_few_and_too_many_are_told_in_our_words(page, shim_url, fake, kind, name, count, message):
    blank(page, shim_url, kind)
    paste(page, name, "\n".join(f"item {number}" for number in range(count)))
    button(page, "Decide").click()
    expect(page.locator("#error")).to_contain_text(message)
    assert not fake.reads()


def test_a_double_click_removes_one_item_and_that_can_be_undone(page, shim_url):
    page.goto(shim_url)
    before = sent(page)
    button(page, "+ Add option").click()
    button(page, "Remove option 1").dblclick()
    button(page, "Remove this question").nth(1).dblclick()
    after = sent(page)
    assert list(after) == ["team", "mood"] and list(after["team"]["criteria"]) == ["shipping", "technical"]
    expect(page.locator("#done")).to_have_text("Removed “urgent”.")
    for _ in range(3):
        button(page, "Undo").click()
    assert json.dumps(sent(page)) == json.dumps(before)
    expect(button(page, "Undo")).to_be_disabled()


def test_questions_options_and_levels_can_be_reordered(page, shim_url):
    page.goto(shim_url)
    first, second, *rest = sent(page)["mood"]["criteria"]
    button(page, "Move option 3 up").click()
    page.keyboard.press("Enter")  # the focus moves with the row
    button(page, "Move level 0 down").click()
    button(page, "Move this question down").first.click()
    after = sent(page)
    assert list(after) == ["urgent", "team", "mood"] and after["mood"]["criteria"] == [second, first, *rest]
    assert list(after["team"]["criteria"]) == ["technical", "billing", "shipping"]


def test_a_reload_asks_before_it_loses_an_edit(page, shim_url):
    asked = []
    page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.accept()))
    page.goto(shim_url)
    decide(page)
    page.reload()
    assert not asked
    field(page, "State").press("x")
    button(page, "Blank").click()
    page.reload()
    assert asked == ["beforeunload"]
    for change in (lambda: page.get_by_label("act from").fill("80"), page.get_by_label("Use my own gates").uncheck):
        asked.clear()
        expect(page.locator("#server")).to_contain_text("fake-model")
        page.get_by_text("Gates and effort").click()
        change()
        page.reload()
        assert asked == ["beforeunload"]


def test_a_questions_file_is_loaded(page, shim_url, tmp_path):
    page.goto(shim_url)
    field(page, "State").fill("mine")
    page.locator("#file").set_input_files(CASES / "misspelt-key.yaml")
    expect(page.locator("#error")).to_contain_text("the key for the question's text is 'instructions'")
    more = "n: {type: Choice, criteria: [2, 1, é], weight: 1}\n"
    (tmp_path / "q.yaml").write_text((CASES / "as-people-type.yaml").read_text() + more, "utf-16")
    page.locator("#file").set_input_files(tmp_path / "q.yaml")
    expect(page.locator("#load-notes")).to_contain_text("ignoring weight")
    body = decide(page).request.post_data_json
    assert body["state"] == "mine" and list(body["questions"]) == ["team", "urgent", "tone", "tags", "n"]
    assert list(body["questions"]["n"]["criteria"]) == ["2", "1", "é"]
    button(page, "Route a ticket").click()
    assert list(sent(page)) == ["team", "urgent", "mood"]


def test_a_card_has_its_wording_and_a_score_names_a_level(page, shim_url):
    blank(page, shim_url, "score")
    field(page, "Question").fill("How upset?")
    paste(page, "Meaning of level 0", "calm\ncross\nlivid")
    answer_with(page, probabilities={"0": 0.1, "1": 0.2, "2": 0.7}, score=1.6)
    decide(page)
    expect(page.locator(".wording")).to_have_text("How upset?")
    expect(page.locator(".verdict")).to_have_text("2 · livid")
    expect(page.locator(".average")).to_have_text(re.compile(r"average.*1\.60"))


@pytest.mark.parametrize(
    ("levels", "names"),
    [(["1 star", "2 stars"], ["1 star", "2 stars"]), (["calm", "", "livid"], ["0 · calm", "level 1", "2 · livid"])],
)
def test_a_level_is_never_shown_under_another_number(page, shim_url, tmp_path, levels, names):
    (tmp_path / "q.json").write_text(json.dumps({"mine": {"type": "score", "criteria": levels}}))
    page.goto(shim_url)
    page.locator("#file").set_input_files(tmp_path / "q.json")
    expect(field(page, "Name")).to_have_count(1)
    decide(page)
    expect(page.locator(".outcome")).to_have_text(names)


@pytest.mark.parametrize(
    ("answer", "verdict", "marked"),
    [
        ({"probabilities": {"a": 0.45, "b": 0.45, "c": 0.1}}, "A tie: a = b", ["45.0%"] * 2),
        ({"probabilities": {"a": 0.9, "b": 0.05, "c": 0.05}, "x_none": 0.6}, "None of these", ["60.0%"]),
        ({"probabilities": {"a": 0.9, "b": 0.05, "c": 0.05}, "x_none": 0.1}, "a", ["81.0%"]),
    ],
)
def test_a_tie_and_none_of_these_are_shown(page, shim_url, answer, verdict, marked):
    blank(page, shim_url, "choice")
    paste(page, "Name of option 1", "a\nb\nc")
    answer_with(page, **answer)
    decide(page)
    expect(page.locator(".verdict")).to_have_text(verdict)
    expect(page.locator(".top-outcome .percent")).to_have_text(marked)


def test_the_status_follows_an_engine_that_stops_while_the_page_is_idle(page, fake):
    port = free_port()
    with running_shim(vllm=f"http://127.0.0.1:{port}") as url:
        with running(fake, port):
            page.goto(url)
            expect(page.locator("#code")).to_contain_text("charged twice")
            expect(page.locator("#server")).to_contain_text("fake-model")
        expect(page.locator("#server")).to_have_text("Not ready")


def test_answers_are_marked_once_the_engine_serves_another_model(page, shim_url, fake):
    page.goto(shim_url)
    decide(page)
    fake.model = "another-model"
    expect(page.locator("#results-title")).to_have_text("Answers, before the model changed")


def test_the_status_is_not_ready_while_the_server_hangs(page, shim_url):
    page.goto(shim_url)
    expect(page.locator("#server")).to_contain_text("fake-model")
    held = []
    page.route("**/playground/health*", lambda route: held.append(route), times=1)
    expect(page.locator("#server")).to_have_text("Waiting for the server…")
    held[0].continue_()
    expect(page.locator("#server")).to_contain_text("fake-model")


def test_the_pages_polling_stays_out_of_the_access_log(shim, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("oneletter"), "propagate", True)
    caplog.set_level("INFO", "oneletter")
    assert shim.get("/playground/health").json() == shim.get("/health").json()
    assert "GET /health" in caplog.text and "GET /playground/health" not in caplog.text


def test_code_has_the_keys_header_before_the_key_is_given(page, fake_url):
    with running_shim(vllm=fake_url, api_key="s3cret") as url:
        page.goto(url)
        for tab in ("curl", "Python", "JavaScript"):
            page.get_by_role("tab", name=tab).click()
            expect(page.locator("#code")).to_contain_text("SHIM_API_KEY")
