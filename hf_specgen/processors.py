"""Logits processors that our methods use, and that also work in a plain `generate`."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessor

from .local_heads import LoadedHead, load_local_head
from .pretrained import check_hub_options
from .target.follower import Follower
from .target.lending import Borrowed, lend

DEFAULT_WEIGHT = 0.3
BANNED = -1e4  # some processors ban with a huge finite number
WINDOW = 15  # the most tokens that the published heads have read in a row
Schedule = float | Sequence[float]


class LongShortFusion(LogitsProcessor):
    """DeLS-Spec's fusion (arXiv 2607.07409): scores + alpha × a local head's logits - beta × the log prior.

    The head reads the tokens after the first `prompt_length`, at most the last 15; with none to read,
    the scores pass unchanged. In drafting that never changes the text. As a processor of the model's
    own scores it does.
    """

    def __init__(
        self,
        loaded: LoadedHead,
        borrowed: Borrowed,
        alpha: Schedule | None = None,
        beta: Schedule | None = None,
        prompt_length: int = 0,
        tokens: Tensor | None = None,
    ) -> None:
        """Private: use `from_pretrained`. `tokens` are those that the scores stand for, if not all."""
        self.alpha = _schedule("alpha", loaded.tuned.get("alpha", DEFAULT_WEIGHT) if alpha is None else alpha)
        self.beta = _schedule("beta", loaded.tuned.get("beta", DEFAULT_WEIGHT) if beta is None else beta)
        if loaded.prior is None and any(self.beta):
            raise ValueError("`beta` weighs the unigram prior, and this head has none: pass `prior`, or `beta=0`.")
        if type(prompt_length) is not int or prompt_length < 0:
            raise ValueError(f"`prompt_length` must be a whole number of at least 0, not {prompt_length!r}.")
        self.prompt_length, self._borrowed = prompt_length, borrowed
        self._head = loaded.network.to(borrowed.embedding.device, torch.float32)
        self._rows = self._head.output_rows(borrowed, tokens).detach()
        prior = torch.zeros(self._head.config.vocabulary_size) if loaded.prior is None else loaded.prior
        self._prior = (prior if tokens is None else prior[tokens.cpu()]).to(self._rows.device)

    @classmethod
    def from_pretrained(
        cls,
        local_head: Any,
        model: Any,
        *,
        alpha: Schedule | None = None,
        beta: Schedule | None = None,
        prior: Any = None,
        prompt_length: int = 0,
        **hub: Any,
    ) -> "LongShortFusion":
        """The head reads what follows `prompt_length`. The other arguments are those of `load_drafter`."""
        check_hub_options(hub, "alpha", "beta", "prior", "prompt_length")
        return cls(load_local_head(local_head, model, prior, **hub), lend(model), alpha, beta, prompt_length)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        draft = input_ids[:, self.prompt_length :]
        if not draft.shape[1]:
            return scores
        return self.fuse(scores, self.read(draft[:, -WINDOW:]), [draft.shape[1]] * len(draft))

    def read(self, tokens: Tensor, states: Tensor | None = None) -> Tensor:
        """The head's state for each row of `tokens`, going on from `states` or starting afresh."""
        return self._head(self._head.embed(tokens.to(self._rows.device), self._borrowed), states)[:, -1]

    def fuse(self, scores: Tensor, states: Tensor, depths: Sequence[int]) -> Tensor:
        """`depths` say how many tokens each row's head has read."""
        alpha, beta = (
            states.new_tensor([[values[min(depth, len(values)) - 1]] for depth in depths])
            for values in (self.alpha, self.beta)
        )
        correction = (alpha * self._head.features(states)) @ self._rows.T - beta * self._prior
        return scores + correction.to(scores.device)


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
        self.weight, self._draft = checked_weight(weight), Follower(draft_model, attention_mask)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        logits = self._draft.next_logits(input_ids)[:, : scores.shape[1]].to(scores)
        logits = torch.nn.functional.pad(logits, (0, scores.shape[1] - logits.shape[1]), value=-torch.inf)
        target_probs = scores.softmax(dim=-1)
        draft_probs = logits.masked_fill(scores < BANNED, -torch.inf).softmax(dim=-1)
        return mix(target_probs, draft_probs.where(~draft_probs.isnan(), target_probs), self.weight).log()


def mix(target_probs: Tensor, draft_probs: Tensor, weight: float | Tensor) -> Tensor:
    """Probabilities are mixed, not logits."""
    return weight * target_probs + (1 - weight) * draft_probs


def checked_weight(weight: Any) -> float:
    if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= float(weight) <= 1:
        raise ValueError(f"`weight` is the target's share of the mixture: give a number from 0 to 1, not {weight!r}.")
    return float(weight)


def _schedule(name: str, given: Any) -> tuple[float, ...]:
    values = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not values or not all(isinstance(one, Real) and type(one) is not bool and math.isfinite(one) for one in values):
        raise ValueError(f"`{name}` must be a number, or a list of one for each draft after the first, not {given!r}.")
    return tuple(map(float, values))
