"""`calibrate --review` and `label --review`, on a review file whose columns the reviewer has changed."""

from pathlib import Path

import pytest

from oneletter.annotate.sample import Sample
from oneletter.calibrate.dataset import read_datasets
from oneletter.errors import UsageError
from oneletter.schemas.questions_file import read_questions
from oneletter.tables.read import open_table

TEXTS = [f"parcel {number} is lost" for number in range(10)]


def learnt_by_calibrate(table, review, questions):
    examples = read_datasets(table, [review], questions, [])["team"].examples
    return [example.state for example in examples if not example.is_random]


def learnt_by_label(table, review, questions):
    labelling = Sample(table, [], questions, Path("sample.csv"))
    labelling.add_reviewed(review)
    return [entry.state for entry in labelling.items]


@pytest.fixture(params=[learnt_by_calibrate, learnt_by_label])
def learnt(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("q.json").write_text('{"team": {"type": "choice", "criteria": {"billing": null, "sales": null}}}')
    Path("table.csv").write_text("day,text,team\n2024-01-01,my card is lost,billing\n")

    def read(text_header):
        lines = [f"day,{text_header},team,team_suggested,oneletter_review_v1,notes"]
        lines += [f"2024-01-02,{text},sales,billing,row 2: unsure,plainly sales" for text in TEXTS]
        Path("review.csv").write_text("\n".join(lines))
        tables = open_table(Path("table.csv")), open_table(Path("review.csv"))
        return request.param(*tables, read_questions(Path("q.json")))

    return read


def test_a_reviewers_notes_are_no_part_of_a_state(learnt):
    assert {tuple(state) for state in learnt("text")} == {("day", "text")}


def test_a_renamed_text_is_refused_and_not_learnt_from_as_a_bare_date(learnt):
    with pytest.raises(UsageError, match=r"review\.csv has no column 'text'"):
        learnt("message")
