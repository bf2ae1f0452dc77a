"""All that is kept for one model between calls: its operators, probe results, pass costs and KV buffers."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any, TypeVar

import torch
from transformers.modeling_outputs import BaseModelOutput

from ..core.cost import PassCost
from ..core.operators import Operators
from ..hf import generate_call
from ..hf.config import attention_windows
from ..hf.generate_call import Call
from ..hf.model_code import ModelCode
from ..hf.module_state import restored
from ..hf.placement import input_device
from ..hf.ranks import Ranks
from ..hf.view import RealPasses, make_view
from ..kernels import operators_for
from ..utils import disk_cache
from . import capabilities, replay
from .batch import Batch
from .batch_kinds import choose_kind
from .capabilities import Unsupported
from .flat_batch import FlatBatch
from .graphs import NotRecorded
from .hybrid import HybridBatch, States, states_in
from .kv_pool import LayerShape
from .probe import Probe, read_prompts, sample_tokens
from .replay import Refusals, ReplayBatch
from .replay.refusals import obstacle_to_graphs
from .setup import Setup
from .static_batch import WIDTHS, StaticBatch
from .timing import SIZES, measure_pass_cost
from .workspace import Shapes, Workspaces

Value = TypeVar("Value")
_runners: weakref.WeakKeyDictionary[Any, tuple[Workspaces, dict[Any, "ModelRunner"]]] = weakref.WeakKeyDictionary()
_one_at_a_time = threading.RLock()  # for measurements, or threads would spoil each other's timings


class ModelRunner:
    """Opens batches on a model. It lives as long as the model, and does not keep the model alive."""

    code: ModelCode  # as it was when `of` last gave this runner

    def __init__(self, model: Any, setup: Setup, kept: Workspaces) -> None:
        """Private: use `of`."""
        self._model, self.setup, self._kept = weakref.ref(model), setup, kept
        self._known: dict[Any, Any] = {}
        self.refusals = Refusals(type(model).__name__)

    @classmethod
    def of(cls, model: Any, kernels: bool = True, prepack: bool = False, graphs: bool = True) -> "ModelRunner":
        setup = Setup.of(model, kernels, prepack, graphs)
        kept, by_setup = _runners.setdefault(model, (Workspaces(), {}))
        runner = by_setup.setdefault(setup, cls(model, setup, kept))
        runner.code = ModelCode.of(model)
        return runner

    @property
    def model(self) -> Any:
        return self._model()

    @property
    def kept_bytes(self) -> int:
        return self._kept.nbytes

    @property
    def graph_count(self) -> int:
        return self._kept.graph_count

    @property
    def has_cpu_kernels(self) -> bool:
        return input_device(self.model).type == "cpu" and self.operators() is not None

    def release(self) -> None:
        """Free the buffers and graphs that are kept for the next call. Calls that are running keep theirs."""
        self._kept.release()
        self.refusals.failed.clear()
        if (operators := self._known.get("operators")) is not None:
            operators.release()

    def open(self, call: Call, flat: type[FlatBatch] | None = FlatBatch, **options: Any) -> Batch:
        """The fastest kind of batch that is right for this call. Raises `Unsupported` if none is.

        `flat` can be a drafter's own subclass, which takes `options`, or None to rule out flat passes.
        """
        kind = self._kind_for(call, allow_flat=flat is not None)
        if kind is FlatBatch and flat is not None and self._passes_probe(flat, call, **options):
            return self._batch(self._with_graphs(flat), call, RealPasses(), **options)
        if self.setup.graphs and kind is not StaticBatch and flat is not None:
            cause = (
                "has recurrent layers" if kind is HybridBatch else "cannot take flat passes, at least not in this call"
            )
            self.refusals.note(f"it {cause}")
        if kind is StaticBatch and not self.setup.compiled:
            return self._batch(kind, call, RealPasses(), compile_options=generate_call.compile_options(call))
        return self._batch(kind, call, RealPasses())

    def open_empty(self, flat: type[FlatBatch] = FlatBatch, **options: Any) -> Batch:
        """A flat batch that belongs to no `generate` call, which sequences of any length can join."""
        if not self.model.config.is_encoder_decoder:
            call = self._own_call()
            if (
                issubclass(self._kind_for(call), FlatBatch)
                and capabilities.allows_trees(call, longest=sys.maxsize)
                and capabilities.has_only_tokens(call)
            ):
                return self.open(call.without_rows(), flat, **options)
        raise Unsupported(f"{type(self.model).__name__} needs padded passes, which a new sequence cannot join")

    def supports(self, flat: type[FlatBatch], **options: Any) -> bool:
        """Whether an ordinary call would get this kind of flat batch. Call it after a successful `warm_up`."""
        if self.model.config.is_encoder_decoder:
            return False
        call = self._own_call()
        kind = self._kind_for(call)
        return kind is flat or (
            kind is FlatBatch and flat is not HybridBatch and self._passes_probe(flat, call, **options)
        )

    def replays(self) -> bool:
        """Whether its flat passes will run as CUDA graphs. If they could and will not, the reason is logged once."""
        if not self.setup.graphs or (self.code.digest, self.setup) in self.refusals.failed:
            return False
        if obstacle := obstacle_to_graphs(self.model, self.setup.autocast is not None):
            self.refusals.note(obstacle)
        return obstacle is None

    def _with_graphs(self, kind: type[Batch]) -> type[Batch]:
        return ReplayBatch if kind is FlatBatch and self.replays() else kind

    def open_prefilled(
        self, tokens: list[int], encoder_inputs: dict[str, Any] | None = None, allow_flat: bool = True
    ) -> Batch:
        """A batch that has read one sequence, whose key is 0. Without `allow_flat`, it is a padded one."""
        call = generate_call.prepare_own_call(self.model, [tokens], encoder_inputs)
        batch = self.open(call, FlatBatch if allow_flat else None)
        read_prompts(batch)
        return batch

    def check_target(self, call: Call | None = None) -> None:
        """Raises `Unsupported` if the model's text could change with drafts, in ways that no probe would show."""
        capabilities.check_target(self.model, self.code, call and call.cache)

    def warm_up(self, timed: bool, is_target: bool = True) -> str | None:
        """Do now what the first call would. Returns why the model cannot speculate, if that is known yet."""
        if self.model.config.is_encoder_decoder:  # it has to wait for real inputs
            return None
        try:
            if is_target:
                self.check_target()
            call = self._own_call()
            kind = self._kind_for(call)
        except Exception as obstacle:  # some models cannot even prepare a call from text alone
            return str(obstacle)
        self._batch(kind, call).close()  # loads the kernels, even if the probe's result came from the disk cache
        if timed:
            self.pass_cost(self._with_graphs(kind), call)
        return None

    @contextmanager
    def made_up_batch(self) -> Iterator[Batch]:
        """For measuring: a batch that has read two made-up tokens. Call it after a successful `warm_up`."""
        with self._measuring():
            call = self._own_call()
            batch = self._batch(self._kind_for(call), call)
            try:
                read_prompts(batch)
                yield batch
            finally:
                batch.close()

    def returns_hidden_states(self, indices: Sequence[int]) -> bool:
        """Whether these `hidden_states` can be had. A model that cannot speculate is never asked for them."""
        if self.warm_up(timed=False):
            return True

        def probe() -> bool:
            call = self._own_call()
            batch = self._batch(self._kind_for(call), call)
            batch.capture_aux_states(indices)
            return read_prompts(batch)[0].aux_states is not None

        return self.once(("hidden states", self.code.digest, *indices), probe)

    def pass_cost(self, kind: type[Batch], call: Call) -> PassCost:
        kind = FlatBatch if issubclass(kind, FlatBatch) and kind not in (ReplayBatch, HybridBatch) else kind

        def measure() -> dict[str, Any]:
            batch = self._batch(kind, self._own_call(call))
            read_prompts(batch)
            cost = measure_pass_cost(batch, sample_tokens(self.model, max(SIZES)))
            if kind is not ReplayBatch:
                return asdict(cost.padded_to(WIDTHS) if kind is StaticBatch else cost)
            batch.close()  # the first call gets its graphs
            if not batch.replays:
                raise NotRecorded
            return asdict(cost.padded_to(replay.WIDTHS))

        def recall() -> PassCost:
            key = [kind.__name__, self.setup, self.model.config.to_json_string()]
            return PassCost(**self.remembered("pass", key, measure, PassCost.is_valid))

        try:
            return self.once(("cost", kind), recall)
        except NotRecorded:
            return self.pass_cost(FlatBatch, call)

    def _kind_for(self, call: Call, allow_flat: bool = True) -> type[Batch]:
        return choose_kind(call, self.setup, self._passes_probe, self.replays, allow_flat)

    def _passes_probe(self, kind: type[Batch], call: Call, **options: Any) -> bool:
        model, code = self.model, self.code

        def run() -> bool:
            probe = Probe(self._plain_view(), _first_encoded_row(call), kind)
            return probe.passes(lambda own: self._batch(kind, own.on(model), **options))

        def recall() -> bool:
            if not (code.is_stock and model.name_or_path):  # only then does the key say all about how it behaves
                return run()
            key = [kind.__name__, options, self.setup, code.digest, model.name_or_path, model.config.to_json_string()]
            return self.remembered("probe", key, run, valid=lambda passed: passed is True)

        return self.once(("probe", kind, *options.values(), code.digest), recall)

    def _batch(self, kind: Any, call: Call, real: RealPasses | None = None, **options: Any) -> Batch:
        """Without `real`, the batch is for made-up tokens."""
        operators = None if kind is StaticBatch else self.operators()  # the compiler brings its own
        if kind is ReplayBatch:
            options = {"refusals": self.refusals, "code": (self.code.digest, self.setup)}
        if kind is HybridBatch:
            options = {"kinds": self._cache_layout()[1]}
        if issubclass(kind, FlatBatch):
            return kind(call, operators, real, self._cache_layout()[0], self._kept, **options)
        model = make_view(self.model, operators, real) if self.setup.viewable else self.model
        return kind(call.on(model), operators, real, **options)

    def operators(self) -> Operators | None:
        if not self.setup.kernels:
            return None
        model, setup = self.model, self.setup
        operators = self.once(
            "operators", lambda: operators_for(model, input_device(model), setup.prepack, setup.graphs)
        )
        return operators if operators is not None and operators.usable() else None

    def _cache_layout(self) -> tuple[Shapes, States]:
        """The shapes of its keys and values, and an example of each recurrent state."""

        def find() -> tuple[Shapes, States]:
            operators = self.operators()
            call = self._own_call().on(make_view(self.model, operators))
            with (operators or Operators()).running():
                generate_call.prefill(call)
            layers = zip(call.cache.layers, attention_windows(self.model), strict=False)
            # The examples hold no memory of their own.
            states = states_in(dict(enumerate(call.cache.layers))).items()
            kinds = {name: state.new_zeros(()).expand_as(state) for name, state in states}
            return tuple(LayerShape.of(layer, window) for layer, (_, window) in layers), kinds

        return self.once(("cache layout", self.code.digest), find)

    def _plain_view(self) -> Any:
        return make_view(self.model) if self.setup.viewable else self.model

    def _own_call(self, like: Call | None = None) -> Call:
        encoded = _first_encoded_row(like) if like else None
        return generate_call.prepare_own_call(self.model, [sample_tokens(self.model, 2)], encoded)

    def remembered(self, kind: str, key: Any, measure: Callable[[], Value], valid: Callable[[Any], bool]) -> Value:
        """A rank that found a result on its disk would leave the others waiting in their passes."""
        return measure() if Ranks.of(self.model).are_several else disk_cache.remembered(kind, key, measure, valid)

    def once(self, name: Any, find: Callable[[], Value]) -> Value:
        """The result of a probe or a timing, which runs alone and only the first time."""
        if name not in self._known:
            with self._measuring():
                if name not in self._known:
                    self._known[name] = find()
        return self._known[name]

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        # Made-up passes are not worth compiling, and a CUDA graph would overwrite the outputs that they compare.
        with (
            _one_at_a_time,
            torch.no_grad(),
            restored(() if self.setup.viewable else self.model.modules()),  # without a view they run on the model
            torch.compiler.set_stance("force_eager") if self.setup.compiled else nullcontext(),
        ):
            yield


def _first_encoded_row(call: Call) -> dict[str, Any] | None:
    if not call.model.config.is_encoder_decoder:
        return None
    encoded: dict[str, Any] = {
        "encoder_outputs": BaseModelOutput(last_hidden_state=call.model_kwargs["encoder_outputs"][0][:1])
    }
    if (mask := call.model_kwargs.get("attention_mask")) is not None:
        encoded["attention_mask"] = mask[:1]
    return encoded
