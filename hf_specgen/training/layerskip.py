"""`train echo --layerskip`: early-exit fine-tuning (LayerSkip, arXiv 2404.16710). It changes a copy of the model.

Unlike in the paper, a step computes the loss at only three exits (ECHO's, a random one, and the last layer), because
each exit costs a pass through the output head. ECHO's exit has the same weight as the last layer, and the random exit's
weight is proportional to its depth.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from ..drafters.echo import LAYERSKIP_MARK
from ..runner.exits import Exits
from .corpus import Corpus, Text
from .job import Job
from .recipe import Figures, Recipe
from .tuned_model import save_tuned_model

TOKENS_PER_STEP = 384
MOST_DROPOUT = 0.2


class LayerSkip(Recipe):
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
        self._exits = Exits(model.eval())
        self.tokens = sum(len(text.tokens) - 1 - corpus.shared_prefix for text in corpus.training)
        self.steps = max(self.tokens // TOKENS_PER_STEP, 16)
        self._by_length = sorted(corpus.training, key=lambda text: len(text.tokens))

    def forward(self) -> Tensor:
        depth = self._exits.depth
        first = int(torch.randint(len(self._by_length), ()))  # texts of similar length need little padding
        texts = self._by_length[first:][: max(1, round(TOKENS_PER_STEP / len(self._by_length[first].tokens)))]
        weights = {(drawn := int(torch.randint(depth, ())) + 1): drawn, self._exit_layer: depth, depth: depth}
        rates = MOST_DROPOUT * (2 ** (torch.arange(depth) / max(depth - 1, 1)) - 1)
        dropped = set(torch.nonzero(torch.rand(depth) < rates)[:, 0].tolist())
        logits, labels = self._predict(texts, sorted(weights), dropped)
        losses = [weights[layer] * cross_entropy(found, labels) for layer, found in logits.items()]
        return torch.stack(losses).sum() / sum(weights.values())

    def _predict(self, texts: list[Text], layers: list[int], dropped: set[int]) -> tuple[dict[int, Tensor], Tensor]:
        rows = [torch.tensor(text.tokens, device=self.job.model.device) for text in texts]
        labels = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=-1)
        labels[:, : self.corpus.shared_prefix] = -1
        states = self._exits.states(pad_sequence([row[:-1] for row in rows], batch_first=True), layers, dropped)
        logits = {layer: self._exits.logits(one[labels >= 0]) for layer, one in zip(layers, states, strict=True)}
        return logits, labels[labels >= 0]

    @torch.no_grad()
    def evaluate(self, is_trained: bool) -> Figures:
        agreed, losses = [], []
        for text in self.corpus.held_out:
            logits, labels = self._predict([text], [self._exit_layer, self._exits.depth], set())
            early, last = logits.values()
            agreed.append(early.argmax(dim=-1) == last.argmax(dim=-1))
            losses.append(cross_entropy(last, labels, reduction="none"))
        return {
            "early agreement": torch.cat(agreed).float().mean().item(),
            "loss of the last layer": torch.cat(losses).mean().item(),
        }

    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        model = self.tuned.merge_and_unload() if hasattr(self.tuned, "merge_and_unload") else self.tuned
        setattr(model.config, LAYERSKIP_MARK, self._exit_layer)
        save_tuned_model(self.job, model.to(self._dtype), self._base, training, overwrite)
