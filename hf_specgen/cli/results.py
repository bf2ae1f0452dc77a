"""Where a benchmark's results go."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ..bench.report import describe_run
from ..files import write_atomically
from ..machine import device_name
from ..target import input_device
from ..tasks import reward_name


def check_output(path: Path | None, overwrite: bool) -> None:
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise OSError(f"Cannot write {str(path)!r}: name a file in a folder that exists and is writable.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{str(path)!r} exists: choose another name, or pass `--overwrite`.")


def described(options: argparse.Namespace, model: Any) -> dict[str, Any]:
    settings = {
        name: value for name, value in vars(options).items() if name not in ("run", "json", "chart", "overwrite")
    }
    return settings | {
        "prompts": options.prompts and Path(options.prompts).name,
        "llama_cpp": [path.name for path in options.llama_cpp],
        "reward": options.reward and reward_name(options.reward),
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": device_name(input_device(model)),
    }


def show(report: dict[str, Any], table: Table, path: Path | None) -> None:
    console = Console(highlight=False)
    console.print(describe_run(report) + ("" if report["complete"] else "\nStopped early."), markup=False)
    console.print(table)
    if path:
        write_atomically(path, json.dumps(report, indent=1) + "\n")
