"""Limits on size and nesting, so that a wrong file is refused before it exhausts the memory or the stack."""

from typing import Any

from .fields import BadRecord

MOST_BYTES = 10**9  # in a file
MOST_CHARACTERS = 10**7  # in a record
MOST_LEVELS = 100
MOST_ROWS = 50_000  # read from a data set, since a streamed one may be endless

TOO_LONG = f"has more than the limit of {MOST_CHARACTERS:,} characters: split it into shorter examples"
TOO_DEEP = f"is nested more deeply than the limit of {MOST_LEVELS} levels: flatten or remove it"
USE_LESS = f"use a part of it, or give a folder that holds only this file, which reads the first {MOST_ROWS:,} rows"


def check_limits(record: Any) -> None:
    level, characters = [record], 0
    for _ in range(MOST_LEVELS + 1):
        characters += sum(len(value) for value in level if isinstance(value, str))
        if characters > MOST_CHARACTERS:
            raise BadRecord(TOO_LONG)
        containers = [value for value in level if isinstance(value, list | tuple | dict)]
        if not containers:
            return
        level = [item for one in containers for item in (one.values() if isinstance(one, dict) else one)]
    raise BadRecord(TOO_DEEP)
