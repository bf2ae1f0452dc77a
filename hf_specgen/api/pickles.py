"""Pickles name a class by its module. These aliases let those of release 0.1 load, although the modules have moved."""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_MOVED_MODULES = {
    "budget": "core.history",
    "data": "utils.data",
    "data.examples": "utils.data.examples",
    "drafters.echo.pace": "drafters.echo.policy",
    "drafters.model": "drafters.draft_model",
    "drafters.model.drafter": "drafters.draft_model.drafter",
    "drafters.model.vocabulary": "drafters.draft_model.vocabulary",
    "drafters.network.dels": "drafters.dels.drafter",
    "drafters.network.dflash": "drafters.dflash.drafter",
    "drafters.network.eagle3": "drafters.eagle3.drafter",
    "drafters.next_token": "drafters.custom",
    "drafters.retrieval.trust": "drafters.retrieval.weights",
    "generation": "api.generation",
    "local_heads": "checkpoints.local_heads",
    "models": "networks",
    **{
        f"models.{name}": f"networks.{name}"
        for name in "dflash eagle3 ensemble_head exit_adapter layers local_head vocabulary".split()
    },
    "processors": "",
    "saving": "checkpoints",
    "saving.contents": "checkpoints.contents",
    "stats": "core.stats",
    "target": "runner",
    "target.follower": "runner.cached_lm",
    "target.lending": "networks.shared_embeddings",
    "tree": "core.tree",
    "verifiers.ensemble": "verifiers.diversed.verifier",
}
_RENAMED_CLASSES = {
    "_Mlp": "Mlp",
    "_Suggested": "CustomDrafter",
    "Borrowed": "SharedEmbeddings",
    "Follower": "CachedLM",
    "Pace": "InnerLoopPolicy",
    "Trust": "MixtureWeights",
}
_DROPPED_CLASSES = ("Correction", "Experience")  # estimates of speed, which a drafter discards as it is loaded


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _DROPPED_CLASSES:
            return SimpleNamespace
        moved = _MOVED_MODULES[self.__name__.partition(".")[2]]
        return getattr(import_module(f"{_PACKAGE}.{moved}".rstrip(".")), _RENAMED_CLASSES.get(name, name))


def install_aliases() -> None:
    for old in _MOVED_MODULES:
        sys.modules.setdefault(f"{_PACKAGE}.{old}", _Alias(f"{_PACKAGE}.{old}"))
