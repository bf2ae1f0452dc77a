"""Check and time every fast path on this machine, and print a report for a bug report. It downloads nothing."""

import argparse
import platform
from collections import Counter
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from time import monotonic

import torch

from ..hf.pretrained import load_tokenizer
from ..utils.machine import describe_machine, device_name, free_memory
from .options import choose_device, load

SECONDS = 270  # with the time to start and to stop, under five minutes
CHECKS_SHARE = 0.6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="ID", help="also check this model, and time it instead of random weights")
    add("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"], help="of that model")
    add("--device", help="such as cpu or cuda:0 (default: an accelerator if there is one)")


def run(options: argparse.Namespace) -> int:
    from ..bench.selftest import checks, speed, steps

    start, device = monotonic(), choose_device(options.device)
    device = torch.empty(0, device=device).device  # with its index
    if options.model is None:
        # A CPU would need the whole five minutes for a few tokens of the larger shape.
        subjects = [speed.Subject(shape, device) for shape in (["1B"] if device.type == "cpu" else ["1B", "8B"])]
    else:
        load_tokenizer(options.model)  # so that a wrong name is an error at once
        subjects = [speed.Subject(options.model, device, partial(load, options.model, options.dtype, str(device)))]
    timings = {
        **({"the same text": speed.same_text} if options.model else {}),
        "plain": speed.plain,
        "ours, no drafts": speed.without_drafts,
        f"a round of {speed.NODES} nodes": speed.one_round,
        "ours, retrieval": speed.with_retrieval,
    }
    timed = [(subject, name, run) for subject in subjects for name, run in timings.items()]
    timed += [(subject, "compiled", speed.compiled) for subject in reversed(subjects)]  # last, as they take longest
    plan = [steps.Step(name, run, start + CHECKS_SHARE * SECONDS) for name, run in checks.all_checks(device).items()]
    plan += [steps.Step(f"{one.name}: {name}", partial(run, one), start + SECONDS) for one, name, run in timed]

    print(_describe(device), flush=True)
    counts: Counter[str] = Counter()
    for outcome, step in zip(steps.outcomes(plan, device), plan, strict=True):
        counts[outcome.status] += 1
        print(f"{outcome.status:8}{step.name:30} {outcome.detail}", flush=True)
    print(f"{counts[steps.PASSED]} ok, {counts[steps.FAILED]} failed, {counts[steps.SKIPPED]} skipped", end="")
    print(f", in {monotonic() - start:.0f} s.")
    if counts[steps.SKIPPED] and device.type == "cpu":
        print("Kernels are compiled only once, so a second run gets further.")
    if options.model is None:
        print("Drafts for random weights say nothing about real text: use `--model`, or `hf-specgen bench`.")
    return 1 if counts[steps.FAILED] else 0


def _describe(device: torch.device) -> str:
    machine = describe_machine()
    versions = machine["versions"] | {name: version(name) for name in ("triton", "bitsandbytes") if find_spec(name)}
    place = f"{device}, {free_memory(device) / 2**30:.0f} GiB free"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        place += f", {device_name(device)}, sm_{major}{minor}, CUDA {torch.version.cuda}"
    return "\n".join(
        [
            ", ".join(f"{name} {release}" for name, release in versions.items()),
            f"{platform.system()}, {machine['cpu']}, {machine['instructions']}, {machine['threads']} threads",
            f"Device: {place}",
        ]
    )
