"""Gemma 4 31B's folder without weights.

The vocabulary is llama.cpp's copy from Gemma 4 26B, and the chat template is its copy of the 31B's. The config is
rebuilt from published excerpts, and has only the text model's sizes.
"""

import json
import shutil

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from tests.vocabularies.kit import gguf_metadata

TEMPLATE = "google-gemma-4-31B-it"
CONTROL_KINDS = (3, 4)  # GGUF's control and user-defined tokens
TEXT_CONFIG = {
    "model_type": "gemma4_text",
    "vocab_size": 262_144,
    "max_position_embeddings": 262_144,
    "hidden_size": 5376,
    "hidden_size_per_layer_input": 0,
    "intermediate_size": 21_504,
    "num_hidden_layers": 60,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
    "sliding_window": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 30.0,
    "use_bidirectional_attention": "vision",
}
CONFIG = {
    "model_type": "gemma4",
    "architectures": ["Gemma4ForConditionalGeneration"],
    "dtype": "bfloat16",
    "text_config": TEXT_CONFIG,
    "vision_config": {"model_type": "gemma4_vision"},
}


def write_checkpoint(published, folder):
    facts = gguf_metadata(published / "ggml-vocab-gemma-4.gguf")
    spellings, kinds = facts["tokenizer.ggml.tokens"], facts["tokenizer.ggml.token_type"]
    ids = {spelling: token for token, spelling in enumerate(spellings)}
    merges = [tuple(merge.split(" ")) for merge in facts["tokenizer.ggml.merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    control = [spelling for spelling, kind in zip(spellings, kinds, strict=True) if kind in CONTROL_KINDS]
    tokenizer.add_special_tokens([AddedToken(spelling, normalized=False) for spelling in control])
    # The template prints a BOS too, so whoever asks for special tokens gets two.
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", ids["<bos>"])])

    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    shutil.copy(published / "templates" / f"{TEMPLATE}.jinja", folder / "chat_template.jinja")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder
