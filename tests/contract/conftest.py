import pytest

from ..support.oracle import DRAFTERS, Oracle


@pytest.fixture(params=DRAFTERS)
def oracle(request):
    return Oracle(request.param)
