"""Measure the host's part of a replayed round on a CPU, through the tests' stand-in for CUDA graphs.

Run it as `TRITON_INTERPRET=1 python -m benchmarks.replay`. The learning that overlaps a replay is counted apart.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import pytest
import torch

from hf_specgen import load_drafter
from hf_specgen.bench.prompts import BUILT_IN, read_questions, sample_questions
from hf_specgen.drafters.retrieval.overlapped import OverlappedProposer
from hf_specgen.engine import Engine
from hf_specgen.hf.chat import encode, generate_arguments
from hf_specgen.hf.pretrained import load_model, load_tokenizer
from tests.support.networks import network_drafter
from tests.support.stand_in import Graph, operators_for_32_layers, standing_in
from tests.support.tiny import random_prompts, tiny_model

NODES = 64
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}
LONGEST_PROMPT = 1200  # characters


def host_times(model: Any, drafter: Any, calls: list[dict[str, Any]]) -> str:
    """Medians over the rounds that have a full tree and record nothing."""
    seconds: dict[str, float] = defaultdict(float)
    rounds: list[dict[str, float]] = []

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(owner: Any, *arguments: Any) -> Any:
            start, result = perf_counter(), function(owner, *arguments)
            seconds[name] += perf_counter() - start
            if name == "step":
                if any(len(tree) == NODES for tree in result.trees.values()) and not owner.batch.recording_seconds:
                    rounds.append(seconds.copy())
                seconds.clear()
            return result

        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "step", timed("step", Engine.step))
        patch.setattr(Graph, "replay", timed("replay", Graph.replay))
        patch.setattr(OverlappedProposer, "learn_deferred", timed("overlapped", OverlappedProposer.learn_deferred))
        for name in ("propose", "observe"):
            patch.setattr(OverlappedProposer, name, timed("retrieval", getattr(OverlappedProposer, name)))
        for arguments in calls:
            model.generate(**arguments, assistant_model=drafter)
    outside = 1000 * median(one["step"] - one["replay"] - one["overlapped"] for one in rounds)
    retrieval, overlapped = (1000 * median(one[name] for one in rounds) for name in ("retrieval", "overlapped"))
    more = f", of which retrieval {retrieval:.2f}; {overlapped:.2f} ms of learning overlap it" if retrieval else ""
    return f"{outside:.2f} ms outside the replay{more}"


def on_random_weights() -> None:
    model = tiny_model(num_hidden_layers=1, vocab_size=512)
    prompts = [random_prompts([40], seed) | {"max_new_tokens": 100} for seed in range(4)]
    drafters = {
        "retrieval": partial(load_drafter, model),
        "DFlash": partial(network_drafter, "dflash", model, taps=[1]),
    }
    for mode, options in (("greedy", {}), ("sampled", SAMPLED)):
        with standing_in():
            for name, make in drafters.items():
                print(f"{name}, {mode}: {host_times(model, make(budget=NODES), [one | options for one in prompts])}")
        print(f"32 layers, {mode}: {operators_for_32_layers(**options)} operators in the graph")


def on_real_text(name: str, data: Any) -> None:
    """Also shows what retrieval loses by learning later."""
    model, tokenizer = load_model(name, dtype="float32", device=torch.device("cpu")), load_tokenizer(name)
    questions = [one for one in read_questions(data) if len(one.turns[0]) < LONGEST_PROMPT]
    prompts = [encode(tokenizer, one.turns[:1]) for one in sample_questions(questions, 1, 0)]
    calls = [generate_arguments(model, tokenizer, [prompt], 64, 0) for prompt in prompts]
    with standing_in():
        for graphs in (True, False):
            times = host_times(model, drafter := load_drafter(model, budget=NODES, graphs=graphs), calls)
            print(f"graphs={graphs}: {drafter.stats.tokens_per_pass:.2f} tokens a pass", times if graphs else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a real model instead of a tiny random one")
    parser.add_argument("--prompts", default=BUILT_IN, help="for that model")
    given = parser.parse_args()
    if given.model is None:
        torch.set_num_threads(1)
        on_random_weights()
    else:
        on_real_text(given.model, given.prompts)
