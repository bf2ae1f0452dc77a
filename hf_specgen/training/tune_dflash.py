"""`train dflash --dflash DRAFTER`: a DFlash drafter goes on learning, from the weights that it has."""

from dataclasses import replace

import torch
from torch import Tensor

from ..networks.dflash import DFlash, DFlashConfig
from ..networks.vocabulary import VocabularyConfig
from .corpus import Corpus
from .distil_dflash import DistilDFlash
from .job import Job


class TuneDFlash(DistilDFlash):
    """It keeps the drafter's sizes. Its draft vocabulary gives up only tokens that the new text lacks."""

    def __init__(self, job: Job, corpus: Corpus, start: DFlash) -> None:
        self._config = config = start.config
        self._first_weights = {name: weight.detach() for name, weight in start.named_parameters()}
        self._kept = start.draft_tokens()
        covered = config.vocabulary.draft_size or config.vocabulary.size
        super().__init__(job, corpus, len(config.windows), config.drafts + 1, covered)

    def ranked(self, counts: Tensor) -> Tensor:
        return counts if self._kept is None else 2 * counts + self._kept.cpu().bincount(minlength=len(counts))

    def choose_taps(self) -> list[int]:
        return self._config.taps

    def build(self, vocabulary: VocabularyConfig, counts: Tensor) -> DFlash:
        vocabulary = replace(self._config.vocabulary, draft_size=vocabulary.draft_size)
        return DFlash(replace(self._config, vocabulary=vocabulary))

    @torch.no_grad()
    def initialise(self, features: Tensor, tokens: Tensor) -> None:
        for name, weight in self.network.named_parameters():
            weight.copy_(self._first_weights.pop(name))
        self.network.fc.weight.mul_(self._scale)


def can_tune(config: DFlashConfig) -> bool:
    """The loss reaches only the layers, through the target's own output head."""
    ends, further_heads = config.vocabulary, config.selector_rank or config.markov_rank or config.confidence_inputs
    changes_logits = ends.own_head or ends.biased_head or ends.logit_scale != 1 or ends.logit_cap is not None
    return not (further_heads or changes_logits or ends.own_embedding)
