"""`train diversed`: a head learns where the drafter may be trusted. The model and the drafter stay frozen."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..api.tasks import Attempt, Problem, Reward, attempt
from ..checkpoints import Contents, TargetIdentity, save_drafter
from ..checkpoints.networks import with_network
from ..core.stats import Totals
from ..networks.assembly import assemble
from ..networks.ensemble_head import SIGNS, EnsembleHead, EnsembleHeadConfig
from ..verifiers import EnsembleVerifier
from .corpus import Corpus, Text
from .ensemble_losses import bounded_loss, reward_loss, shift_within
from .job import Job
from .recipe import READING_TIME, Figures, Recipe, joined
from .rollouts import Recorder
from .shards import Shard, shards

ROWS, SAMPLES = 32, 4  # answers in a batch, and to each problem when there is a reward
STEPS = 400
WRITING = 0.8  # the share of the steps during which new answers come in
GAIN = 0.1  # of the offset and the signs, which act alone; the states' slopes act only as a mean
# Penalties, which fade as answers come in. The states are wide: a head could learn each reward's luck by heart.
SLOPE_PRIOR_WITH_REWARD, SLOPE_PRIOR, OFFSET_PRIOR = 2.0, 0.03, 0.03


@dataclass(frozen=True)
class Goal:
    """The most `reward` plus `acceptance` × overlap; or, without a reward, the most overlap within `divergence`."""

    reward: Reward | None
    acceptance: float
    divergence: float
    answer_tokens: int


class FitEnsembleHead(Recipe):
    learning_rate = 0.3

    def __init__(
        self, job: Job, corpus: Corpus, drafter: Any, goal: Goal, answers: Mapping[tuple[int, ...], str]
    ) -> None:
        super().__init__(job, corpus)
        self._drafter, self._goal, self._answers = drafter, goal, answers
        self._tokenizer = copy.deepcopy(job.tokenizer)  # padding may change it
        widths = (drafter.hidden_size, job.model.get_output_embeddings().in_features)
        self._config, width = EnsembleHeadConfig(*widths, reads_signs=True), sum(widths) + SIGNS
        self.direction = nn.Parameter(torch.zeros(width, device=job.model.device))
        self.offset = nn.Parameter(torch.zeros((), device=job.model.device))  # so the weight starts at a half
        self._centre, self._scale = torch.zeros_like(self.direction), torch.ones_like(self.direction)
        self.steps = STEPS * job.accelerator.num_processes  # they share the writing, and each takes every step

        self._incoming = shards(job, job.checkpoint / "answers", self._write, None, READING_TIME)
        self._written: list[Shard] = []
        self._take_in(1)
        features = self._seen["features"]
        if len(features) < 2:
            raise ValueError("The answers end before anything is drafted: use prompts that get longer answers.")
        self._centre, self._scale = features.mean(dim=0), (features.std(dim=0) + 1e-3) * width
        self._scale[-SIGNS:] /= width * GAIN

    def _take_in(self, tokens: float) -> None:
        count = len(self._written)
        while self.tokens < tokens and (shard := next(self._incoming, None)) is not None:
            self._written.append(shard)
            self.tokens += int(shard["lengths"].sum())
        if len(self._written) > count:
            self._seen = {name: one.to(self.direction) for name, one in joined(self._written).items()}

    def _write(self, index: int) -> Shard:
        samples, texts = (SAMPLES if self._goal.reward else 1), self.corpus.training
        chosen = [texts[(index * ROWS + row) // samples % len(texts)] for row in range(ROWS)]
        recorder = Recorder(len(self.direction))
        with self.job.seeded(3, index):
            return recorder.shard(self._attempt(chosen, self._verifier(recorder))[0], samples)

    def _attempt(self, texts: Sequence[Text], verifier: EnsembleVerifier) -> tuple[list[Attempt], Totals]:
        problems = [Problem(text.tokens, self._answers.get(tuple(text.tokens), "")) for text in texts]
        reward, length = self._goal.reward, self._goal.answer_tokens
        return attempt(self.job.model, self._tokenizer, problems, reward, length, 1.0, self._drafter, verifier)

    def _scores(self) -> Tensor:
        slopes = self.direction / self._scale
        return self._seen["features"] @ slopes - self._centre @ slopes + GAIN * self.offset

    def forward(self) -> Tensor:
        self._take_in(self.job.tokens * min(self.progress / WRITING, 1))
        size, answers = self.direction[:-SIGNS].square().mean(), len(self._seen["lengths"])
        if self._goal.reward is None:
            self._meet_limit()
            return bounded_loss(self._scores(), self._seen) + SLOPE_PRIOR * size / answers
        offsets = self.offset.square() + self.direction[-SIGNS:].square().sum()
        penalty = SLOPE_PRIOR_WITH_REWARD * size + OFFSET_PRIOR * offsets
        return reward_loss(self._scores(), self._seen, self._goal.acceptance) + penalty / answers

    @torch.no_grad()
    def _meet_limit(self) -> None:
        self.offset.add_(shift_within(self._goal.divergence, self._scores(), self._seen) / GAIN)

    def _head(self) -> EnsembleHead:
        slopes = self.direction.detach() / self._scale
        bias = GAIN * self.offset.detach() - self._centre @ slopes
        weights = {"summary.weight": slopes, "summary.bias": bias}
        rows = {name: torch.stack([torch.zeros_like(one), one]) for name, one in weights.items()}
        return assemble(EnsembleHead, self._config, rows, "the head")

    def _verifier(self, watcher: Recorder | None = None) -> EnsembleVerifier:
        return EnsembleVerifier._with_head(self._head(), "the head")._watched_by(watcher)

    def evaluate(self, is_trained: bool) -> Figures:
        """Before training, with lossless verification."""
        if is_trained and self._goal.reward is None and self.progress:  # not if it was resumed past its last step
            self._meet_limit()
        with self.job.seeded(4):
            attempts, totals = self._attempt(
                self.corpus.held_out, self._verifier() if is_trained else EnsembleVerifier(1)
            )
        figures = {"reward": sum(one.reward for one in attempts) / len(attempts)} if self._goal.reward else {}
        per_pass = totals.tokens / sum(one.passes for one in attempts)
        return {**figures, "tokens per pass": per_pass, "divergence": totals.divergence}

    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        training["text"] = "answers that the model and the drafter wrote together"
        contents = with_network(Contents("diversed", {}, training=training), self._head())
        save_drafter(contents, TargetIdentity.of(self.job.model), self.job.output, overwrite)
