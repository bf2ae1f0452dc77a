"""The training loop that all recipes share."""

import math
from functools import partial
from time import monotonic

import torch

from .job import Job
from .precision import fast_matmuls
from .recipe import Recipe
from .trainer_state import load_state, save_state

TRAINING_TIME = 0.88
SECONDS_BETWEEN_CHECKPOINTS = 30.0
WARM_UP = 0.04


def fit(job: Job, recipe: Recipe) -> None:
    """Trains the recipe.

    Progress is measured in steps or in time, whichever is further along, so that the learning rate has fully decayed
    when the time limit is reached.
    """
    trained = {name: weight for name, weight in recipe.named_parameters() if weight.requires_grad}
    if not trained:
        return
    accelerator, path = job.accelerator, job.checkpoint.trainer_state
    steps = -(-recipe.steps // accelerator.num_processes)
    optimizer = recipe.optimizer(trained.values(), betas=(0.9, 0.98), weight_decay=recipe.weight_decay)
    step, progress = 0, 0.0
    if job.broadcast(path.exists()):
        step, progress = job.on_all(partial(load_state, path, trained, optimizer))
    shared, optimizer = accelerator.prepare(recipe, optimizer)

    saved = monotonic()
    with job.bar("Training", 100, "%", int(100 * progress)) as bar:
        while progress < 1 - 1e-9:
            start = monotonic()
            recipe.progress = middle = progress + 0.5 / steps
            for group in optimizer.param_groups:
                group["lr"] = recipe.learning_rate * max(min(middle / WARM_UP, (1 - middle) / (1 - WARM_UP)), 0.0)
            with job.seeded(1, step, accelerator.process_index), torch.enable_grad(), fast_matmuls():
                loss = shared()
                accelerator.backward(loss)
            if not math.isfinite(accelerator.clip_grad_norm_(trained.values(), 1.0)):
                raise ValueError("Training gave gradients that are not finite: load the model in float32 or bfloat16.")
            optimizer.step()
            optimizer.zero_grad()
            spent, left = monotonic() - start, max(job.seconds_until(TRAINING_TIME), 0.0)
            step += 1
            progress = job.broadcast(progress + max(1 / steps, (1 - progress) * spent / (spent + left + 1e-9)))
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            bar.update(min(round(100 * progress), 100) - bar.n)
            if job.broadcast(monotonic() - saved >= SECONDS_BETWEEN_CHECKPOINTS or progress >= 1 - 1e-9):
                job.on_main(partial(save_state, path, trained, optimizer, step, progress))
                saved = monotonic()
    accelerator.free_memory()
