"""A text's content, and what a vocabulary can read."""

import json
import random
import string
import textwrap

import pytest

from oneletter.policy.content import content_of, passages
from oneletter.policy.encoder import Windows
from oneletter.policy.encoder_config import EncoderConfig
from oneletter.policy.familiarity import is_unreadable
from oneletter.policy.vocabulary import Vocabulary

FOOTER = "Kind regards\nAnn Lee\n\nThis message is private, and meant only for you. If it is not yours, erase copy 17."


def ranks(*texts):
    keys = dict.fromkeys(key for text in texts for key, _ in passages(text))
    return {key: rank for rank, key in enumerate(keys)}


def vocabulary(pieces, **described):
    ids = {piece: index for index, piece in enumerate(["[UNK]", *pieces])}
    model = {"vocab": ids, "unk_token": "[UNK]"}
    return Vocabulary({"model": model} | described, lambda text: [ids.get(word, 0) for word in text.split()])


@pytest.mark.parametrize("width", [20, 37, 72, 500])
def test_a_footer_is_found_however_it_is_wrapped_numbered_or_marked_up(width):
    signature, notice = FOOTER.replace("17", "4").upper().split("\n\n")
    text = f"Where is the zoo?\n{signature}\n\n{textwrap.fill(notice, width)}"
    assert content_of(text, ranks(FOOTER)) == "Where is the zoo?"
    assert content_of(f"<div>{text.replace(chr(10), '<br>')}</div>", ranks(FOOTER)).startswith("Where is the zoo?")


def test_a_text_of_recurring_passages_alone_keeps_its_rarest():
    assert content_of(f"Cancel it.\n{FOOTER}", ranks(FOOTER, "Cancel it.")) == "Cancel it."


def test_a_text_with_no_boilerplate_is_its_own_content():
    draw = random.Random(0)
    for _ in range(200):
        text = "".join(draw.choices(["zoo", " ", "\n", ".", "?", "。", "7", "<", "猫"], k=draw.randrange(12)))
        assert content_of(text, ranks(FOOTER)) == text


def test_a_few_letters_of_a_script_do_not_make_it_readable():
    han = [chr(0x4E00 + index) for index in range(1000)]
    latin = [f"a{index}" for index in range(2000)]
    assert vocabulary([*latin, *han[:500]]).scripts == ("LATIN",)
    assert vocabulary([*latin, *han]).scripts == ("CJK", "LATIN")


def test_the_scripts_of_a_byte_level_vocabulary_are_those_of_its_bytes():
    thai = ["à¸ģ", "Ġà¸Ĥ"]  # ก, and ข after a space
    assert vocabulary([*thai, "a"], pre_tokenizer={"type": "ByteLevel"}).scripts == ("THAI",)


@pytest.mark.parametrize(
    ("text", "unreadable"),
    [
        ("play the song", False),
        ("play the song 歌", False),
        ("播放歌曲 song", True),
        ("play xq zv", True),
        ("", False),
    ],
)
def test_another_script_or_mostly_unknown_tokens_cannot_be_read(text, unreadable):
    assert is_unreadable(text, ["LATIN"], vocabulary(["play", "the", "song", "歌", "播放歌曲"])) is unreadable


def test_common_words_are_the_whole_words_in_the_vocabularys_order():
    assert vocabulary(["a", "the", "##s", "Not", "1990", "not", "of"]).common_words == ["the", "not", "of"]


@pytest.mark.parametrize(("longest_word", "missing"), [(100, ""), (20, ""), (100, "##x"), (100, "~")])
def test_the_unknown_share_is_the_tokenizers_though_plain_text_may_skip_it(tmp_path, longest_word, missing):
    characters = string.ascii_letters + string.digits + string.punctuation
    pieces = [piece for character in characters for piece in (character, f"##{character}") if piece != missing]
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model["vocab"] = {piece: index for index, piece in enumerate(["[UNK]", *pieces])}
    model["max_input_chars_per_word"] = longest_word
    described = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "BertPreTokenizer"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    windows = Windows(tmp_path / "tokenizer.json", EncoderConfig(window=10_000))

    draw = random.Random(0)
    for _ in range(200):
        text = "".join(draw.choices(["ox", " ", "\n", "~", "7", "é", "a" * 30, "b" * 101], k=draw.randrange(1, 5)))
        (ids,) = windows.of(text)
        assert windows.vocabulary.unknown_share(text) == ids.count(0) / max(len(ids), 1)
