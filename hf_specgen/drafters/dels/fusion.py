"""DeLS-Spec's logits processor, which also works in a plain `generate`."""

import math
from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ...checkpoints.local_heads import LoadedHead, load_local_head
from ...hf.fingerprint import fingerprint, frozen
from ...hf.pretrained import check_hub_options
from ...networks.shared_embeddings import SharedEmbeddings, share_embeddings
from ...utils.pickles import restore_attributes

DEFAULT_WEIGHT = 0.3
WINDOW = 15  # the most tokens that the published heads have read in a row
Schedule = float | Sequence[float]


class LongShortFusion(LogitsProcessor):
    """DeLS-Spec's fusion (arXiv 2607.07409): scores + alpha × a local head's logits - beta × the log prior.

    The head reads the tokens after the first `prompt_length`, at most the last 15; with none to read,
    the scores pass unchanged. In drafting that never changes the text. As a processor of the model's
    own scores it does.
    """

    __setstate__ = restore_attributes
    _is_padding: Tensor | None = None  # for each score, if the head was made for a smaller vocabulary

    def __init__(
        self,
        loaded: LoadedHead,
        shared: SharedEmbeddings,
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
        self.prompt_length, self._shared = prompt_length, shared
        self._head = loaded.network.to(shared.embedding.device, torch.float32)
        self._rows = self._head.output_rows(shared, tokens).detach()
        prior = torch.zeros(self._head.config.vocabulary_size) if loaded.prior is None else loaded.prior
        self._prior = (prior if tokens is None else prior[tokens.cpu()]).to(self._rows.device)
        if (known := self._head.config.known_tokens) is not None:
            self._is_padding = (torch.arange(len(prior)) if tokens is None else tokens).to(self._rows.device) >= known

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
        return cls(
            load_local_head(local_head, model, prior, **hub), share_embeddings(model), alpha, beta, prompt_length
        )

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        draft = input_ids[:, self.prompt_length :]
        if not draft.shape[1]:
            return scores
        return self.fuse(scores, self.read(draft[:, -WINDOW:]), draft.shape[1])

    def read(self, tokens: Tensor, states: Tensor | None = None) -> Tensor:
        """The head's state for each row of `tokens`, going on from `states` or starting afresh."""
        return self._head(self._head.embed(tokens.to(self._rows.device), self._shared), states)[:, -1]

    def step(self, tokens: Tensor, states: Tensor | None) -> Tensor:
        """`read` for one token of each row."""
        return self._head.step(self._head.embed(tokens.to(self._rows.device), self._shared), states)

    def on_device_of_model(self) -> Hashable:
        """Follow the model if it has been moved. Returns what a CUDA graph freezes of this."""
        device = self._shared.embedding.device
        if self._rows.device != device:
            self._head, self._rows, self._prior = self._head.to(device), self._rows.to(device), self._prior.to(device)
            self._is_padding = None if self._is_padding is None else self._is_padding.to(device)
        return fingerprint(self._head), frozen([self._rows, self._is_padding, self._prior, self.alpha, self.beta])

    def fuse(self, scores: Tensor, states: Tensor, depth: int) -> Tensor:
        """`depth` says how many tokens the head has read."""
        correction = (_at(self.alpha, depth) * self.features(states)) @ self._rows.T - _at(
            self.beta, depth
        ) * self._prior
        if self._is_padding is not None:
            correction = correction.masked_fill(self._is_padding, -torch.inf)
        return scores + correction.to(scores.device)

    def features(self, states: Tensor) -> Tensor:
        return self._head.features(states)

    def terms(self, scores: Tensor, places: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """For only the tokens at `places`, the fusion is the first term plus the second times the head's features."""
        fixed = scores - _at(self.beta, depth) * self._prior[places]
        if self._is_padding is not None:
            fixed = fixed.masked_fill(self._is_padding[places], -torch.inf)
        return fixed, _at(self.alpha, depth) * self._rows[places]


def _at(schedule: tuple[float, ...], depth: int) -> float:
    return schedule[min(depth, len(schedule)) - 1]


def _schedule(name: str, given: Any) -> tuple[float, ...]:
    values = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not values or not all(isinstance(one, Real) and type(one) is not bool and math.isfinite(one) for one in values):
        raise ValueError(f"`{name}` must be a number, or a list of one for each draft after the first, not {given!r}.")
    return tuple(map(float, values))
