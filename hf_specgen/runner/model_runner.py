"""A model as the loop sees it: what it can do, what a pass costs, and sessions on it."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from transformers.modeling_outputs import BaseModelOutput

from ..core.cost import PassCost
from ..hf import generate_call
from ..hf.config import attention_backend
from ..hf.hooks import HookWatch, unwatched_hooks
from ..hf.placement import input_device, is_compiled
from ..hf.view import can_be_viewed, make_view
from ..kernels import operators_for
from ..utils import disk_cache
from ..utils.machine import device_name
from . import capabilities
from .batch import Batch
from .capabilities import Unsupported
from .chain_batch import ChainBatch
from .layers import decoder_layers
from .padded_batch import PaddedBatch
from .probe import Probe, sample_tokens
from .split_batch import SplitBatch
from .static_batch import WIDTHS, StaticBatch
from .timing import SIZES, measure_pass_cost

Value = TypeVar("Value")
_findings: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()
_finding = threading.RLock()  # one at a time, or threads would spoil each other's timings


class ModelRunner:
    """Cheap to make for each call: what was found out about a model is kept for as long as it lives."""

    def __init__(self, model: Any, kernels: bool = True, prepack: bool = False) -> None:
        self.model = model
        self._viewable = can_be_viewed(model)
        hooks = unwatched_hooks(model, self._viewable)
        self._has_unwatched_hooks, self._patches = bool(hooks), capabilities.patches(model) + hooks
        device = input_device(model)
        self._compiled = is_compiled(model)
        kernels = kernels and self._viewable and not (self._compiled or torch.is_autocast_enabled(device.type))
        classes = " ".join(f"{type(module).__module__}.{type(module).__name__}" for module in model.modules())
        self._identity = (
            hashlib.sha256(classes.encode()).hexdigest(),
            str(model.dtype),
            device_name(device),
            torch.is_autocast_enabled(device.type),
            attention_backend(model),
            str(getattr(model, "hf_device_map", None)),
            torch.get_num_threads(),
            kernels,
            prepack,
        )
        self._operators = None
        if kernels:
            operators = self._once("operators", lambda: operators_for(model, device, prepack))
            self._operators = operators if operators is not None and operators.usable() else None

    def open(self, call: generate_call.Call, exit_layer: int | None = None) -> Batch:
        """The most able session that is right for this call. Raises `Unsupported` if none is.

        With an `exit_layer`, it is a `SplitBatch` if that many layers can run ahead of the others.
        """
        kind = self._session_kind(call)
        if (
            kind is PaddedBatch
            and exit_layer is not None
            and self._viewable
            and not (self._has_unwatched_hooks or call.returns("hidden_states"))
            and decoder_layers(self.model) is not None
            and self._passes_trial(SplitBatch, call, exit_layer=exit_layer)
        ):
            return self._session(SplitBatch, call, HookWatch(), exit_layer=exit_layer)
        if kind is StaticBatch and not self._compiled:
            return self._session(kind, call, HookWatch(), compile_options=generate_call.compile_options(call))
        return self._session(kind, call, HookWatch())

    def can_split(self, exit_layer: int) -> bool:
        """Whether an ordinary call would get a `SplitBatch`."""
        if self.model.config.is_encoder_decoder or self.warm_up(timed=False):
            return False
        return isinstance(self.open(self._own_call(sample_tokens(self.model, 2), None), exit_layer), SplitBatch)

    def returns_hidden_states(self, indices: Sequence[int]) -> bool:
        """Whether these `hidden_states` can be had. A model that cannot speculate is never asked for them."""
        if self.warm_up(timed=False):
            return True

        def trial() -> bool:
            call = self._own_call(sample_tokens(self.model, 2), None)
            session = self._session(self._session_kind(call), call)
            session.tap(indices)
            session.prefill()
            return session.features_along([[0]], None)[0] is not None

        return self._once(("taps", *indices), trial)

    def pass_cost(self, call: generate_call.Call) -> PassCost:
        kind = self._session_kind(call)

        def measure() -> dict[str, Any]:
            tokens = sample_tokens(self.model, max(SIZES))
            session = self._session(kind, self._own_call(tokens[:2], call))
            session.prefill()
            session.keep([[0]])
            cost = measure_pass_cost(session, tokens)
            return asdict(cost.in_steps(WIDTHS) if kind is StaticBatch else cost)

        def recall() -> PassCost:
            key = [kind.__name__, self._identity, self.model.config.to_json_string()]
            return PassCost(**disk_cache.remembered("pass", key, measure, PassCost.is_valid))

        return self._once(("cost", kind), recall)

    def open_own(self, tokens: list[int], encoder_inputs: dict[str, Any] | None = None) -> Batch:
        """A prefilled session for a caller that is not `generate`: a drafter that runs this model."""
        return _prefilled(self.open(generate_call.prepare_own_call(self.model, tokens, encoder_inputs)))

    def open_own_batch(self, rows: list[list[int]]) -> Batch | None:
        """The same for several texts, or None if they could not advance apart."""
        if self.model.config.is_encoder_decoder:
            return None
        session = self.open(generate_call.prepare_own_batch(self.model, rows))
        return _prefilled(session) if session.rows_can_part else None

    def warm_up(self, timed: bool) -> str | None:
        """Do now what the first call would. Returns why the model cannot speculate, if that is known yet."""
        if self.model.config.is_encoder_decoder:  # it has to wait for real inputs
            return None
        try:
            call = self._own_call(sample_tokens(self.model, 2), None)
            self._session_kind(call)
        except Exception as obstacle:  # some models cannot even prepare a call from text alone
            return str(obstacle)
        if timed:
            self.pass_cost(call)
        return None

    def _session_kind(self, call: generate_call.Call) -> type[Batch]:
        capabilities.check_call(call)
        if capabilities.allows_trees(call):
            if self._wants_fixed_shapes(call) and self._passes_trial(StaticBatch, call):
                return StaticBatch
            if self._passes_trial(PaddedBatch, call):
                return PaddedBatch
        capabilities.check_rewinds(call)
        if self._passes_trial(ChainBatch, call):
            return ChainBatch
        raise Unsupported(
            f"{type(self.model).__name__} does not give its plain logits when drafts are scored and dropped"
        )

    def _wants_fixed_shapes(self, call: generate_call.Call) -> bool:
        compiles = self._compiled or (self._viewable and generate_call.compile_options(call) is not None)
        return compiles and not call.returns("hidden_states")

    def _passes_trial(self, kind: type[Batch], call: generate_call.Call, **options: Any) -> bool:
        def run() -> bool:
            plain = make_view(self.model, None, None) if self._viewable else self.model
            probe = Probe(plain, _first_encoded_row(call), padded=issubclass(kind, PaddedBatch))
            return probe.passes(lambda trial: self._session(kind, trial, **options))

        def recall() -> bool:
            if self._patches or not _is_stock(self.model):
                return run()
            key = [kind.__name__, options, self._identity, self.model.name_or_path, self.model.config.to_json_string()]
            return disk_cache.remembered("trial", key, run, valid=lambda passed: passed is True)

        return self._once(("trial", kind, *options.values(), self._patches), recall)

    def _own_call(self, tokens: list[int], like: generate_call.Call | None) -> generate_call.Call:
        return generate_call.prepare_own_call(self.model, tokens, _first_encoded_row(like) if like else None)

    def _session(
        self, kind: type[Batch], call: generate_call.Call, watch: HookWatch | None = None, **options: Any
    ) -> Batch:
        operators = None if kind is StaticBatch else self._operators  # the compiler brings its own
        model = make_view(self.model, operators, watch) if self._viewable else self.model
        session = kind(call.on(model), operators, watch or HookWatch(), **options)
        if self._has_unwatched_hooks:
            session.rows_can_part = False  # such a hook may treat rows by their index
        return session

    def _once(self, name: Any, find: Callable[[], Value]) -> Value:
        known = _findings.setdefault(self.model, {})
        key = (name, self._identity)
        if key not in known:
            # Made-up passes are not worth compiling, and a CUDA graph would overwrite the outputs that they compare.
            with (
                _finding,
                torch.no_grad(),
                torch.compiler.set_stance("force_eager") if self._compiled else nullcontext(),
            ):
                if key not in known:
                    known[key] = find()
        return known[key]


def _prefilled(session: Batch) -> Batch:
    session.prefill()
    session.keep([[0]] * len(session.call.input_ids))
    return session


def _is_stock(model: Any) -> bool:
    """Whether its name, its configuration and the library versions say all about how it behaves."""
    kinds = {type(module) for module in model.modules()}
    return bool(model.name_or_path) and all(kind.__module__.startswith(("torch.", "transformers.")) for kind in kinds)


def _first_encoded_row(call: generate_call.Call) -> dict[str, Any] | None:
    if not call.model.config.is_encoder_decoder:
        return None
    encoded: dict[str, Any] = {
        "encoder_outputs": BaseModelOutput(last_hidden_state=call.model_kwargs["encoder_outputs"][0][:1])
    }
    if (mask := call.model_kwargs.get("attention_mask")) is not None:
        encoded["attention_mask"] = mask[:1]
    return encoded
