from collections import defaultdict

import pytest

from ...support.oracle import DRAFTERS, Oracle


def pytest_generate_tests(metafunc):
    """Most cases check the engine, for which one drafter is enough. With the others they are slow tests."""
    if "oracle" in metafunc.fixturenames:
        quick = DRAFTERS if metafunc.definition.get_closest_marker("every_drafter") else ["scripted"]
        names = [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in DRAFTERS]
        metafunc.parametrize("oracle", metafunc.config.getoption("drafter") or names, indirect=True)


@pytest.fixture(scope="module")
def plain_outputs():
    """Plain decoding is a third of a test's time, and the same for every drafter."""
    return defaultdict(dict)


@pytest.fixture
def oracle(request, plain_outputs):
    case = tuple((name, repr(value)) for name, value in request.node.callspec.params.items() if name != "oracle")
    return Oracle(request.param, plain_outputs[request.function, case])
