"""A text that a tiny model learns in seconds, and that no drafter can go on without the state before the root."""

import torch

SYMBOLS, FIRST = 6, 10
_NEXT = torch.stack([torch.randperm(SYMBOLS, generator=torch.Generator().manual_seed(row)) for row in range(SYMBOLS)])


def texts(rows, length):
    """Each token follows from the two before it."""
    columns = list(torch.randint(SYMBOLS, (2, rows)))
    while len(columns) < length:
        columns.append(_NEXT[columns[-2], columns[-1]])
    return torch.stack(columns, dim=1) + FIRST


def fit(modules, loss, steps=150):
    weights = list({id(one): one for module in modules for one in module.requires_grad_(True).parameters()}.values())
    optimizer = torch.optim.Adam(weights, 4e-3)
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        for _ in range(steps):
            optimizer.zero_grad()
            loss(texts(24, 16)).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()


def cross_entropy(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def share_accepted(model, drafter):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        ids = texts(8, 4)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 12}
    assert torch.equal(model.generate(**inputs, assistant_model=drafter), model.generate(**inputs))
    return drafter.stats.accepted / drafter.stats.drafted
