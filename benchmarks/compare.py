"""Time several drafters, or several checkouts of this project, on the same batches, taking turns.

Each contender runs in a process of its own and uses only the public API, so an older checkout works too.
A contender is `CHECKOUT [OPTION=VALUE ...]`, with options of `load_drafter`. Speeds are relative to the first.
"""

import argparse
import json
import multiprocessing
import sys
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any

import numpy as np


def serve(pipe: Connection, checkout: str, options: dict[str, Any], name: str, max_new_tokens: int) -> None:
    """Answers each batch with its tokens, row passes, seconds of prefill, and tokens and seconds after the prefill."""
    sys.path.insert(0, checkout)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import hf_specgen

    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    tokenizer.padding_side = "left"
    drafter = hf_specgen.load_drafter(model, **options)
    prefill: list[tuple[float, int]] = []

    def note_prefill(_model: Any, _args: Any, inputs: Any, outputs: Any) -> None:
        if inputs["input_ids"].numel() > (logits := outputs.logits.shape[:2].numel()):
            prefill.append((perf_counter(), logits))

    model.register_forward_hook(note_prefill, with_kwargs=True)
    while (prompts := pipe.recv()) is not None:
        if not prompts:  # between repeats, so that no contender has seen the answers
            drafter.reset()
            continue
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        prefill.clear()
        tokens, accepted, start = drafter.stats.tokens, drafter.stats.accepted, perf_counter()
        model.generate(**inputs, assistant_model=drafter, max_new_tokens=max_new_tokens, do_sample=False)
        end, tokens, accepted = perf_counter(), drafter.stats.tokens - tokens, drafter.stats.accepted - accepted
        decoded, first = tokens - sum(count for _, count in prefill), prefill[-1][0]
        pipe.send(
            (
                tokens,
                tokens - accepted,
                first - start,
                decoded,
                end - first,
                inputs.attention_mask.float().mean().item(),
            )
        )


def parsed(word: str) -> tuple[str, Any]:
    name, _, value = word.partition("=")
    return name, int(value) if value.isdigit() else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompts", required=True, help="in Spec-Bench's format; only first turns are used")
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--calls", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0, help="for drawing the prompts")
    parser.add_argument("--contender", nargs="+", action="append", required=True)
    options = parser.parse_args()
    with open(options.prompts, encoding="utf-8") as lines:
        prompts = [json.loads(line)["turns"][0] for line in lines]
    drawn = np.random.default_rng(options.seed).permutation(len(prompts))[: options.calls * options.rows]
    batches = [[prompts[index] for index in batch] for batch in drawn.reshape(options.calls, options.rows)]

    context, pipes = multiprocessing.get_context("spawn"), []
    for checkout, *words in options.contender:
        ours, theirs = context.Pipe()
        settings = (theirs, checkout, dict(map(parsed, words)), options.model, options.max_new_tokens)
        context.Process(target=serve, args=settings).start()
        theirs.close()
        ours.send(["Name three rivers."])  # a warm-up, which also keeps the next one from loading at the same time
        ours.recv()
        pipes.append(ours)
    results = np.zeros((len(pipes), options.repeats * options.calls, 6))
    for call, batch in enumerate(batches * options.repeats):
        for turn in np.roll(range(len(pipes)), -call):
            if call % options.calls == 0:
                pipes[turn].send([])
            pipes[turn].send(batch)
            results[turn, call] = pipes[turn].recv()
    for pipe in pipes:
        pipe.send(None)

    print(f"{options.rows} rows, {1 - results[0, :, 5].mean():.0%} padding. 90% intervals, by resampling calls.")
    samples = np.random.default_rng(0).integers(results.shape[1], size=(1000, results.shape[1]))
    # The sums over the real calls come first, and then those over each resampling.
    tokens, row_passes, prefill, decoded, decoding, _ = np.concatenate(
        [results.sum(axis=1, keepdims=True), results[:, samples].sum(axis=2)], axis=1
    ).transpose(2, 0, 1)
    for turn, words in enumerate(options.contender):
        figures = [f"{tokens[turn, 0] / row_passes[turn, 0]:.3f} tokens per row pass"]
        for label, rates in (("decoding", decoded / decoding), ("whole call", tokens / (prefill + decoding))):
            ratios = rates[turn] / rates[0]
            low, high = np.quantile(ratios[1:], [0.05, 0.95])
            figures.append(f"{label} {rates[turn, 0]:.1f} tokens/s, {ratios[0]:.3f}× ({low:.2f} to {high:.2f})")
        print(f"{' '.join(words)}: {'; '.join(figures)}")


if __name__ == "__main__":
    main()
