import pytest
import torch

from hf_specgen.kernels.cpu import host


@pytest.fixture(autouse=True)
def avx2_on_two_threads():
    if host.vector_lanes() is None:
        pytest.skip("the CPU kernels need AVX2 or NEON")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
