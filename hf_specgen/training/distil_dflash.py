"""`train dflash`: a block drafter learns the frozen model's predictions for the next few tokens."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from ..networks.dflash import DFlash, DFlashConfig
from ..networks.vocabulary import VocabularyConfig
from .anchors import Anchors
from .corpus import Corpus
from .dflash_start import initialise
from .distil_network import DistilNetwork
from .job import Job


class DistilDFlash(DistilNetwork):
    method = "dflash"
    tap_shares = (0.1, 0.5, 0.75, 1.0)
    sizes: ClassVar = {"layers": 1, "block_size": 5}

    def __init__(self, job: Job, corpus: Corpus, layers: int, block_size: int, draft_vocabulary: int) -> None:
        self._layers = layers
        super().__init__(job, corpus, block_size - 1, draft_vocabulary)

    def build(self, vocabulary: VocabularyConfig, counts: Tensor) -> DFlash:
        # The anchor's own slot predicts the first draft, which saves a slot. Version 1 trained unshifted blocks.
        shifted = not self.job.checkpoint.is_version_1
        mask, windows = choose_mask_token(counts, self.shared.embedding), [None] * self._layers
        block_size = self.drafts + (not shifted)
        return DFlash(DFlashConfig(self.layer_config(), vocabulary, self.taps, block_size, mask, [*windows], shifted))

    def initialise(self, features: Tensor, tokens: Tensor) -> None:
        self.initialise_plainly(tokens)
        initialise(self.network, self.shared, features, tokens)

    def draft(self, texts: Sequence[Anchors], features: Sequence[Tensor]) -> Tensor:
        blocks = [text.blocks(self.network, own) for text, own in zip(texts, features, strict=True)]
        return self.network(blocks, self.shared)


def choose_mask_token(counts: Tensor, embedding: Tensor) -> int:
    """The token to use as the mask: a rare one with a large embedding, since some unused embeddings are nearly zero."""
    rarest = (counts == counts.min()).nonzero()[-64:, 0]
    return int(rarest[embedding[rarest.to(embedding.device)].float().norm(dim=-1).argmax().cpu()])
