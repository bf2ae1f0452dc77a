import re

import pytest

from .. import sweep


def published_modes():
    modes = {"Flat": "flat", "Padded": "trees", "Chains": "chains", "Plain": "plain", "Not": "unbuilt"}
    rows = re.findall(r"^\| (\w+).* \| \d+ \| (.*) \|$", sweep.PAGE.read_text(), re.MULTILINE)
    return {name: modes[label] for label, names in rows for name in re.findall("`(.+?)`", names)}


# One of each kind of attention, cache and position encoding.
QUICK = """bloom deepseek_v3 falcon gemma2 gemma3n_text gpt2 gpt_neox gpt_oss gptj jamba lfm2 mamba2 mixtral opt phi3
qwen3_next rwkv""".split()


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in sweep.MODEL_TYPES]
)
def test_no_model_differs_or_does_worse_than_published(model_type):
    result = sweep.check(model_type)
    assert result.mode != "differs", result.detail
    if result.mode != "unbuilt":
        ranks = ["unbuilt", "plain", "chains", "trees", "flat"]
        assert ranks.index(result.mode) >= ranks.index(published_modes().get(model_type, "unbuilt")), result.detail
