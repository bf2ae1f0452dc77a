"""The stand-in must fail where a CUDA graph would, or the tests that rest on it would show nothing."""

import inspect

import pytest
import torch

from hf_specgen.utils.cuda_graphs import Recorder
from hf_specgen.utils.device_only import DeviceOnly, NeedsHost

from ...support.stand_in import CaptureError, Graph

CPU = torch.device("cpu")
HOST_WORK = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: bool(x[0] > 0),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "upload": lambda x: x + torch.tensor([1.0, 2.0, 3.0]),
}


def test_a_replay_follows_memory_and_not_python(stand_in):
    given, result, factor = torch.ones(3), torch.zeros(3), [2]
    graph = Recorder(CPU).record(lambda: result.copy_((given * factor[0]).view(1, 3).sum(0) + 1))
    given += 1
    factor[0] = 100
    graph.replay()
    assert result.tolist() == [5, 5, 5]
    given.data = torch.zeros(3)
    with pytest.raises(AssertionError, match="freed"):
        graph.replay()


@pytest.mark.parametrize("name", HOST_WORK)
def test_work_on_the_host_is_refused_while_recording_and_is_found_before(stand_in, name):
    given = torch.ones(3)
    with pytest.raises(CaptureError):
        Recorder(CPU).record(lambda: HOST_WORK[name](given))
    assert stand_in.capturing is None
    with pytest.raises(NeedsHost), DeviceOnly(CPU):
        HOST_WORK[name](given)


def test_tensors_on_another_device_are_found():
    meta = torch.device("meta")
    given, on_host = torch.ones(3, device=meta), torch.ones(3)
    with DeviceOnly(meta):
        assert (given * torch.tensor(2.0)).is_meta
        for work in (lambda: on_host + 1, lambda: torch.tensor(2.0).to(meta), lambda: given[on_host.long()]):
            with pytest.raises(NeedsHost):
                work()


def test_a_recording_spares_other_threads_and_their_random_numbers(stand_in):
    seen = []
    graph = Recorder(CPU).record(lambda: seen.append(stand_in.generator.state))
    assert (graph.error_mode, graph.generator_state, seen) == ("thread_local", "a copy", ["the real state"])


def test_it_has_only_what_pytorch_has(stand_in):
    for (
        name
    ) in "CUDAGraph Stream current_stream stream graph_pool_handle device current_device default_generators".split():
        assert hasattr(stand_in, name)
        assert hasattr(torch.cuda, name)
    assert hasattr(torch.cuda.memory, "_cuda_endAllocateToPool")
    assert all(hasattr(torch.Generator, name) for name in vars(type(stand_in.generator)) if "_state" in name)
    real, own = (inspect.signature(kind.capture_begin).parameters for kind in (torch.cuda.CUDAGraph, Graph))
    assert set(own) <= set(real)
