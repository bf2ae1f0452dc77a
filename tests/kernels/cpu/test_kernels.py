"""Both register widths run on any machine with AVX2, since LLVM splits vectors that are too wide."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hf_specgen.kernels import reference
from hf_specgen.kernels.cpu import attention, autotune, host, linear, norm
from hf_specgen.kernels.samples import Heads, Sample

from ...support.tiny import tiny_model

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Each variant takes seconds to compile. The quick ones cover every type and both register widths.
LANES = (4,) if host.vector_lanes() == 4 else (8, 16)
QUICK = {(torch.float32, LANES[0]), (torch.bfloat16, LANES[0]), (torch.float16, LANES[-1])}
VARIANTS = {(dtype, lanes): [] if (dtype, lanes) in QUICK else pytest.mark.slow for dtype in DTYPES for lanes in LANES}
every_variant = pytest.mark.parametrize(
    ("dtype", "lanes"), [pytest.param(*key, marks=own) for key, own in VARIANTS.items()]
)
shared_fixture = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def normal(seed, dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_rounded(found, exact):
    """Right to the last bit of the result's type, give or take float32 summation."""
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(found.dtype).eps / 2 + 1e-6, atol=2e-4)


needs_dot = pytest.mark.skipif(not host.has_bfloat16_dot(), reason="needs AVX512-BF16")


@pytest.mark.parametrize(
    ("dtype", "variant"),
    [
        *(pytest.param(dtype, {"lanes": lanes}, marks=own) for (dtype, lanes), own in VARIANTS.items()),
        pytest.param(torch.bfloat16, {"lanes": 16, "paired": True}, marks=needs_dot),
    ],
)
@shared_fixture
@given(
    rows=st.integers(1, 18) | st.integers(70, 150),
    outputs=st.integers(48, 150),
    steps=st.integers(1, 70),
    biased=st.booleans(),
)
def test_linear(dtype, variant, rows, outputs, steps, biased):
    inputs, weight = normal(0, dtype, 1, rows, 32 * steps), normal(1, dtype, outputs, 32 * steps)
    bias = normal(2, dtype, outputs) if biased else None
    found = linear.linear(inputs, weight, bias, **variant)
    assert_rounded(found, reference.linear(inputs, weight, bias))
    assert torch.equal(found[:, -1:], linear.linear(inputs[:, -1:], weight, bias, **variant))
    for prefetch in linear.PREFETCHES:
        assert torch.equal(found, linear.linear(inputs, weight, bias, **variant, prefetch=prefetch))


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_linear_on_rows_longer_than_a_span(rows):
    inputs, weight = normal(0, torch.bfloat16, rows, linear.SPAN // 2), normal(1, torch.bfloat16, 50, linear.SPAN // 2)
    in_spans = linear.linear(inputs, weight, None, lanes=8)
    assert_rounded(in_spans, reference.linear(inputs, weight, None))
    assert torch.equal(in_spans, linear.linear(inputs, weight, None, lanes=8, prefetch="near"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear_on_odd_inputs(dtype):
    inputs, weight = normal(0, dtype, 64, 3).T, normal(1, dtype, 24, 64)
    inputs[0, 0], inputs[1, 0] = torch.nan, torch.inf
    found = linear.linear(inputs, weight, None, lanes=8)
    assert found[0].isnan().all()
    assert found[1].isinf().all()
    assert_rounded(found[2], reference.linear(inputs[2], weight, None))
    assert linear.linear(inputs[:0], weight, None, lanes=8).shape == (0, 24)


@every_variant
@shared_fixture
@given(
    batch=st.integers(1, 3),
    group=st.integers(1, 3),
    queries=st.integers(1, 9),
    keys=st.integers(1, 70),
    masks=st.sampled_from([0, 1, None]),
)
def test_attention(dtype, lanes, batch, group, queries, keys, masks):
    query = normal(0, dtype, batch, queries, 2 * group, 64).transpose(1, 2)
    key, value = normal(1, dtype, 2, batch, 2, keys + 5, 64)[..., 2 : keys + 2, :]
    mask = normal(2, dtype, masks or batch, 1, queries, keys) > (-99 if masks == 0 else 0)
    given_mask = None if masks == 0 else mask
    assert attention.fits(query, key, value, given_mask, lanes)
    found = attention.attention(query, key, value, given_mask, 0.4, lanes=lanes)
    assert_rounded(found, reference.attention(query, key, value, mask, 0.4))


@every_variant
@shared_fixture
@given(
    group=st.integers(1, 3),
    contexts=st.lists(st.integers(0, 150), min_size=1, max_size=3),
    nodes=st.sampled_from([1, 7, 70]),
    window=st.sampled_from([None, 3, 90]),
)
def test_flat_attention(dtype, lanes, group, contexts, nodes, window):
    sample = Sample.of(Heads(torch.device("cpu"), dtype, 2 * group, 2, 64), contexts, nodes, window)
    found = attention.attention(*sample.flat, sample.layout, 0.1, lanes=lanes)
    exact = reference.attention(sample.query, sample.key, sample.value, sample.mask, 0.1)
    assert_rounded(found, exact.flatten(0, 1)[None])


@every_variant
def test_rms_norm(dtype, lanes):
    inputs, weight = normal(0, dtype, 2, 48, 3).mT * 100, normal(1, dtype, 48)
    inputs[0, 0], inputs[0, 1] = 0, inputs[0, 1] / 500
    found, exact = norm.rms_norm(inputs, weight, 0.01, lanes=lanes), reference.rms_norm(inputs, weight, 0.01)
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps + 1e-6, atol=1e-6)


@pytest.mark.parametrize(("kind", "is_plain"), [("llama", True), ("qwen3", True), ("gemma2", False), ("olmo2", False)])
def test_only_norms_that_compute_the_same_are_replaced(kind, is_plain):
    module = tiny_model(kind).model.norm.bfloat16()
    assert norm.is_plain_norm(module, torch.bfloat16, 8) == is_plain


def test_layouts_that_the_kernels_cannot_read_are_refused():
    query, key = torch.zeros(1, 2, 3, 32), torch.zeros(1, 2, 5, 32)
    mask = torch.ones(1, 1, 3, 5, dtype=torch.bool)
    assert attention.fits(query, key, key, mask, 8)
    for bad in [
        (key, key, mask.float()),
        (key, key, mask[..., :4]),
        (key, key.half(), mask),
        (key, key[..., :16], mask),
    ]:
        assert not attention.fits(query, *bad, 8)
    assert not linear.fits(torch.zeros(23, 32), 8)
    assert not linear.fits(torch.zeros(24, 40), 8)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_implementation_computes_the_same(dtype, monkeypatch):
    monkeypatch.setattr(autotune, "WIDENED_NUMBERS", 64 * 20)
    inputs, weight, bias = normal(0, dtype, 1, 5, 64), normal(1, dtype, 50, 64), normal(2, dtype, 50)
    for implementation in autotune.implementations(dtype, 8, prepack=True).values():
        torch.testing.assert_close(
            implementation(inputs, weight, bias), reference.linear(inputs, weight, bias).to(dtype), atol=0.02, rtol=0.02
        )


def test_a_packed_copy_follows_its_weight():
    packed, inputs, weight = autotune.Prepacked(), torch.ones(2, 64), normal(0, torch.float32, 50, 64)
    packed(inputs, weight, None)
    weight.data += 1
    packed.drop_stale()
    assert_rounded(packed(inputs, weight, None), reference.linear(inputs, weight, None))


def test_autotuning_picks_the_fastest_implementation_for_each_size(monkeypatch):
    monkeypatch.setattr(autotune, "_time", lambda implementation, _weight, rows: implementation(rows))
    costs = {"kernel": lambda rows: 1 + rows, "stock": lambda rows: 1.9 * rows, "widened": lambda rows: 30 + rows / 4}
    assert autotune.fastest_by_rows([torch.zeros(2, 2)], costs) == ["kernel", "kernel", "kernel", "widened", "widened"]
