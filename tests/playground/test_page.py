"""The playground in real Chromium, served by the real shim in front of the fake vLLM."""

import asyncio
import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from oneletter.policy.cascade import ReadStage
from oneletter.policy.estimators import Correction
from oneletter.policy.profile import Profile, QuestionPolicy, question_digest, save_profile
from oneletter.schemas.questions_file import read_questions
from oneletter.schemas.request import Noul, Options
from tests.clients.kit import output
from tests.support.profiles import make_certificate
from tests.support.servers import eventually, free_port, running, running_shim

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
AWKWARD = 'it\'s "$(touch x)" `touch x` \\ ${y} 日本語 😀 true\n' + MARKUP


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, name):
    return page.get_by_label(name, exact=True)


def decide(page, press=None):
    """The exchange that pressing Decide causes, once the page has drawn it."""
    with page.expect_response("**/v1/systemone") as caught:
        press() if press else button(page, "Decide").click()
    expect(button(page, "Decide")).to_be_visible()
    return caught.value


def copied(page, tab):
    page.get_by_role("tab", name=tab).click()
    page.evaluate("navigator.clipboard.writeText('')")
    page.locator("#copy").click()
    return eventually(lambda: page.evaluate("navigator.clipboard.readText()"))


def questions_read(fake):
    """The prompts so far, less those that only warm or probe the prefix cache."""
    return {prompt for prompt in fake.prompts() if "\nA. " in prompt}


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")


def test_each_example_is_drawn_as_the_server_answered_it(page, shim_url, fake):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(shim_url)
    expect(page.locator("#server")).to_have_text("fake-model · 8,192-token context")
    expect(page.locator("#code")).to_contain_text("charged twice")
    assert not fake.reads()
    for example in ("Route a ticket", "Gate a tool call", "Grade with a rubric"):
        button(page, example).click()
        reply = decide(page).json()
        for name, answer in reply["answers"].items():
            card = page.get_by_role("article", name=name)
            chances = [answer["noul"], 1 - answer["noul"]] if "noul" in answer else [*answer["probabilities"].values()]
            shown = [float(text.strip("<>%")) / 100 for text in card.locator(".percent").all_inner_texts()]
            drawn = card.locator(".fill").evaluate_all("all => all.map(f => f.offsetWidth / f.parentNode.offsetWidth)")
            assert shown == pytest.approx(chances, abs=0.001) and drawn == pytest.approx(chances, abs=0.01)
            assert card.locator(".keycap").all_inner_texts() == list("ABCD"[: len(chances)])
            assert card.locator(".gate").inner_text() == answer["x_gate"]
        tokens = "{input_tokens} tokens in · {output_tokens} out".format(**reply["usage"])
        expect(page.locator("#cost")).to_have_text(re.compile(rf"[\d.]+ m?s · {tokens}"))
    expect(page.locator("#code")).to_contain_text("How good is the student's answer?")
    page.locator("#prompt-of").select_option("distance_myth")
    prompt = copied(page, "Prompt")
    assert "closer to the Sun" in prompt and prompt in fake.prompts()
    assert all(url.startswith(f"{shim_url}/") for url in asked)
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


def test_a_request_of_all_three_types_is_made_by_keyboard_alone(page, shim_url):
    keys = page.keyboard

    def reach(target, key="Tab"):
        for _ in range(60):
            if target.evaluate("node => node === document.activeElement"):
                return
            keys.press(key)
        pytest.fail(f"the keyboard does not reach {target}")

    def press(name, key="Tab"):
        reach(button(page, name), key)
        keys.press("Enter")

    page.goto(shim_url)
    press("Blank")
    reach(field(page, "State"))
    keys.insert_text("red parcel")
    reach(field(page, "Question"))
    keys.insert_text("A parcel?")
    press("Add a question: Choice", "Shift+Tab")
    reach(field(page, "Name of option 1"))
    keys.insert_text("blue")
    press("+ Add option")
    keys.insert_text("red")
    press("Add a question: Score", "Shift+Tab")
    reach(field(page, "Meaning of level 0"))
    keys.insert_text("small")
    press("+ Add level")
    keys.insert_text("large")
    press("Remove level 1", "Shift+Tab")
    expect(field(page, "Meaning of level 1")).to_be_focused()
    sent = decide(page, lambda: keys.press("Control+Enter")).request.post_data_json
    assert (sent["state"], sent["questions"]) == (
        "red parcel",
        {
            "question_1": {"type": "noul", "instructions": "A parcel?"},
            "question_2": {"type": "choice", "criteria": {"blue": None, "red": None}},
            "question_3": {"type": "score", "criteria": ["small", "large"]},
        },
    )
    expect(page.locator(".verdict")).to_have_text(["Yes", "red", re.compile("small|large")])
    reach(page.get_by_role("tab", name="Prompt"))
    keys.press("ArrowRight")
    expect(page.locator("#code")).to_contain_text("curl ")


def test_edits_are_kept_and_older_answers_are_marked(page, shim_url):
    page.goto(shim_url)
    expect(page.locator("#server")).to_contain_text("fake-model")
    decide(page)
    field(page, "State").fill("mine")
    expect(page.locator("#results-title")).to_have_text("Answers, before your edit")
    kind = field(page, "Type").first
    kind.select_option("score")
    button(page, "Blank").click()
    expect(page.locator(".answer")).to_have_count(0)
    button(page, "Route a ticket").click()
    kind.select_option("choice")
    button(page, "Remove this question").last.click()
    page.get_by_text("Gates and effort").click()
    page.get_by_label("Reread").check()
    page.get_by_label("act from").fill("70.1")
    sent = decide(page).request.post_data_json
    assert sent["state"] == "mine" and list(sent["questions"]) == ["team", "urgent"]
    assert list(sent["questions"]["team"]["criteria"]) == ["billing", "shipping", "technical"]
    assert sent["x_options"] == {"reread": True, "gates": {"act": 0.701, "confirm": 0.6}, "trace": True}
    expect(page.locator("#results-title")).to_have_text("Answers")


def test_text_stays_text_even_on_a_narrow_screen(page, shim_url, fake):
    fake.model = MARKUP
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(shim_url)
    long = MARKUP + "W" * 200
    for name in ("State", "Name", "Question", "Name of option 1", "Meaning of option 1", "Meaning of level 0"):
        field(page, name).first.fill(long)
    page.get_by_text("Gates and effort").click()
    assert decide(page).ok
    expect(page.locator(".answer h3").first).to_have_text(long)
    expect(page.locator(".answer").first).to_be_in_viewport()
    assert page.locator(".outcome").all_text_contents()[::5] == [long, f"0 · {long}"]
    expect(page.locator("#server")).to_contain_text(MARKUP)
    for tab in page.get_by_role("tab").all():
        tab.click()
        expect(page.locator("#code")).to_contain_text(long)
        assert not overflows(page)
    field(page, "Name").last.fill(long)
    button(page, "Decide").click()
    expect(page.locator("#error")).to_contain_text(long)
    assert not overflows(page) and not page.locator("main img").count()


@pytest.mark.parametrize("exact", [False, True], ids=["text", "json"])
def test_copied_code_runs_and_asks_the_same_thing(page, fake, fake_url, tmp_path, exact):
    """With `exact`, the request holds what a JavaScript object would round, reorder or drop."""
    if not (shutil.which("curl") and shutil.which("node")):
        pytest.skip("needs curl and node on PATH")
    names = ["2", "1", "__proto__"] if exact else ["it's", "null", "😀"]
    state = f'{{"id": 12345678901234567891, "ok": true, "note": {json.dumps(AWKWARD)}, "none": [ ]}}'
    with running_shim(vllm=fake_url, api_key="s3cret") as url:
        page.goto(url)
        page.get_by_label("This server needs its key").fill("s3cret")
        button(page, "Unlock").click()
        expect(page.locator("#unlock")).to_be_hidden()
        field(page, "State").fill(state if exact else AWKWARD)
        field(page, "Send as JSON").set_checked(exact)
        for number, name in enumerate(names, 1):
            field(page, f"Name of option {number}").fill(name)
        reply, prompts = decide(page).json(), questions_read(fake)
        assert len(prompts) == 3
        for answer in reply["answers"].values():
            del answer["x_trace"]  # only the page's own call asks for it
        assert page.locator(".outcome").all_text_contents()[:3] == list(reply["answers"]["team"]["probabilities"])
        assert list(reply["answers"]["team"]["probabilities"]) == names
        assert all(("12345678901234567891" if exact else AWKWARD) in prompt for prompt in prompts)
        for tab, command in {"curl": ["sh"], "Python": ["python", "-"], "JavaScript": ["node", "a.mjs"]}.items():
            code = copied(page, tab)
            (tmp_path / "a.mjs").write_text(code, encoding="utf-8")
            fake.calls.clear()
            again = json.loads(output(command, stdin=code, cwd=tmp_path, SHIM_API_KEY="s3cret"))
            assert again["answers"] == reply["answers"] and "s3cret" not in code
            assert questions_read(fake) == prompts
        assert not (tmp_path / "x").exists()
        page.get_by_role("tab", name="Questions file").click()
        with page.expect_download() as download:
            button(page, "Save").click()
        download.value.save_as(saved := tmp_path / download.value.suggested_filename)
    questions = read_questions(saved)
    assert list(questions) == ["team", "urgent", "mood"] and list(questions["team"].outcomes) == names


def test_it_asks_for_the_key_where_there_is_one(page, fake_url):
    with running_shim(vllm=fake_url, api_key="clé") as url:
        page.goto(url.replace("127.0.0.1", "decisions.test"))
        key = page.get_by_label("This server needs its key")
        expect(key).to_be_focused()
        button(page, "Decide").click()
        expect(page.locator("#error")).to_have_text("Enter the server's key first.")
        key.fill("wrong")
        key.press("Enter")
        expect(page.locator("#key-error")).to_contain_text("not this server's key")
        key.fill(" clé ")
        key.press("Enter")
        expect(key).to_be_hidden()
        assert decide(page).ok
        assert page.evaluate("navigator.clipboard") is None  # plain HTTP under a name, so Copy has to do without
        page.get_by_role("tab", name="curl").click()
        page.locator("#copy").click()
        field(page, "State").fill("")
        field(page, "State").press("Control+v")
        expect(field(page, "State")).to_have_value(re.compile("^curl "))


def test_a_mistake_is_named_and_its_field_gets_the_focus(page, shim_url, fake):
    page.goto(shim_url)
    expect(page.locator("#server")).to_contain_text("fake-model")
    for name, text, message in [
        ("State", " ", "Type a state"),
        ("Name", "mood", "“mood” is used twice"),
        ("Name of option 2", "billing", "“billing” is used twice"),
        ("Name of option 2", "", "Each option of “team” needs a name"),
        ("Meaning of level 1", "", "Describe level 1 of “mood”"),
    ]:
        before = (target := field(page, name).first).input_value()
        target.fill(text)
        button(page, "Decide").click()
        expect(page.locator("#error")).to_contain_text(message)
        expect(field(page, name).last).to_be_focused()
        expect(field(page, name).last).to_have_attribute("aria-invalid", "true")
        target.fill(before)
    field(page, "Send as JSON").check()
    button(page, "Decide").click()
    expect(page.locator("#error")).to_contain_text("The state is not valid JSON")
    assert not fake.reads()


def test_the_servers_failures_are_told_in_plain_words(page, fake, fake_url):
    error = page.locator("#error")
    with running_shim(vllm=fake_url) as url:
        page.goto(url)
        field(page, "State").fill("word " * 9000)
        expect(page.locator("#size")).to_contain_text("too long for the model")
        decide(page)
        expect(error).to_have_text(re.compile(r"The state is too long: the prompt has 9,\d+ tokens.* takes 8,191\."))
        cut = decide(page, button(page, "Decide on its start and end").click)
        assert cut.json()["answers"]["team"]["x_omitted_tokens"]
        expect(page.get_by_role("article", name="team")).to_contain_text("left out of the middle of the state")
        field(page, "State").fill("short")
        for status, words in ((500, "The model's engine failed"), (429, "The server is busy"), (401, "engine")):
            fake.tamper = lambda path, _, *reply, status=status: (status, {}) if "completions" in path else reply
            decide(page)
            expect(error).to_contain_text(words)
        expect(page.locator("#unlock")).to_be_hidden()  # that 401 was about the engine's key, not ours
    button(page, "Decide").click()
    expect(error).to_contain_text("The server cannot be reached")


def test_it_waits_for_an_engine_that_is_still_loading(page, fake):
    port = free_port()
    with running_shim(vllm=f"http://127.0.0.1:{port}") as url:
        page.goto(url)
        expect(page.locator("#outage")).to_contain_text("The server is not ready: the engine (vLLM) is not reachable")
        with running(fake, port):
            expect(page.locator("#outage")).to_be_hidden()
            expect(page.locator("#code")).to_contain_text("charged twice")


def test_escape_stops_the_engine_too(page, shim_url, fake):
    page.goto(shim_url)
    fake.hold = asyncio.Event()
    button(page, "Decide").click()
    eventually(lambda: fake.running)
    page.keyboard.press("Escape")
    eventually(lambda: not fake.running)
    expect(button(page, "Decide")).to_be_visible()
    expect(page.locator("#error")).to_be_hidden()


def test_a_profiles_gate_is_shown_with_its_bound(page, shim, fake_url, tmp_path):
    urgent = QuestionPolicy(
        id="urgent",
        digest=question_digest(Noul(instructions="Does the customer need an answer within a day?")),
        outcomes=("yes", "no"),
        confirm=0.5,
        certificate=make_certificate(act=0.7, max_error=0.05, rows=300),
        stages=[ReadStage(step="read", options=Options(raw=True), correction=Correction(), stop=0)],
    )
    fingerprint = shim.get("/health").json()["fingerprint"]
    save_profile(Profile(model="fake-model", fingerprint=fingerprint, questions=[urgent]), tmp_path / "profile.json")
    with running_shim(vllm=fake_url, profile=tmp_path / "profile.json") as url:
        page.goto(url)
        expect(page.locator("#server")).to_contain_text("fake-model")
        expect(page.locator("#load-notes")).to_contain_text("too old to hold the wording of urgent")
        decide(page)
        expect(page.locator(".gate")).to_have_text(["act"])
        expect(page.get_by_role("article", name="urgent")).to_contain_text("Certified: at most 5.0%")
        expect(page.get_by_role("article", name="team")).to_contain_text("No gate")
        field(page, "Question").nth(1).fill("Is it pressing?")
        decide(page)
        expect(page.get_by_role("article", name="urgent")).to_contain_text("No certificate applies")


async def blank_site(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/html")]})
    await send({"type": "http.response.body", "body": b"<title>Another site</title>"})


def test_no_other_site_can_use_a_keyless_server(page, shim, shim_url, fake):
    def refusals():
        found = re.search(r'^\w+_total\{[^}]*"403"[^}]*\} (\d+)', shim.get("/metrics").text, re.MULTILINE)
        return int(found[1]) if found else 0

    body = json.dumps({"state": "a", "questions": {"q": {"type": "noul", "instructions": "b"}}})
    post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(() => null, () => null)"
    with running(blank_site) as other:
        for number, site in enumerate([other, other.replace("127.0.0.1", "other.test")], 1):
            page.goto(site)
            page.evaluate(post, [f"{shim_url}/v1/systemone", body])
            assert refusals() == number
    page.goto(shim_url.replace("127.0.0.1", "rebound.test"))  # a site's own name, pointed at this machine
    assert decide(page).status == 403
    expect(page.locator("#error")).to_contain_text("open it as localhost")
    assert not fake.reads()
    page.goto(shim_url.replace("127.0.0.1", "localhost"))
    assert decide(page).ok
    assert "frame-ancestors 'none'" in shim.get("/").headers["content-security-policy"]
