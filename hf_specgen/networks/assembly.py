"""Builds a network from saved weights.

A missing or mismatched weight raises an error, because a drafter with random weights would still give the right text
and only be slow.
"""

from collections.abc import Callable, Mapping, Sequence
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
    refuse_tensors(
        source,
        [name for name in expected if name not in weights],
        sorted(weights.keys() - expected.keys()),
        [
            f"{name} ({_form(weights[name])} instead of {_form(one)})"
            for name, (_, one) in expected.items()
            if name in weights and _form(weights[name]) != _form(one)
        ],
    )
    network.load_state_dict({own: weights[name] for name, (own, _) in expected.items()}, assign=True)
    return network.requires_grad_(False).eval()


def refuse_tensors(
    source: str, missing: Sequence[str] = (), unknown: Sequence[str] = (), misshapen: Sequence[str] = ()
) -> None:
    faults = [
        _listed("lacks the", missing),
        _listed("has the unknown", unknown),
        _listed("has the misshapen", misshapen),
    ]
    if any(faults):
        other = ", or it may have a layout that hf_specgen lacks" if unknown or misshapen else ""
        raise ValueError(
            f"{source!r} {', and '.join(filter(None, faults))}: check that it is whole and fits this model{other}."
        )


def _form(tensor: Tensor) -> str:
    """The shape and kind of a tensor, for comparison. 8-bit weights never match, since we do not read their scales."""
    is_real = tensor.is_floating_point() and tensor.element_size() > 1
    return str(list(tensor.shape)) + ("" if is_real else " whole numbers" if tensor.element_size() > 1 else " bytes")


def _listed(verb: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - 6} more" if len(names) > 6 else ""
    return f"{verb} tensor{'s' * (len(names) > 1)} {', '.join(names[:6])}{more}" if names else ""
