"""Alpha and beta for each position, for one DFlash drafter and one local head, chosen on held-out text."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..drafters.dels.fusion import DEFAULT_WEIGHT
from ..drafters.dels.shortlist import SHORTLIST
from ..networks.dflash import DFlash
from ..networks.local_head import LocalHead, log_prior
from ..networks.shared_embeddings import SharedEmbeddings, share_embeddings
from ..runner.exits import Exits
from .anchors import Anchors, chain_tokens, read_features
from .recipe import ReadText
from .texts import Text

WEIGHTS = [round(0.1 * step, 1) for step in range(13)]
MOST_TEXTS = 200


@torch.no_grad()
def tune_fusion(
    model: Any, held_out: Sequence[Text], network: DFlash, head: LocalHead, counts: Tensor
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """The alpha and beta that give the longest accepted chains, and figures for the model card."""
    if (drafts := network.config.drafts) < 2:
        return {}, {}
    exits, shared = Exits(model), share_embeddings(model)
    rows, prior = head.output_rows(shared), log_prior(counts).to(exits.device)
    blocks = [
        _shortlists(anchors, network, head, shared, rows, prior)
        for text in held_out[:MOST_TEXTS]
        for anchors in Anchors.all_of(ReadText(text, *read_features(exits, [text], network.config.taps)), drafts)
    ]
    terms = [torch.cat(part) for part in zip(*blocks, strict=True)]

    def hits(alpha: float, beta: float) -> Tensor:
        long, short, prior, is_right = terms
        return is_right.gather(-1, (long + alpha * short - beta * prior).argmax(dim=-1, keepdim=True))[..., 0]

    tried = {pair: hits(*pair) for pair in product(WEIGHTS, WEIGHTS) if pair[1] <= pair[0]}
    tuned, pairs = tried[0, 0].clone(), []
    for draft in range(1, drafts):  # each position is tuned on the chains that reach it
        reaches = tuned[:, :draft].all(dim=1)
        # The other chains count a little, since few reach a late position.
        scores = {pair: float((one[:, draft] * (reaches + 0.1)).sum()) for pair, one in tried.items()}
        pairs.append(max(scores, key=scores.__getitem__))
        tuned[:, draft] = tried[pairs[-1]][:, draft]
    alpha, beta = map(list, zip(*pairs, strict=True))
    before, name = chain_tokens(tried[0, 0]).mean().item(), "tokens per pass of a chain, at alpha {} and beta {}"
    figures = {
        name.format(*pair): {"before": before, "after": chain_tokens(one).mean().item()}
        for pair, one in (((DEFAULT_WEIGHT,) * 2, tried[DEFAULT_WEIGHT, DEFAULT_WEIGHT]), ((alpha, beta), tuned))
    }
    return {"alpha": alpha, "beta": beta}, figures


def _shortlists(
    text: Anchors, network: DFlash, head: LocalHead, shared: SharedEmbeddings, rows: Tensor, prior: Tensor
) -> list[Tensor]:
    """The three terms of the fusion, and whether a candidate is the text's token, each [blocks, drafts, candidates]."""
    states = network([text.blocks(network, text.features.to(network.fc.weight))], shared)
    logits, tokens = network.logits(states, network.head(shared)).float(), network.draft_tokens()
    long, listed = logits.topk(min(SHORTLIST, logits.shape[-1]))
    listed = listed if tokens is None else tokens[listed]
    # A draft matters only if all earlier drafts were right, so the head can read the true text as its input.
    features = head.features(head(head.embed(text.labels[:, :-1], shared)))
    short, priors = torch.zeros_like(long), torch.zeros_like(long)
    short[:, 1:], priors[:, 1:] = (rows[listed[:, 1:]] @ features[..., None])[..., 0], prior[listed[:, 1:]]
    return [long, short, priors, listed == text.labels[..., None]]
