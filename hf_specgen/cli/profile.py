"""Show where a pass on the CPU spends its time, beside the hardware's limits."""

import argparse

from rich.console import Console

from ..bench import profile
from ..bench.breakdown import PARTS
from ..bench.report import describe_run, plain_table
from ..utils.machine import describe_machine
from .options import add_model_arguments, count, load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--context", type=count, default=256, metavar="N", help="cached tokens before each pass (default: 256)")
    add("--max-new-tokens", type=count, default=48, metavar="N", help="for the share of drafting (default: 48)")
    add("--start-up", action="store_true", help="also time new processes, with and without a drafter")


def run(options: argparse.Namespace) -> int:
    model, tokenizer = load(options.model, options.dtype, "cpu")
    found, dtype = profile.profile_passes(model, options.context, options.prepack), str(model.dtype).split(".")[1]
    console = Console(highlight=False, markup=False)
    settings = {"model": options.model, "dtype": dtype, "device": "cpu"}
    console.print(describe_run({"machine": describe_machine(), "settings": settings}))
    rates = found.operations_per_second
    peaks = ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {name}" for name, rate in rates.items())
    console.print(f"At best: {found.weight_bytes / found.read_seconds / 1e9:.1f} GB/s from memory, {peaks}")

    table = plain_table(["ms, for tokens in a pass", *map(str, found.passes)])
    rows = {part: [parts[part] for parts in found.parts.values()] for part in PARTS}
    rows["whole pass"] = list(found.passes.values())
    rows["limit: reading the weights"] = [found.read_seconds] * len(found.passes)
    rows["limit: arithmetic"] = [2 * found.weights * size / rates.get(dtype, rates["float32"]) for size in found.passes]
    for name, row in rows.items():
        table.add_row(name, *(f"{1000 * seconds:.1f}" for seconds in row))
    table.add_row("against reading", *(f"{seconds / found.read_seconds:.2f}×" for seconds in found.passes.values()))
    table.add_row("against one token", *(f"{seconds / found.passes[1]:.2f}×" for seconds in found.passes.values()))
    console.print(table)

    share = profile.share_outside_model(model, tokenizer, options.max_new_tokens, options.prepack)
    console.print(f"Drafting and bookkeeping: {share:.1%} of decoding time")
    if options.start_up:
        plain, ours = profile.start_up_seconds(options.model, dtype)
        console.print(f"From a new process to its second token: {plain:.1f} s plain, {ours:.1f} s with a drafter")
    return 0
