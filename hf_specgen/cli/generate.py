"""Stream an answer, then print its speed."""

import argparse
import sys
from typing import Any

from transformers import TextStreamer

from ..api.loading import load_drafter
from ..bench.measure import measure
from ..hf.chat import encode, generate_arguments
from ..verifiers import NAMES
from .options import add_shared_arguments, count, drafter_options, load_target, seed, verifier

# A terminal would obey these instead of showing them.
_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(text.translate(_CONTROL_CHARACTERS) if sys.stdout.isatty() else text, stream_end)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt")
    add_shared_arguments(parser, max_new_tokens=256)
    parser.add_argument(
        "--drafter",
        default="auto",
        metavar="SOURCE",
        help="auto (the default), self, retrieval, echo, or a folder or Hub id",
    )
    parser.add_argument(
        "--bits", type=int, choices=[4, 8], help="for self: the size of the copy's weights (default: 4)"
    )
    parser.add_argument("--exit-layer", type=count, metavar="N", help="for echo: the layers that run early")
    parser.add_argument("--local-head", metavar="SOURCE", help="for a DFlash drafter: a DeLS-Spec head")
    parser.add_argument("--alpha", type=float, metavar="A", help="the head's weight (default: as tuned, or 0.3)")
    parser.add_argument("--beta", type=float, metavar="B", help="the prior's weight (default: as tuned, or 0.3)")
    parser.add_argument("--retrieval", action="store_const", const=True, help="for a draft model or network: add it")
    parser.add_argument(
        "--verifier",
        default="match",
        metavar="RULE",
        help=f"{', '.join(NAMES)}; or, lossy, a weight or a head's folder",
    )
    parser.add_argument("--seed", type=seed, help="for sampling")
    parser.add_argument("--raw", action="store_true", help="continue the text instead of using the chat template")


def run(options: argparse.Namespace) -> int:
    if not options.prompt.strip():
        raise ValueError("The prompt is empty: put some text after the options.")
    own = {name: getattr(options, name) for name in ("bits", "exit_layer", "local_head", "alpha", "beta", "retrieval")}
    settings = drafter_options(options) | {name: value for name, value in own.items() if value is not None}
    rule = verifier(options.verifier)
    model, tokenizer = load_target(options)
    prompt = encode(tokenizer, [options.prompt], options.raw)
    arguments: dict[str, Any] = generate_arguments(
        model, tokenizer, [prompt], options.max_new_tokens, options.temperature
    )
    drafter = load_drafter(model, options.drafter, **settings)
    arguments.update(assistant_model=drafter, verifier=rule)
    arguments["streamer"] = _Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    result = measure(model, arguments, options.seed)
    lossy = "" if drafter.stats.lossless else f", lossy: total variation {drafter.stats.total_variation:.3f} per token"
    print(
        f"\n{result.tokens} tokens, {result.decoding_rate:.1f} tokens/s after the first "
        f"({result.first_token_seconds:.2f} s), {result.tokens / result.passes:.2f} tokens per pass{lossy}",
        file=sys.stderr,
    )
    return 0
