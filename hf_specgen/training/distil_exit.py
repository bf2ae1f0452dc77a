"""`train echo`: an exit adapter learns the frozen model's predictions from an early layer's hidden states.

The same predictions also fill the retrieval tables. That needs no further passes, and helps in rounds that skip the
inner loop.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checkpoints import Contents
from ..drafters.base import Settings
from ..drafters.echo import EchoDrafter
from ..drafters.echo.drafter import ADAPTER
from ..networks.exit_adapter import ExitAdapter, unit_size
from ..runner.exits import Exits
from ..utils.machine import send
from .calibration import CALIBRATION_BUDGET, calibrate_and_save
from .corpus import Corpus
from .distillation import Distillation, divergence
from .job import Job
from .padding import padded
from .recipe import Batch, Recipe
from .shards import Shard
from .target_states import states_after
from .texts import Text
from .warm_tables import observations_in, sum_predictions, warmed_memory

ROWS_PER_TEXT = 128  # positions in a step


class DistilExit(Recipe):
    learning_rate = 1.5e-3
    weight_decay = 0.1
    default_epochs = 6.0
    reuses_states = True  # the tables read them first

    def __init__(self, job: Job, corpus: Corpus, exit_layer: int) -> None:
        super().__init__(job, corpus)
        self._exit_layer, self._exits = exit_layer, Exits(job.model)
        self._sums = sum_predictions(self)
        self.tokens, (sample, _) = self._sums.observations, self.sample()
        size = self._exits.logits(sample["last"][:1].to(job.model.device)).shape[1]
        self._distillation = Distillation(self._exits, corpus.answer_counts(size))
        with job.seeded(2):
            self.adapter = ExitAdapter(width := sample["early"].shape[1], min(width, 1024))
        self._start_from_least_squares(sample)
        self.adapter.to(job.model.device)

    def read(self, texts: Sequence[Text]) -> list[Shard]:
        layers, found = (self._exit_layer, self._exits.depth), []
        for text, states in zip(texts, states_after(self._exits, texts, layers), strict=True):
            early, last = (states[layer][self.corpus.shared_prefix : -1] for layer in layers)
            seen = observations_in(text, self._exits.logits(padded(last))[: len(last)])
            found.append({"early": early.bfloat16(), "last": last.bfloat16(), **seen})
        return found

    @torch.no_grad()
    def _start_from_least_squares(self, seen: Shard) -> None:
        adapter, sample = self.adapter, slice(None, None, -(-len(seen["early"]) // 50_000))
        early, last = unit_size(seen["early"][sample]), unit_size(seen["last"][sample])
        adapter.mean.copy_(early.mean(dim=0))
        adapter.spread.copy_(early.std(dim=0, correction=0) + 1e-3)
        adapter.size.copy_(last.std(dim=0, correction=0) + 1e-3)
        features, wanted = adapter.features(early), last / adapter.size
        ridge = (0.01 * len(features) + 10) * torch.eye(features.shape[1])
        solution = torch.linalg.solve(features.T @ features + ridge, features.T @ (wanted - wanted.mean(dim=0)))
        adapter.direct.weight.copy_(solution.T)
        adapter.direct.bias.copy_(wanted.mean(dim=0))
        adapter.down.weight.zero_()

    def loss(self, batch: Batch) -> Tensor:
        early, last, likely = (torch.cat([one.states[name] for one in batch]) for name in ("early", "last", "tokens"))
        rows = torch.randint(len(early), (ROWS_PER_TEXT * len(batch),))
        early, last, likely = (one[send(rows.numpy(), one.device)] for one in (early, last, likely))
        tokens, offsets, wanted = self._distillation.teach({"last": last, "likely": likely})
        return divergence(wanted, self._exits.logits(self.adapter.train()(early.float()), tokens) + offsets).mean()

    def measure(self, batch: Batch, is_trained: bool) -> dict[str, Tensor]:
        ranks = []
        for _, states in batch:
            early = states["early"].float()
            best = self._exits.logits(self.adapter.eval()(early) if is_trained else early).topk(8).indices
            ranks.append(best == states["tokens"][:, :1])
        hits = torch.cat(ranks)
        return {"early agreement": hits[:, 0], "early agreement, top 8": hits.any(dim=1)}

    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        tensors = {name: one.cpu() for name, one in self.adapter.rounded_weights(ADAPTER).items()}
        contents = Contents(
            "echo", warmed_memory(self._sums, self.job.model) | tensors, {"exit_layer": self._exit_layer}
        )
        drafter = EchoDrafter(self.job.model, Settings(budget=CALIBRATION_BUDGET), contents, **contents.options)
        calibrate_and_save(self, drafter, contents, training, overwrite)
