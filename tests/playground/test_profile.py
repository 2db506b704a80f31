"""The playground on a server with a profile."""

import json
import re
import sys
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from oneletter.policy.profile import Profile, StateSchema, save_profile
from oneletter.schemas.request import Choice, Noul, NoulCriteria, Score
from oneletter.schemas.tags import expand_tags
from tests.clients.kit import output
from tests.playground.test_page import button, copied, decide, field, overflows
from tests.policy.test_inspection import ENCODER, FAMILIAR, OPTIONS_FIRST, STRANGE, encoder_profile
from tests.readout.test_trace import prompts_read
from tests.support.asking import numbered
from tests.support.profiles import make_policy
from tests.support.servers import client, free_port, running_shim

URGENT = Noul(instructions="Is it urgent?")
# None of these would come through the form's fields, or through a JavaScript object, unchanged.
AWKWARD = {
    "long": Choice(**numbered(77)),
    "order": Choice(instructions="Two\r\nlines ", criteria={"2": "", "1": " ", " padded ": None, "__proto__": "😀"}),
    "nested": Choice(instructions={"ask": ["a"]}, criteria={"a": {"9": 1.0, "1": 2**70, "none": None}, "b": []}),
    "sides": Noul(instructions="Is it?", criteria=NoulCriteria()),
    "scale": Score(criteria=[{"words": "calm"}, "cross"]),
    **expand_tags({"about": {"type": "tags", "criteria": {"money": "refunds", "post": None}}}),
}


@pytest.fixture
def fingerprint(shim):
    return shim.get("/health").json()["fingerprint"]


@pytest.fixture
def profile_of(fingerprint):
    return lambda *policies: Profile(model="fake-model", fingerprint=fingerprint, questions=policies)


@pytest.fixture
def serve(fake_url, tmp_path):
    with ExitStack() as stack:

        def serve(profile, **settings):
            save_profile(profile, tmp_path / "p.json")
            given = {"vllm": fake_url, "profile": tmp_path / "p.json", "encoder": ENCODER} | settings
            return stack.enter_context(running_shim(**given))

        yield serve


def open_calibrated(page, url, state):
    page.goto(url)
    expect(button(page, "Calibrated questions")).to_have_attribute("aria-pressed", "true")
    field(page, "State").fill(state)


def shown_reads(page):
    return page.locator("#code pre").all_text_contents()


def test_it_opens_on_the_calibrated_questions_and_sends_them_back_exactly(page, serve, profile_of):
    namesake = make_policy("sides", URGENT)
    url = serve(profile_of(*(make_policy(name, question) for name, question in AWKWARD.items()), namesake))
    open_calibrated(page, url, "cword")
    expect(page.locator(".standing > span")).to_have_text(["Calibrated"] * 8)
    answers = decide(page).json()["answers"]
    assert list(answers) == [*AWKWARD, "sides_2"]
    assert all(answer["x_certified"] for answer in answers.values())
    assert not re.search("NaN|undefined|object Object", page.locator("#answers").text_content())
    again = json.loads(output(["python", "-"], stdin=copied(page, "Python")))
    assert all(answer["x_certified"] and "x_trace" not in answer for answer in again["answers"].values())

    nested = page.get_by_role("group", name="Question 3")
    field(nested, "Name").fill("renamed")
    button(nested, "+ Add option").click()
    expect(nested.locator(".standing > span")).to_have_text("Calibrated")
    field(nested, "Meaning of option 2").fill("other")
    expect(nested.locator(".standing")).to_contain_text("this is another question now")
    assert not decide(page).json()["answers"]["renamed"]["x_certified"]
    button(nested, "Restore").click()
    assert decide(page).json()["answers"]["renamed"]["x_certified"]


def test_a_loaded_file_follows_the_profile_though_it_has_objects(page, serve, profile_of, tmp_path):
    (tmp_path / "q.json").write_text(json.dumps({"mine": AWKWARD["nested"].model_dump()}))
    open_calibrated(page, serve(profile_of(make_policy("nested", AWKWARD["nested"]))), "a")
    page.locator("#file").set_input_files(tmp_path / "q.json")
    expect(field(page, "Name")).to_have_value("mine")
    assert decide(page).json()["answers"]["mine"]["x_certified"]


def test_only_the_key_shows_the_questions(page, serve, profile_of):
    url = serve(profile_of(make_policy("secret", URGENT, state=StateSchema(fields=("2", "1")))), api_key="sesame")
    with client(url) as stranger:
        assert stranger.get("/playground/profile").status_code == 401
        assert stranger.get("/playground/health").json() == {"ready": True}
    page.goto(url)
    key = page.get_by_label("This server needs its key")
    key.fill("sesame")
    assert "secret" not in page.content()
    key.press("Enter")
    expect(field(page, "Name").first).to_have_value("secret")
    expect(field(page, "State")).to_have_value('{\n  "2": "",\n  "1": ""\n}')
    assert decide(page).json()["answers"]["secret"]["x_certified"]


def test_with_no_model_only_the_encoder_reads_and_an_unfamiliar_text_says_so(page, serve):
    page.set_viewport_size({"width": 360, "height": 640})
    open_calibrated(page, serve(encoder_profile(), vllm=None, no_model=True), FAMILIAR)
    expect(page.locator("#examples button")).to_have_text(["Calibrated questions", "Blank"])
    expect(page.locator("#reread")).to_be_disabled()
    expect(page.locator("#code pre")).to_have_text([FAMILIAR])
    decide(page)
    expect(page.locator(".why")).to_have_text("Act on it: it reaches the profile's threshold of 70% for “act”.")
    expect(page.locator("#who-reads")).to_contain_text("Answered by the encoder")
    assert set(page.locator(".bar .keycap").all_text_contents()) == {"·"} and not overflows(page)

    field(page, "State").fill(STRANGE)
    decide(page)
    expect(page.locator(".gate")).to_have_text("escalate")
    expect(page.locator(".why")).to_contain_text("unlike those that the encoder learned from")
    expect(page.locator(".answer")).not_to_contain_text("unsure")


def test_it_shows_who_answered_and_what_each_of_them_read(page, serve, fingerprint, fake):
    open_calibrated(page, serve(encoder_profile(OPTIONS_FIRST, fingerprint=fingerprint)), FAMILIAR)
    expect(page.locator("#who-reads")).to_contain_text("only if the encoder passes the text on")
    decide(page)
    assert shown_reads(page) == [FAMILIAR] and not fake.reads()

    field(page, "State").fill(STRANGE)
    decide(page)
    expect(page.locator("#who-reads")).to_have_text(
        "Answered by the model, fake-model, after the encoder passed it on."
    )
    assert shown_reads(page) == [STRANGE, *prompts_read(fake)]

    page.get_by_text("Gates and effort").click()
    page.get_by_label("Reread").check()
    fake.calls.clear()
    decide(page)
    expect(page.locator(".why")).to_contain_text("the profile has this question, but was calibrated with other steps")
    assert shown_reads(page) == prompts_read(fake) and len(shown_reads(page)) > 1


def test_every_page_of_a_long_list_is_shown_and_no_letter_is_made_up(page, serve, profile_of, fake):
    open_calibrated(page, serve(profile_of(make_policy("long", AWKWARD["long"]))), "cbword")
    expect(page.locator("#code figcaption")).to_have_count(6)
    decide(page)
    expect(page.locator("#code figcaption").last).to_have_text("The model, fake-model · final")
    assert sorted(shown_reads(page)) == sorted(prompts_read(fake))
    assert set(page.locator(".keycap").all_text_contents()) == {"·"}


def test_an_open_page_takes_up_a_profile_that_comes_later(page, serve, profile_of, fake_url, tmp_path):
    example = Noul(instructions="Does the customer need an answer within a day?")
    port = free_port()
    with running_shim(vllm=fake_url, at_port=port) as url:
        page.goto(url)
        expect(page.locator("#whose-gates")).to_have_text("your own gates")
        field(page, "State").fill("I need an answer today")
        decide(page)
    serve(profile_of(make_policy("urgent", example)), at_port=port)
    expect(page.locator("#results-title")).to_have_text("Answers, before the profile changed")
    expect(button(page, "Calibrated questions")).to_have_attribute("aria-pressed", "false")
    decide(page)
    urgent = page.get_by_role("article", name="urgent")
    expect(urgent).to_contain_text("Certified: at most 5.0%")

    page.get_by_text("Gates and effort").click()
    page.get_by_label("Use my own gates").check()
    decide(page)
    expect(urgent).to_contain_text("your threshold of")
    decide(page, button(page, "Use the profile's gates").click)
    expect(urgent).to_contain_text("Certified")

    button(page, "Calibrated questions").click()
    save_profile(profile_of(make_policy("newer", URGENT)), tmp_path / "p.json")
    expect(field(page, "Name")).to_have_value("newer")
    expect(button(page, "Calibrated questions")).to_have_count(1)


def test_each_back_end_has_its_own_profile(page, fake_url, tmp_path):
    names = ("one", "two")
    backends = {name: {"kind": "readout", "url": fake_url} for name in (*names, "bare")}
    (tmp_path / "b.json").write_text(json.dumps({"version": 2, "models": backends}))
    with running_shim(backends=tmp_path / "b.json") as url, client(url) as shim:
        fingerprint = shim.get("/health").json()["fingerprint"]
    for name in names:
        policy = make_policy(f"of_{name}", Noul(instructions=f"Is it {name}?"))
        save_profile(Profile(model=name, fingerprint=fingerprint, questions=[policy]), tmp_path / f"{name}.json")

    with running_shim(backends=tmp_path / "b.json", profile=[tmp_path / f"{name}.json" for name in names]) as url:
        open_calibrated(page, url, "a text")
        assert decide(page).json()["answers"]["of_one"]["x_certified"]
        page.get_by_text("Gates and effort").click()
        page.locator("#model").select_option("two")
        expect(button(page, "Earlier questions")).to_have_attribute("aria-pressed", "true")
        expect(page.locator("#results-title")).to_have_text("Answers, before the model changed")
        expect(page.locator(".standing")).to_be_hidden()
        button(page, "Calibrated questions").click()
        field(page, "State").fill("a text")
        reply = decide(page).json()
        assert reply["model"] == "two" and reply["answers"]["of_two"]["x_certified"]

        page.locator("#model").select_option("bare")
        expect(page.locator("#whose-gates")).to_have_text("your own gates")
        expect(button(page, "Calibrated questions")).to_have_count(0)
        page.locator("#model").select_option(label="one")
        button(page, "Calibrated questions").click()
        expect(field(page, "Name")).to_have_value("of_one")
        expect(page.locator("#results-title")).to_have_text("Answers")


def test_a_read_that_was_not_used_is_not_denied(page, shim_url):
    """Where reasoning runs out of time, the encoder's answer stands."""
    page.goto(shim_url)
    answer = {"x_steps": ["encoder"], "x_trace": [{"reader": "e", "step": "encoder"}, {"reader": "m", "step": "read"}]}
    explain = 'async (answer) => (await import("./playground/notes.js")).whoAnswered(answer, "m")'
    assert "The model, m, read it too" in page.evaluate(explain, answer)


def test_the_page_has_words_for_every_reason(page, shim, shim_url):
    schema = shim.get("/openapi.json").json()["components"]["schemas"]["NoulAnswer"]
    reasons = schema["properties"]["x_gate_reason"]["anyOf"][0]["enum"]
    page.goto(shim_url)
    explain = """async (reasons) => {
        const { whyGate } = await import("./playground/notes.js");
        return reasons.map((reason) => whyGate({ x_gate_reason: reason, x_gate_threshold: 0.5 }, false));
    }"""
    assert len(set(page.evaluate(explain, reasons))) == len(reasons) > 10


@pytest.mark.parametrize(
    "engine", [pytest.param("vllm", marks=pytest.mark.live), pytest.param("embedded", marks=pytest.mark.model)]
)
def test_a_real_model_is_calibrated_and_then_tried_in_the_page(page, engine, request, tmp_path):
    settings = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    if engine == "vllm":
        settings = {"vllm": request.getfixturevalue("live_url")}
    things = {"fruit": ["apple", "banana", "pear", "mango", "plum"], "animal": ["dog", "cat", "horse", "tiger", "cow"]}
    frames = ["{}", "I saw a {}.", "Look, one {}!", "What a big {}", "My {} is here", "A photo of the {}"]
    rows = [
        {"text": frame.format(things[kind][n]), "kind": kind} for frame in frames for n in range(5) for kind in things
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    question = {"type": "choice", "instructions": "What is it about?", "criteria": dict.fromkeys(things)}
    (tmp_path / "q.json").write_text(json.dumps({"kind": question}))
    with running_shim(**settings) as url:
        line = "calibrate rows.jsonl --column text --questions q.json --steps options-first --no-wide --out p.json"
        output(
            [sys.executable, "-m", "oneletter", *line.split(), "--max-error", "0.3", "--endpoint", url], cwd=tmp_path
        )

    with running_shim(profile=tmp_path / "p.json", **settings) as url:
        open_calibrated(page, url, "a ripe peach")
        expect(page.locator("#code")).to_contain_text("a ripe peach")
        ahead = shown_reads(page)
        answer = decide(page).json()["answers"]["kind"]
        assert answer["x_steps"] == ["options-first"]
        expect(page.locator(".verdict")).to_have_text(answer["choice"])
        expect(page.locator(".gate")).to_have_text(answer["x_gate"])
        expect(page.locator("#who-reads")).to_contain_text("SmolLM2-135M-Instruct")
        (prompt,) = shown_reads(page)
        assert [prompt] == ahead and prompt.index("B. animal") < prompt.index("a ripe peach")
