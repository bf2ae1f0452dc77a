"""Measures the time and peak memory of `train dflash` on given text. It uses only the command, so any release runs it.

python benchmarks/training.py --data FILE [--tokens N ...] [--source FOLDER ...] [-- OPTION ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="prompts with their answers")
    parser.add_argument("--tokens", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--source", type=Path, nargs="+", default=[Path(__file__).parents[1]], help="checkouts to run")
    parser.add_argument("more", nargs="*", metavar="OPTION", help="for the command")
    options = parser.parse_args()
    for tokens in options.tokens:
        for source in options.source:
            with tempfile.TemporaryDirectory() as output:
                words = ["--model", MODEL, "--data", str(options.data.resolve()), "--output", output, *options.more]
                command = [sys.executable, "-m", "hf_specgen", "train", "dflash", *words, "--tokens", str(tokens)]
                start = perf_counter()
                process = subprocess.Popen(command, cwd=source, env={**os.environ, "PYTHONPATH": str(source.resolve())})
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"The run in {source} failed.")
            print(f"{source}, {tokens:,} tokens: {perf_counter() - start:.0f} s, {usage.ru_maxrss / 1024:,.0f} MiB")


if __name__ == "__main__":
    main()
