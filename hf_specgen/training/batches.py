"""The order of the training texts, and each process's share of them."""

from collections.abc import Iterator
from functools import partial
from itertools import count

import torch
from torch.utils.data import DataLoader, Sampler

from .recipe import Batch, ReadText, Recipe
from .target_states import TargetStates
from .texts import Texts


class _Epochs(Sampler[int]):
    """Shuffled epochs without end. The order depends only on the seed, so a resumed run can start anywhere in it."""

    def __init__(self, size: int, seed: int, start: int) -> None:
        self._size, self._seed, self._start = size, seed, start

    def __iter__(self) -> Iterator[int]:
        first, skipped = divmod(self._start, self._size)
        for epoch in count(first):
            generator = torch.Generator().manual_seed(hash((self._seed, epoch)) % 2**63)
            yield from torch.randperm(self._size, generator=generator)[skipped:].tolist()
            skipped = 0


def _batch(texts: Texts, states: TargetStates, indices: list[int]) -> Batch:
    return list(map(ReadText, (texts[index] for index in indices), states.of(indices)))


def batches_from(step: int, recipe: Recipe) -> tuple[Iterator[Batch], int]:
    """This process's batches from that step on, and how many of them make one step."""
    job, size = recipe.job, len(recipe.corpus.training)
    share = recipe.batch_size // job.accelerator.num_processes
    together = max(count for count in range(1, recipe.texts_per_pass + 1) if share % count == 0)
    loader: DataLoader[int] = DataLoader(
        range(size),  # type: ignore[arg-type]
        batch_size=together,
        sampler=_Epochs(size, job.seed, step * recipe.batch_size),
        collate_fn=partial(_batch, recipe.corpus.training, recipe.states),
        generator=torch.Generator(),  # or it would draw from the caller's
    )
    return iter(job.accelerator.prepare_data_loader(loader, device_placement=False)), share // together
