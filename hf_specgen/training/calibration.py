"""Runs a drafter with tables on held-out prompts, to measure it and to fit its mixture weights."""

from dataclasses import replace
from typing import Any

import torch

from ..checkpoints import Contents, save_drafter
from ..drafters.base import Settings
from ..drafters.retrieval import RetrievalDrafter
from ..drafters.retrieval.memory import MIXTURE_WEIGHTS
from .corpus import Corpus
from .job import Job
from .recipe import Recipe

CALIBRATION_PROMPTS, CALIBRATION_TOKENS, CALIBRATION_BUDGET = 12, 64, 16


def calibrate_and_save(
    recipe: Recipe, drafter: RetrievalDrafter, contents: Contents, training: dict[str, Any], overwrite: bool
) -> None:
    """Only the mixture weights are kept from the run: what it added to the tables is dropped."""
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
            bar.advance()
            if job.seconds_until(0.98) <= 0:
                break
