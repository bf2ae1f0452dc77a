"""The memory that a model keeps between calls: KV pools, and the CUDA graphs that work on them."""

import threading
from dataclasses import dataclass, field

from ..utils.machine import free_memory
from .graphs import Graphs
from .kv_pool import KVPool, LayerShape

KEPT_BYTES = 1 << 30  # a larger KV cache is freed after its call, instead of being kept for the next one
KEPT_SHARE = 0.25  # of the device's free memory: a cache that CUDA graphs depend on may also be that large
KEPT_WITH_GRAPHS = 4  # workspaces, so that so many threads need not record their graphs again for each call
Shapes = tuple[LayerShape | None, ...]  # one for each layer


@dataclass(eq=False)
class Workspace:
    shapes: Shapes
    pools: list[KVPool]
    draft_pools: dict[tuple[LayerShape, int], KVPool] = field(default_factory=dict)  # by shape and layers
    graphs: Graphs | None = None

    @classmethod
    def of(cls, shapes: Shapes) -> "Workspace":
        kinds = dict.fromkeys(filter(None, shapes))
        return cls(shapes, [KVPool(kind, [at for at, shape in enumerate(shapes) if shape == kind]) for kind in kinds])

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in [*self.pools, *self.draft_pools.values()])

    @property
    def is_worth_keeping(self) -> bool:
        if self.nbytes <= KEPT_BYTES:
            return True
        return self.graphs is not None and self.nbytes <= KEPT_SHARE * free_memory(self.graphs.device)


class Workspaces:
    """Those of one model that no batch is using. A batch takes one, so threads never share any."""

    def __init__(self) -> None:
        self._idle: list[Workspace] = []
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(workspace.nbytes for workspace in self._idle)

    @property
    def graph_count(self) -> int:
        return sum(len(workspace.graphs or ()) for workspace in self._idle)

    def take(self, shapes: Shapes) -> Workspace:
        with self._lock:
            # The others are from before the model was cast or moved.
            self._idle = [workspace for workspace in self._idle if workspace.shapes == shapes]
            return self._idle.pop() if self._idle else Workspace.of(shapes)

    def give_back(self, workspace: Workspace) -> None:
        for pool in [*workspace.pools, *workspace.draft_pools.values()]:
            pool.regions = {}
        if workspace.is_worth_keeping:
            with self._lock:
                others = [one for one in self._idle if one.graphs is not None]
                self._idle = [*others, workspace][-KEPT_WITH_GRAPHS:]

    def release(self) -> None:
        self._idle = []
