"""Errors of the `hf-specgen` command, including those that arise while Python is still importing the package."""

import sys
from pathlib import Path


def is_command() -> bool:
    """Whether this process was started as `hf-specgen` or `python -m hf_specgen`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is importing the package of the module that it will run
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "hf_specgen"
    return Path(program).name in ("hf-specgen", "hf-specgen.exe")


def report(error: object) -> int:
    """Prints the error, and returns the exit status."""
    print(f"hf-specgen: {error}", file=sys.stderr)
    return 2
