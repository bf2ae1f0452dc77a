"""Reading JSON configuration files, within limits of size and nesting."""

import json
from pathlib import Path
from typing import Any

MAX_BYTES, MAX_DEPTH = 16 * 2**20, 64


def read_config(path: Path | None) -> dict[str, Any]:
    """The JSON object in the file. It is empty if there is no file, or the file holds anything else."""
    if path is None:
        return {}
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{str(path)!r} is larger than the limit of {MAX_BYTES >> 20} MiB: restore the original file.")
    try:
        config = json.loads(path.read_bytes())
    except ValueError:
        return {}
    except RecursionError:
        raise too_deep(repr(str(path))) from None
    level = [config]
    for _ in range(MAX_DEPTH):
        groups = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    if level:
        raise too_deep(repr(str(path)))
    return config if isinstance(config, dict) else {}


def too_deep(what: str) -> ValueError:
    return ValueError(f"{what} is nested deeper than the limit of {MAX_DEPTH} levels: restore the original file.")
