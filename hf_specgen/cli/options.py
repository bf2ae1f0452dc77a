"""Options that the commands share."""

import argparse
import atexit
import json
import math
import os
import shutil
import tempfile
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from ..api.parallel import KINDS
from ..drafters.base import Settings
from ..hf.pretrained import load_model, load_tokenizer
from ..verifiers import NAMES, EnsembleVerifier, Verifier, resolve_verifier


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def temperature(text: str) -> float:
    if float(text) != 0 and not 1e-5 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be 0 (greedy) or at least 0.00001, not {text!r}")
    return float(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to 2**63 - 1, not {text!r}")
    return int(text)


def add_model_arguments(parser: argparse.ArgumentParser, prepacks: bool = True) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="ID", help="a Hub id or a folder")
    add("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"], help="default: as saved")
    if prepacks:
        add("--prepack", action="store_true", help="allow a second copy of the weights, where that is faster")


def add_running_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="such as cpu or cuda:0 (default: an accelerator if there is one)")
    add("--no-kernels", dest="kernels", action="store_false", help="keep the model's own operators")


def add_shared_arguments(parser: argparse.ArgumentParser, max_new_tokens: int, samples: bool = True) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add_running_arguments(parser)
    placing = parser.add_mutually_exclusive_group().add_argument
    placing("--quantize", choices=["4bit", "8bit"], help="load the model through bitsandbytes")
    placing("--offload", action="store_true", help="leave the model's layers on disk, and fetch them for each pass")
    add("--max-new-tokens", type=count, default=max_new_tokens, metavar="N", help="default: %(default)s")
    if samples:
        add("--temperature", type=temperature, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--budget", type=count, metavar="N", help="the most tokens in one pass (default: chosen each round)")
    add("--shape", default="tree", choices=["tree", "chain"], help="the shape of the drafts (default: tree)")
    add("--no-graphs", dest="graphs", action="store_false", help="on a GPU, do not replay passes as CUDA graphs")


def add_drafter_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--drafter",
        default="auto",
        metavar="SOURCE",
        help="auto (the default), mtp, self, retrieval, echo, or a folder or Hub id",
    )
    parser.add_argument(
        "--bits", type=int, choices=[4, 8], help="for self and auto: the size of the copy's weights (default: 4)"
    )
    parser.add_argument("--exit-layer", type=count, metavar="N", help="for echo: the layers that run early")
    parser.add_argument("--local-head", metavar="SOURCE", help="for a DFlash drafter: a DeLS-Spec head")
    parser.add_argument("--alpha", type=float, metavar="A", help="the head's weight (default: as tuned, or 0.3)")
    parser.add_argument("--beta", type=float, metavar="B", help="the prior's weight (default: as tuned, or 0.3)")
    parser.add_argument("--retrieval", action="store_const", const=True, help="for a draft model or network: add it")
    parser.add_argument("--adapt", action="store_const", const=True, help="for a network: let it learn as it drafts")
    parser.add_argument("--parallel", choices=list(KINDS), help="for a draft model: run it in a Ray actor, in this way")
    parser.add_argument("--address", help="with --parallel: the Ray cluster (default: a new local one)")
    parser.add_argument("--draft-device", dest="device_map", metavar="DEVICE", help="for a draft model, such as cuda:1")


def chosen_drafter_options(options: argparse.Namespace) -> dict[str, Any]:
    """With those of `add_drafter_arguments`."""
    names = (
        "bits",
        "exit_layer",
        "local_head",
        "alpha",
        "beta",
        "retrieval",
        "adapt",
        "parallel",
        "address",
        "device_map",
    )
    own = {name: getattr(options, name) for name in names}
    return drafter_options(options) | {name: value for name, value in own.items() if value is not None}


def drafter_options(options: argparse.Namespace) -> dict[str, Any]:
    chosen = {name: getattr(options, name) for name in ("budget", "shape", "kernels", "prepack", "graphs")}
    Settings(**chosen)  # validates the options before a model is downloaded
    return chosen


def drafter_arguments(words: list[str]) -> dict[str, Any]:
    """A source and then `option=value` pairs, as arguments of `load_drafter`."""
    arguments: dict[str, Any] = {"source": words[0]}
    for word in words[1:]:
        name, found, value = word.partition("=")
        if not found:
            raise ValueError(
                f"Options of a drafter look like `rule=path`, not {word!r}: repeat `--drafter` for another."
            )
        try:
            parsed = json.loads({"none": "null"}.get(value.lower(), value.lower()))
        except ValueError:
            parsed = value
        name = name.replace("-", "_")
        # These three options can be paths, so they stay strings even if they look like JSON.
        arguments[name] = value if name in ("local_head", "prior", "verifier") and parsed is not None else parsed
    return arguments


def verifier(text: str) -> Verifier:
    """The verifier for a lossless rule's name, an ensemble weight, or an ensemble head's folder or Hub id."""
    try:
        weight = float(text)
    except ValueError:
        if text.lower() in NAMES:
            return resolve_verifier(text.lower())
        if "/" in text or os.path.exists(text):
            return EnsembleVerifier.from_pretrained(text)
        raise ValueError(
            f"Unknown verifier {text!r}: use one of {', '.join(NAMES)}, a weight from 0 to 1, or a head's folder."
        ) from None
    return EnsembleVerifier(weight)


def load_target(options: argparse.Namespace) -> tuple[Any, Any]:
    placing: dict[str, Any] = {}
    if options.quantize:
        if find_spec("bitsandbytes") is None:
            raise ValueError("`--quantize` needs bitsandbytes: install the `bnb` extra.")
        placing["quantization_config"] = _quantization(options)
    if options.offload:
        folder = tempfile.mkdtemp(prefix="hf_specgen-")  # only weights that are not in safetensors files are copied
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        placing["offload_folder"] = folder
    return load(options.model, options.dtype, options.device, **placing)


def _quantization(options: argparse.Namespace) -> Any:
    if options.quantize == "8bit":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    dtype = "bfloat16" if options.dtype == "auto" else options.dtype
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def load(source: str, dtype: Any, device: str | None, **placing: Any) -> tuple[Any, Any]:
    return load_model(source, dtype=dtype, device=choose_device(device), **placing), load_tokenizer(source)


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        (probe := torch.ones(1, device=name)).item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"The device {name!r} is not available here: use `--device cpu`, or leave it out.") from error
