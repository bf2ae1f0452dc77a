"""Initial weights for a DFlash network.

From random weights, a short run would spend most of its steps learning which positions to attend to.
"""

import torch
from torch import Tensor, nn

from ..networks.dflash import DFlash
from ..networks.shared_embeddings import SharedEmbeddings

_MASK, _ANCHOR, _CONTEXT = range(3)


@torch.no_grad()
def initialise(network: DFlash, shared: SharedEmbeddings, features: Tensor, tokens: Tensor) -> None:
    """Adds to random weights. `features` and `tokens` are samples of the training text."""
    first = network.layers[0]
    mask = tokens.new_full((len(tokens),), network.config.mask_token)
    kinds = [first.input_layernorm(network.embed(one, shared)) for one in (mask, tokens)]
    detectors = _detectors([*kinds, network.hidden_norm(network.fc(features))])
    queries, keys = _patterns(network)
    for projection, added in ((first.self_attn.q_proj, queries), (first.self_attn.k_proj, keys)):
        projection.weight.mul_(0.4).add_(added.flatten(1).T @ detectors)


def _detectors(kinds: list[Tensor]) -> Tensor:
    """For each kind of input (mask, anchor, context), a direction on which it projects to 1 and the others to 0."""
    inputs = torch.cat(kinds).float()
    wanted = torch.block_diag(*(inputs.new_ones(len(kind), 1) for kind in kinds))
    ridge = 0.02 * len(inputs) * torch.eye(inputs.shape[1], device=inputs.device)
    return torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ wanted).T


def _patterns(network: DFlash) -> tuple[Tensor, Tensor]:
    """Queries and keys, [kinds, heads, head size], that make mask tokens attend to the anchor or the latest context.

    When a query and a key are equal in rotary channels that rotate a little from token to token, nearby keys score
    higher. The channel with the lowest frequency hardly rotates, so its sign can exclude one kind of key at any
    distance.
    """
    layer, frequencies = network.config.layer, network.rotary.frequencies
    heads, slowest = layer.num_attention_heads, layer.head_dim // 2 - 1
    queries, keys = torch.zeros(2, 3, heads, layer.head_dim)
    for head in range(heads):
        wanted = _ANCHOR if head < heads / 2 else _CONTEXT
        fastest = (2.5 if wanted == _CONTEXT and head % 3 else 1.5) / network.config.block_size
        turning = ((frequencies <= fastest) & (frequencies > fastest / 3)).float()
        queries[_MASK, head, : slowest + 1] = keys[wanted, head, : slowest + 1] = turning
        queries[_MASK, head, slowest], keys[:, head, slowest] = 0.5, -1.0
        keys[wanted, head, slowest] = 0.5
    queries[_ANCHOR] = queries[_MASK]
    scale = layer.head_dim**0.5
    device = network.fc.weight.device
    return tuple(scale * nn.functional.normalize(one, dim=-1).to(device) for one in (queries, keys))  # type: ignore[return-value]
