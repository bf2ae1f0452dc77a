"""Where the time of a pass goes."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from torch import nn

from ..core.tree import Tree
from ..runner import Batch
from ..runner.batch import Nodes
from ..runner.flat_batch import FlatBatch
from ..runner.padded_batch import PaddedBatch

LINEAR, HEAD, ATTENTION, CACHE, NORMS, REST = PARTS = (
    "linear layers",
    "output head",
    "attention",
    "cache copies",
    "norms",
    "the rest",
)


class Breakdown:
    """Puts timers into a batch's view, which then serves nothing else. A part's time excludes the parts in it."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._seconds: dict[str, float] = defaultdict(float)
        self._inside = 0.0
        head = batch.model.get_output_embeddings()
        for module in batch.model.modules():
            if part := HEAD if module is head else _part(module):
                vars(module)["forward"] = partial(self._timed, part, module.forward)
        layers: Any = batch.layers if isinstance(batch, FlatBatch | PaddedBatch) else ()
        for layer in layers:
            vars(layer)["update"] = partial(self._timed, CACHE, layer.update)

    def of_pass(self, tree: Tree) -> dict[str, float]:
        self._seconds.clear()
        self._timed(REST, self._batch.run, {0: Nodes.all(tree)})
        self._batch.commit({0: []})
        return {part: self._seconds[part] for part in PARTS}

    def _timed(self, part: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, self._inside, start = self._inside, 0.0, perf_counter()
        result = run(*args, **kwargs)
        spent = perf_counter() - start
        self._seconds[part] += spent - self._inside
        self._inside = outer + spent
        return result


def _part(module: nn.Module) -> str | None:
    name = type(module).__name__
    if isinstance(module, nn.Linear) or name == "Conv1D":
        return LINEAR
    return ATTENTION if name.endswith("Attention") else NORMS if name.endswith("Norm") else None
