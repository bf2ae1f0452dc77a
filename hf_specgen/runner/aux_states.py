"""Some of a model's hidden states from every pass, for the drafters and verifiers that read them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..hf import generate_call
from ..hf.config import shallow_copy
from ..hf.versions import INDEXES_HIDDEN_STATES


class AuxStates:
    """It asks the model for them with `output_hidden_states`, so it works wherever that option does."""

    def __init__(self, model: Any) -> None:
        self.indices: list[int] = []  # into `hidden_states`
        self.last_index: int | None = None  # if set, these states of the newest pass are also kept, as `last`
        self.last: Tensor | None = None
        self._passes: list[Tensor] = []
        self.model = self.wrap(model)

    def wrap(self, model: Any) -> Any:
        """A copy that differs only when it is called, so that the passes of Transformers' own prefill count too."""
        return shallow_copy(model, _compiled_call_impl=lambda *args, **kwargs: self._call(model, args, kwargs))

    def take(self) -> Tensor | None:
        """The states since the last time, side by side: [rows, tokens, indices × hidden size]."""
        passes, self._passes = self._passes, []
        return torch.cat(passes, dim=1) if len(passes) > 1 else next(iter(passes), None)

    def _call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        asked = kwargs.get("output_hidden_states")
        chosen = generate_call.chosen_hidden_states(asked)
        own = self.indices if self.last_index is None else [*self.indices, self.last_index]
        wanted = True if asked is True or not INDEXES_HIDDEN_STATES else [*(chosen or ()), *own]
        outputs = model(*args, **{**kwargs, "output_hidden_states": wanted})
        states = outputs.get("hidden_states") or ()
        if self.indices and (found := joined(states, self.indices)) is not None:
            self._passes.append(found)
        if self.last_index is not None:
            self.last = joined(states, [self.last_index])
        if chosen and states:  # the caller gets what it chose, and no more
            extra = set(own) - {index % len(states) for index in chosen}
            outputs["hidden_states"] = tuple(None if index in extra else one for index, one in enumerate(states))
        return outputs


def joined(hidden_states: Sequence[Tensor | None], indices: Sequence[int]) -> Tensor | None:
    """None if the model has no such states of one vector for each token."""
    found = [one for index in indices for one in hidden_states[index : index + 1] if one is not None and one.ndim == 3]
    return torch.cat([one.to(found[-1]) for one in found], dim=-1) if len(found) == len(indices) else None
