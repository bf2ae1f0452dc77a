"""`train flexdraft`: mask rows learn to fill a block inside the frozen model's last layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..drafters.flexdraft.mask_layers import MaskLayers, upper_layers
from ..hf.config import layer_count
from ..hf.view import make_view
from ..networks.flexdraft import FlexDraft, FlexDraftConfig
from ..networks.vocabulary import VocabularyConfig
from .anchors import Anchors
from .corpus import Corpus
from .distil_network import DistilNetwork
from .job import Job
from .target_layers import copy_attention, layer_like_target


class DistilFlexDraft(DistilNetwork):
    """An anchor is a round's bonus token. Only the calibration sees it."""

    method = "flexdraft"
    tap_shares = (1.0,)
    sizes: ClassVar = {"layers": 2, "block_size": 5}
    kv_layers: list[int]
    weight_decay = 0.0  # it would pull the projections away from the target's

    def __init__(self, job: Job, corpus: Corpus, layers: int, block_size: int, draft_vocabulary: int) -> None:
        self.kv_layers = _last_layers(job.model, layers)
        self._mask_layers = MaskLayers(make_view(upper_layers(job.model, self.kv_layers[0])))
        super().__init__(job, corpus, block_size - 1, draft_vocabulary)

    @classmethod
    def check_model(cls, model: Any, **sizes: int) -> None:
        layers = _last_layers(model, sizes["layers"])
        upper_layers(model, layers[0])
        layer_like_target(model, layers, 0)

    def choose_taps(self) -> list[int]:
        return self.kv_layers[:1]

    def build(self, vocabulary: VocabularyConfig, counts: Tensor) -> FlexDraft:
        layer, rows = (
            layer_like_target(self.job.model, self.kv_layers, 0),
            self.shared.embedding[counts.topk(16).indices],
        )
        # The calibration reads an embedding beside a normalised state, so the two should be of one size.
        vocabulary = replace(vocabulary, embedding_scale=round(1 / rows.float().std().item(), 2))
        sizes = self.kv_layers[0], len(self.kv_layers), self.drafts + 1, min(4 * layer.hidden_size, 1024)
        return FlexDraft(FlexDraftConfig(layer, vocabulary, *sizes, calibrates_states=True, starts_from_states=True))

    @torch.no_grad()
    def initialise(self, features: Tensor, tokens: Tensor) -> None:
        network = self.network
        for layer, own in zip(self.kv_layers, network.layers, strict=True):
            copy_attention(own.self_attn, self.job.model, layer)
        network.mask_embedding.normal_(0, 0.5)
        network.anchor_bias_mlp[2].weight.mul_(0.1)

    def draft(self, texts: Sequence[Anchors], features: Sequence[Tensor]) -> Tensor:
        """The masks are learned in units of the features' scale, which is far above the size of a step."""
        network, dtype = self.network, self.job.model.dtype
        nodes = torch.cat([own[text.positions - 1] for text, own in zip(texts, features, strict=True)])
        masks = (network.masks(nodes) * self._scale).to(dtype)
        anchors, contexts = (
            torch.cat([text.positions for text in texts]),
            [t.target_context(self.kv_layers) for t in texts],
        )
        normed = self._mask_layers.norm(self._mask_layers.alone(network, contexts, anchors, masks)).to(network.like)
        return network.calibrated(normed, torch.cat([text.tokens[text.positions] for text in texts]), self.shared)[0]

    def unscaled(self) -> dict[str, Tensor]:
        return {"mask_embedding": self.network.mask_embedding.detach() * self._scale}


def _last_layers(model: Any, count: int) -> list[int]:
    if count >= (depth := layer_count(model)):
        raise ValueError(f"`layers` must be fewer than the model's {depth}.")
    return list(range(depth - count, depth))
