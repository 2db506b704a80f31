import re
import shutil

import pytest

from tests.bench.kit import read_lines, row, task, write_lines
from tests.report.kit import drawn_curve, drawn_mark, sections_of, text_of

MARKUP = '<img src="x" onerror="document.title=1"> $x^$'


@pytest.fixture
def page(command, tmp_path):
    probabilities = {"sure": 0.99, "unsure": 0.6, "right": 0.2}
    rows = [row(name, {"a": 1 - p, "b": p}, family=MARKUP) for name, p in probabilities.items()]
    tasks = write_lines(tmp_path / "tasks.jsonl", [task(name, state=MARKUP, family=MARKUP) for name in probabilities])
    results, path = write_lines(tmp_path / "run.jsonl", rows), tmp_path / "report.html"
    assert command("rescore", results, "--tasks", tasks, "--html", path, "--json").json["n"] == 3
    return path


def test_the_page_has_every_part_and_escapes_text(page):
    html = page.read_text()
    assert html.count("data:image/svg+xml") == 2 and "Confusions" in html
    assert '<img src="x"' not in html and "&lt;img" in html
    mistakes = html.partition("Confidently wrong")[2]
    assert mistakes.index(">sure<") < mistakes.index(">unsure<") and ">right<" not in mistakes


def test_each_term_is_explained_in_the_open_once(page):
    html = re.sub(r"<details>.*?</details>", "", page.read_text(), flags=re.DOTALL)
    assert html.count(">Brier<") > 1
    terms = ("Accuracy", "Brier", "ECE", "p50", "choice", "Family", "Competence", "Gold answer")
    assert [html.count(f"<b>{name}.</b>") for name in terms] == [1] * len(terms)
    assert "<b>TVD.</b>" not in html
    assert "Too few answers to tell" in html.partition("Can the probabilities be trusted?")[2]


def answers(family, top, right, wrong):
    probabilities = [{"a": top, "b": 1 - top}] * right + [{"a": 1 - top, "b": top}] * wrong
    return [row(f"{family}-{top}-{number}", given, family=family) for number, given in enumerate(probabilities)]


def report(command, tmp_path, rows, *more):
    command("rescore", write_lines(tmp_path / "run.jsonl", rows), "--html", tmp_path / "r.html", *more)
    return sections_of((tmp_path / "r.html").read_text())


def test_each_question_has_its_own_verdict(command, tmp_path):
    # Pooled, the first two are right exactly as often as they say.
    rows = answers("bold", 0.75, 55, 45) + answers("shy", 0.75, 95, 5) + answers("few", 0.75, 3, 1)
    page = report(command, tmp_path, rows)
    table = text_of(page["Can the probabilities be trusted?"])
    assert "bold No: they are too high 100 few Too few answers to tell 4 shy No: they are too low 100" in table
    assert "averaged 75.0%, and 55.0% were right" in page["Family: bold"]
    assert "averaged 75.0%, and 95.0% were right" in page["Family: shy"]
    assert "Yes" not in text_of(page["The other families together"])


def test_the_risk_chart_has_the_figures_of_its_text(command, tmp_path):
    rows = [*answers("made", 0.9, 36, 4), *answers("made", 0.6, 30, 30), row("failed", None)]
    section = report(command, tmp_path, rows)["made"]
    assert "the surest 40 (40.0%), of which 4 (10.0%) were wrong" in section
    assert "Of all 100 answers, 34 (34.0%) were wrong" in section and "the charts leave out: 1." in section
    assert drawn_mark(section) == pytest.approx((0.4, 0.1), abs=1e-4)
    assert drawn_curve(section) == [pytest.approx(point, abs=1e-4) for point in [(0.4, 0.1), (1, 0.34)]]


def test_a_level_goes_by_its_words_wherever_they_are_known(command, tmp_path, peer):
    tasks = write_lines(tmp_path / "tasks.jsonl", [task("a", "score", expected=0)])
    assert command("bench", "--tasks", tasks, "--endpoint", peer.url, "--results", tmp_path / "ours.jsonl").status == 0
    ours = read_lines(tmp_path / "ours.jsonl")
    assert ours[0]["predicted"] == "2"
    assert "made low high 1 of 1" in text_of(report(command, tmp_path, ours)["Confusions"])

    bare = [row("a", {"0": 0.1, "1": 0.1, "2": 0.8}, expected=0, kind="score")]
    assert "made level 0 level 2" in text_of(report(command, tmp_path, bare)["Confusions"])
    assert "made low high" in text_of(report(command, tmp_path, bare, "--tasks", tasks)["Confusions"])


def test_a_browser_draws_it_and_fetches_nothing(page):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        tab, fetched = driver.chromium.launch(executable_path=chromium).new_page(), []
        tab.on("request", lambda request: fetched.append(request.url))
        tab.goto(page.as_uri())
        assert tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
        assert (tab.title(), fetched) == ("run.jsonl", [page.as_uri()])
        assert MARKUP in tab.inner_text("main")


def test_a_page_cannot_replace_a_run(command, tmp_path):
    results = write_lines(tmp_path / "run.jsonl", [row("a", {"a": 1, "b": 0})])
    before = results.read_bytes()
    assert (command("rescore", results, "--html", results).status, results.read_bytes()) == (2, before)
