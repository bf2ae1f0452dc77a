"""Records from JSON and JSON Lines. Either may have either suffix."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from .fields import CONVERSATIONS, KNOWN, MAIN, Records, field_name, has_main_field, quote
from .limits import TOO_DEEP
from .messages import is_message

_BETWEEN = re.compile(r"[\s,]*")
# Strings are matched whole, so that nothing in them is taken for a comment. Long runs of JSON keep the matches few.
_JSON_OR_EXTRA = re.compile(
    r"""
    (?P<json> (?: "(?:[^"\\\n]+|\\.)*"? | [^"/\#`~,]+ | ,(?!\s*(?://.*\n\s*)*[\]}]) ){1,1000} )
    | (?://|\#).* | /\*(?s:.*?)(?:\*/|(?P<unclosed>\Z))  # comments
    | (?:```|~~~)[`~]*[\w+-]*                            # Markdown fences
    | ,                                                  # trailing commas
    """,
    re.VERBOSE,
)
_LISTS_OF_TEXTS = ("prompts", "questions", "texts", "examples", "data")


def read_json(path: Path, text: str) -> Records:
    text = _JSON_OR_EXTRA.sub(_without_extra, text)
    values = _values(path, text, 0, len(text))
    first = list(islice(values, 2))
    only = first[0][1] if len(first) == 1 else None
    if isinstance(only, list) and not (only and is_message(only[0]) and not has_main_field(only[0])):
        return _values(path, text, text.index("[") + 1, text.rindex("]"))  # once more, for each record's line
    if isinstance(only, dict) and (rows := _rows(path, only)) is not None:
        return ((f"{path}, record {number}", row) for number, row in enumerate(rows, start=1))
    return chain(first, values)


def _without_extra(match: re.Match[str]) -> str:
    is_kept = match["json"] or match["unclosed"] is not None
    return match[0] if is_kept else " " + "\n" * match[0].count("\n")


def _values(path: Path, text: str, position: int, end: int) -> Iterator[tuple[str, Any]]:
    decoder, line, counted = json.JSONDecoder(object_pairs_hook=_object), 1, 0
    while (position := _BETWEEN.match(text, position).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except RecursionError:
            raise ValueError(f"{path}, line {line}, {TOO_DEEP}.") from None
        except json.JSONDecodeError as error:
            if path.suffix.lower() == ".json" or text[position] == "[":  # the value may span many lines
                line = error.lineno
            rest = text[error.pos : error.pos + 100].partition("\n")[0]
            cause = f"{error.msg.removesuffix(' at')} at {quote(rest) if rest else 'the end'}"
            raise ValueError(f"{path}, line {line}, is not JSON ({cause}): fix or remove that record.") from error
        except ValueError as error:
            raise ValueError(f"{path}, line {line}, cannot be read ({error}): fix or remove that record.") from error
        yield f"{path}, line {line}", value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """By default, the last of two equal keys would silently win."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, value in pairs:
            if field_name(name) in (*KNOWN, "role", "content") and fields[name] != value:
                raise ValueError(f"an object has two fields named {name!r}")
    return fields


def _rows(path: Path, table: dict[str, Any]) -> list[Any] | None:
    """The rows of an object that holds a whole table, as pandas writes it. None if the object is a single record."""
    if has_main_field(table):
        return _rows_of_columns(path, table)
    lists = {name: value for name, value in table.items() if isinstance(value, list)}
    if {"columns", "data"} <= lists.keys():  # orient="split"
        names = [str(name) for name in lists["columns"]]
        if not all(isinstance(row, list) and len(row) == len(names) for row in lists["data"]):
            raise ValueError(f"{path} has a row in 'data' that does not match 'columns': give it one value for each.")
        if len(set(names)) < len(names):
            raise ValueError(f"{path} has the same name twice in 'columns': rename one.")
        return [dict(zip(names, row, strict=True)) for row in lists["data"]]
    if table and all(isinstance(row, dict) and has_main_field(row) for row in table.values()):  # orient="index"
        return list(table.values())
    found = [  # orient="table", or any other object around the list of records
        name
        for name, rows in lists.items()
        if field_name(name) in _LISTS_OF_TEXTS or any(isinstance(row, dict) and has_main_field(row) for row in rows)
    ]
    if len(found) > 1:
        raise ValueError(f"{path} has lists of records in both {found[0]!r} and {found[1]!r}: keep one.")
    return lists[found[0]] if found else None


def _rows_of_columns(path: Path, table: dict[str, Any]) -> list[Any] | None:
    columns = {name: dict(enumerate(one)) if isinstance(one, list) else one for name, one in table.items()}
    if not all(isinstance(column, dict) for column in columns.values()):
        return None
    main = min((name for name in table if field_name(name) in MAIN), key=lambda name: MAIN.index(field_name(name)))
    # One record has messages or turns in this field, where a column has a whole prompt or conversation in each row.
    kind = list if field_name(main) in (*CONVERSATIONS, "turns") else str | list
    if is_message(table[main]) or not any(isinstance(cell, kind) for cell in columns[main].values()):
        return None
    for name, column in columns.items():
        if column.keys() != columns[main].keys():
            raise ValueError(f"{path} has other rows in {name!r} than in {main!r}: give each column the same rows.")
    return [{name: column[row] for name, column in columns.items()} for row in columns[main]]
