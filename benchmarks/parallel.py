"""Measures SSD, MineDraft and SPECTRE with real Ray processes.

python -m benchmarks.parallel [PART ...]

All parts but `real` and `estimate` are simulated: tiny random models, whose passes sleep for a stated time.
"""

import argparse
import copy
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import ray
import torch
import transformers

from hf_specgen import load_drafter
from hf_specgen.api.batcher import Batcher, Request
from hf_specgen.bench.measure import measure
from hf_specgen.bench.prompts import BUILT_IN, read_questions, sample_questions
from hf_specgen.drafters.remote.ahead import rates as rates_of
from hf_specgen.drafters.remote.times import Rate, Times
from hf_specgen.hf.chat import encode, generate_arguments

TARGET_SECONDS, DRAFT_SECONDS = 0.040, 0.006
HIGH, LOW = 0.015, 0.08  # the noise on the drafter's weights, for high and low acceptance
TOKENS, REPEATS = 100, 3
ESTIMATED = [("8B", 0.010, 0.006), ("8B", 0.010, 0.002), ("70B", 0.040, 0.006), ("70B", 0.020, 0.002)]
ACCEPTANCE, HIT_RATE, TRANSPORT_SECONDS = 0.8, 0.85, 0.004


def simulated_pair(noise: float) -> tuple[Any, Any]:
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, initializer_range=0.2, **sizes)
    target = transformers.LlamaForCausalLM(config).eval()
    target.generation_config = transformers.GenerationConfig(pad_token_id=0)
    draft = copy.deepcopy(target)
    for weight in draft.parameters():
        weight.data += noise * weight.std() * torch.randn_like(weight)
    return lasting(target, TARGET_SECONDS), lasting(draft, DRAFT_SECONDS)


def lasting(model: Any, seconds: float) -> Any:
    starts = [0.0]
    model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    model.register_forward_hook(lambda *_: time.sleep(max(starts.pop() + seconds - time.perf_counter(), 0)))
    return model


def prompt(seed: int) -> list[int]:
    return torch.randint(4, 256, (12,), generator=torch.Generator().manual_seed(seed)).tolist()


def alone(target: Any, drafter: Any, seed: int, **more: Any) -> list[list[int]]:
    ids = torch.tensor([prompt(seed)])
    return target.generate(ids, max_new_tokens=TOKENS, assistant_model=drafter, **more)[:, 12:].tolist()


def in_batches(most_running: int) -> Callable[[Any, Any, int], list[list[int]]]:
    def run(target: Any, drafter: Any, seed: int) -> list[list[int]]:
        requests = [Request(prompt(8 * seed + row), TOKENS) for row in range(8)]
        with Batcher(target, drafter, most_running=most_running) as batcher:
            batcher.waiting.extend(requests)
            while not batcher.is_idle:
                batcher.step()
        return [request.tokens for request in requests]

    return run


def compare(target: Any, runs: dict[str, tuple[Any, Callable[..., list[list[int]]]]]) -> None:
    """Interleaved, after a run that warms up. Speeds are against the first."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for seed in range(REPEATS + 1):
        texts = []
        for name, (drafter, run) in runs.items():
            start = time.perf_counter()
            texts.append(run(target, drafter, seed))
            seconds[name] += [time.perf_counter() - start] * (seed > 0)
        assert all(text == texts[0] for text in texts)
    first = sum(next(iter(seconds.values())))
    for name, (drafter, _) in runs.items():
        stats, own = drafter.stats, sum(seconds[name])
        print(
            f"{name}: {stats.tokens * REPEATS / (REPEATS + 1) / own:.1f} tokens/s, {first / own:.2f}×, "
            f"{stats.tokens_per_row_pass:.2f} tokens a pass, hit rate {stats.hit_rate or 0:.2f}",
            flush=True,
        )


def local(target: Any, draft: Any, budget: int) -> Any:
    return load_drafter(target, draft, budget=budget, shape="chain", kernels=False)


def remote(target: Any, draft: Any, kind: str, budget: int | None, **options: Any) -> Any:
    return load_drafter(target, draft, parallel=kind, budget=budget, kernels=False, **options)


def ssd() -> None:
    target, draft = simulated_pair(HIGH)
    drafters = {f"sequential, {size - 1} drafts": local(target, draft, size) for size in (5, 4)}
    drafters |= {"SSD, 4 drafts": remote(target, draft, "ssd", 5), "SSD, default": remote(target, draft, "ssd", None)}
    compare(target, {name: (drafter, alone) for name, drafter in drafters.items()})
    times = drafters["SSD, 4 drafts"].times
    print(f"acceptance {times.acceptance:.2f}, {1e3 * times.transport.value:.1f} ms in transport")


def minedraft() -> None:
    target, draft = simulated_pair(HIGH)
    runs = {
        "sequential, 4 rows a pass": (local(target, draft, 5), in_batches(4)),
        "MineDraft, 4 rows a pass": (remote(target, draft, "minedraft", 6, mode="parallel"), in_batches(8)),
        "sequential, 8 rows a pass": (local(target, draft, 5), in_batches(8)),
        "MineDraft, choosing": (remote(target, draft, "minedraft", 5), in_batches(8)),
    }
    compare(target, runs)


def spectre() -> None:
    for noise in (HIGH, LOW):
        target, draft = simulated_pair(noise)
        drafters = {mode: remote(target, draft, "spectre", 5, mode=mode) for mode in ("ordinary", "parallel", "auto")}
        compare(target, {name: (drafter, alone) for name, drafter in drafters.items()})
        print(f"acceptance {drafters['ordinary'].times.acceptance:.2f}")


def kill() -> None:
    """The time lost is what the call takes beyond its passes, each of which would be a plain one at worst."""
    target, draft = simulated_pair(HIGH)
    drafter, times = remote(target, draft, "ssd", 5), []
    expected = alone(target, drafter, 0)

    def note(ids: Any, scores: Any) -> Any:
        times.append(time.perf_counter())
        if len(times) == TOKENS // 2:
            ray.kill(drafter.connection.link.handle, no_restart=False)
        return scores

    is_same = alone(target, drafter, 0, logits_processor=[note]) == expected
    gaps = [later - earlier for earlier, later in zip(times[TOKENS // 2 - 1 :], times[TOKENS // 2 :], strict=False)]
    print(f"same text: {is_same}; {sum(max(gap - TARGET_SECONDS, 0) for gap in gaps):.2f} s lost beyond plain steps")
    start = time.perf_counter()
    while not drafter.connection.is_up:
        assert time.perf_counter() - start < 60, "The actor has not come back."
        time.sleep(0.1)
    print(f"back after {sum(gaps) + time.perf_counter() - start:.1f} s")


def real(prompts: str) -> None:
    """The target and the drafter have one thread each."""
    target_name, draft_name = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
    target, tokenizer = (
        kind.from_pretrained(target_name) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    drafters = {"sequential": load_drafter(target, draft_name, budget=5, shape="chain")}
    drafters |= {
        kind: load_drafter(target, draft_name, budget=5, parallel=kind, timeout=5) for kind in ("ssd", "spectre")
    }
    rates: dict[str, list[float]] = {name: [] for name in drafters}
    for question in sample_questions(read_questions(prompts), 1, seed=0)[:8]:
        arguments = generate_arguments(target, tokenizer, [encode(tokenizer, [question.turns[0][:300]])], 40, 0)
        for name, drafter in drafters.items():
            rates[name].append(measure(target, arguments | {"assistant_model": drafter}, None).decoding_rate)
    for name, drafter in drafters.items():
        speed = median(one / base for one, base in zip(rates[name], rates["sequential"], strict=True))
        print(
            f"{name}: {median(rates[name]):.2f} tokens/s, {speed:.2f}×, {drafter.stats.tokens_per_pass:.2f} tokens a "
            f"pass, hit rate {drafter.stats.hit_rate or 0:.2f}, waited {drafter.stats.waiting_seconds:.1f} s"
        )


def estimate() -> None:
    """Nothing runs here: the drafter's own formulas, at their best depth, are given times for large models."""
    for name, verifying, step in ESTIMATED:
        times = Times(accepted=Rate(ACCEPTANCE, 1), hits={way: Rate(HIT_RATE, 1) for way in (True, False)})
        times.verifying.add(verifying)
        times.step.add(step)
        sequential = max(rates_of(times, depth, 1)["ordinary"] for depth in range(1, 9))
        times.transport.add(TRANSPORT_SECONDS)
        ahead = max(max(rates_of(times, depth, 1).values()) for depth in range(1, 9))
        print(f"{name}, {verifying} s, {step} s: {sequential:.0f} tokens/s, and {ahead / sequential:.2f}× with SSD")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help="of ssd, minedraft, spectre, kill, real, estimate (default: all)"
    )
    parser.add_argument("--prompts", default=BUILT_IN, help="for `real`")
    options = parser.parse_args()
    torch.set_num_threads(1)
    parts = {
        "ssd": ssd,
        "minedraft": minedraft,
        "spectre": spectre,
        "kill": kill,
        "real": lambda: real(options.prompts),
        "estimate": estimate,
    }
    for name in options.parts or parts:
        print(f"== {name}", flush=True)
        parts[name]()


if __name__ == "__main__":
    main()
