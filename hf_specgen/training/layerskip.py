"""`train echo --layerskip`: early-exit fine-tuning (LayerSkip, arXiv 2404.16710). It changes a copy of the model.

Unlike in the paper, every exit learns the untuned model's whole prediction, which keeps the last layer close to it. A
step scores only three exits: ECHO's, a random one with a weight proportional to its depth, and the last layer.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from ..drafters.echo import LAYERSKIP_MARK
from ..runner.exits import Exits
from ..utils.machine import send
from .corpus import Corpus
from .distillation import Distillation, divergence
from .job import Job
from .recipe import Batch, Recipe
from .shards import Shard
from .target_states import states_after, teacher_of
from .texts import Text
from .tuned_model import save_tuned_model

MOST_DROPOUT = 0.05
LAST_LAYER_WEIGHT = 3  # times that of ECHO's exit


class LayerSkip(Recipe):
    default_batch_size = texts_per_pass = 1

    def __init__(self, job: Job, corpus: Corpus, exit_layer: int, full: bool, dtype: torch.dtype, base: str) -> None:
        super().__init__(job, corpus)
        self._exit_layer, self._dtype, self._base = exit_layer, dtype, base
        self.learning_rate = 2e-5 if full else 1e-3
        model = copy.deepcopy(job.model)
        if full:
            self.tuned = model.float().requires_grad_(True)
        else:
            from peft import LoraConfig, get_peft_model

            with job.seeded(2):
                self.tuned = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        self._exits, self._untuned = Exits(model.eval()), Exits(job.model)
        size = job.model(torch.zeros((1, 1), dtype=torch.long, device=job.model.device)).logits.shape[-1]
        self._distillation = Distillation(self._untuned, corpus.answer_counts(size))

    def read(self, texts: Sequence[Text]) -> list[Shard]:
        depth = self._untuned.depth
        found = states_after(self._untuned, texts, [depth])
        return [teacher_of(self._untuned, one[depth][self.corpus.shared_prefix : -1]) for one in found]

    def loss(self, batch: Batch) -> Tensor:
        depth, drawn = self._exits.depth, int(torch.randint(self._exits.depth, ())) + 1
        weights = {drawn: drawn / depth, self._exit_layer: 1.0, depth: LAST_LAYER_WEIGHT}
        rates = MOST_DROPOUT * (2 ** (torch.arange(depth) / max(depth - 1, 1)) - 1)
        dropped = set(torch.nonzero(torch.rand(depth) < rates)[:, 0].tolist())
        teacher = {name: torch.cat([one.states[name] for one in batch]) for name in batch[0].states}
        tokens, offsets, wanted = self._distillation.teach(teacher)
        losses = [
            weights[layer] * divergence(wanted, self._exits.logits(states, tokens) + offsets).mean()
            for layer, states in self._states(batch, sorted(weights), dropped).items()
        ]
        return torch.stack(losses).sum() / sum(weights.values())

    def _states(self, batch: Batch, layers: list[int], dropped: set[int]) -> dict[int, Tensor]:
        rows, first = [send(text.tokens[:-1], self._exits.device) for text, _ in batch], self.corpus.shared_prefix
        found = self._exits.states(pad_sequence(rows, batch_first=True), layers, dropped)
        return {
            layer: torch.cat([own[first : len(row)] for own, row in zip(states, rows, strict=True)])
            for layer, states in zip(layers, found, strict=True)
        }

    def measure(self, batch: Batch, is_trained: bool) -> dict[str, Tensor]:
        early, last = map(
            self._exits.logits, self._states(batch, [self._exit_layer, self._exits.depth], set()).values()
        )
        labels = [token for text, _ in batch for token in text.tokens[self.corpus.shared_prefix + 1 :]]
        return {
            "early agreement": early.argmax(dim=-1) == last.argmax(dim=-1),
            "loss of the last layer": cross_entropy(last, send(labels, last.device), reduction="none"),
        }

    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        model = self.tuned.merge_and_unload() if hasattr(self.tuned, "merge_and_unload") else self.tuned
        setattr(model.config, LAYERSKIP_MARK, self._exit_layer)
        save_tuned_model(self.job, model.to(self._dtype), self._base, training, overwrite)
