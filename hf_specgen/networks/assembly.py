"""A network from its weights. Any that does not fit is an error: left at random, it would only look slow."""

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
    spelled: Callable[[str], str] = str,
) -> Network:
    """`spelled` gives the checkpoint's name for each of ours."""
    with torch.device("meta"):  # random initial weights would use up the caller's random numbers
        network = kind(config)
    expected = {spelled(name): (name, one) for name, one in network.state_dict().items()}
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
            f"{source!r} {', and '.join(filter(None, faults))}: check that it was made for this model, and is whole."
        )
    network.load_state_dict({own: weights[name] for name, (own, _) in expected.items()}, assign=True)
    return network.requires_grad_(False).eval()


def _form(tensor: Tensor) -> str:
    """Weights of 8 bits are no use without their scales."""
    is_real = tensor.is_floating_point() and tensor.element_size() > 1
    return str(list(tensor.shape)) + ("" if is_real else " whole numbers" if tensor.element_size() > 1 else " bytes")


def _listed(verb: str, names: list[str]) -> str:
    more = f" and {len(names) - 6} more" if len(names) > 6 else ""
    return f"{verb} tensor{'s' * (len(names) > 1)} {', '.join(names[:6])}{more}" if names else ""
