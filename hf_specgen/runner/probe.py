"""A short run that shows whether a model gives its plain logits when drafts are scored and dropped.

Models differ in ways that no setting reveals: some ignore a mask or positions, and some keep state
that the cache does not rewind. So nothing is assumed from a model's name.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.protocols import ScoredTree
from ..core.tree import Tree
from ..hf import generate_call
from ..hf.config import text_config
from ..hf.placement import is_rounded
from .batch import Batch
from .flat_attention import CLAIMED_LENGTH
from .flat_batch import FlatBatch
from .padded_batch import PaddedBatch

logger = logging.getLogger(__name__)
PROMPT, STEPS, DECOYS = 3, 5, 5
# Rounding to 16 bits alone moves logits by several percent, and can send one token to other experts.
TOLERANCE, ROUNDED_TOLERANCE = 2e-4, 0.25


class Probe:
    """A made-up text is decoded plainly, and then scored again among decoys: tokens that it must not attend to."""

    def __init__(self, model: Any, encoded: dict[str, Any] | None, kind: type[Batch]) -> None:
        self._model, self._encoded = model, encoded
        self._masked = int(kind.branches)  # a padded prompt shows whether the model reads a padding mask as we do
        tokens = sample_tokens(model, PROMPT + STEPS + DECOYS)
        prompt, self._text, self._decoys = tokens[:PROMPT], tokens[PROMPT:-DECOYS], tokens[-DECOYS:]
        # In a flat pass, another sequence goes before the text, to show whether the model mixes the two.
        self._prompts = [prompt] if kind.is_padded else [self._decoys[:PROMPT], prompt]
        self._key = len(self._prompts) - 1

    def passes(self, open_batch: Callable[[generate_call.Call], Batch]) -> bool:
        return holds(lambda: self._matches(open_batch(self._call())), type(self._model).__name__)

    def _call(self) -> generate_call.Call:
        return generate_call.prepare_own_call(self._model, self._prompts, self._encoded, STEPS + 1, self._masked)

    def _plain_logits(self) -> Tensor:
        seen: list[Tensor] = []

        def record_and_force(_ids: Tensor, logits: Tensor) -> Tensor:
            seen.append(logits[-1].clone())
            forced = torch.zeros_like(logits)
            forced[:, self._text[(len(seen) - 1) % STEPS]] = 1
            return forced

        call = self._call()
        call.processors.append(record_and_force)
        generate_call.decode_plainly(call)
        return torch.stack(seen)

    def _matches(self, batch: Batch) -> bool:
        found = [read_prompts(batch)[self._key].logits]
        if isinstance(batch, PaddedBatch):
            batch.cursor.claimed_extra = CLAIMED_LENGTH
        for text in (self._text[:2], self._text[2:]):
            found.append(self._score(batch, text, self._decoys, commit=True))
        if is_rounded(self._model) and not self._obeys_exactly(batch):
            return False
        expected = self._plain_logits()
        errors = relative_errors(torch.cat(found).to(expected), expected)
        logger.debug("%s on %s: errors %s", type(batch).__name__, type(self._model).__name__, errors)
        return bool(errors[2:].median() < ROUNDED_TOLERANCE if is_rounded(self._model) else errors.max() < TOLERANCE)

    def _score(self, batch: Batch, text: list[int], decoys: list[int], commit: bool) -> Tensor:
        """The logits along `text`, which is scored beside decoys or, in a chain, ahead of them."""
        if batch.branches:
            tree, node = Tree.chain([text[0], *decoys[:2]]), 0
            for token in decoys[2:]:
                tree.add(0, token)
            for token in text[1:]:
                node = tree.add(node, token)
        else:
            tree = Tree.chain([*text, *decoys[:2]])
        trees = {0: Tree.chain(decoys[:2]), self._key: tree}
        path = tree.follow(text[1:])
        batch.prepare_probe(trees)
        logits = batch.score(trees)[self._key].logits[path].float()
        batch.commit({0: [], self._key: path if commit else []})
        return logits

    def _obeys_exactly(self, batch: Batch) -> bool:
        """For 16 bits, where rounding blurs the comparison with plain decoding.

        Changing the decoys must leave the logits unchanged, and shifting the position ids must change them.
        """
        text = self._text[:3]
        before = self._score(batch, text, self._decoys, commit=False)
        if relative_errors(self._score(batch, text, self._decoys[::-1], commit=False), before).median() > 0.02:
            return False
        if not isinstance(batch, FlatBatch | PaddedBatch):
            return True
        batch.shift_positions(3)
        return not torch.equal(self._score(batch, text, self._decoys, commit=False), before)


def holds(check: Callable[[], bool], subject: str = "A model") -> bool:
    """Whatever the model objects to, the answer is no. Lack of memory says nothing about the model."""
    try:
        return check()
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception:
        logger.debug("%s failed a probe", subject, exc_info=True)
        return False


def read_prompts(batch: Batch) -> dict[int, ScoredTree]:
    """Prefill all the rows of a call of our own, outside any engine."""
    batch.prefill()
    roots = {batch.add(prompt, len(prompt) + 1): Tree.root(prompt[-1]) for prompt in batch.call.prompts()}
    scored = batch.score(roots, {key: count for key in roots if (count := batch.unread(key))})
    batch.commit({key: [0] for key in roots})
    return scored


def sample_tokens(model: Any, count: int) -> list[int]:
    """Ordinary tokens, different where the vocabulary allows, chosen without the global generator."""
    config = text_config(model)
    special = {
        value
        for owner in (model.config, config)
        for name, value in vars(owner).items()
        if "token_i" in name and type(value) is int
    }
    size = min(config.vocab_size, 2000)
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0), device="cpu").tolist()
    tokens = [token for token in order if token not in special] or order
    return [tokens[index % len(tokens)] for index in range(count)]


def relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    """For each step, the error as a share of how much the logits vary. Banned tokens are left out."""
    allowed = expected > -1e4
    found, expected = found.where(allowed | (found > -1e4), 0), expected.where(allowed, 0)
    return (found - expected).norm(dim=-1) / (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
