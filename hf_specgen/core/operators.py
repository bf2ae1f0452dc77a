"""What a kind of hardware offers to a view of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class Operators(ABC):
    """Use them inside `running()`."""

    @abstractmethod
    def attention_name(self, config: Any) -> str | None:
        """Our entry in Transformers' attention interface, if it can replace the backend that `config` names."""

    def forward_for(self, module: Any) -> Callable[..., Any] | None:
        """A faster `forward` for this module, if there is one."""
        return None

    def describe(self, mask: Tensor, visible: NDArray[np.bool_], starts: Sequence[int]) -> None:  # noqa: B027
        """Told of each tree mask: its values as [rows, queries, columns], and where each row's tree starts."""

    def usable(self) -> bool:
        """Called before each request, since weights and the process may have changed."""
        return True

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()
