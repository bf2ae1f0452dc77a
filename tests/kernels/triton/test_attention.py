import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from hf_specgen.cli import main
from hf_specgen.kernels import reference
from hf_specgen.kernels.triton import attention
from hf_specgen.kernels.triton.layout import pack_layout
from hf_specgen.kernels.triton.sample import Heads, Sample

# The interpreter's products of bfloat16 are wrong.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def assert_right(sample):
    assert attention.fits(sample.query, sample.key, sample.value, sample.mask, sample.layout)
    exact = reference.attention(sample.query, sample.key, sample.value, sample.mask, sample.scale, sample.softcap)
    tolerance = max(4 * torch.finfo(sample.query.dtype).eps, 2e-5)
    torch.testing.assert_close(sample.ours().double(), exact, atol=tolerance, rtol=0)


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
    assert_right(Sample.of(Heads(device, dtype, 4, 2, 64), [700, 5], 4))  # most shares of the short row are empty
    assert grids[0][2] >= 4


def test_keys_are_read_where_they_lie_in_a_larger_buffer(device):
    sample = Sample.of(Heads(device, torch.float32, 4, 2, 64), [70, 20], 5)
    buffers = torch.full((2, 3, 2, 99, 64), torch.nan, device=device)
    key, value = buffers[:, :2, :, 9:84].copy_(torch.stack([sample.key, sample.value]))
    assert_right(Sample(sample.query, key, value, sample.mask, sample.layout, None))


def test_the_layout_is_small_and_refuses_a_context_with_holes():
    visible = np.ones((1, 2, 5002), dtype=bool)
    visible[0, :, :7] = visible[0, 0, -1] = False
    assert pack_layout(visible, [5000]).tolist() == [[[7, 5000, 0b01], [7, 5000, 0b11]]]
    visible[0, :, 30] = False
    assert pack_layout(visible, [5000]) is None


def test_inputs_that_the_kernel_cannot_read_are_refused(device):
    sample = Sample.of(Heads(device, torch.float32, 2, 2, 64), [9], 3)
    query, key, mask, layout = sample.query, sample.key, sample.mask, sample.layout
    for bad in [
        (query[..., :32], key[..., :32], key[..., :32], mask),
        (query.double(), key.double(), key.double(), mask),
        (query, key, key.half(), mask),
        (query, key, key.mT.contiguous().mT, mask),
        (query, key[:, :, 1:], key[:, :, 1:], mask),
    ]:
        assert not attention.fits(*bad, layout)


def test_it_compiles_for_ampere_and_hopper(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.triton.build"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("sm_80") == done.stdout.count("sm_90") == 4


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_benchmark(device, capsys):
    sizes = ["--heads", "2", "--key-heads", "1", "--head-size", "64", "--contexts", "40", "--nodes", "3"]
    assert main(["bench-attention", "--dtype", "float32", "--batch-size", "2", "--turns", "1", *sizes]) == 0
    row = capsys.readouterr().out.splitlines()[-1].split()
    assert row[:2] == ["40", "3"]
    assert all(float(error) < 1e-2 for error in row[3:8:2])
    assert main(["bench-attention", "--head-size", "32"]) == 2
