"""Footers, markup, other scripts and unseen words, from a table to a served profile, with the tiny encoder."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import oneletter
from oneletter.calibrate import encoder_choice
from oneletter.calibrate.embeddings import QuestionEmbeddings, fit_encoder
from oneletter.calibrate.encoder_choice import MULTILINGUAL_ENCODER, choose_encoder
from oneletter.policy.encoder import DEFAULT_ENCODER, load_encoder
from oneletter.policy.profile import load_profile
from oneletter.policy.vocabulary import Vocabulary
from oneletter.progress import Progress
from tests.calibrate.clerk import TEAM
from tests.calibrate.test_encoder import Office
from tests.support.tiny_encoder import TOPICS, about, write_encoder

CASES = Path(__file__).parents[1] / "cases/certificates"
WORDS = about("cards", "footer", clear=0, words=60)
DRESSES = {"footer": f"{{}}\n\n{WORDS}.", "markup": f'<div class="{WORDS}">{{}}</div>'}


@pytest.fixture
def folder(tmp_path):
    """The tiny encoder, with one word in Cyrillic."""
    folder = write_encoder(tmp_path / "tiny", window=256)
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"cardsg"', json.dumps("карта")))
    return folder


@pytest.fixture
def office(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SHIM_ENCODER", str(folder))
    office = Office(tmp_path, monkeypatch, capsys)
    office.ask({"team": TEAM})
    return office


def labelled(dress="{}", count=300):
    """Every other row of each topic is dressed."""
    rows = [(about(TOPICS[n % 4], n, clear=0.95), TOPICS[n % 4]) for n in range(count)]
    return [(dress.format(text) if n // 4 % 2 else text, topic) for n, (text, topic) in enumerate(rows)]


def write(office, rows):
    with office.table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "team"), *rows])


def served(office, *texts):
    return [reply.answers["q"] for reply in office.replies(texts, {"q": TEAM})]


@pytest.mark.parametrize("dress", DRESSES.values(), ids=DRESSES)
def test_a_footer_or_markup_does_not_make_a_text_familiar(office, monkeypatch, dress):
    monkeypatch.setattr(Vocabulary, "common_words", [])  # or the strange word would give it away
    write(office, labelled(dress))
    office.found("--steps", "encoder")
    texts = [dress.format("weather fraud fraud fraud holiday weather"), dress.format("fraud frauda fraudb fraudc")]
    strange, usual = served(office, *texts)
    assert (strange.x_gate, strange.x_unfamiliar, usual.x_unfamiliar) == ("escalate", True, None)

    stage = load_profile(office.out).questions[0].stages[0]
    assert " ".join(WORDS.split()[:2]) not in office.out.read_text()
    # Calibration judges them as the server did.
    encoder = load_encoder(load_profile(office.out).encoder.name)
    embedded = QuestionEmbeddings.of(encoder, TEAM, texts, encoder.embed(texts))
    assert embedded.predict(stage).unfamiliar.tolist() == [True, False]


def test_an_unreadable_text_or_an_unseen_common_word_is_never_acted_on(office):
    write(office, labelled())
    office.found("--steps", "encoder")
    usual = "cards cardsa cardsb cardsc cardsd cardse"
    texts = [usual, "карта карта cards cardsa", usual + " zz" * 7, f"{usual} {usual} weather"]
    assert [answer.x_gate for answer in served(office, *texts)] == ["act", "escalate", "escalate", "escalate"]

    # Their embeddings are familiar, and that is all that a profile with no check on the text goes by.
    profile = load_profile(office.out)
    stored = profile.questions[0].stages[0].model_copy(update={"text_check": None})
    assert not stored.predict(load_encoder(profile.encoder.name).embed(texts)).unfamiliar.any()


def test_the_list_of_common_words_is_cut_where_it_would_cost_many_rows(folder):
    encoder = load_encoder(str(folder))
    rows = labelled(count=100)
    targets = np.eye(4)[[TOPICS.index(topic) for _, topic in rows]]

    def unseen(*rare):
        texts = [f"{text} {word}" for (text, _), word in zip(rows, [*rare, *[""] * 100], strict=False)]
        stage, _ = fit_encoder(QuestionEmbeddings.of(encoder, TEAM, texts, encoder.embed(texts)), targets)
        return stage.text_check.unseen_words

    assert unseen("weather") == ("карта", "football", "recipe", "holiday")
    assert unseen("карта", "weather", "football") == ("recipe", "holiday")  # a few such rows are no reason to cut it
    assert unseen("карта", "weather", "football", "recipe") == ()


@pytest.mark.parametrize(("unreadable", "said"), [(200, "Not certified: "), (30, "The encoder ")])
def test_rows_that_the_encoder_cannot_read_are_counted_and_another_is_named(office, folder, unreadable, said):
    with (CASES / "thai.csv").open(encoding="utf-8") as file:
        thai = [(row["text"], TOPICS[n % 4]) for n, row in enumerate(csv.DictReader(file))]
    write(office, thai[:unreadable] + labelled(count=200 - unreadable))
    out = office.run("--steps", "encoder")[1]
    assert f"{said}{folder} cannot read {unreadable} of the 200 rows" in out
    assert f"--encoder {MULTILINGUAL_ENCODER}" in out
    assert "label more rows" not in out


class Listener(Progress):
    def __init__(self):
        self.said = ""

    def say(self, text):
        self.said += text


@pytest.mark.parametrize(
    ("foreign", "name", "expected"),
    [
        ("cards loans fraud", None, "tiny"),
        ("ขอใบเสร็จ", None, "multilingual"),
        ("cards bitte meine karte, cards sperren sofort, cards", None, "multilingual"),
        ("ขอใบเสร็จ", DEFAULT_ENCODER, "tiny"),
    ],
)
def test_rows_that_are_not_english_get_the_multilingual_encoder(folder, monkeypatch, foreign, name, expected):
    folders = {DEFAULT_ENCODER: folder, MULTILINGUAL_ENCODER: write_encoder(folder.with_name("multilingual"))}
    monkeypatch.setattr(encoder_choice, "load_encoder", lambda name, *_: load_encoder(str(folders[name])))
    states = ["cards loans fraud"] * 8 + [foreign] * 2
    assert Path(choose_encoder(name, states, Listener()).pin.name).name == expected


def test_without_the_multilingual_encoder_the_english_one_goes_on_and_the_fix_is_named(folder, monkeypatch):
    monkeypatch.setattr(encoder_choice, "DEFAULT_ENCODER", str(folder))
    listener = Listener()
    assert choose_encoder(None, ["ขอใบเสร็จ"], listener).pin.name == str(folder)
    assert f"cannot get the encoder {MULTILINGUAL_ENCODER}" in listener.said
    assert "--encoder a folder" in listener.said


@pytest.mark.model
@pytest.mark.slow
def test_the_default_encoder_acts_on_no_negation_and_no_off_topic_text_above_a_footer(tmp_path):
    def column(name):
        with (CASES / name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    questions = json.loads((CASES / "gym.json").read_text())
    rows, profile = column("footer.csv"), tmp_path / "profile.json"
    with oneletter.connect() as decider:
        # Three of the 60 held-out answers are wrong, so a 10% bound passes only by luck. With none, nothing is `act`.
        decider.calibrate(
            rows, questions, columns=["text"], max_error=0.15, steps="encoder", suspend=False, out=profile
        )
    with oneletter.connect(profile=profile, no_model=True) as decider:

        def acted(rows):
            return sum(decider.decide(row["text"], questions).answers["team"].x_gate == "act" for row in rows)

        assert acted(column("footer-off-topic.csv") + column("negated.csv")) == 0
        assert acted(rows[:40]) > 20
