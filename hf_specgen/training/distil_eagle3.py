"""`train eagle3`: multi-step training, which the paper calls training-time test.

At each step the network reads its own states from the step before, as it does when it drafts.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from ..networks.eagle3 import Eagle3, Eagle3Config
from ..networks.layers import attend
from ..networks.vocabulary import VocabularyConfig
from .anchors import Anchors
from .corpus import Corpus
from .distil_network import DistilNetwork
from .job import Job


class DistilEagle3(DistilNetwork):
    method = "eagle3"
    tap_shares = (0.3, 0.7, 1.0)
    sizes: ClassVar = {"draft_steps": 4}

    def __init__(self, job: Job, corpus: Corpus, draft_steps: int, draft_vocabulary: int) -> None:
        super().__init__(job, corpus, draft_steps, draft_vocabulary)

    def build(self, vocabulary: VocabularyConfig, counts: Tensor) -> Eagle3:
        layer = self.layer_config(head_norms=False)
        # vLLM reads it as a Llama layer, whose number of heads must divide its width.
        heads = max(
            one for one in range(1, max(layer.hidden_size // layer.head_dim, 2) + 1) if layer.hidden_size % one == 0
        )
        layer = replace(layer, num_attention_heads=heads, num_key_value_heads=heads)
        return Eagle3(Eagle3Config(layer, vocabulary, self.taps, layer.hidden_size))

    @torch.no_grad()
    def initialise(self, features: Tensor, tokens: Tensor) -> None:
        """The newest token reaches the layer's output only through attention, so half of the heads start on it.

        A query that equals its own key scores that key highest.
        """
        self.initialise_plainly(tokens)
        attention = self.network.layers[0].self_attn
        half = attention.q_proj.out_features // 2
        attention.k_proj.weight[:half] = attention.q_proj.weight[:half].mul_(2)

    def draft(self, texts: Sequence[Anchors], features: Sequence[Tensor]) -> Tensor:
        network, counts = self.network, [len(text.positions) for text in texts]
        contexts, sees, starts = [], [], []
        for text, own in zip(texts, features, strict=True):
            contexts.append(network.read(own, text.tokens[1 : len(own) + 1], 0, self.shared))
            # The anchor is paired with the state before it, and takes that position.
            sees.append(text.sees_before(text.positions - 1)[:, None])
            starts.append(own[text.positions - 1])
        earlier: list[Tensor] = []

        def attention(queries: Tensor, new: Tensor) -> Tensor:
            earlier.append(new)
            parts = queries[:, None].split(counts), contexts, torch.stack(earlier, dim=3).split(counts, dim=2), sees
            return torch.cat([attend(*part, None) for part in zip(*parts, strict=True)])[:, 0]

        states, outputs = network.project(torch.cat(starts)), []
        positions = torch.cat([text.positions for text in texts]) - 1
        tokens = torch.cat([torch.column_stack([text.tokens[text.positions], text.labels]) for text in texts])
        for step in range(self.drafts):
            normed, states = network.step(states, tokens[:, step], positions + step, self.shared, attention)
            outputs.append(normed)
        return torch.stack(outputs, dim=1)
