"""Telling a model's control tokens from ordinary ones, by their spelling alone.

vLLM does not list a tokenizer's added tokens, but every family brackets them in symbols: `<|im_end|>`, `<think>`,
`[INST]`, `<start_of_turn>`, `◁think▷`, `]~b]`, `<|"|>`. Ordinary vocabularies are cut where letters meet trailing
symbols, so they hold no such token. A false alarm loses no text, but spells it in tokens that the model rarely saw.
"""

import re
import unicodedata

_SWITCHES = frozenset({"/nothink", "/no_think"})
_BARRED = re.compile(r"<\|.+\|>", re.DOTALL)
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_BYTE_ALPHABET = range(0xA1, 0x144)  # how byte-level vocabularies spell spaces and all that is not ASCII
_BREAK = "\N{ZERO WIDTH SPACE}"


def is_control(spelling: str) -> bool:
    if spelling in _SWITCHES or _BARRED.fullmatch(spelling):
        return True
    if len(spelling) < 3 or not (_is_symbol(spelling[0]) and _is_symbol(spelling[-1])) or _BYTE.fullmatch(spelling):
        return False
    return any(each.isalpha() and ord(each) not in _BYTE_ALPHABET for each in spelling)


def _is_symbol(character: str) -> bool:
    """Not a vowel sign or an accent: those are no letters either, and many a syllable starts and ends with one."""
    return unicodedata.category(character)[0] in "PS" and character not in "_▁" and ord(character) not in _BYTE_ALPHABET


def break_up(text: str, spellings: set[str]) -> str:
    """Text that no longer spells these tokens, for the one route (images) where the engine must be given text."""
    for spelling in spellings:
        text = text.replace(spelling, spelling[0] + _BREAK + spelling[1:])
    return text
