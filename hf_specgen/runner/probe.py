"""A short trial that shows whether a model gives its plain logits when drafts are scored and dropped.

Models differ in ways that no setting reveals: some ignore a mask or positions, and some keep state
that the cache does not rewind. So nothing is assumed from a model's name.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.tree import Tree
from ..hf import generate_call
from ..hf.config import text_config
from ..hf.placement import input_device
from .batch import Batch
from .padded_batch import PaddedBatch
from .split_batch import SplitBatch

logger = logging.getLogger(__name__)
PROMPT, STEPS, DECOYS = 3, 5, 5


class Probe:
    def __init__(self, model: Any, encoded: dict[str, Any] | None, padded: bool) -> None:
        """A `padded` prompt shows whether the model reads a padding mask as we do in building ours."""
        self._model, self._encoded, self._masked = model, encoded, int(padded)
        tokens = sample_tokens(model, PROMPT + STEPS + DECOYS)
        self._prompt, self._text, self._decoys = tokens[:PROMPT], tokens[PROMPT:-DECOYS], tokens[-DECOYS:]

    def passes(self, open_session: Callable[[generate_call.Call], Batch]) -> bool:
        try:
            return self._matches(open_session(self._call()))
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # whatever the model objects to, the answer is no
            logger.debug("%s failed the trial", type(self._model).__name__, exc_info=True)
            return False

    def _call(self) -> generate_call.Call:
        return generate_call.prepare_own_call(self._model, self._prompt, self._encoded, STEPS + 1, self._masked)

    def _plain_logits(self) -> Tensor:
        seen: list[Tensor] = []

        def record_and_force(_ids: Tensor, logits: Tensor) -> Tensor:
            seen.append(logits[0].clone())
            forced = torch.zeros_like(logits)
            forced[:, self._text[(len(seen) - 1) % STEPS]] = 1
            return forced

        call = self._call()
        call.processors.append(record_and_force)
        generate_call.decode_plainly(call)
        return torch.stack(seen)

    def _matches(self, session: Batch) -> bool:
        found = [session.prefill().logits[0]]
        session.keep([[0]])
        if isinstance(session, PaddedBatch):
            session.cursor.claimed_extra = 100_000
        for text in (self._text[:2], self._text[2:]):
            found.append(self._score(session, text, self._decoys, keep=True))
        if self._is_rounded() and not self._obeys_exactly(session):
            return False
        expected = self._plain_logits()
        errors = _relative_errors(torch.cat(found).to(expected), expected)
        logger.debug("%s on %s: errors %s", type(session).__name__, type(self._model).__name__, errors)
        # Rounding alone moves logits by several percent, and can send one token to other experts.
        return bool(errors[2:].median() < 0.25 if self._is_rounded() else errors.max() < 2e-4)

    def _is_rounded(self) -> bool:
        device = input_device(self._model).type
        return (
            torch.finfo(self._model.dtype).bits < 32
            or getattr(self._model, "is_quantized", False)
            or torch.is_autocast_enabled(device)
            or (device == "cuda" and torch.backends.cuda.matmul.allow_tf32)
        )

    def _score(self, session: Batch, text: list[int], decoys: list[int], keep: bool) -> Tensor:
        """The logits along `text`, scored beside decoys or, in a chain, ahead of them."""
        if session.branches:
            tree, node = Tree.chain([text[0], *decoys[:2]]), 0
            for token in decoys[2:]:
                tree.add(0, token)
            for token in text[1:]:
                node = tree.add(node, token)
        else:
            tree = Tree.chain([*text, *decoys[:2]])
        if isinstance(session, SplitBatch):  # some nodes early and out of order, and some that are never scored
            session.explore({0: Tree.chain([text[0], *decoys[3:]])})
            session.explore({0: Tree.chain(text[:2])})
        path = tree.follow(text[1:])
        logits = session.score([tree]).logits[0, path].float()
        session.keep([path if keep else []])
        return logits

    def _obeys_exactly(self, session: Batch) -> bool:
        """Checks that rounding cannot blur: other decoys change nothing, and other positions do."""
        text = self._text[:3]
        before = self._score(session, text, self._decoys, keep=False)
        if _relative_errors(self._score(session, text, self._decoys[::-1], keep=False), before).median() > 0.02:
            return False
        if not isinstance(session, PaddedBatch):
            return True
        session.position_shift = session.position_shift + 3
        return not torch.equal(self._score(session, text, self._decoys, keep=False), before)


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


def _relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    """For each step, the error as a share of how much the logits vary. Banned tokens are left out."""
    allowed = expected > -1e4
    found, expected = found.where(allowed | (found > -1e4), 0), expected.where(allowed, 0)
    return (found - expected).norm(dim=-1) / (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
