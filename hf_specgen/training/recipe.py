"""What each training method provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .corpus import Corpus
from .job import Job
from .migration import states_of_version_1
from .precision import fast_matmuls, mixed_precision
from .shards import Shard, joined
from .target_states import TargetStates
from .texts import Text

FEWEST_STEPS = 16
SAMPLE_TOKENS = 8192


class ReadText(NamedTuple):
    text: Text
    states: Shard  # from `Recipe.read`


Batch = Sequence[ReadText]


class Recipe(nn.Module, ABC):
    """One training method. The trainer fits the parameters that require grad."""

    learning_rate = 0.0
    weight_decay = 0.0
    default_epochs = 1.0
    default_batch_size = 4  # texts in a step, over all processes
    texts_per_pass = 4  # the most that a process holds at once; the gradients of further ones are accumulated
    rotates_gradients = False  # whether narrow layers are trained with `RotatedAdam`

    def __init__(self, job: Job, corpus: Corpus) -> None:
        super().__init__()
        self.job, self.corpus = job, corpus
        processes = job.accelerator.num_processes
        self.batch_size = job.batch_size or -(-self.default_batch_size // processes) * processes
        self.steps = max(
            round((job.epochs or self.default_epochs) * len(corpus.training) / self.batch_size), FEWEST_STEPS
        )
        self.tokens = corpus.training.token_count  # that it was trained on
        self.progress = 0.0  # from 0 to 1; the trainer sets it before each step

    def read(self, texts: Sequence[Text]) -> list[Shard]:
        """What the loss needs from the frozen target, for each text."""
        return [{} for _ in texts]

    def loss(self, batch: Batch) -> Tensor:
        """It may draw from torch's generator, which the trainer seeds. It should never wait for the device."""
        raise NotImplementedError

    def measure(self, batch: Batch, is_trained: bool) -> dict[str, Tensor]:
        """The values whose means are the held-out figures. It is called before and after training."""
        return {}

    @abstractmethod
    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        """Writes the result to the output folder. It may add figures to `training["held_out"]`."""

    def forward(self, batch: Batch) -> Tensor:
        with mixed_precision(self.job.model.device):
            return self.loss(batch)

    def batch_of(self, texts: Sequence[Text]) -> Batch:
        return list(map(ReadText, texts, self._read(texts)))

    @cached_property
    def states(self) -> TargetStates:
        return TargetStates(self.job, self.corpus.training, self._read, self.reuses_states)

    @property
    def reuses_states(self) -> bool:
        return self.steps * self.batch_size >= 1.5 * len(self.corpus.training)

    def _read(self, texts: Sequence[Text]) -> list[Shard]:
        with torch.no_grad(), fast_matmuls():
            return self.read(texts)

    def sample(self) -> tuple[Shard, Tensor]:
        """The states and the tokens of the first few texts, from which a recipe takes statistics."""
        texts = self.corpus.training
        states, count = states_of_version_1(self.job.checkpoint)
        if not count:
            count = int((texts.spans[:, 1].cumsum(dim=0) < SAMPLE_TOKENS).sum()) + 1
            states = joined([self._read([text])[0] for text in texts[:count]])
        return states, texts[:count].shard()["tokens"].long()
