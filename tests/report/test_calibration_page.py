"""A calibration's page says one thing in its words and in its charts."""

import re
from dataclasses import replace

import numpy as np
import pytest

from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.embeddings import TableEmbeddings
from oneletter.calibrate.page import is_our_report, write_report
from oneletter.calibrate.predictions import SKIPPED
from oneletter.calibrate.report import figures, summaries
from oneletter.report.blocks import as_text
from oneletter.schemas.request import Choice, Score
from tests.report.kit import calibrated, drawn_curve, drawn_mark, sections_of, simulated, text_of

TEAM = Choice(criteria=dict.fromkeys("abc"))
MOOD = Score(criteria=["1 - poor", "2 - fair", "3 - great"])
CONFIG = CalibrationConfig(0.1)


def page_of(result, tmp_path):
    write_report(result, tmp_path / "p.html")
    assert is_our_report(tmp_path / "p.html")
    return sections_of((tmp_path / "p.html").read_text())


def with_a_refit():
    result = calibrated(CONFIG, team=(TEAM, simulated(TEAM, 6000, skill=1.7)))
    assert result.questions[0].fit.after.refit.any()
    return result


def with_thresholds_by_answer():
    result = calibrated(replace(CONFIG, max_miss={"a": 0.03}), team=(TEAM, simulated(TEAM, 2000)))
    assert result.questions[0].fit.certificate.act_by_answer
    return result


def with_unfamiliar_rows():
    data = simulated(TEAM, 800)
    vectors = np.random.default_rng(0).normal(size=(800, 8)) + 3 * np.eye(8)[data.labels]
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    embedded = TableEmbeddings(vectors).for_question(TEAM)
    result = calibrated(CONFIG, team=(TEAM, replace(data, steps={}, embedded=embedded)))
    assert result.questions[0].fit.after.unfamiliar.any()
    return result


def with_a_cascade_that_runs_late():
    data = simulated(TEAM, 1000, skill=1.2)
    reasoned = replace(
        simulated(TEAM, 1000, skill=3).steps["read"], late=np.arange(1000) % 5 == 0, tokens=np.full(1000, 900.0)
    )
    steps = {**data.steps, "reason": reasoned}
    result = calibrated(replace(CONFIG, person_cost=50), team=(TEAM, replace(data, steps=steps)))
    fit = result.questions[0].fit
    assert len(fit.cascade.stages) == 2 and fit.after.late.any()
    return result


def with_skipped_rows():
    data = simulated(TEAM, 1000, skill=2.5)
    labels = np.where(np.arange(1000) % 50 == 0, SKIPPED, data.labels)
    return calibrated(CONFIG, team=(TEAM, replace(data, labels=labels, certifying=np.arange(1000) % 2 == 0)))


@pytest.mark.parametrize(
    "make",
    [with_a_refit, with_thresholds_by_answer, with_unfamiliar_rows, with_a_cascade_that_runs_late, with_skipped_rows],
)
def test_the_risk_chart_passes_through_the_certificate_and_ends_at_the_accuracy(make, tmp_path):
    result = make()
    section = page_of(result, tmp_path)["team"]
    text = text_of(section)
    certificate = result.questions[0].fit.certificate
    acted, wrong, rows = certificate.acted, certificate.wrong, certificate.bound.rows
    assert f"it automates {acted / rows:.1%} of rows" in text
    assert f"{acted:,} of {rows:,} rows ({acted / rows:.1%}) were automated, and {wrong:,} of those" in text

    point = pytest.approx((acted / rows, wrong / acted), abs=1e-4)
    curve = drawn_curve(section)
    assert drawn_mark(section) == point
    assert point in curve
    accuracy = float(re.search(r"accuracy on all rows is ([\d.]+)%", text)[1])
    assert curve[-1] == pytest.approx((1, 1 - accuracy / 100), abs=6e-4)
    assert f"If every answer were accepted, {100 - accuracy:.1f}% would be wrong" in text
    assert ("skipped in labelling, on which any answer counts as wrong: 20." in text) == (make is with_skipped_rows)


def test_with_no_certificate_the_chart_marks_nothing_and_the_text_says_so(tmp_path):
    result = calibrated(CONFIG, team=(TEAM, simulated(TEAM, 50, skill=3)))
    section = page_of(result, tmp_path)["team"]
    assert drawn_mark(section) is None
    assert "The line is cross-validated on 50 rows. It promises nothing" in section
    before = figures(result.questions[0].fit).accuracy_before
    assert drawn_curve(section, 1)[-1] == pytest.approx((1, 1 - before), abs=1e-4)


def test_each_question_has_its_own_verdict_and_a_link_to_its_section(tmp_path):
    result = calibrated(CONFIG, team=(TEAM, simulated(TEAM, 2000)), mood=(MOOD, simulated(MOOD, 20)))
    page = page_of(result, tmp_path)
    assert re.search(r"team Yes [\d.]+% [\d.]+% mood Too few answers to tell not cert", text_of(page["The questions"]))
    assert list(page)[2] == "mood" and '<a href="#section-3">mood</a>' in page["The questions"]
    assert "trusted? Yes, on rows like these. Over 1,000 answers" in text_of(page["team"])
    assert "trusted? Too few answers to tell: there are 20" in text_of(page["mood"])


def test_levels_go_by_their_words_for_people_and_by_their_place_for_programs(tmp_path):
    result = calibrated(replace(CONFIG, max_miss={"0": 0.03}), mood=(MOOD, simulated(MOOD, 2000)))
    page = page_of(result, tmp_path)["mood"]
    for shown in (text_of(page), as_text(summaries(result))):
        assert "At most 3% of the '1 - poor' rows" in shown
        assert re.search(r"The worst option is \d - \w+:", shown) and "3 - great " in shown
    assert not re.search(r'dir="auto"[^>]*>\d</td>', page)
    measured = figures(result.questions[0].fit)
    assert [option.option for option in measured.options] == ["0", "1", "2"]
    assert measured.miss_bounds[0].options == ("0",)


def test_a_shortfall_names_a_level_by_its_words():
    result = calibrated(replace(CONFIG, max_miss={"2": 0.01}), mood=(MOOD, simulated(MOOD, 200)))
    assert "of the '3 - great' rows" in result.questions[0].fit.shortfall
