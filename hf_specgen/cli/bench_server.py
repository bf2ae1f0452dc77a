"""`bench --concurrency`: throughput and latency through HTTP."""

import argparse
from typing import Any

from rich.console import Console
from rich.text import Text

from ..bench.over_http import Client, started_server
from ..bench.prompts import BUILT_IN, read_questions, sample_questions
from ..bench.report import plain_table
from ..utils.machine import describe_machine
from .results import check_outputs, save_json
from .serve import check_extras, keys_in_environment

FORMAT_VERSION = 1
REQUESTS_PER_CLIENT = 2  # by default, if there are so many prompts
METHODS = {
    "kernels": ["--drafter", "retrieval", "--budget", "1"],
    "retrieval": ["--drafter", "retrieval"],
    "auto": ["--drafter", "auto"],
}
_NOT_SERVED = ("draft_model", "exit_layer", "llama_cpp", "prompt_tokens", "forget", "chart", "reward")


def run(options: argparse.Namespace) -> int:
    if unused := [name for name in _NOT_SERVED if getattr(options, name)] + ["batch_size"] * (options.batch_size > 1):
        raise ValueError(f"`--{unused[0].replace('_', '-')}` cannot go with `--concurrency`: leave it out.")
    servers = {} if options.url else _servers(options)
    check_outputs(options)
    everything = read_questions(options.prompts or BUILT_IN)
    enough = -(-REQUESTS_PER_CLIENT * options.concurrency // len({question.category for question in everything}))
    questions = sample_questions(everything, options.per_category or enough, options.seed)
    if len(questions) < options.concurrency:  # a repeated prompt would come from the server's caches
        raise ValueError(f"{options.concurrency} clients need as many prompts, not {len(questions)}: add `--prompts`.")
    fields = {"model": options.model, "max_tokens": options.max_new_tokens, "temperature": options.temperature}
    fields |= {"seed": options.seed} if options.temperature else {}
    own_key = next(iter(keys_in_environment()), None)
    results: dict[str, Any] = {}
    try:
        if options.url:
            results["at --url"] = Client(options.url, fields, own_key).measure(questions, options.concurrency)
        for name, arguments in servers.items():
            with started_server(arguments) as (url, _):
                results[name] = Client(url, fields, own_key).measure(questions, options.concurrency)
    finally:
        if results:
            _show(results, options)
    return 0


def _servers(options: argparse.Namespace) -> dict[str, list[str]]:
    """The arguments of `serve` for each method."""
    check_extras()
    if unknown := [name for name in options.methods or () if name not in METHODS]:
        raise ValueError(f"A server cannot run {unknown[0]}: choose among {', '.join(METHODS)}.")
    shared = [f"--{name}" for name in ("prepack", "offload") if getattr(options, name)]
    shared += [f"--no-{name}" for name in ("kernels", "graphs") if not getattr(options, name)]
    values = {name: getattr(options, name) for name in ("model", "dtype", "device", "quantize", "budget", "shape")}
    shared += [f"--{name}={value}" for name, value in values.items() if value is not None]
    servers = {name: METHODS[name] for name in options.methods or METHODS}
    for source, *words in options.drafter:
        flags = [
            "--" + word.partition("=")[0].replace("_", "-") + word[len(word.partition("=")[0]) :] for word in words
        ]
        flags = ["--retrieval" if flag.lower() == "--retrieval=true" else flag for flag in flags]
        flags = [flag.replace("--device-map=", "--draft-device=") for flag in flags]
        servers[" ".join([source, *words])] = [f"--drafter={source}", *flags]
    return {name: [*shared, *own] for name, own in servers.items()}


def _show(results: dict[str, Any], options: argparse.Namespace) -> None:
    names = ("model", "dtype", "concurrency", "max_new_tokens", "temperature", "seed", "budget")
    settings = {name: getattr(options, name) for name in names}
    report = {
        "format_version": FORMAT_VERSION,
        "kind": "server",
        "machine": describe_machine(),
        "settings": settings,
        "results": results,
    }
    table = plain_table(["server", "requests", "tokens/s", "first token, s", "p95", "ms per token", "p95"])
    for name, one in results.items():
        first, gaps = one["first_token_seconds"].values(), one["seconds_per_token"].values()
        figures = [
            f"{one['tokens_per_second']:.1f}",
            *(f"{own:.2f}" for own in first),
            *(f"{1000 * own:.0f}" for own in gaps),
        ]
        table.add_row(Text(name), str(one["requests"]), *figures)
    try:
        save_json(report, options)
    finally:
        Console(highlight=False).print(f"{options.concurrency} clients at once; the times are medians", table)
