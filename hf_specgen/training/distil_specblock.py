"""`train specblock`: a block, and a further one that grows from it, learn on valid prefixes only."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..networks.layers import attend
from ..networks.specblock import BRANCHING, RANKED_LOGITS, SpecBlock, SpecBlockConfig, rank_classes
from ..networks.vocabulary import VocabularyConfig
from .anchors import Anchors
from .corpus import Corpus
from .distil_network import DistilNetwork
from .distillation import Lesson
from .job import Job
from .recipe import Batch

GROWN_EVERY = 4  # one anchor in so many also trains a further block
RANK_WEIGHT = 0.1
GIVING_UP_WEIGHT = 0.25  # too few candidates lose tokens, whereas too many only lose their place in the tree
POSITION_WEIGHT = 0.8  # of a slot, against the one before it


class Blocks(NamedTuple):
    """One for each anchor of a text."""

    states: Tensor  # before the last norm
    keys_values: Tensor
    context: Tensor  # the keys and values of the text


class DistilSpecBlock(DistilNetwork):
    method = "specblock"
    tap_shares = (0.3, 0.7, 1.0)
    sizes: ClassVar = {"layers": 2, "block_size": 5}

    def __init__(self, job: Job, corpus: Corpus, layers: int, block_size: int, draft_vocabulary: int) -> None:
        self._layers = layers
        super().__init__(job, corpus, block_size - 1, draft_vocabulary)

    def build(self, vocabulary: VocabularyConfig, counts: Tensor) -> SpecBlock:
        """Each layer is half as large as the other recipes' one."""
        layer = self.layer_config(head_norms=False)
        heads, inner = max(layer.num_attention_heads // 2, 2), layer.intermediate_size // 2
        layer = replace(layer, num_attention_heads=heads, num_key_value_heads=heads, intermediate_size=inner)
        return SpecBlock(SpecBlockConfig(layer, vocabulary, self.taps, layer.hidden_size, self._layers, self.drafts, 1))

    @torch.no_grad()
    def initialise(self, features: Tensor, tokens: Tensor) -> None:
        self.initialise_plainly(tokens)
        for projection in self.network.shift_proj:  # at first a slot mostly keeps its own state
            projection.weight.mul_(0.3).diagonal().add_(1.0)

    def draft(self, texts: Sequence[Anchors], features: Sequence[Tensor]) -> Tensor:
        return self.network.norm(torch.cat([one.states for one in map(self._first_blocks, texts, features)]))

    def loss(self, batch: Batch) -> Tensor:
        texts = [Anchors.drawn(one, 2 * self.drafts) for one in batch]
        return self.run_network(texts, lambda features: torch.cat(list(map(self._text_losses, texts, features))).mean())

    def _text_losses(self, text: Anchors, features: Tensor) -> Tensor:
        lesson, slots = self._distillation.lesson(self.shared.head.weight, text.teacher), self.drafts
        first = self._first_blocks(text, features)
        losses, valid = self._block_losses(lesson, first.states, text.rows[:, :slots], text.labels[:, :slots])
        # The anchors are in random order. A further block starts after a slot whose own prefix was right.
        count = max(len(losses) // GROWN_EVERY, 1)
        cuts = (torch.rand(count).to(valid.device, non_blocking=True) * valid[:count].sum(dim=1)).long()
        columns = cuts[:, None] + torch.arange(slots + 1, device=cuts.device)
        rows, labels = (one[:count].gather(1, columns) for one in (text.rows, text.labels))
        states = self._further_blocks(text, first, cuts, labels[:, 0])
        return torch.cat([losses, self._block_losses(lesson, states, rows[:, 1:], labels[:, 1:])[0]])

    def _first_blocks(self, text: Anchors, features: Tensor) -> Blocks:
        """An anchor is paired with the target's state before it."""
        network, count, places = self.network, len(features), torch.arange(len(features), device=features.device)
        conditions, tokens = network.fc(features), text.tokens[1 : count + 1]

        def in_text(_layer: int, queries: Tensor, own: Tensor) -> Tensor:
            heads, (keys, values) = queries[:, 0].transpose(0, 1)[None], own[:, None, :, :, 0]
            attended = torch.nn.functional.scaled_dot_product_attention(heads, keys, values, is_causal=True)
            return attended[0].transpose(0, 1).flatten(1)[:, None]

        context = network(conditions, tokens, places + 1, self.shared, in_text, is_context=True)[1][..., 0, :]
        attention = partial(_attend, context, text.sees_before(text.positions - 1), None, self._causal(places))
        starts = conditions[text.positions - 1], text.tokens[text.positions], text.positions
        states, keys_values = network(*starts, self.shared, attention)
        return Blocks(states, keys_values, context)

    def _further_blocks(self, text: Anchors, first: Blocks, cuts: Tensor, tokens: Tensor) -> Tensor:
        count, causal = len(cuts), self._causal(cuts)
        leads = causal[cuts, None].expand(-1, self.drafts, -1)
        sees_own, anchors = torch.cat([leads, causal.expand_as(leads)], dim=-1)[:, None], text.positions[:count]
        earlier = first.keys_values[:, :, :, :count]
        attention = partial(_attend, first.context, text.sees_before(anchors - 1), earlier, sees_own)
        conditions = first.states[torch.arange(count, device=cuts.device), cuts]
        return self.network(conditions, tokens, anchors, self.shared, attention)[0]

    def _causal(self, like: Tensor) -> Tensor:
        return like.new_ones((self.drafts, self.drafts), dtype=torch.bool).tril()

    def _block_losses(self, lesson: Lesson, states: Tensor, rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A loss for each block, and which of its slots follow a valid prefix."""
        normed = self.network.norm(states)
        losses, logits = lesson.losses(normed, rows)
        top, places = (logits.detach() - lesson.offsets).topk(min(RANKED_LOGITS, len(lesson.tokens)))
        is_label = lesson.tokens[places] == labels[..., None]
        valid = valid_prefixes(is_label[..., 0])
        counted = valid & (labels >= 0)
        classes = rank_classes(1 + (is_label.cumsum(dim=-1) == 0).sum(dim=-1))
        losses = losses + RANK_WEIGHT * rank_losses(self.network.rank_logits(normed, top), classes, counted)
        return (losses * counted * POSITION_WEIGHT ** torch.arange(self.drafts, device=rows.device)).sum(dim=1), valid


def _attend(
    context: Tensor, sees: Tensor, earlier: Tensor | None, sees_own: Tensor, layer: int, queries: Tensor, own: Tensor
) -> Tensor:
    own = own if earlier is None else torch.cat([earlier[layer], own], dim=3)
    return attend(queries, context[layer], own, sees[:, None], sees_own)


def valid_prefixes(is_right: Tensor) -> Tensor:
    """Which slots of [..., slots] come after right ones only."""
    return ((~is_right).cumsum(dim=-1) - (~is_right).long()) == 0


def rank_losses(logits: Tensor, classes: Tensor, counted: Tensor) -> Tensor:
    """A cross-entropy in which rare classes count more."""
    wanted = torch.nn.functional.one_hot(classes, len(BRANCHING))
    shares = ((wanted * counted[..., None]).flatten(0, -2).sum(dim=0) + 1) / (counted.sum() + len(BRANCHING))
    weights = shares.rsqrt()
    weights[-1] *= GIVING_UP_WEIGHT
    return -(wanted * weights * logits.float().log_softmax(dim=-1)).sum(dim=-1)
