"""Stream an answer and print its speed, or answer a file of prompts."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..api.loading import load_drafter
from ..bench.measure import measure
from ..hf.chat import encode, generate_arguments
from ..verifiers import NAMES
from . import generate_file
from .options import add_drafter_arguments, add_shared_arguments, chosen_drafter_options, load_target, seed, verifier
from .printer import Printer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?")
    parser.add_argument("--prompts", metavar="FILE|ID", help="answer these instead, in any format that train reads")
    parser.add_argument("--output", type=Path, metavar="FILE", help="for those answers, as JSON lines; a run resumes")
    parser.add_argument("--overwrite", action="store_true", help="start that file anew")
    add_shared_arguments(parser, max_new_tokens=256)
    add_drafter_arguments(parser)
    parser.add_argument(
        "--verifier",
        default="match",
        metavar="RULE",
        help=f"{', '.join(NAMES)}; or, lossy, a weight or a head's folder",
    )
    parser.add_argument("--seed", type=seed, help="for sampling")
    parser.add_argument("--raw", action="store_true", help="continue the text instead of using the chat template")


def run(options: argparse.Namespace) -> int:
    if (options.prompts is None) != (options.output is None) or (options.prompts and options.prompt is not None):
        raise ValueError("Give either a prompt, or both `--prompts` and `--output`.")
    if options.prompts is None and not (options.prompt or "").strip():
        raise ValueError("The prompt is empty: put some text after the options.")
    settings, rule = chosen_drafter_options(options), verifier(options.verifier)
    if options.prompts is not None:
        return generate_file.run(options, settings, rule)
    model, tokenizer = load_target(options)
    prompt = encode(tokenizer, [options.prompt], options.raw)
    arguments: dict[str, Any] = generate_arguments(
        model, tokenizer, [prompt], options.max_new_tokens, options.temperature
    )
    drafter = load_drafter(model, options.drafter, **settings)
    arguments.update(assistant_model=drafter, verifier=rule)
    arguments["streamer"] = Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    result = measure(model, arguments, options.seed)
    lossy = "" if drafter.stats.lossless else f", lossy: total variation {drafter.stats.total_variation:.3f} per token"
    rate, waited = drafter.stats.hit_rate, drafter.stats.waiting_seconds
    remote = (f", hit rate {rate:.2f}" if rate is not None else "") + (f", waited {waited:.2f} s" if waited else "")
    print(
        f"\n{result.tokens} tokens, {result.decoding_rate:.1f} tokens/s after the first "
        f"({result.first_token_seconds:.2f} s), {result.tokens / result.passes:.2f} tokens per pass{remote}{lossy}",
        file=sys.stderr,
    )
    return 0
