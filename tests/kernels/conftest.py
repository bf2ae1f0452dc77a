import pytest

from hf_specgen.kernels.cpu import host


@pytest.fixture(autouse=True)
def needs_avx2():
    if host.vector_lanes() is None:
        pytest.skip("the CPU kernels need AVX2")
