"""SpecBlock (arXiv 2605.07243): a block whose slots depend on each other through their hidden states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .layers import Layer, LayerConfig, Rotary
from .shared_embeddings import SharedEmbeddings
from .vocabulary import VocabularyConfig, VocabularyEnds

RANK_LIMITS = (1, 4, 10)  # the worst rank of the right token in each class of the rank head but the last
BRANCHING = (2, 4, 10, 0)  # the candidates of a slot in each class
RANKED_LOGITS = 20
# It gets a layer's index, its queries, and the blocks' own keys and values, as `attend` does.
BlockAttention = Callable[[int, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class SpecBlockConfig:
    layer: LayerConfig
    vocabulary: VocabularyConfig
    taps: list[int]  # indices into the target's `hidden_states`, where 0 is the embedding
    target_width: int
    layers: int
    drafts: int  # the slots of a block
    context_slots: int  # of the block at each earlier position of the text, which later blocks attend to


class SpecBlock(VocabularyEnds):
    """A block starts from a token and a condition: the target's state before that token, or one of its own slots."""

    config: SpecBlockConfig

    def __init__(self, config: SpecBlockConfig) -> None:
        layer, width = config.layer, config.layer.hidden_size
        super().__init__(config.vocabulary, width)
        self.config, self.rotary = config, Rotary(layer)
        self.fc = nn.Linear(len(config.taps) * config.target_width, width, bias=False)
        self.position_queries = nn.Embedding(config.drafts, width)
        self.condition_norm, self.token_norm, self.query_norm, self.norm = (layer.norm() for _ in range(4))
        self.fuse = nn.Linear(3 * width, width, bias=False)
        self.layers: Any = nn.ModuleList(Layer(layer, width) for _ in range(config.layers))
        self.shift_proj = nn.ModuleList(nn.Linear(2 * width, width, bias=False) for _ in range(config.layers - 1))
        self.rank_head = nn.Sequential(
            nn.Linear(width + 15, 256, bias=False), nn.SiLU(), nn.Linear(256, len(BRANCHING), bias=False)
        )

    def forward(
        self,
        conditions: Tensor,
        tokens: Tensor,
        positions: Tensor,
        shared: SharedEmbeddings,
        attention: BlockAttention,
        is_context: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The slots' states before the last norm, [blocks, slots, width], and each layer's keys and values of them.

        For the context, only the keys and values of its `context_slots` are of use, so the rest is skipped.
        """
        count = self.config.context_slots if is_context else self.config.drafts
        starts = torch.cat([self.condition_norm(conditions), self.token_norm(self.embed(tokens, shared))], dim=-1)
        queries = self.query_norm(self.position_queries.weight[:count]).expand(len(starts), -1, -1)
        states = self.fuse(torch.cat([starts[:, None].expand(-1, count, -1), queries], dim=-1))
        rotation = self.rotary.at(positions[:, None] + torch.arange(count, device=positions.device), states.dtype)
        keys_values = []
        for index, layer in enumerate(self.layers):
            if index:  # each slot takes in the one before it, and the first takes itself
                before = torch.cat([states[:, :1], states[:, :-1]], dim=1)
                states = self.shift_proj[index - 1](torch.cat([states, before], dim=-1))
            normed = layer.input_layernorm(states)
            keys_values.append(layer.self_attn.keys_values(normed, rotation))
            if not is_context or index < len(self.layers) - 1:
                attended = attention(index, layer.self_attn.queries(normed, rotation), keys_values[-1])
                states = layer.finish(states, attended)
        return states, torch.stack(keys_values)

    def rank_logits(self, normed: Tensor, top: Tensor) -> Tensor:
        """A score for each class. `top` are each slot's `RANKED_LOGITS` largest logits, in order."""
        top = nn.functional.pad(top.detach().float(), (0, RANKED_LOGITS - top.shape[-1]), value=-30.0)
        logs = top.log_softmax(dim=-1)
        probs, gaps = logs.exp(), top[..., :1] - torch.cat([top[..., 1:3], top[..., 4:5]], dim=-1)
        features = [logs[..., :10], gaps, probs[..., :1], -(probs * logs).sum(dim=-1, keepdim=True)]
        return self.rank_head(torch.cat([normed.detach(), *features], dim=-1).to(self.like))


def rank_classes(ranks: Tensor) -> Tensor:
    """Rank 1 is the drafter's first choice."""
    return torch.stack([ranks > limit for limit in RANK_LIMITS]).sum(dim=0)


def sees_blocks(blocks: int, slots: int, context_slots: int, device: torch.device) -> Tensor:
    """For blocks at successive positions, which of all their slots each slot attends to."""
    block, slot = (one.flatten() for one in torch.meshgrid(torch.arange(blocks), torch.arange(slots), indexing="ij"))
    is_earlier = (block < block[:, None]) & (slot < context_slots)
    return (is_earlier | ((block == block[:, None]) & (slot <= slot[:, None]))).to(device)
