import csv
import gzip
import json
import random
from pathlib import Path

import pytest

from oneletter.deploy.vocab import Corpus, load_tokens
from tests.support.commands import command

WORDS = [f"w{number}" for number in range(20)] + ["café"]
END, AUDIO = 277, 300
REQUIRED = [*range(256), END, AUDIO]


def word(number):
    return 256 + number


def save(path, **parts):
    """As JSON, since the library's own way to build a tokenizer differs between its versions."""
    Path(path).write_text(json.dumps({"version": "1.0", "added_tokens": [], **parts}))


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """A tokenizer of 256 bytes, then WORDS, then END, and AUDIO in its config alone; saved with a limit on length."""
    monkeypatch.chdir(tmp_path)
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    names = [*map(chr, visible), *(chr(256 + number) for number in range(256 - len(visible))), *WORDS]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    Path("model").mkdir()
    save(
        "model/tokenizer.json",
        model={"type": "WordLevel", "vocab": {name: number for number, name in enumerate(names)}, "unk_token": "?"},
        pre_tokenizer={"type": "WhitespaceSplit"},
        decoder={"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True},
        added_tokens=[{"id": END, "content": "<end>", "special": True, **flags}],
        truncation={"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        padding={"strategy": {"Fixed": 50}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"},
    )
    Path("model/tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": {str(AUDIO): {}}}))
    Path("corpus.txt").write_text("w9 w9 w9\ncafé café\nw7 w5\n", encoding="utf-8")
    Path("other.txt").write_text("w9 w0 w7 w19 w19\n")


@pytest.fixture
def run(capsys):
    def run(arguments, *, extra=3, status=0):
        ended_with = command(
            *f"vocab --tokenizer model --out ids.txt --size {len(REQUIRED) + extra} {arguments}".split()
        )
        printed = capsys.readouterr()
        assert ended_with == status, printed.err
        return printed

    return run


def chosen():
    return [number - 256 for number in map(int, Path("ids.txt").read_text().split()) if number not in REQUIRED]


def test_control_and_byte_tokens_then_the_most_frequent(run):
    printed = run("corpus.txt --held-out other.txt")
    expected = sorted([*REQUIRED, word(9), word(20), word(5)])  # w5 beats w7 by its id
    assert Path("ids.txt").read_bytes() == b"".join(b"%d\n" % number for number in expected)
    assert "Coverage of 5 held-out tokens: 20.00%" in printed.out


def test_room_that_the_corpus_leaves_goes_to_the_lowest_ids(run):
    report = json.loads(run("corpus.txt --held-out other.txt --json", extra=6).out)
    assert chosen() == [0, 1, 5, 7, 9, 20]
    assert report == {
        "size": 264,
        "tokenizer_size": 279,
        "required": 258,
        "from_corpus": 4,
        "filled": 2,
        "corpus_tokens": 7,
        "held_out_tokens": 5,
        "coverage": 0.6,
        "coverage_by_size": {"264": 0.6},
    }


def test_text_that_is_set_aside_never_shapes_the_vocabulary(run):
    """Each word has one passage, many times over, so a leak across the split would show as coverage."""
    Path("rows.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in WORDS * 10))
    everything = json.loads(run("rows.jsonl --json", extra=len(WORDS)).out)
    report = json.loads(run("rows.jsonl --json", extra=everything["from_corpus"]).out)
    assert report["corpus_tokens"] + report["held_out_tokens"] == 210
    assert (everything["coverage"], report["coverage"]) == (1, 0)


def test_byte_fallback_tokens_are_kept():
    vocabulary = {"a": 0, "b": 1} | {f"<0x{byte:02X}>": 2 + byte for byte in range(256)}
    save("fallback.json", model={"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True})
    assert load_tokens("fallback.json").required == set(range(2, 258))


def test_a_repository_is_asked_for_its_tokenizer_alone(monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *a, **k: asked.append((a, k)) or "model")
    assert sorted(load_tokens("owner/name", "abc").required) == REQUIRED
    wanted = ["tokenizer.json", "tokenizer_config.json"]
    assert asked == [(("owner/name",), {"revision": "abc", "allow_patterns": wanted})]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_passages_are_the_whole_text_however_it_was_saved(encoding, line_end):
    rng = random.Random(0)
    text = "".join(rng.choice(["café au lait\n", "\n", "    indented\n"]) for _ in range(2000))
    Path("plain.txt").write_bytes(text.encode())
    Path("saved.txt").write_bytes(text.replace("\n", line_end).encode(encoding))
    passages = list(Corpus([Path("saved.txt")]))
    assert passages == list(Corpus([Path("plain.txt")]))
    assert "".join(passages) == text
    assert len(passages) > 10 and all(passage.startswith("café") for passage in passages[1:])


def test_a_line_of_any_length_comes_in_bounded_passages():
    Path("long.txt").write_text("x" * 250_000)
    assert [len(passage) for passage in Corpus([Path("long.txt")])] == [100_000, 100_000, 50_000]


def test_a_table_gives_the_text_of_one_column():
    texts = ['café\n"two", lines', "plain"]
    Path("t.jsonl").write_text("".join(json.dumps({"id": 1, "reply": text}) + "\n" for text in [*texts, "\ud83d"]))
    with Path("t.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "reply"), *enumerate(texts)])
    assert list(Corpus([Path("t.csv"), Path("t.jsonl")], column="reply")) == [*texts, *texts, "?"]


def test_a_folder_is_walked_once_and_says_what_it_leaves_out(run):
    Path("texts/deep/.git").mkdir(parents=True)
    Path("texts/deep/a.md").write_text("w11 w12")
    Path("texts/deep/.git/config").write_text("w1 w1 w1")
    Path("texts/deep/loop").symlink_to("..")
    Path("texts/picture.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    printed = run("texts texts/deep/a.md --held-out other.txt --json", extra=2)
    assert (chosen(), json.loads(printed.out)["corpus_tokens"]) == ([11, 12], 2)
    assert printed.err.startswith("left out: texts/picture.png is not text")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("corpus.txt", "too small to set a tenth aside"),
        ("missing.txt", "missing.txt does not exist"),
        ("empty.txt --held-out other.txt", "the corpus holds no text"),
        ("corpus.txt --held-out empty.txt", "--held-out holds no text"),
        ("corpus.txt --held-out ./corpus.txt", "in both"),
        ("corpus.txt.gz", "not text; unpack it"),
        ("table.csv", "'id', 'reply'; name the one to read with --column"),
        ("table.csv --column text", "no column 'text'"),
        ("corpus.txt --size 257", "from 258"),
        ("corpus.txt --size 280", "to 279"),
        ("corpus.txt --out corpus.txt", "would overwrite"),
        ("corpus.txt --out model/tokenizer.json", "would overwrite"),
        ("corpus.txt --out nowhere/ids.txt", "folder does not exist"),
        ("corpus.txt --tokenizer other.txt", "is not a tokenizer.json"),
        ("corpus.txt --tokenizer typo/tokenizer.json", "found no tokenizer.json"),
    ],
)
def test_bad_input_gets_one_line_and_the_old_file_stays(run, arguments, cause):
    Path("empty.txt").write_text("\n")
    Path("corpus.txt.gz").write_bytes(gzip.compress(b"w1"))
    Path("table.csv").write_text("id,reply\n1,w1\n")
    Path("ids.txt").write_text("old")
    (line,) = run(arguments, status=2).err.splitlines()
    assert cause in line
    assert Path("ids.txt").read_text() == "old"
