"""Measures `generate_batch` against Transformers' own ways, and a server under a long load with bad clients.

python -m benchmarks.serving [--model ID] [--prompts FILE] batch|alone|soak
"""

import argparse
import http.client
import json
import random
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from time import perf_counter
from typing import Any

import psutil
import torch
from transformers import ContinuousBatchingConfig

import hf_specgen
from hf_specgen.bench.over_http import Client, started_server
from hf_specgen.bench.prompts import BUILT_IN, read_questions, sample_questions
from hf_specgen.cli.options import load
from hf_specgen.hf.chat import encode, generate_arguments, through_end

LONGEST_PROMPT = 1500  # characters


def prompts(options: argparse.Namespace, count: int) -> list[str]:
    short = [one for one in read_questions(options.prompts) if len(one.turns[0]) < LONGEST_PROMPT]
    return [one.turns[0] for one in sample_questions(short, count, 0)[:count]]


def batch(options: argparse.Namespace) -> None:
    model, tokenizer = load(options.model, options.dtype, None)
    drafter, ends = hf_specgen.load_drafter(model, options.drafter), model.generation_config.eos_token_id
    rows = [encode(tokenizer, [text]) for text in prompts(options, 32)]

    def stock(rows: list[list[int]], count: int) -> list[list[int]]:
        output = model.generate(**generate_arguments(model, tokenizer, rows, count, 0))
        return [through_end(row, ends) for row in output[:, max(map(len, rows)) :].tolist()]

    def batched(**more: Any) -> Callable[[list[list[int]], int], list[list[int]]]:
        return lambda rows, count: [
            one.generated_tokens for one in model.generate_batch(rows, max_new_tokens=count, **more).values()
        ]

    # Left to itself, Transformers' method would take most of the machine's memory for its cache.
    limits = ContinuousBatchingConfig(num_blocks=96, max_batch_tokens=512)
    ways = {
        "generate": stock,
        "generate_batch": batched(continuous_batching_config=limits),
        "ours": batched(assistant_model=drafter, progress_bar=False),
    }
    for name, run in ways.items():
        run([encode(tokenizer, ["Name a river."])] * 2, 4)
        start = perf_counter()
        tokens, seconds = sum(map(len, run(rows, options.max_new_tokens))), perf_counter() - start
        print(f"{name}: {tokens} tokens in {seconds:.1f} s, {tokens / seconds:.1f} tokens/s", flush=True)


def alone(options: argparse.Namespace) -> None:
    """One client and `generate` take turns. Then 16 clients at once must get the same texts."""
    model, tokenizer = load(options.model, options.dtype, None)
    drafter, seconds, texts = hf_specgen.load_drafter(model, options.drafter), Counter[str](), {}
    with started_server(["--model", options.model, "--dtype", options.dtype, "--drafter", options.drafter]) as (url, _):
        client = Client(url, {"max_tokens": options.max_new_tokens, "temperature": 0})
        for index, text in enumerate(["Name a river.", *prompts(options, 16)]):
            arguments = generate_arguments(model, tokenizer, [encode(tokenizer, [text])], options.max_new_tokens, 0)
            start = perf_counter()
            output = model.generate(**arguments, assistant_model=drafter)[0, arguments["input_ids"].shape[1] :]
            middle, texts[text] = perf_counter(), tokenizer.decode(output, skip_special_tokens=True)
            seconds.update({"generate": middle - start, "server": client.ask(text).seconds} if index else {})  # type: ignore[arg-type]
        print(f"one client: {seconds['generate'] / seconds['server']:.3f} times the speed of generate, {dict(seconds)}")
        asked = list(texts)[1:]
        with ThreadPoolExecutor(16) as clients:
            same = [one.text == texts[text] for text, one in zip(asked, clients.map(client.ask, asked), strict=True)]
            seeded = [
                one.text
                for one in clients.map(lambda text: client.ask(text, temperature=1, seed=1, max_tokens=16), asked)
            ]
        again = [client.ask(text, temperature=1, seed=1, max_tokens=16).text for text in asked[:4]]
        print(
            f"16 clients: {sum(same)} of {len(same)} texts are those of generate; seeds repeat: {again == seeded[:4]}"
        )


def soak(options: argparse.Namespace) -> None:
    """A tenth of the requests are bad, and a tenth hang up."""
    arguments = [
        "--model",
        options.model,
        "--dtype",
        options.dtype,
        "--drafter",
        options.drafter,
        "--cache-memory",
        "0.5",
    ]
    with started_server(arguments) as (url, process):

        def request(number: int) -> str:
            dice = random.Random(number)
            kind = dice.choices(["good", "bad", "hang-up"], [8, 1, 1])[0]
            body = {
                "prompt": f"Note {dice.randrange(10**9)}:",
                "max_tokens": {"good": 3, "bad": -1, "hang-up": 200}[kind],
            }
            with closing(http.client.HTTPConnection(url.split("/")[2], timeout=600)) as connection:
                connection.request("POST", "/v1/completions", json.dumps(body | {"stream": kind == "hang-up"}))
                response = connection.getresponse()
                is_whole = (
                    response.readline()
                    if kind == "hang-up"
                    else json.loads(response.read()).keys() & {"usage", "error"}
                )
                return f"{kind} {response.status}" if is_whole else "lost"

        outcomes: Counter[str] = Counter()
        with ThreadPoolExecutor(16) as clients:
            for start in range(0, 2000, 250):
                outcomes.update(clients.map(request, range(start, start + 250)))
                print(f"{start + 250} requests: {psutil.Process(process.pid).memory_info().rss >> 20} MiB", flush=True)
        print(dict(outcomes))


if __name__ == "__main__":
    parts = {"batch": batch, "alone": alone, "soak": soak}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--prompts", default=BUILT_IN)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    chosen = parser.parse_args()
    with torch.no_grad():
        parts[chosen.part](chosen)
