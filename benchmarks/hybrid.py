"""Memory and time of a round on a few layers of Qwen3.5's size: our trees, against chains on Transformers' cache.

python -m benchmarks.hybrid
"""

from itertools import accumulate
from statistics import median
from time import perf_counter

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from hf_specgen.core.tree import Tree
from hf_specgen.runner import Batch, ModelRunner

CONTEXT, REPEATS = 128, 9


def round_of(batch: Batch, nodes: int) -> None:
    """Up to three drafts are accepted."""
    tree = Tree.chain(range(10, 10 + (min(nodes, 4) if batch.branches else nodes)))
    while len(tree) < nodes:
        tree.add(len(tree) // 2 - 1, 10 + len(tree))
    batch.score({0: tree})
    batch.commit({0: range(min(nodes, 4))})


def peak_bytes(batch: Batch, nodes: int) -> int:
    """Of all tensors that the round allocates."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        round_of(batch, nodes)
    events = [one for one in profiler.profiler.kineto_results.events() if one.name() == "[memory]"]
    return max(accumulate(one.nbytes() for one in sorted(events, key=lambda one: one.start_ns())))


@torch.no_grad()
def main() -> None:
    config = transformers.Qwen3_5TextConfig(num_hidden_layers=4, vocab_size=4096)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    runner, prompt = ModelRunner.of(model), list(range(10, 10 + CONTEXT))
    batches = {"trees": runner.open_prefilled(prompt), "chains": runner.open_prefilled(prompt, allow_flat=False)}
    seconds: dict[tuple[str, int], list[float]] = {(name, nodes): [] for name in batches for nodes in (1, 4, 16, 32)}
    for name, nodes in [*seconds] * REPEATS:
        start = perf_counter()
        round_of(batches[name], nodes)
        seconds[name, nodes].append(perf_counter() - start)
    for (name, nodes), own in seconds.items():
        time, peak = median(own), peak_bytes(batches[name], nodes) / 2**20
        ratio = time / median(seconds[name, 1])
        print(f"{name}, {nodes} nodes: {time * 1000:.0f} ms, {ratio:.2f} times one node, {peak:.1f} MiB")


if __name__ == "__main__":
    main()
