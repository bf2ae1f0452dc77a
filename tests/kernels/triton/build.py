"""Compiles the kernels for devices that are not here. It needs a process in which the interpreter is off."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hf_specgen.kernels.triton import attention, pointwise, pointwise_programs, programs

NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
SHARED_MEMORY = 99 * 1024
# The largest blocks of each type: dtype, head size, queries, capped and split.
CASES = [
    (torch.bfloat16, 256, 64, True, True),
    (torch.float16, 80, 64, False, False),
    (torch.float32, 256, 64, False, True),
]


def build(kernel, capability, types, constants, options=attention.LAUNCH_OPTIONS):
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    # As at a launch, addresses and strides are known to be aligned, which brings wide and early loads.
    aligned = [name for name in kernel.arg_names if "*" in signature[name] or name.endswith(("_head", "_token"))]
    hints = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    source = ASTSource(kernel, signature, constants, hints)
    built = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert built.asm["cubin"]
    assert built.metadata.shared <= SHARED_MEMORY, (constants, built.metadata.shared)
    print(f"sm_{capability}", kernel.__name__, built.metadata.shared)
    return built.asm["ptx"]


if __name__ == "__main__":
    for capability in (80, 90):
        for dtype, size, queries, capped, is_split in CASES:
            types = dict.fromkeys(["query", "key", "value", "result"], f"*{NAMES[dtype]}")
            types |= {"entries": "*i32", "spans": "*i32", "partial": "*fp32", "scale": "fp32", "softcap": "fp32"}
            constants = attention.constants(dtype, 8, 4, size, queries) | {"capped": capped, "is_split": is_split}
            code = build(programs.attend, capability, types, constants)
            assert ("mma" in code) == (dtype != torch.float32)  # tensor cores, which would round float32
        constants = {"size": 80, "padded_size": 128, "most_splits": attention.MOST_SPLITS}
        build(programs.merge, capability, {"partial": "*fp32", "result": "*bf16"}, constants)
        for name in ("bf16", "fp32"):
            tensors = "inputs weight result gate up query key value cosines sines new_query keys values".split()
            types = dict.fromkeys(tensors, f"*{name}") | {"slots": "*i64", "epsilon": "fp32"}
            constants = {"size": 5120, "block": 8192, "offset": 1.0, "rounds": name == "bf16"}
            build(pointwise_programs.rms_norm, capability, types, constants)
            build(pointwise_programs.gated, capability, types, {"block": 1024, "gelu": name == "bf16"})
            constants = {"heads": 32, "size": 80, "rotary": 40, "block": 128}
            code = build(pointwise_programs.rotate_and_store, capability, types, constants, pointwise.ROTATION_OPTIONS)
            assert "add.rn" in code or capability == 80  # there, bfloat16 can only add by a multiply-add
