import shutil

import pytest

from tests.bench.kit import row, task, write_lines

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


def test_each_figure_is_explained_once(page):
    html = page.read_text()
    assert html.count(">Brier<") > 1
    assert [html.count(f"<b>{name}.</b>") for name in ("Accuracy", "Brier", "ECE", "p50", "TVD")] == [1, 1, 1, 1, 0]
    assert "Too few answers to tell" in html.partition("Can the probabilities be trusted?")[2]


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
