"""Time the Triton tree attention against SDPA and FlexAttention. It downloads nothing."""

import argparse
import os
from importlib.util import find_spec
from itertools import product

import torch
from rich.console import Console

from ..bench.report import plain_table
from ..core.tree import MAX_NODES
from ..utils.machine import describe_machine, device_name
from .options import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dtype", default="float16", choices=["float32", "bfloat16", "float16"], help="default: float16")
    add("--heads", type=count, default=32, metavar="N", help="default: 32")
    add("--key-heads", type=count, default=8, metavar="N", help="default: 8")
    add("--head-size", type=count, default=128, metavar="N", help="from 64 to 256 (default: 128)")
    add("--batch-size", type=count, default=1, metavar="N", help="default: 1")
    add("--contexts", type=count, nargs="+", default=[512, 4096, 32768], metavar="N", help="default: %(default)s")
    add("--nodes", type=count, nargs="+", default=[1, 16, 64], metavar="N", help="default: %(default)s")
    add("--turns", type=count, default=9, metavar="N", help="default: 9")


def run(options: argparse.Namespace) -> int:
    if options.heads % options.key_heads or not 64 <= options.head_size <= 256 or max(options.nodes) > MAX_NODES:
        raise ValueError(
            "`--heads` must be a multiple of `--key-heads`, `--head-size` from 64 to 256, "
            f"and `--nodes` at most {MAX_NODES}."
        )
    if find_spec("triton") is None:
        raise ValueError("This benchmark needs Triton: install the `triton` extra.")
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not interpreted and not torch.cuda.is_available():
        raise ValueError("This benchmark needs a CUDA device: for a CPU, use `hf-specgen profile`.")
    from ..bench.attention import KERNELS, OURS, Heads, compare

    device = torch.device("cpu" if interpreted else "cuda")
    kind = Heads(device, getattr(torch, options.dtype), options.heads, options.key_heads, options.head_size)
    table = plain_table(["context", "nodes", *(f"{name}\n{unit}" for name in KERNELS for unit in ("µs", "error"))])
    table.add_column("gain on\nthe better", justify="right")
    for context, nodes in product(options.contexts, options.nodes):
        seconds, errors = compare(kind, options.batch_size, context, nodes, options.turns)
        cells = [(f"{1e6 * seconds[name]:.0f}", f"{errors[name]:.0e}") if name in seconds else "--" for name in KERNELS]
        gain = min(time for name, time in seconds.items() if name != OURS) / seconds[OURS]
        table.add_row(str(context), str(nodes), *(cell for pair in cells for cell in pair), f"{gain:.2f}×")
    console = Console(highlight=False, markup=False)
    place = "Triton's interpreter, so the times mean nothing" if interpreted else device_name(device)
    console.print(f"{options.dtype}, torch {describe_machine()['versions']['torch']}, on {place}")
    console.print(table)
    return 0
