"""The processes that share one model under Transformers' tensor parallelism."""

from dataclasses import dataclass
from typing import Any, TypeVar

from torch import distributed

Value = TypeVar("Value")
_OTHER_SPLITS = {"pp_size": "pipeline", "ep_size": "expert", "fsdp_size": "fully sharded data"}


@dataclass(frozen=True)
class Ranks:
    """All ranks must make the same passes, so the first one takes every decision that rests on timing."""

    group: Any = None  # None for a model in one process

    @classmethod
    def of(cls, model: Any) -> "Ranks":
        mesh = getattr(model, "_device_mesh", None)
        if mesh is None or (getattr(model, "_tp_size", None) or 1) == 1:
            return cls()
        return cls(mesh.get_group("tp" if mesh.ndim > 1 else None))

    @property
    def are_several(self) -> bool:
        return self.group is not None

    @property
    def is_first(self) -> bool:
        return self.group is None or distributed.get_rank(self.group) == 0

    def agree(self, value: Value) -> Value:
        """The first rank's value. Every rank must call this at the same point."""
        if self.group is None:
            return value
        values = [value]
        distributed.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]


def sharding_obstacle(model: Any) -> str | None:
    """Why the way in which the model is split rules out drafts, if it does."""
    config = getattr(model.config, "distributed_config", None) if getattr(model, "_device_mesh", None) else None
    for name, kind in _OTHER_SPLITS.items():
        if (getattr(config, name, None) or 1) > 1:
            return f"under {kind} parallelism the ranks may make different passes: split the model with `tp_size` alone"
    return None
