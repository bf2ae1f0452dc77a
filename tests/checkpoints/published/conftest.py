import json

import pytest
import safetensors.torch
import torch

from ...support.tiny import tiny_model


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Saved, since speculators reads a model's weights from its folder."""
    model, folder = tiny_model("qwen3", num_hidden_layers=8, layer_types=None), tmp_path_factory.mktemp("target")
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="session")
def speculators():
    """It pins an older Transformers, so it is installed apart: see tests/requirements-speculators.txt."""
    return pytest.importorskip("speculators")


@pytest.fixture(autouse=True)
def _eager():
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield


@pytest.fixture
def write(tmp_path):
    def write(config, weights):
        (tmp_path / "config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(
            {name: one.clone() for name, one in weights.items()}, tmp_path / "model.safetensors"
        )
        return tmp_path

    return write
