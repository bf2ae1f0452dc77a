"""Train a drafter for a model. It needs no data set, and the same command resumes a run that was killed."""

import argparse
import os

from torch import distributed

from ..training import train
from ..training.ensemble_request import ACCEPTANCE, ANSWER_TOKENS, DIVERGENCE
from ..training.request import DEFAULT_TOKENS, HEADS, MAX_LENGTH, NETWORK_SIZES, WRITTEN_ANSWER_TOKENS
from .options import count, seed

_SIZES = {
    "layers": "the number of layers",
    "block_size": "the number of tokens drafted in one pass, plus one",
    "draft_steps": "how many drafts in a row it is trained on",
    "draft_vocabulary": "how many tokens it can draft",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "method",
        choices=list(DEFAULT_TOKENS),
        help="retrieval: lookup tables; echo: tables and an early-exit adapter; dflash, specblock, hspec and "
        "flexdraft: block drafters; eagle3: a token-by-token drafter; dels: a local head for a DFlash drafter; "
        "diversed: a head for lossy verification",
    )
    add("--model", required=True, metavar="ID", help="a Hub id or a folder")
    add("--output", required=True, metavar="DIR")
    add("--data", metavar="FILE|ID", help="text, JSON Lines, JSON, CSV or a data set (default: the model writes it)")
    add("--minutes", type=float, metavar="M", help="a time limit (default: none)")
    add(
        "--tokens",
        type=count,
        metavar="N",
        help="how much text (default: " + ", ".join(f"{name} {size}" for name, size in DEFAULT_TOKENS.items()) + ")",
    )
    add("--lr", type=float, metavar="R", help="the peak learning rate (default: the method's own)")
    add("--batch-size", type=count, metavar="N", help="texts in a step, over all processes (default: the method's own)")
    add("--epochs", type=float, metavar="E", help="passes over the text (default: the method's own)")
    add("--max-length", type=count, metavar="N", help=f"the most tokens in a text (default: {MAX_LENGTH})")
    about = f"the longest answer that the model writes (default: {WRITTEN_ANSWER_TOKENS}; diversed {ANSWER_TOKENS})"
    add("--answer-tokens", type=count, metavar="N", help=about)
    add("--report-to", nargs="+", metavar="TRACKER", help="such as tensorboard or wandb (default: none)")
    add(
        "--exit-layer",
        type=count,
        metavar="N",
        help="for echo: the layers that run early (default: 3/4, or 3/8 with --layerskip)",
    )
    add("--layerskip", action="store_true", help="for echo: fine-tune the model itself, which changes its text")
    add("--full", action="store_true", help="with --layerskip: tune all weights instead of using LoRA")
    for name, meaning in _SIZES.items():
        defaults = ", ".join(f"{method} {sizes[name]}" for method, sizes in NETWORK_SIZES.items() if name in sizes)
        about = f"{meaning} (default: {defaults})"
        add(f"--{name.replace('_', '-')}", type=count, metavar="N", help=about)
    add("--head", choices=HEADS, help="for dels (default: gru)")
    add("--dflash", metavar="SOURCE", help="a DFlash drafter, which dflash starts from, or dels is tuned with")
    add("--drafter", metavar="SOURCE", help="for diversed: a smaller model or a drafting network")
    add("--reward", metavar="exact|rouge|FILE.py:FUNCTION", help="for diversed: scores the answers to --data")
    add(
        "--acceptance",
        type=float,
        metavar="A",
        help=f"with --reward: the weight of the acceptance rate (default: {ACCEPTANCE})",
    )
    add(
        "--divergence",
        type=float,
        metavar="D",
        help=f"without --reward: the limit on the KL divergence, in nats per token (default: {DIVERGENCE})",
    )
    add("--seed", type=seed, default=0, help="default: 0")
    add("--overwrite", action="store_true", help="replace what DIR holds")


def run(options: argparse.Namespace) -> int:
    figures = train(**{name: value for name, value in vars(options).items() if name != "run"})
    if os.environ.get("RANK", "0") == "0":
        for name, figure in figures.items():
            print(f"Held-out {name}: {figure['before']:.3f} before, {figure['after']:.3f} after")
        heads = {"dels": "the head", "diversed": "a lossy head"}
        saved = "a changed model" if options.layerskip else heads.get(options.method, "the drafter")
        print(f"Saved {saved} in {options.output}")
    if distributed.is_available() and distributed.is_initialized():
        # Otherwise a thread of the process group may still be at work when Python exits, which aborts the process.
        distributed.barrier()
        distributed.destroy_process_group()
    return 0
