"""A model's likeliest next tokens, as plain Python numbers."""

import torch
from torch import Tensor

Prediction = tuple[tuple[int, ...], tuple[float, ...]]  # tokens, likeliest first, and their probabilities
BLOCK = 128
POOL = 24  # the tokens beyond these hold too little probability to be worth summing


def top_predictions(logits: Tensor, count: int) -> list[Prediction]:
    """For each row of [rows, vocabulary]. Probabilities are relative to the `POOL` likeliest tokens."""
    rows, size = logits.shape
    pool = min(max(POOL, count), size)
    logits = logits.float()
    if size < 4 * pool * BLOCK or not logits.is_cpu:
        values, tokens = logits.topk(pool)
    else:
        # `topk` is not vectorised on a CPU but `amax` is, and the best tokens lie in the best blocks.
        if size % BLOCK:
            logits = torch.nn.functional.pad(logits, (0, -size % BLOCK), value=-torch.inf)
        blocks = logits.reshape(rows, -1, BLOCK)
        best = blocks.amax(dim=-1).topk(pool).indices
        values, places = blocks[torch.arange(rows)[:, None], best].flatten(1).topk(pool)
        tokens = (best.gather(1, places // BLOCK) * BLOCK + places % BLOCK).clamp_(max=size - 1)
    probabilities = values.softmax(dim=-1)[:, :count].nan_to_num_()
    return list(zip(map(tuple, tokens[:, :count].tolist()), map(tuple, probabilities.tolist()), strict=True))
