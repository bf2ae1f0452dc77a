"""Stands in for `torch.cuda`, so that the code which records and replays CUDA graphs runs on a CPU.

Like a real graph, one of these lists operators once, and replays only those, on the same memory. It runs none of the
Python between them, does not keep that memory alive, and refuses any read by the host while it records.
"""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_specgen import load_drafter
from hf_specgen.runner import graphs, model_runner
from hf_specgen.utils import cuda_graphs

from .tiny import random_prompts, tiny_model

aten = torch.ops.aten
READS = {"cpu", "numpy", "tolist", "item", "equal", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
WAITS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.equal)
ALLOCATIONS = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided)
_thread = threading.local()


class CaptureError(RuntimeError):
    pass


def _storages(values):
    return {one.untyped_storage().data_ptr() for one in tree_leaves(values) if isinstance(one, torch.Tensor)}


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function.__name__ in READS:
            raise CaptureError(f"`{function.__name__}` is not permitted when a stream is capturing")
        return function(*args, **(kwargs or {}))


class _Capture(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        has_mask = kind is aten.index and any(one is not None and one.dtype == torch.bool for one in args[1])
        is_upload = kind is aten.lift_fresh and args[0].ndim > 0
        if kind in WAITS or has_mask or is_upload or "generator" in [one.name for one in operator._schema.arguments]:
            raise CaptureError(f"`{operator}` is not permitted when a stream is capturing")
        if kind is aten.lift_fresh:
            self.graph.own(args)
        fixed_args, fixed_kwargs = self.graph.fixed((args, kwargs))
        result = operator(*args, **kwargs)
        if operator._schema.is_mutable:
            if torch.Tag.inplace_view not in operator.tags:
                self.graph.steps.append((str(operator), lambda: operator(*fixed_args, **fixed_kwargs)))
        elif _storages(result) - _storages((args, kwargs)):  # a view launches nothing
            self.graph.own(result)
            places = [one for one in tree_leaves(self.graph.fixed(result)) if one is not None]

            def again():
                found = [one for one in tree_leaves(operator(*fixed_args, **fixed_kwargs)) if one is not None]
                for place, value in zip(places, found, strict=True):
                    place.copy_(value)

            if kind in ALLOCATIONS:
                self.graph.uninitialised += places
            else:
                self.graph.steps.append((str(operator), again))
        return result


class Graph:
    def __init__(self, api):
        self.api, self.steps, self.uninitialised = api, [], []
        self._owned, self._borrowed, self._modes = {}, {}, None

    def own(self, values):
        """Memory that is allocated during a capture belongs to the graph's pool."""
        for one in tree_leaves(values):
            if isinstance(one, torch.Tensor):
                self._owned[one.untyped_storage().data_ptr()] = one.untyped_storage()

    def fixed(self, values):
        """The same tensors as bare addresses."""

        def address(tensor):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._owned:
                self._borrowed[storage.data_ptr()] = StorageWeakRef(storage)
            bare = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
            empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return empty.set_(bare, tensor.storage_offset(), tensor.shape, tensor.stride())

        return tree_map_only(torch.Tensor, address, values)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert getattr(_thread, "stream", None) is not None, "a capture needs a side stream"
        assert self.api.capturing is None, "only one capture may be underway"
        assert not self.steps
        self.api.capturing = _thread.graph = self
        self.pool, self.error_mode, self.generator_state = pool, capture_error_mode, self.api.generator.state
        self._modes = ExitStack()
        self._modes.enter_context(_NoReads())
        self._modes.enter_context(_Capture(self))

    def capture_end(self):
        if self._modes is None:
            raise CaptureError("no capture is underway")
        self._modes.close()
        self._modes = self.api.capturing = _thread.graph = None
        self.api.counts["recordings"] += 1
        self.api.operators.append([name for name, _ in self.steps])

    def replay(self):
        assert not any(one.expired() for one in self._borrowed.values()), "the graph reads memory that was freed"
        self.api.counts["replays"] += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad(), self.api.replaying():
            for one in self.uninitialised:
                one.fill_(torch.nan if one.is_floating_point() else 1)
            for _, step in self.steps:
                step()


class _Generator:
    state = "the real state"

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state

    def clone_state(self):
        return "a copy"


class StandIn:
    def __init__(self):
        self.generator = _Generator()
        self.default_generators = [self.generator]
        self.memory = SimpleNamespace(_cuda_endAllocateToPool=lambda device, pool: None)
        self.reset()

    def reset(self):
        self.counts, self.operators = Counter(), []  # for each graph, the names of its operators
        self.capturing, self.replaying = None, nullcontext

    def CUDAGraph(self):
        return Graph(self)

    def Stream(self, device=None, priority=0):
        return SimpleNamespace(wait_stream=lambda other: None, synchronize=self._wait)

    def current_stream(self, device=None):
        return self.Stream()

    def _wait(self):
        if getattr(_thread, "graph", None) is not None:
            raise CaptureError("waiting is not permitted when a stream is capturing")
        self.counts["waits"] += 1

    @contextmanager
    def stream(self, stream):
        before, _thread.stream = getattr(_thread, "stream", None), stream
        try:
            yield
        finally:
            _thread.stream = before

    def graph_pool_handle(self):
        return object()

    def device(self, device):
        return nullcontext()

    def current_device(self):
        return 0


STAND_IN = StandIn()  # one for all tests, since a shared model keeps its graphs


@contextmanager
def standing_in(triton=False):
    """With `triton`, its kernels run in the interpreter. Our CPU kernels never do: they work on bare addresses."""
    STAND_IN.reset()
    for _, runners in model_runner._runners.values():  # or a shared model would keep an earlier test's reasons
        for runner in runners.values():
            runner.refusals._logged.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_graphs, "graph_api", lambda device: STAND_IN)
        patch.setattr(graphs, "SLOWER", float("inf"))  # its times mean nothing
        patch.setattr(graphs, "TIMED_RUNS", 1)
        patch.setattr(model_runner, "operators_for", lambda *_: None)
        if triton:
            _record_triton(patch)
        yield STAND_IN


def _record_triton(patch):
    from triton.runtime.interpreter import GridExecutor

    from hf_specgen.kernels.triton import checks, operators

    launch, lock = GridExecutor.__call__, threading.Lock()

    def run(executor, args, kwargs):
        with lock, _disable_current_modes(), torch._C.DisableTorchFunction():
            launch(executor, *args, **kwargs)

    def record(executor, *args, **kwargs):
        if (graph := getattr(_thread, "graph", None)) is not None:
            with _disable_current_modes():
                fixed = graph.fixed((args, kwargs))
            graph.steps.append((f"triton.{executor.fn.__name__}", lambda: run(executor, *fixed)))
        run(executor, args, kwargs)

    patch.setattr(GridExecutor, "__call__", record)
    patch.setattr(model_runner, "operators_for", lambda *_: operators.TritonOperators(replayed=True))
    patch.setattr(checks, "attention_passes", lambda *_: True)  # it takes a minute in the interpreter
    patch.setattr(checks, "_check_time", lambda *_: None)


def operators_for_32_layers(**options):
    """In the graph of a Llama's round, from those of one and two layers: the interpreter needs minutes for 32."""
    counts = []
    for layers in (1, 2):
        with standing_in(triton=True) as stand_in:
            heads = {"head_dim": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
            model = tiny_model(num_hidden_layers=layers, vocab_size=512, **heads)
            drafter = load_drafter(model, budget=4)
            model.generate(**random_prompts([2]), max_new_tokens=3, assistant_model=drafter, **options)
            counts.append(max(map(len, stand_in.operators)))
    return counts[0] + 31 * (counts[1] - counts[0])
