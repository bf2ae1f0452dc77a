import re

import pytest

from .. import sweep


def published_modes():
    modes = {"Trees": "trees", "Chains": "chains", "Plain": "plain", "Not": "unbuilt"}
    rows = re.findall(r"^\| (\w+).* \| \d+ \| (.*) \|$", sweep.PAGE.read_text(), re.MULTILINE)
    return {name: modes[label] for label, names in rows for name in re.findall("`(.+?)`", names)}


@pytest.mark.parametrize("model_type", sweep.MODEL_TYPES)
def test_no_model_differs_or_does_worse_than_published(model_type):
    result = sweep.check(model_type)
    assert result.mode != "differs", result.detail
    if result.mode != "unbuilt":
        ranks = ["unbuilt", "plain", "chains", "trees"]
        assert ranks.index(result.mode) >= ranks.index(published_modes().get(model_type, "unbuilt")), result.detail
