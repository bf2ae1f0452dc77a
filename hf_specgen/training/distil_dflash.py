"""`train dflash`: a block drafter learns the frozen model's predictions for the next few tokens."""

from typing import Any

import torch
from torch import Tensor

from ..checkpoints import Contents, TargetIdentity, save_drafter
from ..checkpoints.networks import in_16_bits, with_network
from ..hf.config import layer_count, position_limit
from ..networks.dflash import DFlash, DFlashConfig
from ..networks.layers import LayerConfig
from ..networks.shared_embeddings import share_embeddings
from ..networks.vocabulary import VocabularyConfig
from ..runner.exits import Exits
from .block_texts import BlockTexts, tokens_per_pass
from .corpus import Corpus
from .dflash_start import initialise
from .job import Job
from .recipe import Figures, Recipe
from .rotated_adam import RotatedAdam
from .sampled_softmax import SampledSoftmax
from .writer import ANSWER_TEMPERATURE

TEXTS, ANCHORS, EPOCHS = 4, 64, 3
# The temperature that the text was sampled at, so that all slots learn one distribution.
TEMPERATURE = ANSWER_TEMPERATURE


class DistilDFlash(Recipe):
    optimizer = RotatedAdam
    learning_rate = 1.5e-3
    weight_decay = 0.1

    def __init__(self, job: Job, corpus: Corpus, layers: int, block_size: int, draft_vocabulary: int) -> None:
        super().__init__(job, corpus)
        self._exits, self._shared, device = Exits(job.model), share_embeddings(job.model), job.model.device
        taps = spread_taps(layer_count(job.model))
        self._held_out = BlockTexts(job, "held-out", corpus.held_out, taps, self._exits)
        self._seen = seen = BlockTexts(job, "training", corpus.training, taps, self._exits)
        self.tokens = len(seen.tokens)
        self._anchors = torch.tensor([len(text.tokens) - corpus.shared_prefix - 2.0 for text in seen.texts]).clamp(
            min=0
        )
        if not self._anchors.any():
            raise ValueError("The texts are too short to hold a block: give texts of at least three tokens.")
        self.steps = max(EPOCHS * int(self._anchors.sum()) // (TEXTS * ANCHORS), 16)

        size = len(self._shared.head.weight)
        counts = seen.top_tokens.flatten().bincount(minlength=size) + 4 * seen.tokens.bincount(minlength=size)
        self._softmax = SampledSoftmax(counts, draft_vocabulary)
        drafted = self._softmax.covered.nonzero()[:, 0]
        config = DFlashConfig(
            _layer_like(job.model, self._shared.embedding.shape[1]),
            VocabularyConfig(size, len(drafted) if len(drafted) < size else None),
            taps,
            block_size,
            mask_token=_choose_mask_token(counts, self._shared.embedding),
            windows=[None] * layers,
        )
        with job.seeded(2):
            self.network = DFlash(config).to(device)
            if config.vocabulary.draft_size is not None:
                self.network.d2t.copy_(drafted - torch.arange(len(drafted)))
            sample = torch.randint(self.tokens, (4096,))
            features = seen.features[sample].to(device).float()
            # Channel magnitudes differ by factors of thousands, so they are normalised. Saving folds this scale into
            # `fc`.
            self._scale = features.abs().quantile(0.75, dim=0) + 1e-3
            initialise(self.network, self._shared, features / self._scale, seen.tokens[sample].to(device))

    def forward(self) -> Tensor:
        seen, config, device = self._seen, self.network.config, self.job.model.device
        texts, places = [], []
        for index in torch.multinomial(self._anchors, TEXTS, replacement=True).tolist():
            anchors = torch.randperm(int(self._anchors[index]))[:ANCHORS] + self.corpus.shared_prefix + 1
            texts.append(seen.blocks(self.network, index, anchors, self._scale))
            places.append(seen.places(index, anchors, config.drafts))
        rows, within_text = (torch.cat(part) for part in zip(*places, strict=True))
        rows, of_draft = rows.unique(return_inverse=True)
        tokens, offsets = (one.to(device) for one in self._softmax.draw(seen.top_tokens[rows]))
        with torch.no_grad():
            teacher = self._exits.logits(seen.last[rows].to(device), tokens) / TEMPERATURE
            wanted = (teacher + offsets).softmax(dim=-1)[of_draft.flatten()]
        states = self.network(texts, self._shared).flatten(0, 1)
        logits = torch.addmm(offsets, states, self._shared.head.weight[tokens].float().T)
        # Later drafts get less weight, because they are accepted only when all earlier ones are right.
        weights = (within_text * torch.exp(-torch.arange(config.drafts) * 3 / config.block_size)).flatten().to(device)
        losses = torch.nn.functional.cross_entropy(logits, wanted, reduction="none")
        return (losses * weights).sum() / weights.sum()

    @torch.no_grad()
    def evaluate(self, is_trained: bool) -> Figures:
        held, network = self._held_out, self.network
        head, tokens = network.head(self._shared), network.draft_tokens()
        hits, agreements = [torch.zeros(0, network.config.drafts)], [torch.zeros(0)]
        for index, anchors in held.answers():
            states = network([held.blocks(network, index, anchors, self._scale)], self._shared)
            best = head(states.to(head.weight)).argmax(dim=-1)
            drafts = (best if tokens is None else tokens[best]).cpu()
            rows, within_text = held.places(index, anchors, network.config.drafts)
            hits.append((drafts == held.tokens[rows + 1]) & within_text)
            agreements.append(drafts[:, 0] == held.top_tokens[rows[:, 0], 0])
        return {
            "agreement of the first draft": torch.cat(agreements).mean().nan_to_num().item(),
            "tokens per pass of a chain": tokens_per_pass(torch.cat(hits)),
        }

    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        weights = self.network.state_dict()
        weights["fc.weight"] = weights["fc.weight"] / self._scale
        contents = with_network(Contents("dflash", {}, training=training), self.network, in_16_bits(weights))
        save_drafter(contents, TargetIdentity.of(self.job.model), self.job.output, overwrite)


def spread_taps(depth: int) -> list[int]:
    """The layers whose hidden states the drafter reads.

    Most are late ones, which say most about the next tokens. The last layer is left out because Transformers returns
    its states after the final norm.
    """
    return sorted({max(1, min(round(depth * share), depth - 1)) for share in (0.1, 0.5, 0.75, 1.0)})


def _layer_like(model: Any, width: int) -> LayerConfig:
    """The drafter's layer sizes.

    It does not use grouped-query attention, because keys and values are a mask token's only source of information.
    """
    head_size = 64 if width >= 512 else 32
    heads = max(2, width // head_size * 4 // 3 // 4 * 4)  # a multiple of 4, for tensor parallelism
    rope = {"rope_type": "default", "rope_theta": 1e6}
    longest = min(position_limit(model), 131072)
    return LayerConfig(width, width * 8 // 3 // 64 * 64 or 64, heads, heads, head_size, 1e-6, rope, longest)


def _choose_mask_token(counts: Tensor, embedding: Tensor) -> int:
    """The token to use as the mask: a rare one with a large embedding, since some unused embeddings are nearly zero."""
    rarest = (counts == counts.min()).nonzero()[-64:, 0]
    return int(rarest[embedding[rarest.to(embedding.device)].float().norm(dim=-1).argmax().cpu()])
