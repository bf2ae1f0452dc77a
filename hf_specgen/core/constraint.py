"""What drafts may know about the tokens that a grammar allows."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .tree import TokenPath

FEW = 16  # so many legal tokens are all worth offering


class Legal(NamedTuple):
    """The tokens that may come next."""

    mask: NDArray[np.bool_]  # tokens beyond its end are banned
    few: list[int]  # all of them, if there are at most `FEW`
    expected: int | None = None  # where text is forced but several tokens could start it: the likeliest of them

    @classmethod
    def of(cls, mask: NDArray[np.bool_]) -> "Legal":
        return cls(mask, np.flatnonzero(mask).tolist() if np.count_nonzero(mask) <= FEW else [])

    def allows(self, token: int) -> bool:
        return 0 <= token < len(self.mask) and bool(self.mask[token])


class Constraint(Protocol):
    """Follows one sequence. It only steers drafts: the call's own logits processor still decides."""

    def legal(self, path: TokenPath) -> Legal | None:
        """After the sequence and then `path`. None if that cannot be known."""

    def advance(self, tokens: Sequence[int]) -> None:
        """The sequence has emitted these."""


def without_banned(scores: Tensor, mask: NDArray[np.bool_]) -> Tensor:
    """`mask` may be narrower or wider than the scores, since a model's vocabulary is often padded."""
    allowed = torch.from_numpy(mask[..., : scores.shape[-1]])
    allowed = torch.nn.functional.pad(allowed, (0, scores.shape[-1] - allowed.shape[-1]))
    return scores.where(allowed.to(scores.device), -torch.inf)
