"""Facts that are read from a model's configuration, and copies of models and configurations."""

import copy
import sys
from collections.abc import Iterable
from typing import Any

from .versions import layer_kinds_and_options


def text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def is_multimodal(model: Any) -> bool:
    """Whether it is a language model with an encoder of images or audio in front."""
    return not model.config.is_encoder_decoder and text_config(model) is not model.config


def token_set(tokens: int | Iterable[int] | None) -> set[int]:
    """Settings name one token, several or none."""
    return {tokens} if isinstance(tokens, int) else set(tokens or ())


def layer_count(model: Any) -> int:
    return getattr(text_config(model), "num_hidden_layers", None) or 0


def position_limit(model: Any) -> int:
    config = text_config(model)
    limits = [
        getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings", "max_seq_len")
    ]
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), sys.maxsize)


def attention_windows(model: Any) -> list[tuple[str, int | None]]:
    """For each cache layer: the kind of mask that it takes, and its sliding window."""
    layers = layer_kinds_and_options(text_config(model))
    # A layer that shares keys has a mask too.
    named = getattr(text_config(model), "layer_types", None) or [kind for kind, _ in layers]
    windows = {kind: options.get("sliding_window") for kind, options in layers}
    return [(kind, windows.get(kind)) for kind in named]


def attention_backend(model: Any) -> str:
    return text_config(model)._attn_implementation


def shallow_copy(module: Any, **attributes: Any) -> Any:
    """Another object of the same class that shares everything with `module`, except for these attributes."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **attributes)
    return twin


def with_attention_backend(config: Any, name: str) -> Any:
    config = copy.copy(config)
    config._attn_implementation_internal = name  # the public setter also writes to shared sub-configs
    return config
