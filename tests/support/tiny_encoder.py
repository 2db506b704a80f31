"""A sentence encoder of a few kilobytes, in a real ONNX file: each word has a vector, and a text is their mean."""

import json
import random

import numpy as np

TOPICS = ["billing", "cards", "loans", "fraud"]
WORDS = {topic: [topic, *(topic + letter for letter in "abcdefg")] for topic in TOPICS}
STRANGE = ["weather", "football", "recipe", "holiday"]
_SPECIAL = ["[UNK]", "[CLS]", "[SEP]"]
_WIDTH = 16


def about(topic, seed, *, clear=0.8, words=5):
    """Words of which the share `clear` belong to the topic, and the rest to any."""
    draw = random.Random(f"words {seed}")
    return " ".join(draw.choice(WORDS[topic if draw.random() < clear else draw.choice(TOPICS)]) for _ in range(words))


def write_encoder(folder, *, window=16, seed=0, **graph):
    """`graph` has the options of `_gather`."""
    vocabulary = [*_SPECIAL, *(word for words in WORDS.values() for word in words), *STRANGE]
    table = np.random.default_rng(seed).normal(scale=0.1, size=(len(vocabulary), _WIDTH))
    table[: len(_SPECIAL)] *= 0.1
    for axis, words in enumerate([*WORDS.values(), STRANGE]):
        table[[vocabulary.index(word) for word in words], axis] += 1
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(_gather(folder, table, **graph))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer(vocabulary, window)))
    return folder


def _tokenizer(vocabulary, window):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": window, "strategy": "LongestFirst", "stride": 0},
        "padding": None,
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(_SPECIAL)],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "decoder": None,
        "model": {"type": "WordLevel", "unk_token": "[UNK]", "vocab": {w: i for i, w in enumerate(vocabulary)}},
    }


def _gather(folder, table, *, weights=None, constant=False, index="input_ids", pooled=False, quantized=False):
    """A model that looks `index` up in a table, in Protocol Buffers. The numbers are those of the fields in onnx.proto.

    The table is in the file `weights` if one is named, and in a Constant node if `constant`. With `pooled`, the
    model takes the mean itself. With `quantized`, it rounds to eight bits on one scale for the whole batch.
    """
    float32, int64, tensor_attribute, int_attribute, ints_attribute = 1, 7, 4, 2, 7
    data = [(9, table.astype("<f4").tobytes())]
    if weights:
        (folder / weights).parent.mkdir(exist_ok=True)
        (folder / weights).write_bytes(data[0][1])
        data = [(13, _message((1, b"location"), (2, weights.encode()))), (14, 1)]
    tensor = _message((1, len(table)), (1, _WIDTH), (2, float32), (8, b"table"), *data)
    parts = [(5, tensor)]
    if constant:
        attribute = _message((1, b"value"), (5, tensor), (20, tensor_attribute))
        parts = [(1, _message((2, b"table"), (4, b"Constant"), (5, attribute)))]
    gathered = b"exact" if quantized else b"last_hidden_state"
    parts.append((1, _message((1, b"table"), (1, index.encode()), (2, gathered), (4, b"Gather"))))
    if quantized:
        between = (b"integers", b"scale", b"zero")
        parts.append((1, _message((1, gathered), *((2, name) for name in between), (4, b"DynamicQuantizeLinear"))))
        parts.append(
            (1, _message(*((1, name) for name in between), (2, b"last_hidden_state"), (4, b"DequantizeLinear")))
        )

    def value(name, kind):
        return _message((1, name), (2, _message((1, _message((1, kind))))))

    parts += [(11, value(index.encode(), int64)), (12, value(b"last_hidden_state", float32))]
    if pooled:
        axes = _message((1, b"axes"), (8, 1), (20, ints_attribute))
        keep = _message((1, b"keepdims"), (3, 0), (20, int_attribute))
        mean = _message((1, b"last_hidden_state"), (2, b"sentence_embedding"), (4, b"ReduceMean"), (5, axes), (5, keep))
        parts += [(1, mean), (12, value(b"sentence_embedding", float32))]
    parts.append((2, b"tiny"))
    parts.sort(key=lambda part: part[0])
    return _message((1, 8), (8, _message((2, 13))), (7, _message(*parts)))


def _message(*fields):
    return b"".join(
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
        for number, value in fields
    )


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
