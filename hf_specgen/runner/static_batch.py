"""Trees in passes of a few fixed shapes, so that `torch.compile` and CUDA graphs can replay them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.tree import MAX_NODES
from ..utils.machine import send
from .batch import Nodes, PassOutput
from .padded_batch import PaddedBatch, PaddedPass
from .padded_cache import StaticPaddedLayer

WIDTHS = (1, 4, 8, 16, 32, 64, MAX_NODES)
MOST_GRAPHS = 128  # the compiler's own limit of 8 is hardly more than the widths
COLUMN_STEP = 256
EXPECTED_TOKENS = 1024  # the buffers start no larger, since every pass attends to all of their columns


class StaticBatch(PaddedBatch):
    """Attention gets the whole buffers. Padding goes before the nodes, so that the last outputs are the real ones."""

    layer_kind = StaticPaddedLayer

    def __init__(self, *arguments: Any, compile_options: dict[str, Any] | None = None) -> None:
        """With `compile_options`, it compiles the `forward` of its model, which must be a view, after the prefill."""
        super().__init__(*arguments)
        self._compile_options, self._columns = compile_options, 0

    def _take_over(self, outputs: Any) -> None:
        super()._take_over(outputs)
        expected = min(self.call.max_length - self.call.input_ids.shape[1], EXPECTED_TOKENS)
        self._reserve(self._prefilled + expected + WIDTHS[-2])
        if self._compile_options is not None:
            view = self.call.model
            vars(view)["forward"] = torch.compile(view.forward, **self._compile_options)

    def _reserve(self, columns: int) -> None:
        """Padding writes to one column more, which nothing attends to."""
        self._columns = (columns // COLUMN_STEP + 1) * COLUMN_STEP
        for layer in self.layers:
            assert isinstance(layer, StaticPaddedLayer)
            layer.reserve(self._columns)

    def run(self, work: Mapping[int, Nodes]) -> PassOutput:
        with torch._dynamo.config.patch(recompile_limit=max(torch._dynamo.config.recompile_limit, MOST_GRAPHS)):
            output = super().run(work)
        output.logits = output.logits.clone()  # a graph's next replay overwrites them
        return output

    def _place(self, plan: PaddedPass) -> PaddedPass:
        (rows, nodes), cursor = plan.tokens.shape, self.cursor
        if cursor.longest + cursor.pending >= self._columns:
            self._reserve(max(2 * self._columns - 1, cursor.longest + cursor.pending))
        width = next((width for width in WIDTHS if width >= nodes), nodes)
        order = np.maximum(np.arange(nodes - width, nodes), 0)  # padding repeats the first node
        columns = plan.columns[:, order]
        columns[:, : width - nodes] = self._columns - 1
        cursor.index = (send(np.arange(rows)[:, None], self.device), send(columns, self.device))

        def spread(visible: NDArray[np.bool_]) -> NDArray[np.bool_]:
            whole, end = np.zeros((rows, width, self._columns), dtype=bool), cursor.longest + cursor.pending
            whole[:, :, end - visible.shape[2] : end] = visible[:, order]
            return whole

        visible = {kind: spread(one) for kind, one in plan.visible.items()}
        return PaddedPass(plan.tokens[:, order], columns, plan.positions[:, order], visible, width)
