"""The reports in Chromium, on a phone."""

import pytest

from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.page import write_report
from oneletter.schemas.request import Choice, Noul
from tests.bench.kit import row, write_lines
from tests.report.kit import calibrated, simulated
from tests.support.commands import command

PHONE = {"width": 375, "height": 667}
LONG = "balance_not_updated_after_cheque_or_cash_deposit"

# What a reader would have to scroll sideways for, and values that are squeezed or have no column's name in view.
FAULTS = """() => {
    document.querySelectorAll("details").forEach((details) => (details.open = true));
    const shown = [...document.querySelectorAll("main :is(p, h2, img, th, td)")].filter((part) => part.offsetWidth);
    const isCutOff = (part) => part.getBoundingClientRect().right > 375 || part.scrollWidth > part.clientWidth + 1;
    const isSqueezed = (cell) => cell.textContent.length > 40 && cell.offsetWidth < 150;
    const hasName = (cell) => {
        const header = cell.closest("table").tHead.rows[0].cells[cell.cellIndex];
        const isBelow = header.offsetWidth && header.getBoundingClientRect().x === cell.getBoundingClientRect().x;
        return isBelow || getComputedStyle(cell, "::before").content.includes(header.textContent);
    };
    const isUnclear = (part) => part.matches("td") && (isSqueezed(part) || !hasName(part));
    return shown.filter((part) => isCutOff(part) || isUnclear(part)).map((part) => part.outerHTML.slice(0, 120));
}"""


def test_a_calibration_fits_a_phone(page, tmp_path):
    intent = Choice(criteria=dict.fromkeys(f"{LONG}_{number}" for number in range(14)))
    asked = {LONG: (intent, simulated(intent, 400, skill=3)), "urgent": (Noul(), simulated(Noul(), 40))}
    write_report(calibrated(CalibrationConfig(0.1), **asked), tmp_path / "p.html")
    page.set_viewport_size(PHONE)
    page.goto((tmp_path / "p.html").as_uri())

    assert page.get_by_text("Wrong there.").first.is_visible()
    page.get_by_role("link", name="urgent").click()
    assert page.get_by_role("heading", name="urgent").bounding_box()["y"] == pytest.approx(0, abs=2)
    assert page.evaluate(FAULTS) == []


def test_a_run_fits_a_phone_and_explains_its_terms(page, tmp_path):
    rows = [
        row("one", {"a": 0.2, LONG: 0.8}, family=LONG, latency_s=1.5),
        row("two", {"yes": 0.9, "no": 0.1}, expected="no", kind="noul"),
    ]
    assert command("rescore", write_lines(tmp_path / "run.jsonl", rows), "--html", tmp_path / "r.html") == 0
    page.set_viewport_size(PHONE)
    page.goto((tmp_path / "r.html").as_uri())

    for term in ("noul", "Family", "Competence"):
        assert page.get_by_text(f"{term}.", exact=True).first.is_visible()
    assert page.evaluate(FAULTS) == []
