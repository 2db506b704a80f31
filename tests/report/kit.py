"""Reading a report's page back: its sections, its text, and the figures that its risk chart really draws."""

import base64
import html
import re
from xml.etree import ElementTree

import numpy as np

from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.certification import fit_and_certify
from oneletter.calibrate.predictions import CalibrationData, Reads
from oneletter.calibrate.results import QuestionResult, Result
from oneletter.policy.estimators import softmax
from oneletter.policy.profile import Profile, QuestionPolicy, question_digest
from oneletter.schemas.levels import level_words


def simulated(question, rows, skill=2.0, seed=0):
    """Rows with even labels, and a model that sees each label through noise."""
    draw = np.random.default_rng(seed)
    count = len(question.outcomes)
    labels = draw.integers(count, size=rows)
    logits = skill * (skill * np.eye(count)[labels] + draw.normal(size=(rows, count)))
    reads = Reads(softmax(logits), np.full(rows, 100.0), np.ones(rows), np.zeros(rows, dtype=bool))
    is_random = np.ones(rows, dtype=bool)
    return CalibrationData(question.outcomes, labels, is_random, {"read": reads}, levels=level_words(question))


def calibrated(config: CalibrationConfig, **asked):
    """The result of calibrating each question, which is given with its data."""
    results = []
    for name, (question, data) in asked.items():
        fit = fit_and_certify(data, config)
        fitted = {"certificate": fit.certificate, "stages": fit.cascade.stages, "confirm": 0.5}
        policy = QuestionPolicy(
            id=name, digest=question_digest(question), outcomes=question.outcomes, question=question, **fitted
        )
        results.append(QuestionResult(policy, fit, []))
    profile = Profile(model="made", fingerprint="f1", questions=())  # a page shows only what names it
    return Result(profile, config, results)


def sections_of(page):
    found = re.findall(r"<h2>(.*?)</h2>(.*?)</section>", page, flags=re.DOTALL)
    return {html.unescape(title): body for title, body in found}


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def drawn_curve(section, number=0):
    """A line's points, as pairs of coverage and risk."""
    chart = _risk_chart(section)
    path = chart.find(f".//*[@id='curve-{number}']/{{*}}path").get("d")
    return [_as_shares(chart, x, y) for x, y in re.findall(r"[ML] (\S+) (\S+)", path)]


def drawn_mark(section):
    chart = _risk_chart(section)
    dot = chart.find(".//*[@id='mark']//{*}use")
    if dot is None:
        return None
    return _as_shares(chart, dot.get("x"), dot.get("y"))


def _risk_chart(section):
    charts = [base64.b64decode(data) for data in re.findall(r'base64,([^"]+)', section)]
    (chart,) = [chart for chart in charts if b"curve-0" in chart]
    return ElementTree.fromstring(chart)


def _as_shares(chart, x, y):
    return _read_off(chart, "x", float(x)), _read_off(chart, "y", float(y))


def _read_off(chart, axis, place):
    """The value at this place, going by the axis's printed ticks as a reader would."""
    ticks = [group for group in chart.findall(".//{*}g") if group.get("id", "").startswith(f"{axis}tick")]
    places = [float(tick.find(".//{*}use").get(axis)) for tick in ticks]
    shares = [float(tick.find(".//{*}text").text.removesuffix("%")) / 100 for tick in ticks]
    return float(np.polyval(np.polyfit(places, shares, 1), place))
