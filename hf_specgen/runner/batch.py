"""One request's use of a model and its cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..core.operators import Operators
from ..core.top_k import Glance
from ..core.tree import MAX_NODES, Tree
from ..hf import generate_call
from ..hf.config import layer_count, position_limit
from ..hf.hooks import HookWatch
from ..hf.view import make_view
from .aux_states import AuxStates


@dataclass
class Scores:
    logits: Tensor  # [rows, nodes, vocabulary]
    hidden_states: Any = None

    @classmethod
    def of(cls, outputs: Any, nodes: int) -> "Scores":
        return cls(outputs.logits[:, -nodes:], outputs.get("hidden_states") or outputs.get("decoder_hidden_states"))

    @cached_property
    def glances(self) -> list[Glance]:
        """One for each row. Reading them is the round's one wait for the device."""
        return Glance.of_rows(self.logits)

    def hidden_states_along(self, paths: Sequence[Sequence[int]]) -> list[Any]:
        """What one plain step would have returned, for each step of these paths of equal length."""
        shape = self.logits.shape[:2]

        def pick(states: Tensor | None, nodes: Sequence[int]) -> Tensor | None:
            if states is None:
                return None
            axis = next(axis for axis in range(states.ndim) if states.shape[axis : axis + 2] == shape)
            rows = [states.narrow(axis, row, 1).narrow(axis + 1, node, 1) for row, node in enumerate(nodes)]
            return torch.cat(rows, dim=axis)

        steps = zip(*paths, strict=True)
        return [self.hidden_states and tuple(pick(states, nodes) for states in self.hidden_states) for nodes in steps]


class Batch(ABC):
    """`prefill`, then `score` and `keep` in turns, then `close`. The prefill counts as scoring lone roots."""

    branches: bool  # whether it takes trees, or only chains
    rows_can_part: bool  # whether rows may keep paths of different lengths

    def __init__(self, call: generate_call.Call, operators: Operators | None, watch: HookWatch) -> None:
        self.call, self.model = call, call.model
        self.context = 0  # cached tokens of the longest row
        self.depth, self.layer_passes = layer_count(call.model), 0
        self._operators, self.watch = operators, watch
        self._running: Callable[[], AbstractContextManager[None]] = operators.running if operators else nullcontext
        self._taps: AuxStates | None = None
        self._views: dict[Any, Any] = {}
        self.vocabulary_size = 0  # known after the prefill
        self._prefill_outputs: Any = None
        self._limit = position_limit(call.model)

    @property
    def room(self) -> int:
        """The most nodes that the next pass may hold in a row."""
        left = self._limit - self.context
        return min(left, MAX_NODES) if left > 0 else MAX_NODES  # past the limit, it was only advice

    def tap(self, indices: Sequence[int]) -> None:
        """From now on, collect these of the model's `hidden_states`."""
        self._taps = AuxStates(self.model, indices)
        self.model = self._taps.model

    def tap_last(self) -> None:
        """From now on, keep the states that the output head reads. Call it after any `tap`."""
        if self._taps is None:
            self.tap(())
        assert self._taps is not None
        self._taps.last_index = self.depth

    def last_states(self, nodes: int) -> Tensor | None:
        """[rows, nodes, width], of the newest pass."""
        return None if self._taps is None or self._taps.last is None else self._taps.last[:, -nodes:]

    def features_along(self, paths: Sequence[Sequence[int]], nodes: int | None) -> list[Tensor | None]:
        """Each row's tapped states from the last pass of so many `nodes` or, given None, from its unpadded prompt."""
        if self._taps is None or (found := self._taps.take()) is None:
            return [None] * len(paths)
        if nodes is not None:
            return [row[-nodes:][list(path)] for row, path in zip(found, paths, strict=True)]
        if (mask := self.call.attention_mask) is None or mask.shape[1] < found.shape[1]:
            return list(found)
        return [row[seen] for row, seen in zip(found, mask[:, -found.shape[1] :].to(found.device).bool(), strict=True)]

    @contextmanager
    def beside(self, module: Any) -> Iterator[Any]:
        """A drafter's own module, on the same kernels as the model."""
        if self._operators is not None and module not in self._views:
            self._views[module] = make_view(module, self._operators, None)
        with self._running():
            yield self._views.get(module, module)

    def prefill(self) -> Scores:
        self.layer_passes += self.depth
        with self._running():
            self._prefill_outputs = generate_call.prefill(self.call.on(self.model))
        self.vocabulary_size = self._prefill_outputs.logits.shape[-1]
        return Scores.of(self._prefill_outputs, 1)

    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        """Keep these scored nodes in the cache, and forget the others."""
        outputs, self._prefill_outputs = self._prefill_outputs, None
        if outputs is None:
            self._keep(paths)
        else:  # only now, so that the first token is not kept waiting
            self._start(outputs)

    @abstractmethod
    def _start(self, outputs: Any) -> None:
        """Take over from the prefill."""

    @abstractmethod
    def score(self, trees: Sequence[Tree], start: int = 0, last_only: bool = False) -> Scores:
        """Run the nodes from `start` on, one tree per row. Earlier nodes were scored since the last `keep`."""

    @abstractmethod
    def _keep(self, paths: Sequence[Sequence[int]]) -> None: ...

    def select(self, rows: Sequence[int]) -> None:
        """Go on with only these rows of the batch."""
        raise NotImplementedError("The rows of this session advance together.")

    @abstractmethod
    def close(self, sequences: Tensor | None) -> Any:
        """The stock cache. Given the final sequences, it holds what plain decoding would leave."""
