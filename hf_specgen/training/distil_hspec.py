"""`train hspec`: a block drafter learns from the target's newest states, and from its keys and values."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..networks.hspec import HSpec, HSpecConfig
from ..networks.mamba import MambaConfig
from ..networks.vocabulary import VocabularyConfig
from .anchors import Anchors
from .corpus import Corpus
from .distil_dflash import choose_mask_token
from .distil_network import DistilNetwork
from .job import Job
from .target_layers import copy_attention, layer_like_target, readable_layers


class DistilHSpec(DistilNetwork):
    """Each of its layers has a Mamba sublayer, two attention sublayers and an MLP."""

    method = "hspec"
    tap_shares = (0.3, 0.7, 1.0)
    sizes: ClassVar = {"layers": 1, "block_size": 5}
    kv_layers: list[int]

    def __init__(self, job: Job, corpus: Corpus, layers: int, block_size: int, draft_vocabulary: int) -> None:
        self._layers, self.kv_layers = layers, _layers_to_read(job.model, 2 * layers)
        super().__init__(job, corpus, block_size - 1, draft_vocabulary)

    @classmethod
    def check_model(cls, model: Any, **sizes: int) -> None:
        layer_like_target(model, _layers_to_read(model, 2 * sizes["layers"]), 0)

    def build(self, vocabulary: VocabularyConfig, counts: Tensor) -> HSpec:
        width = self.shared.embedding.shape[1]
        layer = layer_like_target(self.job.model, self.kv_layers, width * 9 // 4 // 64 * 64 or 64)
        mamba = MambaConfig(max(width // 64, 2), min(64, width // 2), 4, 1, 4)
        mask, pattern = choose_mask_token(counts, self.shared.embedding), ["mamba", "attention", "attention", "mlp"]
        reads: tuple[list[int], list[int | None]] = self.kv_layers, [None] * len(self.kv_layers)
        return HSpec(
            HSpecConfig(
                layer, vocabulary, mamba, self.taps, self.drafts, mask, pattern * self._layers, *reads, shifted=True
            )
        )

    @torch.no_grad()
    def initialise(self, features: Tensor, tokens: Tensor) -> None:
        self.initialise_plainly(tokens)
        reads = iter(self.kv_layers)
        for own in self.network.layers:
            if "self_attn" in own:
                self._start_attention(own, next(reads))
            elif "ssm" in own:
                # The starting state is all that it gets of the hidden states, so it decays slowly and is read at once.
                mixer, size = own.ssm, self.network.config.mamba.state_size
                mixer.A_log.copy_(torch.linspace(-3, 0, len(mixer.A_log)))
                mixer.conv1d.bias[-size:] = 1.0

    def _start_attention(self, own: Any, layer: int) -> None:
        """It starts with the target's attention. Its output starts small, as the two residual streams differ."""
        attention, output = own.self_attn, own.self_attn.o_proj.weight.clone()
        copy_attention(attention, self.job.model, layer)
        attention.o_proj.weight.copy_(output * 0.2)
        attention.q_proj.weight.mul_(0.1)
        for projection in (attention.k_proj, attention.v_proj):
            projection.weight.mul_(0.3)

    def draft(self, texts: Sequence[Anchors], features: Sequence[Tensor]) -> Tensor:
        newest = torch.cat([own[text.positions - 1] for text, own in zip(texts, features, strict=True)])
        tokens, anchors = (
            torch.cat(one) for one in zip(*((t.tokens[t.positions], t.positions) for t in texts), strict=True)
        )
        contexts = [text.target_context(self.kv_layers) for text in texts]
        return self.network(newest, tokens, anchors, contexts, self.shared)


def _layers_to_read(model: Any, count: int) -> list[int]:
    """They are spread over the later part of the model."""
    layers = readable_layers(model)
    return [layers[int(len(layers) * (0.5 + 0.5 * (index + 0.5) / count))] for index in range(count)]
