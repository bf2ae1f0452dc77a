"""Serve a small model through OpenAI's API, and let it draft for larger ones on the same Ray cluster."""

import argparse
import sys
from typing import Any

from .serve import add_server_arguments, check_extras, read_options


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be a number above 0 and at most 1, not {text!r}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser, 8001)
    add = parser.add_argument
    add("--ray-address", metavar="ADDRESS", help="of the cluster to join (default: a new local one)")
    about = "the most time that drafts take while its own users have work (default: %(default)s)"
    add("--draft-share", type=share, default=0.5, metavar="S", help=about)


def run(options: argparse.Namespace) -> int:
    check_extras(has_ray=True)
    load, settings, keys = read_options(options)

    from ..serve.drafter_actor import ActorService
    from ..serve.running import run_server

    def start() -> Any:
        service = ActorService(load, settings, options.draft_share, options.ray_address)
        flags = f"--drafter {options.model} --parallel spectre --address {service.address}"
        print(f"Drafting for targets that are started with {flags}", file=sys.stderr, flush=True)
        return service

    run_server(start, settings, keys, options.host, options.port)
    return 0
