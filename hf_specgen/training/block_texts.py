"""Texts with the target's hidden states at every token, for training and evaluating a block drafter."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..core.top_k import TOP
from ..networks.dflash import Blocks, DFlash
from ..runner.exits import Exits
from .corpus import Text
from .job import Job
from .recipe import read_texts
from .shards import Shard


class BlockTexts:
    """The texts, concatenated, with one row for each token in every tensor.

    `features` holds the auxiliary hidden states that the drafter reads, `last` the last layer's hidden states, and
    `top_tokens` the target's most likely next tokens. An anchor is the position of the known token that starts a block.
    """

    def __init__(self, job: Job, name: str, texts: Sequence[Text], taps: Sequence[int], exits: Exits) -> None:
        self._device = job.model.device

        def read(text: Text) -> Shard:
            layers = sorted({*taps, exits.depth})
            found = exits.states(torch.tensor([text.tokens], device=self._device), layers)
            states = {layer: one[0] for layer, one in zip(layers, found, strict=True)}
            logits = exits.logits(states[exits.depth])
            return {
                "features": torch.cat([states[tap] for tap in taps], dim=-1).bfloat16(),
                "last": states[exits.depth].bfloat16(),
                "likely": logits.topk(min(TOP, logits.shape[1])).indices,
                "lengths": torch.tensor([len(text.tokens)]),
            }

        seen = read_texts(job, name, texts, read)
        self.features, self.last, self.top_tokens = seen["features"], seen["last"], seen["likely"]
        self.texts = texts[: len(seen["lengths"])]  # the time limit may have stopped the reading early
        self.starts = [0, *seen["lengths"].cumsum(dim=0).tolist()]
        self.tokens = torch.tensor([token for text in self.texts for token in text.tokens])

    def blocks(self, network: DFlash, index: int, anchors: Tensor, scale: Tensor | float = 1.0) -> Blocks:
        start = self.starts[index]
        features = self.features[start : start + int(anchors.max())].to(network.fc.weight) / scale
        return Blocks(
            network.read(features, 0), 0, anchors.to(self._device), self.tokens[start + anchors].to(self._device)
        )

    def places(self, index: int, anchors: Tensor, drafts: int) -> tuple[Tensor, Tensor]:
        """Two tensors of [anchors, drafts]: the row that predicts each draft, and whether it is inside the text."""
        rows, last = self.starts[index] + anchors[:, None] + torch.arange(drafts), self.starts[index + 1] - 2
        return rows.clamp(max=last), rows <= last

    def answers(self) -> Iterator[tuple[int, Tensor]]:
        """Yields each text's index with batches of the positions in its answer at which a block can start."""
        for index, text in enumerate(self.texts):
            first = max(min(text.prompt_length, len(text.tokens) - 2), 1)
            if first < len(text.tokens) - 1:
                yield from ((index, anchors) for anchors in torch.arange(first, len(text.tokens) - 1).split(256))


def tokens_per_pass(hits: Tensor) -> float:
    """The mean tokens per pass of a drafted chain. `hits` is [blocks, drafts], True where a draft equals the text."""
    return 1 + hits.float().cumprod(dim=1).sum().item() / max(len(hits), 1)
