import json
import re

import pytest

from oneletter.settings import Settings, spellings
from scripts.reference import PAGE, commands_page
from tests.support.asking import decide
from tests.support.servers import ROOT

FOLDERS = ("", "docs/", "rescore/", "baselines/", "patches/", "benchmarks/*/")
DOCS = sorted(page for folder in FOLDERS for page in ROOT.glob(f"{folder}*.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def test_the_generated_page_is_current():
    assert PAGE.read_text() == commands_page(), "run `make docs`"


def test_every_link_leads_somewhere():
    broken = []
    for page in DOCS:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


def test_every_setting_that_a_page_names_exists():
    named = {name for page in DOCS for name in re.findall(r"SHIM_[A-Z_]+", page.read_text())}
    assert named == {spellings(name)[1] for name in Settings.model_fields}


@pytest.mark.parametrize("name", ["README.md", "docs/api.md", "docs/questions.md"])
def test_a_pages_example_request_is_answered(shim, name):
    text = (ROOT / name).read_text()
    body, _ = json.JSONDecoder().raw_decode(text, re.search(r'\{\s*"state"', text).start())
    assert decide(shim, body)["answers"].keys() == body["questions"].keys()
