import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from hf_specgen.cli import main
from hf_specgen.kernels import reference
from hf_specgen.kernels.samples import Heads, Sample
from hf_specgen.kernels.triton import attention

# The interpreter's products of bfloat16 are wrong.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def assert_right(sample):
    assert attention.fits(*sample.flat, sample.layout)
    exact = reference.attention(sample.query, sample.key, sample.value, sample.mask, sample.scale, sample.softcap)
    tolerance = max(4 * torch.finfo(sample.query.dtype).eps, 2e-5)
    torch.testing.assert_close(sample.triton().double(), exact, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=16)
@given(
    group=st.sampled_from([1, 3, 4]),
    size=st.sampled_from([64, 80, 128, 256]),
    contexts=st.lists(st.integers(0, 330), min_size=1, max_size=2),
    nodes=st.sampled_from([1, 2, 7, 33]),
    window=st.sampled_from([None, 3, 150]),
    softcap=st.sampled_from([None, 2.0]),
)
def test_attention(device, dtype, group, size, contexts, nodes, window, softcap):
    assert_right(Sample.of(Heads(device, dtype, group, 1, size, softcap), contexts, nodes, window))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_small_tree_is_split_along_the_context(device, dtype, monkeypatch):
    grids, attend = [], attention.programs.attend
    spy = type("Spy", (), {"__getitem__": lambda _, grid: grids.append(grid) or attend[grid]})
    monkeypatch.setattr(attention.programs, "attend", spy())
    assert_right(Sample.of(Heads(device, dtype, 4, 2, 64), [700, 5], 4))  # most splits of the short row are empty
    assert grids[0][2] >= 4


def test_no_slot_outside_a_sequence_is_read(device):
    sample = Sample.of(Heads(device, torch.float32, 4, 2, 64), [70, 20], 5)
    expected = sample.triton()
    for states in sample.flat[1:]:
        states[:, :, sample.layout.spans[1].end_slot :] = torch.nan
    assert torch.equal(sample.triton(), expected)


def test_inputs_that_the_kernel_cannot_read_are_refused(device):
    sample = Sample.of(Heads(device, torch.float32, 2, 2, 64), [9], 3)
    query, key, _ = sample.flat
    for bad in [
        (query[..., :32], key[..., :32], key[..., :32]),
        (query.double(), key.double(), key.double()),
        (query, key, key.half()),
        (query, key, key.mT.contiguous().mT),
        (query[:, :, 1:], key, key),
    ]:
        assert not attention.fits(*bad, sample.layout)


@pytest.mark.slow
def test_all_kernels_compile_for_ampere_and_hopper(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.triton.build"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("sm_80") == done.stdout.count("sm_90") == 10


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_benchmark(device, capsys):
    sizes = ["--heads", "2", "--key-heads", "1", "--head-size", "64", "--contexts", "40", "--nodes", "3"]
    assert main(["bench-attention", "--dtype", "float32", "--batch-size", "2", "--turns", "1", *sizes]) == 0
    row = capsys.readouterr().out.splitlines()[-1].split()
    assert row[:2] == ["40", "3"]
    assert all(float(error) < 1e-2 for error in row[3:8:2])
    assert main(["bench-attention", "--head-size", "32"]) == 2
