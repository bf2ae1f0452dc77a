import os

import pytest
from hypothesis import HealthCheck, settings

from .support.tiny import tiny_model

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_disk_cache(tmp_path_factory):
    os.environ["HF_SPECGEN_CACHE"] = str(tmp_path_factory.mktemp("measurements"))


@pytest.fixture(scope="session")
def llama():
    """Shared between tests: make your own to change it."""
    return tiny_model()
