"""Serve a model through OpenAI's API, to many clients at once."""

import argparse
import math
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from ..api.loading import load_drafter
from ..serve.settings import Settings
from .options import add_drafter_arguments, add_shared_arguments, chosen_drafter_options, count, load_target

KEYS_VARIABLE = "HF_SPECGEN_API_KEYS"
_NEEDED = ("fastapi", "uvicorn", "prometheus_client", "llguidance")


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be a whole number up to 65535, not {text!r}")
    return int(text)


def gibibytes(text: str) -> int:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")
    return math.ceil(float(text) * 2**30)


def add_server_arguments(parser: argparse.ArgumentParser, usual_port: int) -> None:
    add_shared_arguments(parser, Settings.max_new_tokens, samples=False)
    add_drafter_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, which only this machine can reach")
    add("--port", type=port, default=usual_port, help="default: %(default)s; 0 takes a free one")
    add(
        "--api-key", action="append", default=[], metavar="KEY", help=f"repeat it for each user, or set {KEYS_VARIABLE}"
    )
    add("--max-running", type=count, metavar="N", help="answers in one pass (default: 32 on a CPU, or else 128)")
    add("--max-waiting", type=count, default=Settings.most_waiting, metavar="N", help="default: %(default)s")
    add(
        "--cache-memory", type=gibibytes, metavar="GIB", help="for keys and values (default: a quarter of what is free)"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser, 8000)
    add = parser.add_argument
    add("--replicas", type=count, metavar="N", help="run so many copies of the model, on Ray Serve")
    add("--ray-address", metavar="ADDRESS", help="of the cluster for `--replicas` (default: a new local one)")


def read_options(options: argparse.Namespace) -> tuple[Callable[[], Any], Settings, list[str]]:
    """What loads the model, the server's settings, and its API keys."""
    keys = [*options.api_key, *keys_in_environment()]
    if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in keys):
        raise ValueError("An API key is empty, or has characters that no header can hold: use letters and digits.")
    limits = options.max_new_tokens, options.max_running, options.max_waiting, options.cache_memory
    without_keys = argparse.Namespace(**vars(options) | {"api_key": []})
    load = partial(_load, without_keys, chosen_drafter_options(options))
    return load, Settings(options.model, len(set(keys)) or 1, *limits), list(dict.fromkeys(keys))


def run(options: argparse.Namespace) -> int:
    check_extras(has_ray=options.replicas is not None)
    if options.ray_address and options.replicas is None:
        raise ValueError("`--ray-address` needs `--replicas`: add it.")
    if options.replicas is not None and options.parallel and not (options.address or options.device_map):
        raise ValueError("Each replica's drafter needs a device: add `--address auto`, so that Ray picks them.")
    load, settings, keys = read_options(options)

    from ..serve.local import LocalService
    from ..serve.running import run_server

    def start() -> Any:
        if options.replicas is None:
            return LocalService(load, settings)
        from ..serve.on_ray import RayService

        return RayService(load, settings, options.replicas, options.ray_address, wants_gpu=options.device != "cpu")

    run_server(start, settings, keys, options.host, options.port)
    return 0


def keys_in_environment() -> list[str]:
    return os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split()


def check_extras(has_ray: bool = False) -> None:
    if missing := [name for name in (*_NEEDED, *["ray"] * has_ray) if find_spec(name) is None]:
        raise ValueError(
            f'The server needs {missing[0]}: run `pip install "hf_specgen[{"ray" if has_ray else "serve"}]"`.'
        )


def _load(options: argparse.Namespace, drafter_options: dict[str, Any]) -> tuple[Any, Any, Any]:
    model, tokenizer = load_target(options)
    return model, tokenizer, load_drafter(model, options.drafter, **drafter_options)
