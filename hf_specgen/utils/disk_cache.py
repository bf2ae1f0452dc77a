"""A disk cache for measurements. A lost or damaged entry is simply measured again."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from .files import write_atomically
from .machine import describe_machine

logger = logging.getLogger(__name__)
Value = TypeVar("Value")
FORMAT_VERSION = 1


def cache_folder() -> Path:
    if chosen := os.environ.get("HF_SPECGEN_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "hf_specgen"


def remembered(kind: str, key: Any, measure: Callable[[], Value], valid: Callable[[Any], bool]) -> Value:
    """The result of `measure` for this key on this machine. Keys and results are JSON."""
    identity = json.dumps([FORMAT_VERSION, describe_machine(), key], sort_keys=True)
    path = cache_folder() / f"{kind}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}.json"
    try:
        stored = json.loads(path.read_text())
        if valid(stored):
            return stored
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        logger.debug("Measuring %s", path.name)
    value = measure()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(value))
    except OSError as error:
        logger.info("Could not keep %s: %s", path, error)
    return value
