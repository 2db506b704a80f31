"""Telling a model's control tokens from ordinary ones, by their spelling alone.

vLLM does not list a tokenizer's added tokens, but every family brackets them in symbols: `<|im_end|>`, `<think>`,
`[INST]`, `<start_of_turn>`, `◁think▷`, `]~b]`. Ordinary vocabularies are cut where letters meet trailing symbols, so
they hold no such token. A false alarm is harmless, since the same text is then only spelled with other tokens.
"""

import re

_BRACKETED = re.compile(r"[^\w\s▁](?=.*[^\W\d_]).*[^\w\s▁]", re.DOTALL)
_SWITCHES = frozenset({"/nothink", "/no_think"})
_BREAK = "\N{ZERO WIDTH SPACE}"


def is_control(spelling: str) -> bool:
    return spelling in _SWITCHES or _BRACKETED.fullmatch(spelling) is not None


def break_up(text: str, spellings: set[str]) -> str:
    """Text that no longer spells these tokens, for the one route (images) where the engine must be given text."""
    for spelling in spellings:
        text = text.replace(spelling, spelling[0] + _BREAK + spelling[1:])
    return text
