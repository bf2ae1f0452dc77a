"""Lists that were saved as text, as in the cell of a table."""

import ast
import json
import re
import warnings
from typing import Any

from .fields import BadRecord
from .limits import MOST_LEVELS, TOO_DEEP, check_limits

# A string or a closing bracket, and then any space that alone separates it from the next item.
_ITEM_END = re.compile(r"""('(?:[^'\\]+|\\.)*'?|"(?:[^"\\]+|\\.)*"?|[\]}])(\s+(?=['"{\[]))?""")
_TOO_DEEP = re.compile(rf"(?:[\[(]\s*){{{MOST_LEVELS + 1}}}")


class Cell(str):
    """A table's text. Unlike a JSON string, it may stand for a list."""


def parse_list(text: str) -> list[Any] | None:
    """The list that JSON, Python or NumPy writes as this text, if there is one."""
    text = text.strip()
    if not text.startswith(("[", "('", '("')):
        return None
    if _TOO_DEEP.match(text):
        raise BadRecord(TOO_DEEP)
    try:
        value = json.loads(text)
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    except ValueError:
        value = _python_literal(text)
    check_limits(value)
    return list(value) if isinstance(value, list | tuple) else None


def _python_literal(text: str) -> Any:
    # NumPy writes no commas, and without them Python would join neighbouring strings into one.
    text = _ITEM_END.sub(lambda match: match[1] + ("," if match[2] else ""), text)
    try:
        with warnings.catch_warnings(action="ignore"):  # about backslashes in text that turns out not to be Python
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
