"""Write a DFlash or EAGLE-3 drafter in the speculators format, which vLLM serves."""

import argparse
import json
import shlex
from pathlib import Path
from typing import Any

from ..api.export import EXPORT_MARK, export_drafter, speculative_tokens
from ..api.loading import load_drafter
from ..checkpoints import check_destination
from ..checkpoints.published import Checkpoint
from ..hf.pretrained import file_finder, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--drafter", required=True, metavar="SOURCE", help="the folder or Hub id of a DFlash or EAGLE-3 drafter")
    add("--output", required=True, metavar="DIR")
    add("--model", metavar="ID", help="the model that it drafts for (default: the one that it was trained on)")
    add("--overwrite", action="store_true", help="replace an earlier export in DIR")


def run(options: argparse.Namespace) -> int:
    folder = Path(options.output).expanduser()
    check_destination(folder, options.overwrite, EXPORT_MARK)
    config = Checkpoint(options.drafter, file_finder(options.drafter)).config
    if not config:
        raise FileNotFoundError(f"No drafter was found at {options.drafter!r}: give what `hf-specgen train` saved.")
    if config.get("method", "dflash") not in ("dflash", "eagle3"):
        raise ValueError(
            f"{options.drafter!r} holds a {config['method']} drafter, which the speculators format has no place for: "
            "give what `train dflash` or `train eagle3` saved."
        )
    if not (name := options.model or config.get("target_model")):
        raise ValueError(f"{options.drafter!r} does not name its model: add `--model`.")
    try:
        model = load_model(name)
    except OSError as error:
        if options.model:
            raise
        raise OSError(f"The drafter's model, {name!r}, could not be loaded: say where it is with `--model`.") from error
    drafter: Any = load_drafter(model, options.drafter, budget=1, kernels=False)
    export_drafter(drafter, model, folder, options.overwrite)
    # `vllm serve FOLDER` would work only for a model on the Hub.
    settings = {"method": drafter.method, "model": str(folder), "num_speculative_tokens": speculative_tokens(drafter)}
    command = shlex.join(["vllm", "serve", name, "--speculative-config", json.dumps(settings)])
    print(f"Saved the drafter in {options.output}. To serve it:\n{command}")
    return 0
