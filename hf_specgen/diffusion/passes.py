"""One pass of a model that maps tokens to logits for every position."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.operators import Operators
from ..hf.view import RealPasses, make_view
from ..utils.machine import send
from .prefix_cache import CACHED_ATTENTION, PrefixCache


class Query(NamedTuple):
    tokens: Sequence[int]
    positions: Sequence[int]  # those whose logits are wanted


class NarrowedHead(Operators):
    """A model's operators, with an output head that runs only for the wanted positions."""

    def __init__(self, operators: Operators, head: nn.Module | None) -> None:
        self._operators = operators
        self._head: Any = head if type(head) is nn.Linear else None
        self.wanted: tuple[Tensor, Tensor] | None = None  # rows and positions. The head takes them, if it runs

    def forward_for(self, module: Any) -> Callable[..., Any] | None:
        forward = self._operators.forward_for(module)
        if module is not self._head or "forward" in vars(module):
            return forward

        def narrowed(states: Tensor) -> Tensor:
            if self.wanted is not None and states.ndim == 3:
                states, self.wanted = states[tuple(one.to(states.device) for one in self.wanted)][None], None
            return (forward or module.forward)(states)

        return narrowed

    def forward_over(self, module: Any, children: Mapping[str, Any]) -> Callable[..., Any] | None:
        return self._operators.forward_over(module, children)

    def attention_name(self, config: Any) -> str | None:
        return self._operators.attention_name(config)


class Passes:
    """Runs the model itself or, given `operators`, a view of it. Without `real`, that leaves no trace on the model."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        operators: Operators | None = None,
        real: RealPasses | None = None,
        cached: bool = False,
    ) -> None:
        self._model, self._device, self._operators = model, device, operators or Operators()
        self._head = NarrowedHead(self._operators, model.get_output_embeddings() if operators else None)
        if operators is not None:
            self._model = make_view(model, self._head, real, CACHED_ATTENTION if cached else None)

    def logits(self, queries: Sequence[Query], cache: PrefixCache | None = None, padding: int = 0) -> Tensor:
        """[all the wanted positions, vocabulary]. Shorter texts are padded on the right, which moves no position."""
        skipped, width = cache.skipped if cache else 0, max(len(query.tokens) for query in queries)
        padded = [[*one.tokens[skipped:], *[padding] * (width - len(one.tokens))] for one in queries]
        columns, inputs = torch.arange(skipped, width, device=self._device)[None], {}
        if any(len(query.tokens) < width for query in queries):
            inputs["attention_mask"] = (columns < send([[len(one.tokens)] for one in queries], self._device)).long()
        if cache:
            inputs["position_ids"] = columns
        pairs = [(row, position - skipped) for row, query in enumerate(queries) for position in query.positions]
        rows, positions = send(pairs, self._device).T
        self._head.wanted = rows, positions
        with self._operators.running(), cache.in_use() if cache else nullcontext():
            output = self._model(send(padded, self._device), **inputs)
        output = output.get("logits") if isinstance(output, Mapping) else output
        logits: Any = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
        if self._head.wanted is None:
            return logits[0].float()
        if not isinstance(logits, Tensor) or logits.shape[:-1] != (len(queries), width - skipped):
            raise ValueError(
                f"{type(self._model).__name__} does not return logits for every position: "
                "load the model with its output head, as `AutoModelForMaskedLM` does."
            )
        return logits[rows.to(logits.device), positions.to(logits.device)].float()
