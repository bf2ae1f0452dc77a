from collections import defaultdict

import pytest

from ...support.oracle import DRAFTERS, Oracle


def pytest_generate_tests(metafunc):
    if "oracle" in metafunc.fixturenames:
        metafunc.parametrize("oracle", metafunc.config.getoption("drafter") or DRAFTERS, indirect=True)


@pytest.fixture(scope="module")
def plain_outputs():
    """Plain decoding is a third of a test's time, and the same for every drafter."""
    return defaultdict(dict)


@pytest.fixture
def oracle(request, plain_outputs):
    case = tuple((name, repr(value)) for name, value in request.node.callspec.params.items() if name != "oracle")
    return Oracle(request.param, plain_outputs[request.function, case])
