"""The `hf-specgen` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from ..api.sources import UnknownOptionError
from ..utils.command import report
from ..utils.version import __version__
from . import (
    bench,
    bench_attention,
    export,
    generate,
    generate_diffusion,
    profile,
    selftest,
    serve,
    serve_drafter,
    train,
)

COMMANDS = generate, generate_diffusion, serve, serve_drafter, bench, train, export, profile, bench_attention, selftest


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-specgen", description="Faster generation for Hugging Face models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name, summary = command.__name__.rpartition(".")[2].replace("_", "-"), command.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(argv)
    try:
        return options.run(options)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, UnknownOptionError) as error:
        return report(error)
    except KeyboardInterrupt:
        return 130
