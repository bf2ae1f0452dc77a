"""From a conversation to the arguments of `generate`, for the command line and the benchmark."""

from collections.abc import Iterable, Sequence
from typing import Any

from jinja2 import TemplateError

from ..utils.data import Example
from .config import position_limit, token_set
from .placement import input_device


def encode(tokenizer: Any, turns: Sequence[str], raw: bool = False) -> list[int]:
    """`turns` alternate between user and assistant. Without a chat template they are plain text."""
    if raw or not tokenizer.chat_template:
        return tokenizer("\n\n".join(turns)).input_ids
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    except TemplateError as error:
        raise ValueError(f"The model's chat template refused the prompt ({error}): try `generate --raw`.") from error


def chat_tokens(tokenizer: Any, example: Example, count: int, is_prompt: bool) -> list[int]:
    """The tokens of the example's first `count` messages."""
    if not tokenizer.chat_template:
        return tokenizer.encode("\n\n".join(text for _, text in example.messages[:count]), verbose=False)
    messages = [{"role": role, "content": text} for role, text in example.messages[:count]]
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=is_prompt).input_ids
    except TemplateError as error:
        raise ValueError(f"{example.place}, is refused by the model's chat template ({error}): fix it.") from error


def generate_arguments(
    model: Any, tokenizer: Any, rows: list[list[int]], max_new_tokens: int, temperature: float
) -> dict[str, Any]:
    longest, limit = max(map(len, rows)), position_limit(model)
    if not model.config.is_encoder_decoder:
        if longest >= limit:
            raise ValueError(f"A prompt of {longest} tokens does not fit this model's {limit} positions: shorten it.")
        max_new_tokens = min(max_new_tokens, limit - longest)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt").to(input_device(model))
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    return {
        **batch,
        **sampling,
        "num_beams": 1,
        # Otherwise a value in the model's generation config could silently make the run lossy.
        "assistant_ensemble_weight": None,
        "max_new_tokens": max_new_tokens,
        "pad_token_id": tokenizer.pad_token_id,
    }


def through_end(tokens: list[int], ends: int | Iterable[int] | None) -> list[int]:
    """The tokens up to and including the first end token. What follows it is padding."""
    ends = token_set(ends)
    return tokens[: next((index + 1 for index, token in enumerate(tokens) if token in ends), len(tokens))]
