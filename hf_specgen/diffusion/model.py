"""A masked diffusion model, with what probes and timings have shown of it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby, islice
from types import FunctionType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import PreTrainedModel

from ..core.cost import PassCost
from ..core.operators import Operators
from ..hf.config import attention_backend, position_limit
from ..hf.hooks import hook_obstacle
from ..hf.placement import input_device, is_rounded, unwrapped
from ..hf.view import RealPasses, make_view
from ..runner import ModelRunner
from ..runner.probe import ROUNDED_TOLERANCE, TOLERANCE, sample_tokens
from . import probes
from .depth import WIDTH, measure_cost
from .passes import Passes, Query
from .prefix_cache import PrefixCache

Value = TypeVar("Value")
MOST_TOKENS, MOST_LOGITS = 16384, 1024  # in one pass, which bounds its memory; a single text may have more
_costs: WeakKeyDictionary[Any, dict[torch.device, PassCost]] = WeakKeyDictionary()  # of callables without a runner


def check_config(config: Any) -> None:
    """Refuses what the configuration alone rules out."""
    if getattr(config, "model_type", "").startswith("diffusion_gemma"):
        raise ValueError(
            "PSD does not apply to DiffusionGemma, which has no masks: each step fills open positions with new random "
            "tokens and reads the last step's logits, so no later state can be drafted. Use its `generate`."
        )
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError("An encoder-decoder model writes from left to right: use `generate`, with a drafter.")


class DiffusionModel:
    """For one call. A Transformers model runs on our kernels, and any other callable runs as it is."""

    def __init__(self, model: Any, device: torch.device, kernels: bool, prefix_cache: bool) -> None:
        """`device` is used if the model has none of its own."""
        check_config(getattr(model, "config", None))
        weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        self._model, self._device = model, device if weight is None else weight.device
        self._runner: ModelRunner | None = None
        self._operators: Operators | None = None
        self._real, self._pads = RealPasses(), False
        self.position_limit = sys.maxsize
        if isinstance(inner := unwrapped(model), PreTrainedModel):
            self._device, self.position_limit = input_device(inner), _usable_positions(inner)
            self._probe(ModelRunner.of(inner, kernels, graphs=False))
        if prefix_cache:
            self._check_prefix_cache()
        self._passes = Passes(model, self._device, self._operators, self._real, cached=prefix_cache)

    def _probe(self, runner: ModelRunner) -> None:
        model, self._runner = runner.model, runner
        self._tokens = sample_tokens(model, 2 * probes.LENGTH)
        self._tolerance = ROUNDED_TOLERANCE if is_rounded(model) else TOLERANCE
        # A view leaves out the user's hooks, unless they only count.
        self._has_view = model is self._model and runner.setup.viewable and hook_obstacle(model) is None
        if any(module.training for module in model.modules()) and probes.is_random(self._plain(), self._tokens):
            raise ValueError("The model is in training mode, where dropout makes it random: call `model.eval()`.")
        if self._once("causal", lambda: probes.is_causal(self._plain(), self._tokens)):
            raise ValueError(
                f"This {type(model).__name__} is causal, so it cannot fill in masks: use `generate` with a drafter, or "
                "a bidirectional model, such as one from `AutoModelForMaskedLM`."
            )
        self._pads = self._once("padding", lambda: probes.ignores_padding(self._plain(), self._tokens, self._tolerance))
        operators = runner.operators() or Operators()

        def is_view_right() -> bool:
            fast = Passes(model, self._device, operators)
            return probes.gives_same_logits(self._plain(), fast, self._tokens, self._tolerance)

        self._operators = operators if self._has_view and self._once("view", is_view_right) else None

    def _check_prefix_cache(self) -> None:
        def probe() -> bool:
            cached = Passes(self._model, self._device, self._operators, cached=True)
            return probes.allows_cache(self._plain(), cached, self._tokens, self._tolerance)

        if not (self._operators and attention_backend(self._model) == "sdpa" and self._once("cache", probe)):
            raise ValueError(
                f"This {type(self._model).__name__} allows no prefix cache, which needs Transformers' SDPA attention, "
                "`position_ids` that count from 0, and no hooks or compilation: leave out `prefix_cache`."
            )

    def cost(self, length: int) -> PassCost:
        """`length` is that of a text which the model is known to take."""
        width = min(WIDTH, self.position_limit if self._runner else length)

        def measure() -> dict[str, Any]:
            passes, query = (
                Passes(self._model, self._device, self._operators),
                Query([0] * width, range(width // 4 + 1)),
            )
            return asdict(measure_cost(lambda rows: passes.logits([query] * rows)[0, 0].item(), width))

        if (runner := self._runner) is None:
            known = _costs.setdefault(self._model, {}) if isinstance(self._model, nn.Module | FunctionType) else {}
            if self._device not in known:
                known[self._device] = PassCost(**measure())
            return known[self._device]
        key = [runner.setup, type(self._model).__name__, bool(self._operators), runner.model.config.to_json_string()]
        return PassCost(**self._once("cost", lambda: runner.remembered("diffusion", key, measure, PassCost.is_valid)))

    def predict(
        self, queries: Sequence[Query], mask: int, cache: PrefixCache | None = None
    ) -> tuple[list[list[tuple[int, float]]], int]:
        """For each query's positions, the likeliest token other than the mask and its probability. Then the passes."""
        found: list[list[tuple[int, float]]] = [[] for _ in queries]
        batches = list(self._batches(queries))
        for indices in batches:
            logits = self._passes.logits([queries[index] for index in indices], cache)
            logits[:, mask : mask + 1] = -torch.inf
            confidences, tokens = logits.softmax(dim=-1).max(dim=-1)
            if confidences.isnan().any():
                raise ValueError("The model's logits are not finite: load it in bfloat16 or float32.")
            pairs = zip(tokens.tolist(), confidences.tolist(), strict=True)
            for index in indices:
                found[index] = list(islice(pairs, len(queries[index].positions)))
        return found, len(batches)

    def close(self) -> None:
        self._real.store_on_model()

    def _batches(self, queries: Sequence[Query]) -> Iterator[list[int]]:
        """If the model cannot ignore padding, only texts of one length share a pass."""
        order = sorted(range(len(queries)), key=lambda index: len(queries[index].tokens))
        for _, group in groupby(order, key=lambda index: self._pads or len(queries[index].tokens)):
            batch: list[int] = []
            logits = 0
            for index in group:
                tokens, positions = map(len, queries[index])
                if batch and ((len(batch) + 1) * tokens > MOST_TOKENS or logits + positions > MOST_LOGITS):
                    yield batch
                    batch, logits = [], 0
                batch.append(index)
                logits += positions
            yield batch

    def _plain(self) -> Passes:
        return Passes(make_view(self._model) if self._has_view else self._model, self._device)

    def _once(self, name: str, find: Callable[[], Value]) -> Value:
        assert self._runner is not None
        return self._runner.once(("diffusion", name, type(self._model), self._has_view, self._runner.code.digest), find)


def _usable_positions(model: Any) -> int:
    """RoBERTa's positions start after that of its padding."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return position_limit(model) - (0 if padding is None else padding + 1)
