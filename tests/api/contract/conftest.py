import zlib
from collections import defaultdict

import pytest

from ...support.oracle import DRAFTERS, Oracle

REPLAYED = "replayed-"  # before a drafter's name: its rounds go through the stand-in for CUDA graphs
ON_DEVICE = [REPLAYED + name for name in ("retrieval", "perfect-model", "dflash", "eagle3")]
OTHERS = [name for name in DRAFTERS if name != "scripted"]
QUICK = ["retrieval", "dflash"]  # for the cases that take every drafter; with the rest they are slow tests
PER_CASE = 2  # of the other drafters


def pytest_generate_tests(metafunc):
    if "oracle" not in metafunc.fixturenames:
        return
    names = metafunc.config.getoption("drafter")
    everything = [*DRAFTERS, REPLAYED + "scripted", *ON_DEVICE]
    metafunc.parametrize("oracle", everything if names in (None, ["all"]) else names, indirect=True)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    """Most cases check the engine, for which one drafter is enough. As slow tests they take the others in turns."""
    if config.getoption("drafter"):
        return
    dropped = set()
    for item in items:
        if "oracle" not in getattr(getattr(item, "callspec", None), "params", ()):
            continue
        name, is_for_all = item.callspec.params["oracle"], item.get_closest_marker("every_drafter")
        turn = zlib.crc32(item.nodeid.replace(name, "").encode())
        in_turn = [OTHERS[(turn + 5 * step) % len(OTHERS)] for step in range(PER_CASE)]
        if name == "scripted" or (is_for_all and name in [*QUICK, *in_turn]):
            continue
        item.add_marker(pytest.mark.slow)
        if not (is_for_all or name in [REPLAYED + "scripted", *in_turn]):
            dropped.add(item)
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="module")
def plain_outputs():
    """Plain decoding is a third of a test's time, and the same for every drafter."""
    return defaultdict(dict)


@pytest.fixture
def oracle(request, plain_outputs):
    case = tuple((name, repr(value)) for name, value in request.node.callspec.params.items() if name != "oracle")
    stand_in = request.getfixturevalue("stand_in") if request.param.startswith(REPLAYED) else None
    return Oracle(request.param.removeprefix(REPLAYED), plain_outputs[request.function, case], stand_in)
