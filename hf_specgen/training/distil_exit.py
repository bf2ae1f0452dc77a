"""`train echo`: an exit adapter learns the frozen model's predictions from an early layer's hidden states.

The same predictions also fill the retrieval tables. That needs no further passes, and helps in rounds that skip the
inner loop.
"""

from typing import Any

import torch
from torch import Tensor

from ..checkpoints import Contents
from ..drafters.base import Settings
from ..drafters.echo import EchoDrafter
from ..drafters.echo.drafter import ADAPTER
from ..networks.exit_adapter import ExitAdapter, unit_size
from ..runner.exits import Exits
from .corpus import Corpus, Text
from .job import Job
from .recipe import CALIBRATION_BUDGET, Figures, Recipe, calibrate_and_save, read_texts
from .shards import Shard
from .warm_tables import observations_in, warmed_memory

BATCH, EPOCHS = 256, 6
RANDOM_TOKENS = 1024  # each step's softmax covers this many random tokens plus each position's top tokens


class DistilExit(Recipe):
    learning_rate = 1.5e-3
    weight_decay = 0.1

    def __init__(self, job: Job, corpus: Corpus, exit_layer: int) -> None:
        super().__init__(job, corpus)
        self._exit_layer, self._exits = exit_layer, Exits(job.model)
        self._held_out = read_texts(job, "held-out", corpus.held_out, self._read)
        self._seen = read_texts(job, "training", corpus.training, self._read)
        self.tokens, width = self._seen["early"].shape
        self.steps = max(EPOCHS * self.tokens // BATCH, 16)
        self._vocabulary = self._exits.logits(self._seen["last"][:1].to(job.model.device)).shape[1]
        with job.seeded(2):
            self.adapter = ExitAdapter(width, min(width, 1024))
        self._start_from_least_squares()
        self.adapter.to(job.model.device)

    def _read(self, text: Text) -> Shard:
        ids = torch.tensor([text.tokens], device=self.job.model.device)
        states = self._exits.states(ids, [self._exit_layer, self._exits.depth])
        early, last = (one[0, self.corpus.shared_prefix : -1] for one in states)
        return {"early": early.bfloat16(), "last": last.bfloat16(), **observations_in(text, self._exits.logits(last))}

    @torch.no_grad()
    def _start_from_least_squares(self) -> None:
        adapter, sample = self.adapter, slice(None, None, -(-self.tokens // 50_000))
        early, last = unit_size(self._seen["early"][sample]), unit_size(self._seen["last"][sample])
        adapter.mean.copy_(early.mean(dim=0))
        adapter.spread.copy_(early.std(dim=0, correction=0) + 1e-3)
        adapter.size.copy_(last.std(dim=0, correction=0) + 1e-3)
        features, wanted = adapter.features(early), last / adapter.size
        ridge = (0.01 * len(features) + 10) * torch.eye(features.shape[1])
        solution = torch.linalg.solve(features.T @ features + ridge, features.T @ (wanted - wanted.mean(dim=0)))
        adapter.direct.weight.copy_(solution.T)
        adapter.direct.bias.copy_(wanted.mean(dim=0))
        adapter.down.weight.zero_()

    def forward(self) -> Tensor:
        chosen, device = torch.randint(self.tokens, (BATCH,)), self.job.model.device
        early, last, likely = (self._seen[name][chosen].to(device) for name in ("early", "last", "tokens"))
        tokens = torch.cat([likely.flatten(), torch.randint(self._vocabulary, (RANDOM_TOKENS,)).to(device)]).unique()
        with torch.no_grad():
            wanted = self._exits.logits(last, tokens).log_softmax(dim=-1)
        found = self._exits.logits(self.adapter.train()(early.float()), tokens).log_softmax(dim=-1)
        return (wanted.exp() * (wanted - found)).sum(dim=-1).mean()

    @torch.no_grad()
    def evaluate(self, is_trained: bool) -> Figures:
        ranks = []
        for early, likely in zip(*(self._held_out[name].split(BATCH) for name in ("early", "tokens")), strict=True):
            states = early.to(self.job.model.device).float()
            best = self._exits.logits(self.adapter.eval()(states) if is_trained else states).topk(8).indices
            ranks.append(best.cpu() == likely[:, :1])
        hits = torch.cat(ranks).float()
        return {"early agreement": hits[:, 0].mean().item(), "early agreement, top 8": hits.sum(dim=1).mean().item()}

    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        tensors = {name: one.cpu() for name, one in self.adapter.rounded_weights(ADAPTER).items()}
        contents = Contents(
            "echo", warmed_memory(self._seen, self.job.model) | tensors, {"exit_layer": self._exit_layer}
        )
        drafter = EchoDrafter(self.job.model, Settings(budget=CALIBRATION_BUDGET), contents, **contents.options)
        calibrate_and_save(self, drafter, contents, training, overwrite)
