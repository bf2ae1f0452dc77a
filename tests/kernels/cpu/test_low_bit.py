import re

import pytest
import torch
from bitsandbytes import functional as bnb
from bitsandbytes.nn import Linear4bit, Params4bit
from llvmlite import binding, ir

from hf_specgen.kernels.cpu import host
from hf_specgen.kernels.cpu.low_bit import codebook, layer, tiles
from hf_specgen.kernels.cpu.low_bit.format import GROUP, PANEL, largest_input
from hf_specgen.kernels.cpu.vectors import I64, Vectors
from hf_specgen.kernels.low_bit import BitsAndBytesLinear, Channels, PackedLinear

from .dequantising import dequantised

WIDEST = host.vector_lanes()
LANES = [lanes for lanes in (8, 16) if lanes <= (WIDEST or 0)] or [4]
OURS = [(lanes, has_dot) for lanes in LANES for has_dot in {False, host.has_byte_dot(lanes)}]
pytestmark = pytest.mark.skipif(WIDEST is None, reason="our kernels do not run on this processor")


def example(outputs=72, features=160, rows=19, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    weight, inputs = (torch.randn(count, features, generator=generator) for count in (outputs, rows))
    channels = Channels(torch.randn(features, generator=generator), torch.rand(features, generator=generator) * 3 + 0.1)
    weight[3], weight[4], weight[5, 7] = 0, weight[4].abs() + 5, 40  # nothing, only positive, and an outlier
    bias, inputs = torch.randn(outputs, generator=generator), inputs * channels.deviations + channels.means
    return weight.to(dtype), bias.to(dtype), channels, inputs.to(dtype)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("lanes", "has_dot"), [pytest.param(*one, marks=[] if one[0] == WIDEST else pytest.mark.slow) for one in OURS]
)
def test_our_kernel_is_the_product_of_the_rounded_weights_and_inputs(bits, lanes, has_dot):
    weight, bias, channels, inputs = example()
    low_bit = layer.KernelLinear(weight, bias, channels, bits, lanes=lanes, has_dot=has_dot)
    groups = ((inputs - channels.means) / channels.scales).unflatten(1, (-1, GROUP))
    steps = groups.abs().amax(dim=2, keepdim=True) / largest_input(bits)
    expected = ((groups / steps).round() * steps).flatten(1) @ dequantised(low_bit).T + weight @ channels.means + bias
    torch.testing.assert_close(found := low_bit(inputs), expected, atol=2e-3, rtol=1e-4)
    for rows in range(1, 17):
        assert torch.equal(low_bit(inputs[:rows]), found[:rows])


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_products_do_not_overflow(bits):
    weight, inputs = torch.ones(16, 64), torch.tensor([[1.0] * 64, [-1.0] * 64])
    for lanes, has_dot in OURS:
        low_bit = layer.KernelLinear(weight, None, Channels.unknown(64), bits, lanes=lanes, has_dot=has_dot)
        torch.testing.assert_close(low_bit(inputs), inputs @ weight.T, atol=0.1, rtol=0)


def test_our_rounding_beats_the_nearest_of_evenly_spread_levels():
    weight, _, _, _ = example()
    groups = weight.unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=2, keepdim=True)
    steps = ((high - low) / 15).clamp(min=1e-9)
    plain = (((groups - low) / steps).round() * steps + low).flatten(1)
    low_bit = layer.KernelLinear(weight, None, Channels.unknown(160), 4, lanes=LANES[-1], has_dot=False)
    assert (dequantised(low_bit) - weight)[6:].norm() < 0.98 * (plain - weight)[6:].norm()
    assert low_bit._levels.nbytes == 80 * 160 * 4.5 / 8


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "error"), [(4, 0.11), (8, 0.02)])
@pytest.mark.parametrize("backend", [PackedLinear, BitsAndBytesLinear, None])
def test_every_backend_is_close_to_the_exact_layer(backend, bits, error):
    weight, bias, channels, inputs = example(features=192, dtype=torch.bfloat16)
    backend = backend or layer.fastest_backend(torch.bfloat16, bits)
    found = backend(weight, bias, channels, bits)(inputs[None])[0]
    expected = inputs.float() @ weight.float().T + bias
    assert (found.dtype, found.shape) == (torch.bfloat16, expected.shape)
    assert (found - expected).norm() < error * expected.norm()


def test_autotuning_drops_a_backend_that_is_wrong():
    def wrong(weight, *arguments):
        return lambda inputs: inputs.new_zeros(len(inputs), len(weight))

    assert layer._fastest({"wrong": wrong, "pytorch": PackedLinear}, torch.bfloat16, 4) == "pytorch"


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("triple", "cpu", "lanes", "has_dot", "instruction"),
    [
        ("x86_64-linux-gnu", "znver4", 16, True, r"vpdpbusd.*zmm"),
        ("x86_64-linux-gnu", "alderlake", 8, True, r"vpdpbusd.*ymm"),
        ("x86_64-linux-gnu", "haswell", 8, False, r"vpmaddubsw.*ymm"),
    ],
)
def test_the_tile_compiles_to_integer_dot_products_for_other_processors(triple, cpu, lanes, has_dot, instruction, bits):
    if WIDEST == 4:
        pytest.skip("this LLVM has no x86 back end")
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * len(tiles.Operands._fields)), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    tiles.emit_tile(Vectors(builder), lanes, bits, has_dot, 2, tiles.Operands(*function.args))
    builder.ret_void()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    code = machine.emit_assembly(binding.parse_assembly(str(module)))
    assert len(re.findall(instruction, code)) == 2 * (GROUP // 4) * (PANEL // lanes)


def four_bit_layer(kind, nested):
    weight, bias, _, inputs = example(outputs=96, features=448, rows=37)
    module = Linear4bit(448, 96, compute_dtype=torch.float32, compress_statistics=nested, quant_type=kind)
    module.weight = Params4bit(weight, requires_grad=False, compress_statistics=nested, quant_type=kind)
    module.bias.data = bias
    return module.to("cpu"), inputs


@pytest.mark.slow
@pytest.mark.skipif(WIDEST == 4, reason="bitsandbytes' layers keep their own operators on ARM")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("lanes", "repacked"), [*((lanes, False) for lanes in LANES), *[(16, True)] * (WIDEST == 16)])
def test_bitsandbytes_weights_are_read_in_place(kind, nested, lanes, repacked):
    module, inputs = four_bit_layer(kind, nested)
    expected = inputs @ bnb.dequantize_4bit(module.weight.data, module.weight.quant_state).T + module.bias.data
    if repacked:  # as it does on processors with bfloat16 arithmetic, which also rounds the scales
        module.weight.data, _ = bnb._convert_weight_packed_for_cpu(module.weight.data, module.weight.quant_state)
    assert codebook.fits(module, lanes)
    found = codebook.codebook_linear(inputs, module, lanes=lanes)
    assert (found - expected).norm() < (3e-3 if repacked else 1e-5) * expected.norm()
    for rows in range(1, 7):
        assert torch.equal(codebook.codebook_linear(inputs[:rows], module, lanes=lanes), found[:rows])


def test_a_layer_with_other_blocks_is_left_to_bitsandbytes():
    module, _ = four_bit_layer("nf4", nested=False)
    module.weight.quant_state.blocksize = 128
    assert not codebook.fits(module, LANES[-1])
