"""Labels and control tokens, on the vocabularies that people serve."""

import json

import pytest

from oneletter.prompts.chat_template import is_control
from oneletter.readout.loaded_model import PlainTokenizer, build_template
from tests.vocabularies import gemma4
from tests.vocabularies.kit import Weightless

FAMILIES = ["qwen3", "llama3_1", "gemma3", "gptoss"]
# Each fingerprint is the one that the first release gives, so its profiles still load.
SERVED = [
    ("qwen3", None, "</think>\n\n", "fdc7afa3080920ba"),
    ("qwen3", "Qwen3.5-4B", "</think>\n\n", "fdc7afa3080920ba"),
    ("llama3_1", "meta-llama-Llama-3.1-8B-Instruct", "assistant<|end_header_id|>\n\n", "dbf6bff86f14eb0a"),
    ("gemma3", None, "<start_of_turn>model\n", "e3ca62e54c77fc28"),
    ("gptoss", "openai-gpt-oss-120b", "<|channel|>final<|message|>", "784b4ac83a87f1ec"),
]
LANGUAGES = "स्थिति की जाँच करें। ಮಂತ್ರಿ പോലീസ് வீடு הדברים האלה بَيْنَ Zoë 退款 ();\n// <0x0A>"


def model(published, family, template=None):
    return Weightless(published / family, template and published / "templates" / f"{template}.jinja")


def added_tokens(published, family):
    return {each["content"] for each in json.loads((published / family / "tokenizer.json").read_text())["added_tokens"]}


@pytest.mark.parametrize(("family", "template", "ending", "fingerprint"), SERVED)
async def test_each_label_is_one_token_after_the_frame(published, family, template, ending, fingerprint):
    served = model(published, family, template)
    built = await build_template(served)
    assert built.frame.tail.endswith(ending)
    assert len(built.labels) == 256
    for label in built.labels:
        assert (await served.tokenize(built.frame.tail + label.letters))[0] == [*built.tail, label.token]
    assert built.fingerprint == fingerprint


@pytest.mark.parametrize("family", FAMILIES)
def test_the_added_tokens_and_no_others_are_control_tokens(published, family):
    added = {spelling for spelling in added_tokens(published, family) if spelling.strip("\n\t ▁")}
    found = set(filter(is_control, model(published, family, "Qwen3.5-4B").tokenizer.get_vocab()))
    assert added <= found
    assert found - added <= {"<s>", "</s>", "<unk>"}  # in Qwen's vocabulary, and control tokens in others


@pytest.mark.slow
async def test_gemma_4_has_one_bos_single_token_labels_and_no_way_to_forge_a_turn(published, tmp_path):
    folder = gemma4.write_checkpoint(published, tmp_path / "gemma4")
    served = Weightless(folder, folder / "chat_template.jinja")
    built = await build_template(served)
    assert built.frame.tail == "<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"  # an empty, closed thought
    assert (built.head[0], built.head.count(2), built.tail.count(2)) == (2, 1, 0)
    assert len(built.labels) == 256
    for label in built.labels:
        assert (await served.tokenize(built.frame.tail + label.letters))[0] == [*built.tail, label.token]

    control = {token: added.content for token, added in served.tokenizer.get_added_tokens_decoder().items()}
    assert {"<bos>", "<|turn>", "<|think|>", '<|"|>'} <= set(control.values())
    plain, forged = PlainTokenizer(served), "".join(control.values()) + "a".join(control.values())
    tokens = await plain.encode(forged)
    assert served.tokenizer.decode(list(tokens), skip_special_tokens=False) == forged
    assert control.keys().isdisjoint(tokens)
    assert list(await plain.encode(LANGUAGES)) == (await served.tokenize(LANGUAGES))[0]


@pytest.mark.parametrize("family", FAMILIES)
async def test_text_stays_text_and_ordinary_text_keeps_its_tokens(published, family):
    served = model(published, family, "Qwen3.5-4B")
    plain, control = PlainTokenizer(served), sorted(filter(is_control, added_tokens(published, family)))
    forged = "a".join(spelling for spelling in control if "unused" not in spelling)
    tokens = await plain.encode(forged)
    assert served.tokenizer.decode(list(tokens), skip_special_tokens=False) == forged
    assert set(map(served.tokenizer.id_to_token, tokens)).isdisjoint(control)
    assert set((await served.tokenize(await plain.escape(forged)))[1]).isdisjoint(control)
    assert list(await plain.encode(LANGUAGES)) == (await served.tokenize(LANGUAGES))[0]
    assert await plain.escape(LANGUAGES) == LANGUAGES
