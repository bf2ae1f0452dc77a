"""Time whole steps of the low-bit copies in turns with the model's own pass, and with llama.cpp's single tokens."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from hf_specgen import load_drafter
from hf_specgen.bench.llama_cpp import LlamaCpp
from hf_specgen.core.tree import Tree
from hf_specgen.runner.batch import Nodes
from hf_specgen.runner.probe import sample_tokens

CONTEXT, SIZES = 32, (1, 2, 4, 8, 16)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--llama-cpp", type=Path, nargs="+", default=[], metavar="FILE")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model)
    tokens, runner = sample_tokens(model, CONTEXT), load_drafter(model, budget=1).runner_for(model)
    batch = runner.open_prefilled(tokens)
    views = {"the model": batch.model}
    for bits in (4, 8):
        start = perf_counter()
        drafter: Any = load_drafter(model, "self", bits=bits, budget=8)
        share = drafter.nbytes / model.get_memory_footprint()
        print(f"{bits} bits: ready in {perf_counter() - start:.1f} s, with {share:.1%} of the model's bytes")
        views[f"{bits} bits"] = batch.view_of(drafter._draft_model(runner, fused=True))
    peers = {f"llama.cpp {path.stem}": LlamaCpp(path, model, 2 * CONTEXT, on_cpu=True) for path in options.llama_cpp}

    seconds: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(options.turns):
        for name, view in views.items():
            for size in SIZES:
                start = perf_counter()
                batch.run_drafts(view, {0: Nodes.all(Tree.chain(tokens[:size]))})
                seconds[name][size].append(perf_counter() - start)
        for name, peer in peers.items():
            found = peer.measure({"input_ids": torch.tensor([tokens[:8]]), "max_new_tokens": 5}, 0)
            if found.tokens > 1:
                seconds[name][1].append(1 / found.decoding_rate)
    print(f"Median milliseconds for {SIZES} tokens:")
    for name, by_size in seconds.items():
        print(name, [round(1000 * median(own)) for own in by_size.values()])


if __name__ == "__main__":
    main()
