"""Alpha and beta for one DFlash drafter and one local head, chosen on held-out text."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..drafters.dels.fusion import DEFAULT_WEIGHT
from ..networks.dflash import DFlash
from ..networks.local_head import LocalHead, log_prior
from ..networks.shared_embeddings import share_embeddings
from .block_texts import BlockTexts, tokens_per_pass

WEIGHTS = [round(0.1 * step, 1) for step in range(13)]
SHORTLIST = 64
TOGETHER = 32


@torch.no_grad()
def tune_fusion(
    model: Any, held: BlockTexts, network: DFlash, head: LocalHead, counts: Tensor
) -> tuple[dict[str, float], dict[str, Any]]:
    """The alpha and beta that give the longest accepted chains on held-out text, and figures for the model card."""
    blocks = [
        _shortlists(held, index, part, network, head, counts, model)
        for index, anchors in held.answers()
        for part in anchors.split(TOGETHER)
    ]
    if not blocks or network.config.drafts < 2:
        return {}, {}
    long, short, prior, is_right = (torch.cat(part) for part in zip(*blocks, strict=True))

    def chain(alpha: float, beta: float) -> float:
        best = (long + alpha * short - beta * prior).argmax(dim=-1, keepdim=True)
        return tokens_per_pass(is_right.gather(-1, best)[..., 0])

    lengths = {pair: chain(*pair) for pair in product(WEIGHTS, WEIGHTS) if pair[1] <= pair[0]}
    alpha, beta = max(lengths, key=lengths.__getitem__)
    name = "tokens per pass of a chain, at alpha {} and beta {}"
    figures = {
        name.format(*pair): {"before": lengths[0, 0], "after": lengths[pair]}
        for pair in ((DEFAULT_WEIGHT, DEFAULT_WEIGHT), (alpha, beta))
    }
    return {"alpha": alpha, "beta": beta}, figures


def _shortlists(
    held: BlockTexts, index: int, anchors: Tensor, network: DFlash, head: LocalHead, counts: Tensor, model: Any
) -> list[Tensor]:
    """The three terms of the fusion, and whether a candidate is the text's token, each [blocks, drafts, candidates]."""
    shared, tokens = share_embeddings(model), network.draft_tokens()
    output = network.head(shared)
    long = output(network([held.blocks(network, index, anchors)], shared).to(output.weight)).float()
    rows, within_text = held.places(index, anchors, network.config.drafts)
    text = held.tokens[rows + 1].where(within_text, -1).to(long.device)
    # A draft matters only if all earlier drafts were right, so the head can read the true text as its input.
    short, prior = torch.zeros_like(long), torch.zeros_like(long)
    if text.shape[1] > 1:
        short[:, 1:] = head.features(head(head.embed(text[:, :-1], shared))) @ head.output_rows(shared, tokens).T
        prior[:, 1:] = log_prior(counts).to(long.device)[slice(None) if tokens is None else tokens]
    count = min(SHORTLIST, long.shape[-1])
    listed = torch.cat([(long + share * (short - prior / 2)).topk(count).indices for share in (0, 1)], dim=-1)
    is_right = (listed if tokens is None else tokens[listed]) == text[..., None]
    return [*(term.gather(-1, listed) for term in (long, short, prior)), is_right]
