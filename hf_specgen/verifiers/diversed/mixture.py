"""DIVERSED's mixture of two distributions, and a logits processor that samples from it in a plain `generate`."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessor

from ...runner.cached_lm import CachedLM

BANNED = -1e4  # some processors ban with a huge finite number
NEGLIGIBLE = 1e-30  # a smaller probability can round to 0 once it is weighted


class EnsembleLogitsProcessor(LogitsProcessor):
    """DIVERSED's mixture (arXiv 2604.07622): `weight` × the target + (1 - `weight`) × a draft model. Lossy.

    `EnsembleVerifier` gets its speed from this mixture. As a processor it runs the draft model at every
    step, which is slower than plain decoding. Tokens that earlier processors ruled out, with a score
    below -10,000, stay so. A mere bias moves only the target's share.

    Args:
        draft_model: A decoder-only model with the target's tokenizer.
        weight: The target's share, from 0 to 1.
        attention_mask: That of the prompts, if they are padded.
    """

    def __init__(self, draft_model: Any, weight: float = 0.5, attention_mask: Tensor | None = None) -> None:
        if not isinstance(draft_model, GenerationMixin) or draft_model.config.is_encoder_decoder:
            raise TypeError(f"`draft_model` must be a loaded decoder-only model, not a {type(draft_model).__name__}.")
        self.weight, self._draft = checked_weight(weight), CachedLM(draft_model, attention_mask)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        logits = self._draft.next_logits(input_ids)[:, : scores.shape[1]].to(scores)
        logits = torch.nn.functional.pad(logits, (0, scores.shape[1] - logits.shape[1]), value=-torch.inf)
        target_probs = scores.softmax(dim=-1)
        draft_probs = logits.masked_fill(scores < BANNED, -torch.inf).softmax(dim=-1)
        return mix(target_probs, draft_probs.where(~draft_probs.isnan(), target_probs), self.weight).log()


def mix(target_probs: Tensor, draft_probs: Tensor, weight: float | Tensor) -> Tensor:
    """Probabilities are mixed, not logits."""
    return weight * target_probs + (1 - weight) * draft_probs


def total_variation(target_probs: Tensor, mixture: Tensor) -> Tensor:
    return (target_probs - mixture).abs().sum(dim=-1) / 2


def divergence(target_probs: Tensor, mixture: Tensor) -> Tensor:
    """KL(target ‖ mixture). The other way round it would be infinite under top-k."""
    support = (target_probs > NEGLIGIBLE).nonzero()[:, 0]
    target_probs = target_probs[support]
    return (target_probs * (target_probs.log() - mixture[..., support].log())).sum(dim=-1).clamp(min=0)


def checked_weight(weight: Any) -> float:
    if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= float(weight) <= 1:
        raise ValueError(f"`weight` is the target's share of the mixture: give a number from 0 to 1, not {weight!r}.")
    return float(weight)
