"""What each training method provides, and the steps that several share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints import Contents, save_drafter
from ..drafters.base import Settings
from ..drafters.retrieval import RetrievalDrafter
from ..drafters.retrieval.memory import MIXTURE_WEIGHTS
from .corpus import Corpus, Text
from .job import Job
from .precision import fast_matmuls
from .shards import Shard, mark_last, shards

Figures = dict[str, float]
READ_TOGETHER = 8
READING_TIME = 0.7
CALIBRATION_PROMPTS, CALIBRATION_TOKENS, CALIBRATION_BUDGET = 12, 64, 16


class Recipe(nn.Module, ABC):
    """One training method. `forward` returns a step's loss, and the trainer fits the parameters that require grad."""

    learning_rate = 0.0
    weight_decay = 0.0
    optimizer: Any = torch.optim.AdamW

    def __init__(self, job: Job, corpus: Corpus) -> None:
        super().__init__()
        self.job, self.corpus = job, corpus
        self.steps = 0  # in total; with several processes they are divided among them
        self.tokens = 0  # the number of training tokens
        self.progress = 0.0  # from 0 to 1; the trainer sets it before each step

    def forward(self) -> Tensor:
        """Batches are drawn from torch's generator, which the trainer seeds for each step and process."""
        raise NotImplementedError

    def evaluate(self, is_trained: bool) -> Figures:
        """Figures on the held-out text. It is called before and after training."""
        return {}

    @abstractmethod
    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        """Writes the result to the output folder. It may add figures to `training["held_out"]`."""


def read_texts(job: Job, name: str, texts: Sequence[Text], read: Callable[[Text], Shard]) -> Shard:
    """Applies `read` to as many texts as the time limit allows, and concatenates the results."""

    def make(index: int) -> Shard:
        with torch.no_grad(), fast_matmuls():
            return joined([read(text) for text in texts[index * READ_TOGETHER : (index + 1) * READ_TOGETHER]])

    count, found, folder = -(-len(texts) // READ_TOGETHER), [], job.checkpoint.folder / name
    # Once training has started, a resumed run must use the same texts, so no more are read.
    until = None if job.broadcast(job.checkpoint.trainer_state.exists()) else READING_TIME
    with job.bar(f"Reading {name} text", count, "batch") as bar:
        for shard in shards(job, folder, make, count, until):
            found.append(shard)
            bar.update()
    job.on_main(lambda: mark_last(folder, len(found) - 1))
    return joined(found)


def joined(parts: list[Shard]) -> Shard:
    return {name: torch.cat([part[name] for part in parts]).cpu() for name in parts[0]}


def calibrate_and_save(
    recipe: Recipe, drafter: RetrievalDrafter, contents: Contents, training: dict[str, Any], overwrite: bool
) -> None:
    """Runs the drafter on held-out prompts to measure it and fit its mixture weights, and then saves it.

    Only the mixture weights are kept from this run: what it added to the tables is dropped.
    """
    job = recipe.job
    untrained = RetrievalDrafter(job.model, Settings(budget=CALIBRATION_BUDGET))
    _calibrate(job, recipe.corpus, [untrained, drafter])
    figure = {"before": untrained.stats.tokens_per_pass, "after": drafter.stats.tokens_per_pass}
    training["held_out"][f"tokens per pass at budget {CALIBRATION_BUDGET}"] = figure
    tensors = contents.tensors | {MIXTURE_WEIGHTS: drafter.memory.tensors()[MIXTURE_WEIGHTS]}
    save_drafter(replace(contents, tensors=tensors, training=training), drafter.made_for, job.output, overwrite)


def _calibrate(job: Job, corpus: Corpus, drafters: list[RetrievalDrafter]) -> None:
    texts = corpus.held_out[:CALIBRATION_PROMPTS]
    with job.bar("Calibrating", len(texts), "prompt") as bar:
        for text in texts:
            ids = torch.tensor([text.tokens[: text.prompt_length]], device=job.model.device)
            room = min(CALIBRATION_TOKENS, len(text.tokens) - text.prompt_length)
            settings = {"max_new_tokens": room, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
            for drafter in drafters:
                job.model.generate(ids, attention_mask=torch.ones_like(ids), assistant_model=drafter, **settings)
            bar.update()
            if job.seconds_until(0.98) <= 0:
                break
