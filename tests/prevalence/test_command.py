import csv
import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import oneletter
from oneletter.policy.profile import load_profile, save_profile
from oneletter.policy.row_hashes import duplicate_key
from oneletter.tables.layouts import DRAWN, MARKER
from tests.support import tiny_encoder
from tests.support.commands import command

QUESTIONS = {"spam": {"type": "noul", "instructions": "Is it spam?"}}
COUNT = ["count", "answered.csv", "--labels", "sample.csv", "--questions", "q.json"]


def write(name, rows):
    with Path(name).open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)


def words(number):
    """Unlike any other text, so that no two rows are near-copies."""
    return "".join(random.Random(number).choices("bcdfghjklmnpqrstvwxz ", k=40)).strip()


class Mailbox:
    """2,000 messages. In January 100 are spam, and the model finds them all. In February it misses 150 of 300."""

    def __init__(self, capsys):
        self._capsys = capsys
        self.answered, self.truth = [], []
        for number in range(2000):
            month, place = ["2026-02", "2026-01"][number % 2], number // 2
            is_spam = place % 10 < (1 if month == "2026-01" else 3)
            is_missed = month == "2026-02" and place % 20 < 10
            own = {"month": month, "text": words(number)}
            answer = "yes" if is_spam and not is_missed else "no"
            self.answered.append(own | {"spam": answer, "spam_probability": 0.9, "error": ""})
            self.truth.append(own | {"spam": "yes" if is_spam else "no"})
        self.sample = random.Random(0).sample(self.truth, 400)
        Path("q.json").write_text(json.dumps(QUESTIONS))

    def command(self, *arguments):
        status = command(*arguments)
        return status, *self._capsys.readouterr()

    def run(self, *more, column=("--column", "text")):
        write("answered.csv", self.answered)
        write("sample.csv", self.sample)
        return self.command(*COUNT, *column, *more)

    def count(self, *more, **named):
        code, out, err = self.run("--json", *more, **named)
        assert code == 0, err
        return json.loads(out)["questions"]["spam"]

    def refusal(self, *more):
        code, out, err = self.run(*more)
        assert (code, out) == (2, "")
        return err


@pytest.fixture
def mailbox(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Mailbox(capsys)


def covers(part, truth):
    return part["options"]["yes"]["low"] <= truth <= part["options"]["yes"]["high"]


def as_sample(rows, purpose="fit", start=1):
    return [row | {DRAWN: f"{place} {purpose}"} for place, row in enumerate(rows, start)]


def test_the_labels_correct_the_models_count(mailbox):
    found = mailbox.count()
    yes, no = found["options"].values()
    assert (found["rows"], found["labels"], found["method"], found["notes"]) == (2000, 400, "answers", [])
    assert yes["answered"] == 250 and covers(found, 400) and not covers(found, 250)
    assert yes["count"] + no["count"] == yes["low"] + no["high"] == 2000
    assert yes["share"] == pytest.approx(yes["count"] / 2000, abs=0.001)

    printed = mailbox.run()[1]
    assert f"{yes['count']}    {yes['low']}    {yes['high']}" in printed and "█░" in printed
    assert f"About {yes['labels_to_halve']} more random labels would halve" in printed


def test_each_part_is_corrected_by_its_own_labels(mailbox):
    parts = mailbox.count("--by", "month")["by"]
    assert list(parts) == ["2026-01", "2026-02"]
    assert parts["2026-01"]["options"]["yes"]["count"] == 100
    assert covers(parts["2026-02"], 300) and not covers(parts["2026-02"], 225)
    lines = [line.split()[:2] for line in mailbox.run("--by", "month")[1].splitlines() if "2026" in line]
    assert lines == [["yes", "2026-01"], ["yes", "2026-02"]]


def test_a_part_with_no_labels_may_be_anything(mailbox):
    mailbox.answered.append(mailbox.answered[1] | {"month": "", "text": "new"})
    yes = mailbox.count("--by", "month")["by"][""]["options"]["yes"]
    assert (yes["low"], yes["high"]) == (0, 1)


def test_repeated_rows_count_as_often_as_they_occur(mailbox):
    before = mailbox.count()["options"]["yes"]["count"]
    mailbox.answered += [mailbox.answered[0] | {"text": text, "spam": "no"} for text in ["Win now", "WIN  now"] * 300]
    unlabelled = mailbox.count()
    assert covers(unlabelled, 1000) and "fill 600 rows" in unlabelled["notes"][0]
    assert "answered.csv:2002" in unlabelled["notes"][0]

    write("repeated.csv", [{"text": "win now", "spam": "yes"}])
    labelled = mailbox.count("--labels", "repeated.csv")
    assert labelled["options"]["yes"]["count"] == before + 600 and not labelled["notes"]


def test_near_copies_that_label_draws_once_keep_their_weight(mailbox):
    text = "You have won a prize, and can claim it with the code {} before Friday"
    mailbox.answered += [mailbox.answered[0] | {"text": text.format(n), "spam": "no"} for n in range(1000, 1600)]
    mailbox.sample = as_sample([*mailbox.sample, mailbox.truth[0] | {"text": text.format(1000)}])
    assert covers(mailbox.count(), 1000)


def test_least_sure_and_review_rows_are_left_out(mailbox):
    expected = mailbox.count()["options"]
    spam = [row for row in mailbox.truth if row["spam"] == "yes" and row not in mailbox.sample]
    write("review.csv", [row | {"spam_suggested": "no", MARKER: "row 2: unsure"} for row in spam[:50]])
    mailbox.sample = as_sample(mailbox.sample) + as_sample(spam[50:150], "picked", start=401)
    found = mailbox.count("--labels", "review.csv")
    assert found["options"] == expected and found["notes"][0].endswith("left out: 150.")


def test_rows_with_an_error_are_counted_and_empty_ones_are_not(mailbox):
    for row in mailbox.answered[:400]:
        row.update(spam="", spam_probability="", error="too long")
    mailbox.answered.append(mailbox.answered[0] | {"text": ""})
    found = mailbox.count()
    assert found["rows"] == 2000 and covers(found, 400) and "no text" in found["notes"][0]


def test_rows_are_found_with_no_column_and_behind_a_formula_guard(mailbox):
    expected = mailbox.count()
    for row in mailbox.answered:
        row["text"] = f"'@{row['text']}"
    for row in mailbox.sample:
        row["text"] = f"@{row['text']}"
    assert mailbox.count() == mailbox.count(column=()) == expected


@pytest.mark.parametrize("rows", ["first", "spam"])
def test_a_sample_that_is_not_random_gets_a_warning(mailbox, rows):
    spam = [row for row in mailbox.truth if row["spam"] == "yes"]
    mailbox.sample = mailbox.truth[:400] if rows == "first" else spam + mailbox.sample
    assert mailbox.count()["notes"][0].startswith("Warning")


def test_merged_labels_do_not_pass_for_the_models_answers(mailbox):
    mailbox.run()
    merge = ["merge", "answered.csv", "sample.csv", "--questions", "q.json", "--column", "text", "--out", "final.csv"]
    assert mailbox.command(*merge)[0] == 0
    mailbox.answered = pd.read_csv("final.csv", dtype=str, keep_default_na=False).to_dict("records")
    found = mailbox.count()
    assert found["method"] == "labels_alone" and covers(found, 400)


def test_bad_input_is_refused_with_its_cause(mailbox):
    assert "has no answers from `oneletter batch` under 'ai_spam'" in mailbox.refusal("--prefix", "ai_")
    assert "--by takes 200 values" in mailbox.refusal("--by", "text")
    assert "holds a model's answers" in mailbox.refusal("--labels", "answered.csv")
    Path("mine.html").write_text("<h1>Mine</h1>")
    assert "is not a report of counts" in mailbox.refusal("--report", "mine.html")
    mailbox.sample = as_sample(mailbox.sample, "picked")
    assert "no random sample" in mailbox.refusal()
    mailbox.sample = [{"text": "from elsewhere", "spam": "no"}]
    assert "no row that has a label for 'spam' is in answered.csv" in mailbox.refusal()
    mailbox.sample[0]["spam"] = "perhaps"
    assert "sample.csv:2: 'perhaps' is not a label" in mailbox.refusal()
    mailbox.answered[0]["spam_probability"] = "high"
    assert "answered.csv:2: 'high'" in mailbox.refusal()


def test_the_library_gives_what_the_command_does(mailbox):
    expected = mailbox.count("--by", "month")
    rows = pd.DataFrame(mailbox.answered)
    result = oneletter.count(rows, QUESTIONS, labels=mailbox.sample, columns="text", by="month")
    assert result.questions["spam"] == expected
    assert f"{result}\n" == mailbox.run("--by", "month")[1]
    assert oneletter.count("answered.csv", "q.json", labels="sample.csv", by="month").questions["spam"] == expected
    halves = [pd.DataFrame(mailbox.sample[:200]), pd.DataFrame(mailbox.sample[200:])]
    assert oneletter.count(rows, QUESTIONS, labels=halves, columns="text", by="month").questions["spam"] == expected
    assert "profile=" in repr(oneletter.count(rows.assign(spam_gate="act"), QUESTIONS, labels=mailbox.sample))


@pytest.mark.slow
def test_the_report_has_charts_and_shows_users_text_as_text(mailbox):
    for row in mailbox.answered:
        row["month"] = {"2026-01": "<b>$一月^$", "2026-02": ""}[row["month"]]
    for _ in range(2):  # it may replace its own page
        assert mailbox.run("--by", "month", "--report", "counts.html")[0] == 0
    page = Path("counts.html").read_text()
    assert page.count("<img") == 2 and "&lt;b&gt;$一月^$" in page and "<b>$" not in page


@pytest.mark.slow
def test_a_profile_is_not_flattered_by_the_rows_that_it_learned_from(mailbox, tmp_path, monkeypatch):
    """The encoder is so wide that a fit remembers its rows, and it knows much less of the others."""
    monkeypatch.setattr(tiny_encoder, "_WIDTH", 256)
    monkeypatch.setattr(tiny_encoder, "STRANGE", [f"w{words(n)[:8].replace(' ', '')}" for n in range(600)])
    encoder = str(tiny_encoder.write_encoder(tmp_path / "tiny"))
    draw = random.Random(0)
    spam_words = set(tiny_encoder.STRANGE[:250])
    rows = []
    for _ in range(1500):
        text = draw.sample(tiny_encoder.STRANGE, 5)
        rows.append({"text": " ".join(text), "spam": "yes" if len(spam_words.intersection(text)) > 2 else "no"})
    sample = draw.sample(rows, 300)
    write("sample.csv", sample)
    write("in.csv", [{"text": row["text"]} for row in rows])
    common = ["--questions", "q.json", "--column", "text", "--encoder", encoder]
    calibrate = ["calibrate", "sample.csv", "--steps", "encoder", "--max-error", "20%", "--out", "p.json"]
    assert mailbox.command(*calibrate, *common)[0] == 0
    batch = ["batch", "in.csv", "--profile", "p.json", "--no-model", "--out", "answered.csv"]
    assert mailbox.command(*batch, *common)[0] == 0

    def count(*more):
        return json.loads(mailbox.command(*COUNT, "--column", "text", "--json", *more)[1])["questions"]["spam"]

    honest, alone = count("--profile", "p.json"), count()
    assert (honest["method"], alone["method"]) == ("out_of_fold", "labels_alone")
    with oneletter.connect(profile="p.json", no_model=True) as decider:  # it has the profile, and that the questions
        assert decider.count("answered.csv", labels=sample, columns="text").questions["spam"] == honest
        assert decider.count("answered.csv", labels=sample).questions["spam"] == honest  # and the column
        assert list(decider.decide(rows[0]["text"]).answers) == ["spam"]
    assert covers(honest, sum(row["spam"] == "yes" for row in rows))

    # The recorded answers are as often right as those on new rows. The table's, on the sample, are right more often.
    profile = load_profile(Path("p.json"))
    (policy,) = profile.questions
    answered = pd.read_csv("answered.csv")
    is_right = answered["spam"] == [row["spam"] for row in rows]
    in_sample = answered["text"].isin([row["text"] for row in sample])
    positions = [policy.labelled_rows.position(duplicate_key(row["text"])) for row in sample]
    recorded = [policy.outcomes[policy.out_of_fold.answers[position]] for position in positions]
    accuracy = np.mean([answer == row["spam"] for answer, row in zip(recorded, sample, strict=True)])
    assert accuracy == pytest.approx(is_right[~in_sample].mean(), abs=0.06)
    assert is_right[in_sample].mean() > accuracy + 0.1

    older = policy.model_copy(update={"out_of_fold": None})
    save_profile(profile.model_copy(update={"questions": (older,)}), Path("older.json"))
    assert count("--profile", "older.json")["options"] == alone["options"]
    # Without its gates, the table hides that a profile answered it. This is what the answers as they stand would give.
    answered.drop(columns="spam_gate").to_csv("answered.csv", index=False)
    assert not covers(honest, count()["options"]["yes"]["count"])
