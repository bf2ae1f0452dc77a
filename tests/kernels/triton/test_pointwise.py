from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from hf_specgen import load_drafter
from hf_specgen.core.operators import Rotation
from hf_specgen.kernels import reference
from hf_specgen.kernels.triton import checks, operators, pointwise
from hf_specgen.runner import ModelRunner, model_runner
from hf_specgen.runner.flat_batch import FlatBatch
from hf_specgen.utils import cuda_graphs

from ...support.tiny import random_prompts, tiny_model

# The interpreter cuts bfloat16 off instead of rounding it.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
CHECKS = {"rms_norm": checks.norm_form, "gated": checks.is_gelu, "rotate_and_store": checks.rotation_passes}


def normal(device, dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def assert_near(found, exact):
    tolerance = max(4 * torch.finfo(found.dtype).eps, 1e-5)
    torch.testing.assert_close(found.double(), exact, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=10)
@given(size=st.sampled_from([1, 64, 80, 1000]), form=st.sampled_from(pointwise.NORM_FORMS))
def test_rms_norm(device, dtype, size, form):
    inputs, weight = normal(device, dtype, 2, 3, size).transpose(0, 1), normal(device, dtype, size)
    assert pointwise.norm_fits(inputs, weight)
    exact = reference.rms_norm(inputs, weight.double() + form.offset, 0.1)
    assert_near(pointwise.rms_norm(inputs, weight, 0.1, form), exact)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gelu", [False, True])
def test_the_gated_activation(device, dtype, gelu):
    gate, up = 3 * normal(device, dtype, 2, 3, 700)
    assert pointwise.gated_fits(gate, up)
    assert_near(pointwise.gated(gate, up, gelu), reference.gated(gate, up, gelu))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "rotary"), [(64, 64), (80, 80), (80, 20)])
def test_rotation_and_the_write_to_the_cache(device, dtype, size, rotary):
    query, key, value = normal(device, dtype, 1, 3, 8, size).transpose(1, 2).split([4, 2, 2], dim=1)
    angles = normal(device, dtype, 1, 3, rotary)
    rotation, slots = Rotation(query, key, angles.cos(), angles.sin()), torch.tensor([5, 0, 3], device=device)
    new_query, (keys, values) = query.new_empty(query.shape), query.new_zeros((2, 1, 2, 7, size))
    assert pointwise.rotation_fits(rotation)
    pointwise.rotate_and_store(rotation, value, new_query, (keys, values), slots)
    assert_near(new_query, reference.rotated(query, *rotation[2:]))
    assert_near(keys[:, :, slots], reference.rotated(key, *rotation[2:]))
    assert torch.equal(values[:, :, slots], value)
    assert not keys[:, :, [1, 2, 4, 6]].any()
    with pytest.raises(RuntimeError, match="do not fit"):
        pointwise.rotate_and_store(rotation, value, new_query, (keys[..., 1:], values), slots)


@pytest.fixture
def launches(monkeypatch, device):
    """Puts the kernels into models on any device, and notes the name of each that is launched."""
    seen = []

    def note(name, launch, *arguments):
        seen.append(name)
        return launch(*arguments)

    monkeypatch.setattr(model_runner, "operators_for", lambda *_: operators.TritonOperators(replayed=False))
    monkeypatch.setattr(cuda_graphs, "graph_api", lambda _: None)
    monkeypatch.setattr(checks, "_check_time", lambda *_: None)
    for name in CHECKS:
        monkeypatch.setattr(pointwise, name, partial(note, name, getattr(pointwise, name)))
    return seen


def check_one_pass(model, launches, device):
    """Returns the kernels that ran in it."""
    model, prompt = model.to(device), {name: one.to(device) for name, one in random_prompts([4]).items()}
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * normal(device, weight.dtype, len(weight))
    options = {**prompt, "max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    drafter = load_drafter(model, budget=1)
    assert ModelRunner.of(model).supports(FlatBatch)
    launches.clear()
    found, expected = (model.generate(**options, assistant_model=one).logits for one in (drafter, None))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    return set(launches)


@pytest.mark.parametrize(
    ("kind", "unused"),
    [
        ("llama", []),
        ("gemma3_text", []),
        ("cohere", ["rms_norm", "rotate_and_store"]),  # it pairs neighbouring channels
        pytest.param("qwen3", [], marks=pytest.mark.slow),
        pytest.param("phi3", ["gated"], marks=pytest.mark.slow),
        pytest.param("gpt2", list(CHECKS), marks=pytest.mark.slow),
        pytest.param("hunyuan_v1_dense", ["rotate_and_store"], marks=pytest.mark.slow),  # it norms after rotating
    ],
)
def test_they_replace_only_what_they_reproduce(launches, device, kind, unused):
    model = tiny_model(kind, **({} if kind == "gpt2" else {"num_hidden_layers": 1, "layer_types": ["full_attention"]}))
    assert check_one_pass(model, launches, device) == CHECKS.keys() - set(unused)


@pytest.mark.parametrize("name", CHECKS)
def test_a_kernel_that_fails_is_left_out_and_named(launches, device, monkeypatch, caplog, name):
    monkeypatch.setattr(pointwise, name, lambda *_: 1 / 0)
    CHECKS[name].cache_clear()
    try:
        assert check_one_pass(tiny_model(num_hidden_layers=1), launches, device) == CHECKS.keys() - {name}
    finally:
        CHECKS[name].cache_clear()
    assert ["failed (division by zero)" in message for message in caplog.messages] == [True]
