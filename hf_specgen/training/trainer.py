"""The training loop and the evaluation that all recipes share."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from time import monotonic
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from .batches import batches_from
from .job import Job
from .precision import fast_matmuls
from .recipe import Batch, Recipe
from .rotated_adam import RotatedAdam, can_rotate
from .trainer_state import TrainerState

TRAINING_TIME = 0.88
SECONDS_BETWEEN_CHECKPOINTS = 30.0
SAVING_SHARE = 0.03  # of the time; a large state is saved less often
SECONDS_BETWEEN_WAITS = 2.0  # for the device and the other processes, to read the loss and agree on the time
WARM_UP = 0.04
_END = 1 - 1e-9


def fit(job: Job, recipe: Recipe) -> None:
    """Trains the recipe.

    Progress is measured in steps or in time, whichever is further along, so that the learning rate has fully decayed
    when the time limit is reached.
    """
    trained = {name: weight for name, weight in recipe.named_parameters() if weight.requires_grad}
    if not trained:
        return
    shared, optimizer = job.accelerator.prepare(recipe, _optimizer(recipe, trained.values()))
    state = TrainerState(job, trained, optimizer)
    step, progress = state.load()
    batches, passes = batches_from(step, recipe)
    stride, count, next_save = 1 / recipe.steps, 1, monotonic() + SECONDS_BETWEEN_CHECKPOINTS
    first_step, first_time = step, monotonic()
    with job.bar("Training", 100, "%", int(100 * progress)) as bar:
        while progress < _END:
            results: list[Tensor] = []
            while len(results) < count and progress < _END:
                recipe.progress = middle = min(progress + stride / 2, 1.0)
                rate = (job.lr or recipe.learning_rate) * min(middle / WARM_UP, (1 - middle) / (1 - WARM_UP))
                with job.seeded(1, step, job.accelerator.process_index):
                    results.append(_step(job, shared, optimizer, rate, batches, passes))
                step, progress = step + 1, progress + stride
            loss = _checked_mean(job, results)
            job.accelerator.log({"loss": loss, "learning rate": rate}, step=step)
            seconds, left = (monotonic() - first_time) / (step - first_step), job.seconds_until(TRAINING_TIME)
            seconds, left, is_due = job.broadcast((seconds + 1e-9, left, monotonic() >= next_save))
            progress = progress if left > 0 else 1.0
            stride = max(1 / recipe.steps, (1 - progress) * seconds / max(left, seconds))
            count = max(int(min(SECONDS_BETWEEN_WAITS, SECONDS_BETWEEN_CHECKPOINTS) / seconds), 1)
            bar.advance(min(round(100 * progress), 100) - bar.done, f"step {step}, loss {loss:.3f}")
            if is_due or progress >= _END:
                start = monotonic()
                job.on_main(partial(state.save, step, progress))
                pause = SECONDS_BETWEEN_CHECKPOINTS and (monotonic() - start) / SAVING_SHARE
                next_save = start + max(SECONDS_BETWEEN_CHECKPOINTS, pause)
    job.accelerator.free_memory()


def _optimizer(recipe: Recipe, weights: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    settings: dict[str, Any] = {"betas": (0.9, 0.98), "weight_decay": recipe.weight_decay}
    weights = list(weights)
    if recipe.rotates_gradients and can_rotate(weights):
        return RotatedAdam(weights, **settings)
    return torch.optim.AdamW(weights, **settings, fused=weights[0].device.type in ("cpu", "cuda"))


def _step(job: Job, shared: Any, optimizer: Any, rate: float, batches: Iterator[Batch], passes: int) -> Tensor:
    """Returns the loss and the norm of the gradients, on the device."""
    accelerator, losses = job.accelerator, []
    for group in optimizer.param_groups:
        group["lr"] = rate
    with fast_matmuls():
        for index in range(passes):
            batch = next(batches)
            with accelerator.no_sync(shared) if index < passes - 1 else nullcontext(), torch.enable_grad():
                losses.append(shared(batch) / passes)
                accelerator.backward(losses[-1])
        norm = accelerator.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
    optimizer.zero_grad()
    return torch.stack([torch.stack(losses).detach().sum().float(), norm.float()])


def _checked_mean(job: Job, results: list[Tensor]) -> float:
    means = job.accelerator.reduce(torch.stack(results).mean(dim=0), "mean")
    if not means.isfinite().all():
        raise ValueError(
            "Training's gradients are not finite: lower `lr` or load the model in bfloat16, and pass `overwrite`."
        )
    return float(means[0])


@torch.no_grad()
def evaluate(job: Job, recipe: Recipe, is_trained: bool) -> dict[str, float]:
    """The held-out figures, for which each process takes a share of the texts."""
    texts = recipe.corpus.held_out[job.accelerator.process_index :: job.accelerator.num_processes]
    sums: list[tuple[str, float, int]] = []

    def measure() -> None:
        for first in range(0, len(texts), recipe.texts_per_pass):
            found = recipe.measure(recipe.batch_of(texts[first : first + recipe.texts_per_pass]), is_trained)
            sums.extend((name, one.double().sum().item(), one.numel()) for name, one in found.items())

    if type(recipe).measure is not Recipe.measure:
        with job.seeded(4), fast_matmuls():
            job.on_all(measure)
    totals: dict[str, tuple[float, int]] = {}
    for name, total, count in gather_object(sums):
        before = totals.get(name, (0.0, 0))
        totals[name] = (before[0] + total, before[1] + count)
    return {name: total / max(count, 1) for name, (total, count) in totals.items()}
