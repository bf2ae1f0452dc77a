"""`generate_diffusion`: its arguments, its result and streaming."""

from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ..diffusion.canvas import Canvas
from ..diffusion.decoding import Decoder, DiffusionSpeculation, Row
from ..diffusion.depth import DepthChooser
from ..diffusion.model import DiffusionModel
from ..diffusion.policies import POLICIES, Policy
from ..hf.token_ids import tokenizer_at
from ..utils.text import show_value


@dataclass
class DiffusionOutput:
    sequences: Tensor  # the prompts as they were given, then the answers, which are padded after their end tokens
    speculation: DiffusionSpeculation


@torch.no_grad()
def generate_diffusion(
    model: Any,
    input_ids: Tensor,
    *,
    max_new_tokens: int,
    mask_token_id: int | None = None,
    depth: int | None = None,
    block_size: int = 32,
    threshold: float = 0.9,
    exact: bool = False,
    policy: str = "threshold",
    tokens_per_step: int = 2,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    eos_token_id: int | Iterable[int] | None = None,
    pad_token_id: int | None = None,
    streamer: Any = None,
    prefix_cache: bool = False,
    shifted_logits: bool | None = None,
    kernels: bool = True,
) -> DiffusionOutput:
    """Generates greedily with a masked diffusion model, in fewer passes, by PSD (arXiv 2605.15609).

    It is approximate: the text can differ from that of the unmasking policy alone, which is `depth=0`. With
    `exact=True` it does not. `depth=None` chooses the depth in each round, from the measured cost of a pass.
    docs/methods/psd.md describes the other arguments.
    """
    with ExitStack() as ending:
        if streamer is not None:  # also after an error, or its reader would wait for ever
            ending.callback(streamer.end)
        check_settings(max_new_tokens, depth, block_size, threshold, policy, tokens_per_step)
        if not callable(model):
            raise TypeError(f"`model` must be a loaded model that maps tokens to logits, not {show_value(model)}.")
        if token_type_ids is not None and token_type_ids.any():  # BERT's tokenizers return zeros for a single text
            raise ValueError("A prompt must be one text, not a pair: join the two, or leave out `token_type_ids`.")
        prompts = _prompts(input_ids, attention_mask)
        runner = ending.enter_context(closing(DiffusionModel(model, input_ids.device, kernels, prefix_cache)))
        mask = _mask_token(model, mask_token_id)
        _check_fit(prompts, mask, max_new_tokens, _setting(model, "vocab_size"), runner.position_limit)
        ends, padding = _end_tokens(model, eos_token_id, pad_token_id)
        if shifted_logits is None:
            shifted_logits = (_setting(model, "model_type") or "").lower().startswith("dream")
        decoder = Decoder(
            runner,
            Policy(policy, threshold, tokens_per_step),
            DepthChooser(runner.cost(len(prompts[0]) + max_new_tokens)) if depth is None else depth,
            exact,
            int(shifted_logits),
            prefix_cache,
        )
        rows = [Row(prompt, Canvas((mask,) * max_new_tokens, mask, ends, block_size)) for prompt in prompts]
        if streamer is not None:
            streamer.put(input_ids.cpu())
        columns: list[list[int]] = []
        for _ in decoder.rounds(rows):
            for column in _final_columns([row.canvas for row in rows], len(columns), padding):
                columns.append(column)
                if streamer is not None:
                    streamer.put(torch.tensor(column))
        answers = torch.tensor(columns, dtype=input_ids.dtype, device=input_ids.device).T
        return DiffusionOutput(torch.cat([input_ids, answers], dim=1), decoder.stats)


def check_settings(
    max_new_tokens: Any, depth: Any, block_size: Any, threshold: Any, policy: Any, tokens_per_step: Any
) -> None:
    _check_whole("max_new_tokens", max_new_tokens, 1)
    _check_whole("depth", 0 if depth is None else depth, 0)
    _check_whole("block_size", block_size, 1)
    _check_whole("tokens_per_step", tokens_per_step, 1)
    if not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
        raise ValueError(f"`threshold` must be a probability from 0 to 1, not {show_value(threshold)}.")
    if policy not in POLICIES:
        raise ValueError(f"Unknown policy {show_value(policy)}: use one of {', '.join(POLICIES)}.")


def _check_whole(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, not {show_value(value)}.")


def _prompts(input_ids: Any, attention_mask: Any) -> list[list[int]]:
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            "`input_ids` must be a tensor of token ids, [rows, tokens]: tokenise with return_tensors='pt'."
        )
    if attention_mask is None:
        attention_mask = torch.ones_like(input_ids)
    if not isinstance(attention_mask, Tensor) or attention_mask.shape != input_ids.shape:
        raise ValueError(f"`attention_mask` must be a tensor with the shape of `input_ids`, {list(input_ids.shape)}.")
    prompts = [row[seen != 0].tolist() for row, seen in zip(input_ids.cpu(), attention_mask.cpu(), strict=True)]
    if not prompts or not all(prompts):
        raise ValueError("A prompt is empty: give each row at least one token.")
    return prompts


def _setting(model: Any, name: str) -> Any:
    values = (getattr(getattr(model, owner, None), name, None) for owner in ("generation_config", "config"))
    return next((value for value in values if value is not None), None)


def own_mask_token(model: Any, tokenizer: Any = None) -> int | None:
    """The one that the model names, or else its tokenizer."""
    mask = _setting(model, "mask_token_id")
    if mask is None:
        with suppress(OSError, ValueError):
            mask = (tokenizer_at(_setting(model, "name_or_path")) if tokenizer is None else tokenizer).mask_token_id
    return mask


def _mask_token(model: Any, given: Any) -> int:
    mask = own_mask_token(model) if given is None else given
    if mask is None:
        raise ValueError("Neither the model nor a tokenizer saved with it names a mask token: pass `mask_token_id`.")
    return _token("mask_token_id", mask)


def _token(name: str, value: Any) -> int:
    value = value.tolist() if hasattr(value, "tolist") else value
    _check_whole(name, value, 0)
    return value


def _end_tokens(model: Any, eos: Any, pad: Any) -> tuple[frozenset[int], int]:
    eos = _setting(model, "eos_token_id") if eos is None else eos
    is_several = isinstance(eos, Iterable) and getattr(eos, "ndim", 1) > 0
    ends = frozenset(_token("eos_token_id", end) for end in (eos if is_several else [eos] * (eos is not None)))
    if pad is not None:
        return ends, _token("pad_token_id", pad)
    pad = _setting(model, "pad_token_id")
    return ends, min(ends, default=0) if pad is None else pad


def _check_fit(prompts: list[list[int]], mask: int, max_new_tokens: int, size: int | None, positions: int) -> None:
    if size is not None:
        if mask >= size:
            raise ValueError(f"`mask_token_id` is {mask}, and the model's tokens end at {size - 1}: use its own.")
        if min(map(min, prompts)) < 0 or max(map(max, prompts)) >= size:
            raise ValueError(f"A prompt has a token outside 0 to {size - 1}: use the model's own tokenizer.")
    if (longest := max(map(len, prompts))) + max_new_tokens > positions:
        raise ValueError(
            f"A prompt of {longest} tokens and {max_new_tokens} masks do not fit this model's {positions} "
            "positions: shorten the prompt, or lower `max_new_tokens`."
        )


def _final_columns(canvases: list[Canvas], start: int, padding: int) -> list[list[int]]:
    """From `start` on, the positions whose tokens are final in every row."""
    running = [len(canvas.text) for canvas in canvases if not canvas.is_finished]
    end = min(running, default=max(len(canvas.text) for canvas in canvases))
    return [[one.text[at] if at < len(one.text) else padding for one in canvases] for at in range(start, end)]
