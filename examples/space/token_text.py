"""Turns tokens into text. A token is a string of bytes, and a character can span several tokens."""

import codecs
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_SPACES = {" ": "·", "\n": "↵", "\t": "→"}


def token_bytes(tokenizer: Any, tokens: Sequence[int]) -> list[bytes]:
    return [bytes(map(_BYTE_OF.__getitem__, name)) for name in tokenizer.convert_ids_to_tokens(tokens)]


def pieces(tokenizer: Any, tokens: Sequence[int]) -> Iterator[str]:
    """The characters that each token completes. Special tokens have none."""
    unfinished, special = b"", set(tokenizer.all_special_ids)
    for token, data in zip(tokens, token_bytes(tokenizer, tokens), strict=True):
        text, unfinished = _decode(unfinished + data)
        yield "" if token in special else text


def labels(before: bytes, tokens: Sequence[bytes], parents: Sequence[int]) -> list[str]:
    """For each node of a tree that follows `before`: the characters that it completes, then its other bytes."""
    unfinished, result = {-1: _decode(before)[1]}, []
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
        text, unfinished[node] = _decode(unfinished[parent] + token)
        result.append("".join(map(_visible, text)) + _hex(unfinished[node][-len(token) :]))
    return result


def _decode(data: bytes) -> tuple[str, bytes]:
    """The text, with invalid bytes in hexadecimal, and the bytes of an unfinished last character."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    text = re.sub("[\udc80-\udcff]+", lambda bad: _hex(bad[0].encode(errors="surrogateescape")), decoder.decode(data))
    return text, decoder.getstate()[0]


def _hex(data: bytes) -> str:
    return f"<{data.hex().upper()}>" if data else ""


def _visible(character: str) -> str:
    if character in _SPACES:
        return _SPACES[character]
    is_unclear = unicodedata.name(character, "").startswith(("VARIATION SELECTOR", "REPLACEMENT CHARACTER"))
    return character if character.isprintable() and not is_unclear else f"U+{ord(character):04X}"
