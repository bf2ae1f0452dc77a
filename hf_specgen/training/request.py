"""The options of a training run, their validation, and the recipe for each method."""

import importlib.util
import math
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..api.loading import load_drafter
from ..drafters.dflash import DFlashDrafter
from ..drafters.echo import LAYERSKIP_MARK, can_exit_early, choose_exit_layer
from ..hf.config import layer_count
from ..networks.dflash import DFlash
from ..networks.shared_embeddings import share_embeddings
from ..runner import ModelRunner
from .corpus import Corpus
from .distil_dflash import DistilDFlash
from .distil_eagle3 import DistilEagle3
from .distil_exit import DistilExit
from .distil_flexdraft import DistilFlexDraft
from .distil_hspec import DistilHSpec
from .distil_specblock import DistilSpecBlock
from .fit_local_head import FitLocalHead
from .job import Job
from .layerskip import LayerSkip
from .recipe import Recipe
from .tune_dflash import TuneDFlash, can_tune
from .warm_tables import WarmTables

DEFAULT_TOKENS = {
    "retrieval": 100_000,
    "echo": 100_000,
    "dflash": 300_000,
    "dels": 300_000,
    "eagle3": 300_000,
    "specblock": 300_000,
    "hspec": 300_000,
    "flexdraft": 300_000,
    "diversed": 30_000,
}
MAX_LENGTH, WRITTEN_ANSWER_TOKENS = 1024, 192
DRAFT_VOCABULARY = 16384
HEADS = ("gru", "markov")
_NETWORKS: dict[str, Any] = {
    recipe.method: recipe for recipe in (DistilDFlash, DistilEagle3, DistilSpecBlock, DistilHSpec, DistilFlexDraft)
}
# The size options of each network, with their defaults.
NETWORK_SIZES = {method: {**recipe.sizes, "draft_vocabulary": DRAFT_VOCABULARY} for method, recipe in _NETWORKS.items()}
_STEPS = ("lr", "batch_size", "epochs", "max_length", "answer_tokens")
_OWN_OPTIONS = {
    "retrieval": ("max_length", "answer_tokens"),
    "echo": ("exit_layer", "layerskip", "full", *_STEPS),
    **{method: (*sizes, *_STEPS) for method, sizes in NETWORK_SIZES.items()},
    "dflash": (*NETWORK_SIZES["dflash"], "dflash", *_STEPS),
    "dels": ("head", "dflash", *_STEPS),
    "diversed": ("drafter", "reward", "acceptance", "divergence", "answer_tokens", "lr"),
}
_RANGES = {
    "tokens": (1, None),
    "seed": (0, None),
    "layers": (1, 16),
    "block_size": (2, 64),
    "draft_vocabulary": (16, None),
    "answer_tokens": (4, None),
    "draft_steps": (1, 16),
    "batch_size": (1, None),
    "max_length": (8, None),
}
MakeRecipe = Callable[[Job, Corpus], Recipe]


@dataclass(frozen=True)
class TrainingRequest:
    """The settings that determine the result. A run can resume only if they are unchanged."""

    method: str
    tokens: int
    seed: int
    exit_layer: int | None
    layerskip: bool
    full: bool
    layers: int | None
    block_size: int | None
    draft_vocabulary: int | None
    head: str | None
    dflash: str | None
    drafter: str | None
    reward: str | None
    acceptance: float | None
    divergence: float | None
    answer_tokens: int | None
    draft_steps: int | None
    lr: float | None
    batch_size: int | None
    epochs: float | None
    max_length: int | None

    def __post_init__(self) -> None:
        if self.method not in list(DEFAULT_TOKENS):
            raise ValueError(f"`method` must be one of {', '.join(DEFAULT_TOKENS)}, not {self.method!r}.")
        for name in (name for names in _OWN_OPTIONS.values() for name in names):
            if self._is_given(name) and name not in _OWN_OPTIONS[self.method]:
                owners = " or ".join(method for method, names in _OWN_OPTIONS.items() if name in names)
                raise ValueError(f"`{name}` belongs to the method {owners}: leave it out.")
        for name, value in (("lr", self.lr), ("epochs", self.epochs)):
            if value is not None and not (type(value) in (int, float) and 0 < value < math.inf):
                raise ValueError(f"`{name}` must be a number above 0, not {value!r}.")
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if (value is not None or name == "seed") and not (type(value) is int and least <= value <= (most or value)):
                span = f"from {least} to {most}" if most else f"of at least {least}"
                raise ValueError(f"`{name}` must be a whole number {span}, not {value!r}.")
        if self.head not in (None, *HEADS):
            raise ValueError(f"`head` must be 'gru' or 'markov', not {self.head!r}.")
        if self.dflash is not None and not isinstance(self.dflash, str):
            raise TypeError(f"`dflash` must be a folder or a Hub id, not a {type(self.dflash).__name__}.")
        if self.dflash == "":
            raise ValueError("`dflash` is empty: name a DFlash drafter, or leave it out.")
        if self.dflash and (size := next(filter(self._is_given, NETWORK_SIZES["dflash"]), None)):
            raise ValueError(f"The drafter in `dflash` keeps its own sizes: leave `{size}` out.")
        if self.method == "diversed" and not self.drafter:
            raise ValueError(
                "A head is trained for one drafter: pass `drafter`, a smaller model or a drafting network."
            )
        if self.full and not self.layerskip:
            raise ValueError("`full` says how `layerskip` tunes the model: add that, or leave `full` out.")
        if self.layerskip and not self.full and importlib.util.find_spec("peft") is None:
            raise ValueError("`layerskip` needs peft: run `pip install 'hf_specgen[train]'`, or add `full`.")

    def _is_given(self, name: str) -> bool:
        return getattr(self, name) is not None and getattr(self, name) is not False

    def recipe_for(self, model: Any, saved_dtype: torch.dtype, name: str) -> MakeRecipe:
        """The recipe for any method but `diversed`.

        It rejects an unsuitable model now, before any text is generated.
        """
        if self.method == "retrieval":
            return WarmTables
        if self.method == "echo":
            return self._echo(model, saved_dtype, name)
        share_embeddings(model)
        if self.method == "dels":
            dflash = _network(model, self.dflash) if self.dflash else None
            return partial(FitLocalHead, head=self.head or HEADS[0], dflash=dflash)
        if self.dflash:
            if not can_tune((start := _network(model, self.dflash)).config):
                raise ValueError(
                    f"{self.dflash!r} has a head or an embedding of its own, which this recipe cannot train: "
                    "leave `dflash` out."
                )
            return partial(TuneDFlash, start=start)
        target, recipe = ModelRunner.of(model), _NETWORKS[self.method]
        if target.warm_up(timed=False) or not target.returns_hidden_states(recipe.taps_in(model)):
            raise ValueError(f"This {type(model).__name__} cannot verify a network's drafts: train retrieval instead.")
        sizes = {name: getattr(self, name) or default for name, default in NETWORK_SIZES[self.method].items()}
        recipe.check_model(model, **sizes)
        return partial(recipe, **sizes)

    def _echo(self, model: Any, saved_dtype: torch.dtype, name: str) -> MakeRecipe:
        exit_layer = choose_exit_layer(model, self.exit_layer)
        if self.exit_layer is None and not self.layerskip and not hasattr(model.config, LAYERSKIP_MARK):
            # A frozen model's earlier layers predict its output poorly.
            exit_layer = max(1, layer_count(model) * 3 // 4)
        if exit_layer >= layer_count(model):
            raise ValueError(f"`exit_layer` must leave some of the model's {layer_count(model)} layers to run late.")
        if not can_exit_early(ModelRunner.of(model), exit_layer):
            raise ValueError(f"This {type(model).__name__} cannot be split at an exit layer: train retrieval instead.")
        if not self.layerskip:
            return partial(DistilExit, exit_layer=exit_layer)
        if any(hasattr(module, "base_layer") for module in model.modules()):
            raise ValueError("`layerskip` needs a model without PEFT adapters: call `merge_and_unload()` first.")
        try:
            model.generation_config.validate(strict=True)
        except ValueError as error:
            raise ValueError(
                "The tuned model could not be saved, since its `generation_config` is not valid: "
                "fix the errors that `model.generation_config.validate(strict=True)` reports."
            ) from error
        return partial(LayerSkip, exit_layer=exit_layer, full=self.full, dtype=saved_dtype, base=name)

    def command(self, model: str, output: Path, data: Any, minutes: float | None) -> str:
        words = ["hf-specgen", "train", self.method, "--model", model or "MODEL", "--output", output.resolve().name]
        own = {name: getattr(self, name) for name in _OWN_OPTIONS[self.method] if self._is_given(name)}
        values = {"data": data, "minutes": minutes, "tokens": self.tokens, **own, "seed": self.seed or None}
        for name, value in values.items():
            if value is not None:
                shown = public_name(value) if name in ("data", "dflash", "drafter") else str(value)
                words += [f"--{name.replace('_', '-')}", *([] if value is True else [shown])]
        return shlex.join(words)


def public_name(source: Any) -> str:
    """The name without its parent folders, which could reveal a user name in a published model card."""
    if not isinstance(source, str | os.PathLike):
        return "DATA"
    path = Path(source).expanduser()
    return path.absolute().name if path.exists() else os.fspath(source)


def _network(model: Any, source: str) -> Any:
    drafter = load_drafter(model, source, budget=1)
    if not isinstance(drafter, DFlashDrafter) or not isinstance(drafter.modules.network, DFlash):
        raise ValueError(f"`dflash` must hold a DFlash drafter, and {source!r} holds another kind.")
    if layer_count(model) in drafter.aux_layers:
        raise ValueError(f"{source!r} reads the model's last layer, which tuning cannot: leave `dflash` out.")
    return drafter.modules.network
