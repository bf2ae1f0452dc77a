"""With a CUDA device these tests run on it. Without one, tests/__init__.py has switched Triton's interpreter on."""

import pytest
import torch


@pytest.fixture(scope="session")
def device():
    pytest.importorskip("triton")
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
