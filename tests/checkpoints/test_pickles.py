"""Objects that release 0.1 pickled. The fixture also holds the trees that each drafter offered next in that release."""

import gzip
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ..support.releases import is_before

FIXTURE = Path(__file__).parent / "version_1" / "objects.pickle.gz"
PROMPT = torch.tensor([[5, 9, 14, 7, 22, 9, 14, 7, 31, 5, 9, 14]])
pytestmark = pytest.mark.skipif(is_before("5.27"), reason="the model in it was pickled with Transformers 5.27")


@pytest.fixture
def objects(llama):
    """Transformers gives the hidden states of a class only once it has built one, which unpickling does not."""
    return pickle.loads(gzip.decompress(FIXTURE.read_bytes()))


@pytest.mark.parametrize(
    "name", ["retrieval", "measured", "echo", "echo-path", "draft-model", "dflash", "dels", "eagle3", "custom"]
)
def test_a_drafter_goes_on_where_it_stopped(objects, name):
    model, drafter = objects["model"], objects["drafters"][name]
    before = drafter.stats.tokens
    output = model.generate(PROMPT, max_new_tokens=12, assistant_model=drafter, return_dict_in_generate=True)
    assert torch.equal(output.sequences, model.generate(PROMPT, max_new_tokens=12))
    assert drafter.stats.tokens == before + 12 >= 24
    if name != "measured":
        assert [one.trees[0].tokens for one in output.speculation.rounds] == objects["next_trees"][name]
    drafter.release()
    drafter.reset()
    model.generate(PROMPT, max_new_tokens=3, assistant_model=pickle.loads(pickle.dumps(drafter)))


def test_verifiers_processors_and_statistics(objects):
    model, drafter, options = objects["model"], objects["drafters"]["draft-model"], {"max_new_tokens": 6}
    for verifier in (objects["verifier"], "block"):
        before = drafter.stats.accepted
        model.generate(PROMPT, **options, do_sample=True, assistant_model=drafter, verifier=verifier)
        assert drafter.stats.accepted > before
    assert model.generate(PROMPT, **options, logits_processor=[objects["fusion"], objects["mixture"]]).shape == (1, 18)
    stats = objects["speculation"]
    assert (stats.tokens, stats.in_step, stats.tokens_per_row_pass) == (12, None, stats.tokens_per_pass)
    assert stats.rounds[1].trees[0].distributions == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["models.layers Layer", "drafters.network.dels DeLSDrafter"])
def test_a_pickle_can_be_the_first_to_import_the_package(name):
    module, kind = name.split()
    code = f"import pickle; assert pickle.loads(b'chf_specgen.{module}\\n{kind}\\n.').__name__ == '{kind}'"
    subprocess.run([sys.executable, "-c", code], check=True)
