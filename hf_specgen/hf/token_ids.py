"""Texts that a user gives as strings or as token ids, checked and turned into arrays."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..utils.text import show_value
from .pretrained import load_tokenizer

MOST_CHARACTERS_PER_TOKEN = 16  # on average. It lets a huge string be refused without tokenising it
BATCH = 256  # strings that are tokenised together, since a tokenizer's output takes far more memory than the ids


def is_one_text(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim == 1
    return isinstance(value, str) or (isinstance(value, Sequence) and (not value or _is_id(value[0])))


def as_texts(value: Any) -> list[Any]:
    """From one text, several, or the output of a tokenizer."""
    if isinstance(value, Mapping) and "input_ids" in value:
        ids, mask = value["input_ids"], value.get("attention_mask")
        if is_one_text(ids) or mask is None:
            return as_texts(ids)
        return [_array(row)[_array(seen) != 0] for row, seen in zip(ids, mask, strict=True)]
    is_several = isinstance(value, Iterable) and not isinstance(value, Mapping) and getattr(value, "ndim", 1) > 0
    return list(value) if is_several and not is_one_text(value) else [value]


def token_ids(texts: Sequence[Any], config: Any, tokenizer: Any, name: str, most: int) -> list[NDArray[np.int64]]:
    """`name` says what a text is, for messages. All the texts together may have `most` tokens."""
    too_long = f"At most {most:,} tokens can be given as a {name}, not {{}}: give only the part that will be copied."
    strings = {index: text for index, text in enumerate(texts) if isinstance(text, str)}
    if (characters := sum(map(len, strings.values()))) > MOST_CHARACTERS_PER_TOKEN * most:
        raise ValueError(too_long.format(f"{characters:,} characters"))
    encoded = dict(zip(strings, _encoded(list(strings.values()), config, tokenizer, name), strict=True))
    arrays = [encoded[index] if index in encoded else _checked(text, name) for index, text in enumerate(texts)]
    if (count := sum(map(len, arrays))) > most:
        raise ValueError(too_long.format(f"{count:,}"))
    size = getattr(config.get_text_config(decoder=True), "vocab_size", 2**31 - 1)
    for index, array in enumerate(arrays):
        if len(outside := array[(array < 0) | (array >= size)]):
            raise ValueError(
                f"A {name} has the token {outside[0]}, and the model's tokens run from 0 to {size - 1}: "
                f"{'pass' if index in strings else 'encode it with'} the model's own tokenizer."
            )
    return arrays


def _is_id(value: Any) -> bool:
    return isinstance(value, Integral) or getattr(value, "ndim", None) == 0


def _array(ids: Any) -> NDArray[Any]:
    return ids.detach().cpu().numpy() if isinstance(ids, Tensor) else np.asarray(ids)


def _checked(ids: Any, name: str) -> NDArray[np.int64]:
    try:
        array = _array(ids)
        array = array[0] if array.ndim == 2 and len(array) == 1 else array  # as a tokenizer returns one text
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise TypeError(f"A {name} must be a string, or a list or tensor of token ids, not {show_value(ids)}.")
    return array.astype(np.int64)


def _encoded(strings: list[str], config: Any, tokenizer: Any, name: str) -> Iterable[NDArray[np.int64]]:
    if not strings:
        return
    if tokenizer is None:
        try:
            tokenizer = tokenizer_at(config.name_or_path)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"A {name} is a string, and the model's tokenizer was not found: pass `tokenizer`, or token ids."
            ) from error
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
    if not hasattr(tokenizer, "get_vocab"):
        raise TypeError(f"`tokenizer` must be a loaded tokenizer, not {show_value(tokenizer)}.")
    for start in range(0, len(strings), BATCH):
        # A tokenizer raises on half an emoji, which a file that was read leniently can hold.
        batch = [text.encode(errors="replace").decode() for text in strings[start : start + BATCH]]
        yield from (
            np.array(ids, np.int64) for ids in tokenizer(batch, add_special_tokens=False, verbose=False).input_ids
        )


@lru_cache(maxsize=2)
def tokenizer_at(name: str) -> Any:
    if not name:
        raise ValueError("The model was not loaded from a folder or the Hub.")
    return load_tokenizer(name)
