"""`train diversed`: a head learns the mixture weight for each token. The model and the drafter stay frozen."""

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
from ..networks.ensemble_head import RISK_FEATURES, EnsembleHead, EnsembleHeadConfig
from ..verifiers import EnsembleVerifier
from .corpus import Corpus
from .ensemble_losses import bounded_loss, reward_loss, shift_within
from .job import Job
from .recipe import Batch, Recipe
from .rollouts import Recorder
from .shards import Shard, joined, shards
from .texts import Text

ROWS, SAMPLES = 32, 4  # answers per batch, and answers per problem when there is a reward
STEPS = 400
GENERATION_TIME = 0.7  # the fraction of a time limit after which no new answers are generated
GENERATION_SHARE = 0.8  # new answers are generated during this fraction of the steps
GAIN = 0.1  # scales the offset and the risk features, which are summed; the hidden states' terms are averaged instead
# L2 penalties, divided by the number of answers. The hidden states have so many features that without a penalty the
# head could memorise the noise in the rewards.
SLOPE_PRIOR_WITH_REWARD, SLOPE_PRIOR, OFFSET_PRIOR = 2.0, 0.03, 0.03


@dataclass(frozen=True)
class Goal:
    """Maximise `reward` + `acceptance` × overlap or, without a reward, maximise the overlap within `divergence`."""

    reward: Reward | None
    acceptance: float
    divergence: float
    answer_tokens: int


class FitEnsembleHead(Recipe):
    """Each step takes all answers so far, which are small, instead of the batch of prompts that it is given."""

    learning_rate = 0.3
    texts_per_pass = ROWS
    reuses_states = False

    def __init__(
        self, job: Job, corpus: Corpus, drafter: Any, goal: Goal, answers: Mapping[tuple[int, ...], str]
    ) -> None:
        super().__init__(job, corpus)
        self._drafter, self._goal, self._answers = drafter, goal, answers
        self._tokenizer = copy.deepcopy(job.tokenizer)  # a copy, because padding may set its pad token
        widths = (drafter.hidden_size, job.model.get_output_embeddings().in_features)
        self._config, width = EnsembleHeadConfig(*widths, reads_signs=True), sum(widths) + RISK_FEATURES
        self.direction = nn.Parameter(torch.zeros(width, device=job.model.device))
        # Zero, so that the mixture weight starts at 0.5.
        self.offset = nn.Parameter(torch.zeros((), device=job.model.device))
        self._centre, self._scale = torch.zeros_like(self.direction), torch.ones_like(self.direction)
        self.steps, self.tokens = STEPS, 0

        self._incoming = shards(job, job.checkpoint.folder / "answers", self._write, None, GENERATION_TIME)
        self._written: list[Shard] = []
        self._generate_until(1)
        features = self._seen["features"]
        if len(features) < 2:
            raise ValueError("The answers end before anything is drafted: use prompts that get longer answers.")
        self._centre, self._scale = features.mean(dim=0), (features.std(dim=0) + 1e-3) * width
        self._scale[-RISK_FEATURES:] /= width * GAIN

    def _generate_until(self, tokens: float) -> None:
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

    def forward(self, batch: Batch) -> Tensor:
        """In float32, and so is the text that it generates."""
        return self.loss(batch)

    def _scores(self) -> Tensor:
        slopes = self.direction / self._scale
        return self._seen["features"] @ slopes - self._centre @ slopes + GAIN * self.offset

    def loss(self, batch: Batch) -> Tensor:
        self._generate_until(self.job.tokens * min(self.progress / GENERATION_SHARE, 1))
        size, answers = self.direction[:-RISK_FEATURES].square().mean(), len(self._seen["lengths"])
        if self._goal.reward is None:
            self._meet_limit()
            return bounded_loss(self._scores(), self._seen) + SLOPE_PRIOR * size / answers
        offsets = self.offset.square() + self.direction[-RISK_FEATURES:].square().sum()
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

    def measure(self, batch: Batch, is_trained: bool) -> dict[str, Tensor]:
        """The figure before training is measured with lossless verification."""
        verifier = self._verifier() if is_trained else EnsembleVerifier(1)
        attempts, totals = self._attempt([text for text, _ in batch], verifier)
        figures = {"reward": torch.tensor([one.reward for one in attempts])} if self._goal.reward else {}
        passes = sum(one.passes for one in attempts)
        return figures | {
            "tokens per pass": torch.full((passes,), totals.tokens / passes),
            "divergence": torch.full((totals.tokens,), totals.divergence),
        }

    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        training["text"] = "answers that the model and the drafter wrote together"
        contents = with_network(Contents("diversed", {}, training=training), self._head())
        save_drafter(contents, TargetIdentity.of(self.job.model), self.job.output, overwrite)
