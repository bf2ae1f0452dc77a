"""What a model's configuration and a call's arguments allow. `probe` checks the model's behaviour."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache, StaticCache

from ..core.tree import MAX_NODES
from ..hf import generate_call
from ..hf.config import attention_backend, attention_windows, text_config
from ..hf.generate_call import NO_REMEDY
from ..hf.hooks import hook_obstacle
from ..hf.model_code import ModelCode, cache_obstacle
from ..hf.ranks import sharding_obstacle
from ..hf.versions import CACHE_NAMES, INDEXES_HIDDEN_STATES

_TREE_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
    getattr(cache_utils, "DummyLayer", None),
)
_HYBRID_LAYERS = (cache_utils.LinearAttentionLayer, cache_utils.LinearAttentionAndFullAttentionLayer)
_TREE_KINDS = ("full_attention", "sliding_attention")
_HYBRID_KINDS = ("linear_attention", "conv", "hybrid", "mlp", "moe")
_TREE_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "output_hidden_states", *CACHE_NAMES}
_HARMLESS_WINDOW_SETTING = re.compile("sliding_window|max_window_layers|.*_pattern")


class Unsupported(Exception):
    """This call must run plain. The message says why, and what to change."""


def decoder_cache(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


@dataclass(frozen=True)
class Switch:
    """A length beyond which a token's result depends on the other tokens in its pass. No draft may cross it."""

    length: int
    cause: str
    settles: bool = False  # whether passes are safe again once it is behind them

    def max_tokens(self, position: int, columns: int) -> int:
        """The most tokens in a pass that starts at this position, after this many columns."""
        if not self.settles:
            return self.length - max(position, columns) - 1
        return min((self.length - at for at in (position, columns) if at <= self.length), default=MAX_NODES)


def length_switch(model: Any) -> Switch | None:
    config = text_config(model)
    for name in ("index_topk", "keep_window_size"):
        if length := getattr(config, name, None):
            return Switch(length, "sparse attention breaks ties between keys by the shape of the pass")
    parameters = getattr(config, "rope_parameters", None) or {}
    length = getattr(config, "original_max_position_embeddings", None)
    for one in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        kind = one.get("rope_type") or ""
        if "dynamic" in kind:
            return Switch(config.max_position_embeddings, "dynamic RoPE changes its frequencies at every step")
        if kind == "longrope" or "short_mscale" in one:
            length = one["original_max_position_embeddings"]
    return Switch(length, "long RoPE changes its frequencies once", settles=True) if length else None


def _prompt_end(call: generate_call.Call) -> int:
    """The first new token's column or position, whichever is greater."""
    positions, embeddings = call.model_kwargs.get("position_ids"), call.model_kwargs.get("inputs_embeds")
    return max(
        call.input_ids.shape[1],
        0 if call.attention_mask is None else call.attention_mask.shape[1],
        0 if embeddings is None else embeddings.shape[1],
        0 if positions is None else int(positions.max()) + 1,
    )


def check_target(model: Any, code: ModelCode, cache: Any = None) -> None:
    """Raises `Unsupported` if code that we cannot vouch for would run. A draft model may run any code."""
    adapter = getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", None)
    if getattr(config := getattr(adapter, "active_peft_config", None), "is_prompt_learning", False):
        method = config.peft_type.value.lower().replace("_", " ")  # type: ignore[union-attr]
        raise Unsupported(f"PEFT's {method} adds virtual tokens to every pass: use an adapter such as LoRA instead")
    if obstacle := sharding_obstacle(model) or hook_obstacle(model) or code.obstacle or cache_obstacle(model, cache):
        raise Unsupported(obstacle)


def check_call(call: generate_call.Call) -> None:
    """Raises `Unsupported` unless chains, at least, can work."""
    model, cache = call.model, decoder_cache(call.cache)
    if not call.config.use_cache and model.generation_config.use_cache is False:
        raise Unsupported(
            "the model's own config says `use_cache=False`, as fine-tuning often leaves it, and drafts need a cache: "
            "pass `use_cache=True`, or set `model.generation_config.use_cache = True`"
        )
    if not call.config.use_cache:
        raise Unsupported("`use_cache=False` leaves no cache to verify drafts against: pass `use_cache=True`")
    if not isinstance(cache, Cache):
        raise Unsupported(f"{type(model).__name__} keeps its state outside the standard caches: {NO_REMEDY}")
    if cache.offloading:
        raise Unsupported("an offloaded cache cannot be rewound while it is being moved: use the default cache")
    if call.model_kwargs.get("output_attentions"):
        raise Unsupported("attention weights are only collected by the plain loop: pass `output_attentions=False`")
    if not INDEXES_HIDDEN_STATES and generate_call.chosen_hidden_states(call.model_kwargs.get("output_hidden_states")):
        raise Unsupported("a list in `output_hidden_states` needs Transformers 5.23 or later: upgrade, or pass True")
    if call.input_ids.ndim != 2 or (call.attention_mask is not None and call.attention_mask.ndim != 2):
        raise Unsupported("drafts need one row for each sequence: pass `input_ids` and `attention_mask` with two axes")
    switch = length_switch(model)
    if switch and not switch.settles and _prompt_end(call) >= switch.length:
        raise Unsupported(f"beyond {switch.length} tokens, {switch.cause}: use a shorter prompt")
    if _has_dropout(model):
        raise Unsupported("the model is in training mode, with dropout on: call `model.eval()`")


def check_rewinds(call: generate_call.Call) -> None:
    # Older releases say that a quantised layer can be cropped, but crop only its newest part.
    layers = decoder_cache(call.cache).layers
    if any("Quantized" in type(layer).__name__ for layer in layers):
        raise Unsupported("a quantised cache cannot be rewound: use the default cache")
    if not call.cache.is_croppable:
        raise Unsupported(
            f"this {type(decoder_cache(call.cache)).__name__} cannot be rewound: use the default cache, "
            "with Transformers 5.25 or later"
        )
    # Once recurrent layers record their past, Transformers stops masking the unwritten columns of a static cache.
    stops_masking = any(isinstance(getattr(type(layer), "is_compileable", None), property) for layer in layers)
    if stops_masking and any(isinstance(layer, cache_utils.StaticLayer) for layer in layers):
        raise Unsupported("the static cache of a hybrid model cannot be rewound: use the default cache")


def _has_dropout(model: Any) -> bool:
    """A part can be in training mode alone, as a new adapter is."""
    training = [module for module in model.modules() if module.training]
    settings = vars(text_config(model)) if any(hasattr(module, "config") for module in training) else {}
    return any(isinstance(module, nn.Dropout) and module.p for module in training) or any(
        value for name, value in settings.items() if ("drop" in name or "jitter" in name) and isinstance(value, float)
    )


def left_padding(call: generate_call.Call) -> list[int] | None:
    """How many columns are masked at the start of each row. None if any other column is masked."""
    if (mask := call.attention_mask) is None or not len(mask):
        return [0] * len(call.input_ids)
    mask = mask.bool().cpu()
    is_left_padded = (mask[:, 1:] >= mask[:, :-1]).all() and mask[:, -1].all()
    return (~mask).sum(dim=1).tolist() if is_left_padded else None


def has_only_tokens(call: generate_call.Call) -> bool:
    """Whether the prompts are tokens at their usual positions, with no embeddings, images or cached start."""
    ids, inputs = call.input_ids, call.model_kwargs
    mask = ids.new_ones(ids.shape) if call.attention_mask is None else call.attention_mask.to(ids.device)
    positions = inputs["position_ids"].to(ids.device)
    return (
        all(inputs.get(name) is None for name in generate_call.PREFILL_ONLY_INPUTS)
        and int(call.cache.get_seq_length()) == 0
        and mask.shape == ids.shape
        and positions.shape in (ids.shape, (1, ids.shape[1]))
        and bool(((positions == mask.cumsum(dim=1) - 1) | (mask == 0)).all())
    )


def is_hybrid(call: generate_call.Call) -> bool:
    """Whether its cache grows as usual in some layers, and holds recurrent states in others."""
    return type(call.cache) is DynamicCache and any(type(layer) in _HYBRID_LAYERS for layer in call.cache.layers)


def allows_trees(call: generate_call.Call, longest: int | None = None) -> bool:
    """`longest` is the most columns that a row will have, if that does not follow from the call."""
    config, cache, inputs = text_config(call.model), call.cache, call.model_kwargs
    if type(cache) not in (DynamicCache, StaticCache) or inputs.get("position_ids") is None:
        return False
    longest = longest or _prompt_end(call) + call.max_length - call.input_ids.shape[1] + MAX_NODES
    windows = attention_windows(call.model)
    sliding = {index for index, layer in enumerate(cache.layers) if getattr(layer, "is_sliding", True)}
    switch, hybrid = length_switch(call.model), is_hybrid(call)
    return (
        attention_backend(call.model) in ("eager", "sdpa")
        and all(type(layer) in _TREE_LAYERS + _HYBRID_LAYERS * hybrid for layer in cache.layers)
        and all(kind in _TREE_KINDS + _HYBRID_KINDS * hybrid for kind, _ in windows)
        # If the cache does not enforce a window, we cannot tell whether the model applies it.
        and all(window is None or window >= longest or index in sliding for index, (_, window) in enumerate(windows))
        and all(
            value is None or name in _TREE_INPUTS | generate_call.PREFILL_ONLY_INPUTS for name, value in inputs.items()
        )
        and (switch is None or longest < switch.length)
        # A model that applies a window by itself counts columns, but in a tree a column is not a position.
        and not any(
            "window" in name
            and not _HARMLESS_WINDOW_SETTING.fullmatch(name)
            and type(value) is int
            and 0 < value < longest
            for name, value in vars(config).items()
        )
    )
