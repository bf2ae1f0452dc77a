"""Where a benchmark's results go."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ..api.tasks import reward_name
from ..bench.advice import describe_best
from ..bench.charts import KINDS
from ..bench.report import describe_run
from ..hf.placement import input_device
from ..utils.files import check_writable, write_atomically
from ..utils.machine import device_name


def check_outputs(options: argparse.Namespace) -> None:
    if options.chart and _kind(options.chart) not in KINDS:
        raise ValueError(f"Cannot draw {str(options.chart)!r}: end its name with .svg, .png or .pdf.")
    if options.chart and find_spec("matplotlib") is None:
        raise ValueError("`--chart` needs Matplotlib: install the `bench` extra.")
    if options.chart and options.json and options.chart.resolve() == options.json.resolve():
        raise ValueError("`--chart` and `--json` name the same file: change one.")
    for path in filter(None, (options.json, options.chart)):
        _check_output(path, options.overwrite)


def _kind(chart: Path) -> str:
    return chart.suffix[1:].lower()


def _check_output(path: Path, overwrite: bool) -> None:
    is_special = os.path.exists(path) and not path.is_file()  # such as a folder or a device
    if is_special or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise OSError(f"Cannot write {str(path)!r}: name a file in a folder that exists and is writable.")
    check_writable(path, path.parent)
    if path.exists() and not overwrite:
        raise FileExistsError(f"{str(path)!r} exists: choose another name, or pass `--overwrite`.")


def described(options: argparse.Namespace, model: Any) -> dict[str, Any]:
    settings = {
        name: value
        for name, value in vars(options).items()
        if name not in ("run", "json", "chart", "overwrite", "concurrency", "url")
    }
    return settings | {
        "prompts": options.prompts and Path(options.prompts).name,
        "llama_cpp": [path.name for path in options.llama_cpp],
        "reward": options.reward and reward_name(options.reward),
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": device_name(input_device(model)),
    }


def show(
    report: dict[str, Any], table: Table, draw: Callable[[dict[str, Any], str], bytes], options: argparse.Namespace
) -> None:
    # The files are written first, because printing fails if the reader of a pipe has gone.
    try:
        _save(report, draw, options)
    finally:
        console = Console(highlight=False)
        console.print(describe_run(report) + ("" if report["complete"] else "\nStopped early."), markup=False)
        console.print(table)
        if "best" in report:
            print("", *describe_best(report["best"]), sep="\n")  # rich would wrap the line of code


def save_json(report: dict[str, Any], options: argparse.Namespace) -> None:
    """For results that have no chart."""
    _save(report, lambda *_: b"", options)


def _save(report: dict[str, Any], draw: Callable[[dict[str, Any], str], bytes], options: argparse.Namespace) -> None:
    text, failures = json.dumps(report, indent=1) + "\n", {}
    for path in filter(None, (options.json, options.chart)):
        try:
            _check_output(path, options.overwrite)  # again, since a file may have appeared during the run
            write_atomically(path, text if path == options.json else draw(report, _kind(path)))
        except OSError as error:
            failures[path] = str(error).removesuffix(".")
    if failures:
        place = f"in {str(options.json)!r}" if options.json and options.json not in failures else _rescue(text)
        raise OSError(f"{'; '.join(failures.values())}; the results are {place}.")


def _rescue(text: str) -> str:
    """Keeps results whose file could not be written, and says where they are."""
    try:
        path = Path(tempfile.mkdtemp(prefix="hf_specgen-")) / "results.json"
        write_atomically(path, text)
    except OSError:
        print(text, end="")
        return "printed above as JSON"
    return f"in {str(path)!r}"
