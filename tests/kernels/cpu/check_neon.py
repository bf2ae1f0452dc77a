"""Compares the kernels with plain PyTorch on ARM: `python tests/kernels/cpu/check_neon.py [linear:bfloat16 ...]`.

It needs only numba, torch, psutil and safetensors, so that it suits qemu-user. There LLVM may see the real processor,
so name the emulated one to get `sdot`: NUMBA_CPU_NAME=neoverse-n1.
"""

import sys
from itertools import product
from pathlib import Path
from types import ModuleType

import torch

# An empty package, since the real one imports Transformers.
sys.modules["hf_specgen"] = ModuleType("hf_specgen")
sys.modules["hf_specgen"].__path__ = [str(Path(__file__).resolve().parents[3] / "hf_specgen")]

from dequantising import dequantised  # noqa: E402

from hf_specgen.kernels import reference  # noqa: E402
from hf_specgen.kernels.cpu import attention, elementwise, host, limits, linear, norm  # noqa: E402
from hf_specgen.kernels.cpu.low_bit.format import GROUP, largest_input  # noqa: E402
from hf_specgen.kernels.cpu.low_bit.layer import KernelLinear  # noqa: E402
from hf_specgen.kernels.low_bit import Channels  # noqa: E402
from hf_specgen.kernels.samples import Heads, Sample  # noqa: E402

LANES, ROWS = 4, range(1, 10)


def normal(dtype, *shape):
    return torch.randn(shape).to(dtype)


def assert_rounded(found, exact, roundings=1, atol=2e-4):
    rtol = roundings * torch.finfo(found.dtype).eps / 2 + 1e-6
    torch.testing.assert_close(found.double(), exact.double(), rtol=rtol, atol=atol)


def check_linear(dtype):
    for outputs, features, most in ((12, 8, 9), (50, 72, 75), (25, 2056, 9)):  # two sweeps; several spans
        inputs, weight = normal(dtype, most, features), normal(dtype, outputs, features)
        for bias in (None, normal(dtype, outputs)):
            found = linear.linear(inputs, weight, bias, lanes=LANES)
            assert_rounded(found, reference.linear(inputs, weight, bias))
            for rows, way in product(ROWS, linear.PREFETCHES):
                assert torch.equal(linear.linear(inputs[:rows], weight, bias, lanes=LANES, prefetch=way), found[:rows])


def check_low_bit(dtype):
    weight, bias, inputs = normal(dtype, 72, 160), normal(dtype, 72), normal(dtype, 9, 160)
    weight[3], weight[4], weight[5, 7] = 0, weight[4].abs() + 5, 40  # nothing, only positive, and an outlier
    channels = Channels(normal(dtype, 160).float(), torch.rand(160) * 3 + 0.1)
    ones, signs = torch.ones(16, 64, dtype=dtype), torch.tensor([[1.0] * 64, [-1.0] * 64])
    for bits, has_dot in product((4, 8), {False, host.has_byte_dot(LANES)}):
        layer = KernelLinear(weight, bias, channels, bits, lanes=LANES, has_dot=has_dot)
        scaled = weight * channels.scales
        assert (dequantised(layer) - scaled).norm() < 2 / 2**bits * scaled.norm()
        groups = ((inputs - channels.means) / channels.scales).unflatten(1, (-1, GROUP))
        steps = groups.abs().amax(dim=2, keepdim=True) / largest_input(bits)
        expected = reference.linear(((groups / steps).round() * steps).flatten(1), dequantised(layer), layer._bias)
        assert_rounded(found := layer(inputs), expected, atol=2e-3)
        assert all(torch.equal(layer(inputs[:rows]), found[:rows]) for rows in ROWS)
        largest = KernelLinear(ones, None, Channels.unknown(64), bits, lanes=LANES, has_dot=has_dot)
        assert_rounded(largest(signs), reference.linear(signs, ones, None), atol=0.1)  # no product overflows
        print(f"  {bits} bits, has_dot={has_dot}", flush=True)


def check_attention(dtype, size=64):
    for queries, keys in product(ROWS, (1, 7, 70)):
        query = normal(dtype, 2, queries, 6, size).transpose(1, 2)
        key, value = normal(dtype, 2, 2, 2, keys + 5, size)[..., 2 : keys + 2, :]
        mask = torch.rand(2, 1, queries, keys) > 0.5
        for given, meant in ((mask, mask), (None, torch.ones_like(mask))):
            assert attention.fits(query, key, value, given, LANES)
            found = attention.attention(query, key, value, given, 0.4, lanes=LANES)
            assert_rounded(found, reference.attention(query, key, value, meant, 0.4))
    for nodes, window in product((1, 7, 70), (None, 3)):
        sample = Sample.of(Heads(torch.device("cpu"), dtype, 4, 2, size), [0, 90], nodes, window)
        exact = reference.attention(sample.query, sample.key, sample.value, sample.mask, 0.1)
        assert_rounded(attention.attention(*sample.flat, sample.layout, 0.1, lanes=LANES), exact.flatten(0, 1)[None])


def check_norm(dtype):
    for rows, size in product(ROWS, (4, 52, 1024)):
        inputs, weight = normal(dtype, rows, size) * 100, normal(dtype, size)
        found = norm.rms_norm(inputs, weight, 0.01, lanes=LANES)
        assert_rounded(found, reference.rms_norm(inputs, weight, 0.01), roundings=2, atol=1e-6)


def check_elementwise(dtype, size=64):
    def rotated(states):
        first, second = states.double().chunk(2, dim=-1)
        return states.double() * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

    for rows in ROWS:
        query, (key, value) = normal(dtype, rows, 4, size), normal(dtype, 2, rows, 2, size)
        cos, sin = normal(dtype, 2, rows, size // 2).repeat(1, 1, 2)
        cache, slots, expected = torch.zeros(2, 2, 12, size, dtype=dtype), torch.randperm(12)[:rows], rotated(query)
        addresses = [one.data_ptr() for one in (query, key, value, cos, sin, *cache, slots)]
        elementwise.build_rotate_and_store(dtype, LANES, size)(*addresses, rows, 4, 2, 12)
        assert_rounded(query, expected)
        assert_rounded(cache[0][:, slots].transpose(0, 1), rotated(key))
        assert torch.equal(cache[1][:, slots].transpose(0, 1), value)

        gates, values = normal(dtype, rows, 52) * 30, normal(dtype, rows, 52)
        expected = torch.nn.functional.silu(gates.double()) * values
        elementwise.build_gated_silu(dtype, LANES)(gates.data_ptr(), values.data_ptr(), gates.numel())
        assert_rounded(gates, expected, atol=1e-6)


def check_limits(dtype):
    limits.STEPS = 1000
    assert limits.read_seconds([normal(dtype, 64, 64)], LANES) > 0
    assert limits.operations_per_second(LANES)["float32"] > 0


if __name__ == "__main__":
    assert host.vector_lanes() == LANES, "this is not an ARM processor"
    torch.set_num_threads(2)
    kernels = ("linear", "low_bit", "attention", "norm", "elementwise", "limits")
    for name in sys.argv[1:] or [f"{one}:{dtype}" for dtype in ("bfloat16", "float16", "float32") for one in kernels]:
        kernel, dtype = name.split(":")
        torch.manual_seed(0)
        with host.kernel_threads():
            globals()[f"check_{kernel}"](getattr(torch, dtype))
        print(name, "passed", flush=True)
