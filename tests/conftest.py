import gc
import os

import pytest
import tokenizers
import torch
import transformers
from hypothesis import HealthCheck, settings

from hf_specgen.core.cost import PassCost
from hf_specgen.engine.scheduler import MeasuredScheduler, Timing
from hf_specgen.runner import ModelRunner

from .support.stand_in import standing_in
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
torch.set_num_threads(1)  # two workers share the machine, and tiny models gain nothing from threads


def pytest_addoption(parser):
    parser.addoption("--drafter", action="append", help="run every contract case with this drafter, or 'all'")


def pytest_configure(config):
    # In pyproject.toml, this would import the package before tests/__init__.py has run.
    config.addinivalue_line("filterwarnings", "error::hf_specgen.FallbackWarning")


def pytest_collection_finish():
    gc.freeze()  # spares the collector all that has been imported
    gc.set_threshold(50_000, 20, 100)  # by default, collecting takes a tenth of a tiny model's time


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_disk_cache(tmp_path_factory):
    os.environ["HF_SPECGEN_CACHE"] = str(tmp_path_factory.mktemp("measurements"))


@pytest.fixture(scope="session")
def llama():
    """Shared between tests: make your own to change it."""
    return tiny_model()


@pytest.fixture(scope="session")
def tokenizer():
    """One character for each token of the tiny models."""
    characters = ["<pad>", "<s>", "</s>", *(chr(code) for code in range(33, 126))]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({text: token for token, text in enumerate(characters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", padding_side="left"
    )


@pytest.fixture(scope="module")
def saved_llama(tmp_path_factory, llama, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    llama.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def stand_in():
    """Rounds are recorded and replayed, as on a GPU."""
    with standing_in() as api:
        yield api


@pytest.fixture
def steady_machine(monkeypatch):
    """The scheduler is given fixed timings: on a busy machine it may rightly decide not to draft."""
    cost, update = PassCost([1, 64], [1.0, 1.5], 0, 0), MeasuredScheduler.update

    def update_steadily(scheduler, results, _timing):
        update(
            scheduler,
            results,
            Timing(0.0, 0.0, cost.by_drafts(sum(size - 1 for size, _ in results), len(results), 0)[-1]),
        )

    monkeypatch.setattr(ModelRunner, "pass_cost", lambda *_: cost)
    monkeypatch.setattr(MeasuredScheduler, "update", update_steadily)
