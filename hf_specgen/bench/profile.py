"""A model's passes on a CPU, set against what the hardware could do."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..api.loading import load_drafter
from ..core.tree import Tree
from ..hf.chat import encode, generate_arguments
from ..hf.config import position_limit
from ..runner import ModelRunner
from ..runner.batch import Nodes
from ..runner.probe import sample_tokens
from .breakdown import PARTS, Breakdown
from .prompts import BUILT_IN, read_questions, sample_questions

SIZES = (1, 6, 16)
TURNS = 15
START_UP = """
import sys, torch, transformers
source, dtype, drafts = sys.argv[1:]
options = {}
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
if drafts:
    import hf_specgen
    options["assistant_model"] = hf_specgen.load_drafter(model)
ids = torch.tensor([[5, 6, 7, 8]])
model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2, do_sample=False, pad_token_id=0, **options)
print(flush=True)
"""


@dataclass(frozen=True)
class Profile:
    weight_bytes: int
    weights: int
    read_seconds: float
    operations_per_second: dict[str, float]
    passes: dict[int, float]  # seconds, by tokens
    parts: dict[int, dict[str, float]]  # the same with timers inside, which add a little


@torch.no_grad()
def profile_passes(model: Any, context: int, prepack: bool) -> Profile:
    from ..kernels.cpu import host, limits  # Numba is slow to import

    if (lanes := host.vector_lanes()) is None:
        raise ValueError("Profiling needs a processor with AVX2 or NEON, as the kernels do: use `hf-specgen bench`.")
    if context + max(SIZES) > position_limit(model):
        raise ValueError(f"`--context` must be at most {position_limit(model) - max(SIZES)} for this model.")
    runner, tokens = ModelRunner.of(model, prepack=prepack), sample_tokens(model, context + max(SIZES))
    if obstacle := "it has an encoder" if model.config.is_encoder_decoder else runner.warm_up(timed=False):
        raise ValueError(f"This model cannot be profiled, since {obstacle}: use `hf-specgen bench`.")
    batch, breakdown = runner.open_prefilled(tokens[:context]), Breakdown(runner.open_prefilled(tokens[:context]))
    weights = _weights_of_a_pass(model)

    def whole(tree: Tree) -> float:
        start = perf_counter()
        batch.run({0: Nodes.all(tree)})
        seconds = perf_counter() - start
        batch.commit({0: []})
        return seconds

    trees = {size: Tree.chain(tokens[context:][:size]) for size in SIZES}
    reads, passes, parts = [], [], []
    for _ in range(TURNS):
        reads.append(limits.read_seconds(weights, lanes))
        passes.append({size: whole(tree) for size, tree in trees.items()})
        parts.append({size: breakdown.of_pass(tree) for size, tree in trees.items()})
    return Profile(
        sum(weight.nbytes for weight in weights),
        sum(weight.numel() for weight in weights),
        median(reads),
        limits.operations_per_second(lanes),
        {size: median(turn[size] for turn in passes) for size in SIZES},
        {size: {part: median(turn[size][part] for turn in parts) for part in PARTS} for size in SIZES},
    )


def _weights_of_a_pass(model: Any) -> list[Tensor]:
    """Embeddings are only looked up, unless they are the head too."""
    modules = (module for module in model.modules() if not isinstance(module, torch.nn.Embedding))
    weights = {id(weight): weight for module in modules for weight in module.parameters(recurse=False)}
    return [weight for weight in weights.values() if weight.is_contiguous()]


def share_outside_model(model: Any, tokenizer: Any, max_new_tokens: int, prepack: bool) -> float:
    """Of the decoding time with the default drafter, what goes to drafting and bookkeeping."""
    drafter, inside, decoding = load_drafter(model, prepack=prepack), 0.0, 0.0
    for question in sample_questions(read_questions(BUILT_IN), 1, 0):
        prompt = encode(tokenizer, question.turns[:1])[-position_limit(model) // 2 :]
        arguments = generate_arguments(model, tokenizer, [prompt], max_new_tokens, 0)
        starts, ends = _pass_times(model, arguments | {"assistant_model": drafter})
        decoding += perf_counter() - ends[0]
        inside += sum(ends[1:]) - sum(starts[1:])
    return 1 - inside / decoding


def _pass_times(model: Any, arguments: dict[str, Any]) -> tuple[list[float], list[float]]:
    starts: list[float] = []
    ends: list[float] = []
    with (
        model.register_forward_pre_hook(lambda *_: starts.append(perf_counter())),
        model.register_forward_hook(lambda *_: ends.append(perf_counter())),
    ):
        model.generate(**arguments)
    return starts, ends


def start_up_seconds(source: str, dtype: str, turns: int = 3) -> Sequence[float]:
    """From a new process to its second token: plain, and with the default drafter."""

    def run(drafts: str) -> float:
        start = perf_counter()
        command = [sys.executable, "-c", START_UP, source, dtype, drafts]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout is not None
            if not process.stdout.readline():
                raise OSError("A new process could not run this model: leave out `--start-up`.")
            return perf_counter() - start

    return [median(times) for times in zip(*((run(""), run("yes")) for _ in range(turns)), strict=True)]
