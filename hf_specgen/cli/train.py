"""Train a drafter for a model. It needs no data set, and the same command resumes a run that was killed."""

import argparse
import os

from ..saving.folder import METHODS
from ..training.run import DEFAULT_TOKENS, train
from .options import count, seed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("method", choices=METHODS, help="retrieval warms the tables; echo also trains an exit adapter")
    add("--model", required=True, metavar="ID", help="a Hub id or a folder")
    add("--output", required=True, metavar="DIR")
    add("--data", metavar="FILE|ID", help="text, JSON Lines, JSON, CSV or a data set (default: the model writes it)")
    add("--minutes", type=float, metavar="M", help="a time limit (default: none)")
    add("--tokens", type=count, default=DEFAULT_TOKENS, metavar="N", help="how much text (default: %(default)s)")
    add(
        "--exit-layer",
        type=count,
        metavar="N",
        help="for echo: the layers that run early (default: 3/4, or 3/8 with --layerskip)",
    )
    add("--layerskip", action="store_true", help="for echo: fine-tune the model itself, which changes its text")
    add("--full", action="store_true", help="with --layerskip: tune all weights instead of using LoRA")
    add("--seed", type=seed, default=0, help="default: 0")
    add("--overwrite", action="store_true", help="replace what DIR holds")


def run(options: argparse.Namespace) -> int:
    figures = train(**{name: value for name, value in vars(options).items() if name != "run"})
    if os.environ.get("RANK", "0") == "0":
        for name, figure in figures.items():
            print(f"Held-out {name}: {figure['before']:.3f} before, {figure['after']:.3f} after")
        print(f"Saved {'a changed model' if options.layerskip else 'the drafter'} in {options.output}")
    return 0
