"""Builds a network from saved weights.

A missing or mismatched weight raises an error, because a drafter with random weights would still give the right text
and only be slow.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


def assemble(
    kind: Callable[[Any], Network],
    config: Any,
    weights: Mapping[str, Tensor],
    source: str,
    checkpoint_name: Callable[[str], str] = str,
) -> Network:
    """`checkpoint_name` maps each of our weight names to its name in the checkpoint."""
    with torch.device("meta"):  # random initialisation would advance the caller's random number generator
        network = kind(config)
    expected = {checkpoint_name(name): (name, one) for name, one in network.state_dict().items()}
    faults = [
        _listed("lacks the", [name for name in expected if name not in weights]),
        _listed("has the unknown", sorted(weights.keys() - expected.keys())),
        _listed(
            "has the misshapen",
            [
                f"{name} ({_form(weights[name])} instead of {_form(one)})"
                for name, (_, one) in expected.items()
                if name in weights and _form(weights[name]) != _form(one)
            ],
        ),
    ]
    if any(faults):
        raise ValueError(
            f"{source!r} {', and '.join(filter(None, faults))}: check that it was made for this model, and is complete."
        )
    network.load_state_dict({own: weights[name] for name, (own, _) in expected.items()}, assign=True)
    return network.requires_grad_(False).eval()


def _form(tensor: Tensor) -> str:
    """The shape and kind of a tensor, for comparison. 8-bit weights never match, since we do not read their scales."""
    is_real = tensor.is_floating_point() and tensor.element_size() > 1
    return str(list(tensor.shape)) + ("" if is_real else " whole numbers" if tensor.element_size() > 1 else " bytes")


def _listed(verb: str, names: list[str]) -> str:
    more = f" and {len(names) - 6} more" if len(names) > 6 else ""
    return f"{verb} tensor{'s' * (len(names) > 1)} {', '.join(names[:6])}{more}" if names else ""
