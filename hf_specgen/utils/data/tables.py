"""Records from CSV and TSV."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from .cells import Cell
from .fields import MAIN, Records, field_name, quote
from .headers import Header, find_header
from .limits import MOST_CHARACTERS, TOO_LONG
from .text_files import FENCE

logger = logging.getLogger(__name__)
Rows = list[tuple[int, list[str]]]  # each row's first line, and its cells
_SPREADSHEET_ERRORS = ("#NAME?", "#VALUE!", "#REF!", "#N/A", "#ERROR!")
_FIX_QUOTES = "put the whole cell in quotes, and double each quote inside it"


class _BadQuotes(ValueError):
    pass


def read_table(path: Path, text: str) -> Records:
    lines = text.split("\n")
    header = find_header(path, lines)
    limit = csv.field_size_limit(MOST_CHARACTERS)  # a setting of the whole process, with a small default
    try:
        rows = _quoted_rows(path, lines, header)
    except _BadQuotes:
        rows = [(number, line.split("\t")) for number, line in enumerate(lines, 1) if number > header.line]
        # Many writers of TSV never quote. A short row with a lone quote is a piece of a quoted cell, though.
        is_tsv = header.delimiter == "\t" and (len(header.names) > 1 or path.suffix.lower() == ".tsv")
        if not is_tsv or any(len(cells) < header.filled and "".join(cells).count('"') % 2 for _, cells in rows):
            raise
    finally:
        csv.field_size_limit(limit)
    is_fenced = any(map(FENCE.fullmatch, lines[: header.line]))
    return _records(path, header, list(_data_rows(path, header, rows, is_fenced)))


def _quoted_rows(path: Path, lines: list[str], header: Header) -> Rows:
    body = (line + "\n" for line in lines[header.line :])
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    rows, first, merged = [], header.line + 1, None
    try:
        for cells in reader:
            last = header.line + reader.line_num
            if last > first and _is_tsv_row(lines[first - 1], header) and _is_tsv_row(lines[last - 1], header):
                merged = merged or (first, last)
            rows.append((first, cells))
            first = last + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(f"{path}, line {first}, {TOO_LONG}.") from error
        cause = "a quote that is never closed" if "end of data" in str(error) else "text after a closing quote"
        raise _BadQuotes(f"{path}, line {first}, has {cause} in {quote(lines[first - 1])}: {_FIX_QUOTES}.") from error
    if merged:
        raise ValueError(
            f"{path}, line {merged[0]}, opens a quote that closes on line {merged[1]}, so these lines could be one "
            f"row or several. If they are several, {_FIX_QUOTES}. If they are one, save the table with commas."
        )
    return rows


def _is_tsv_row(line: str, header: Header) -> bool:
    """Whether the line would be a whole row if quotes were ordinary characters."""
    return header.delimiter == "\t" and line.count("\t") == len(header.names) - 1 > 0 and not line.startswith("\t")


def _data_rows(path: Path, header: Header, rows: Rows, is_fenced: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows without blank ones, repeated headers and Markdown."""
    is_outside = False
    for number, cells in rows:
        filled = [cell.strip() for cell in cells if cell.strip()]
        if len(filled) == 1 and FENCE.fullmatch(filled[0]):
            is_outside = is_fenced and not is_outside
        elif filled and is_outside:
            raise ValueError(f"{path}, line {number}, has {quote(filled[0])} after the code block: remove it.")
        elif filled and not _repeats(header, cells) and not all(_is_rule(cell, header) for cell in filled):
            yield number, cells


def _repeats(header: Header, cells: list[str]) -> bool:
    return all(field_name(cell[:200]) == name for cell, name in zip_longest(cells, header.names, fillvalue=""))


def _is_rule(cell: str, header: Header) -> bool:
    """Whether this is a part of the line below the header of a Markdown table."""
    return header.delimiter == "|" and bool(re.fullmatch(r":?-+:?", cell))


def _records(path: Path, header: Header, rows: Rows) -> Records:
    # A lone name with cells to its right is more likely a title than a header.
    width = len(header.names) if header.filled > 1 else header.names.index(max(header.names)) + 1
    needed = max(column for column, name in enumerate(header.names, 1) if name)
    if short := next((number for number, cells in rows if len(cells) < needed), None):
        logger.warning("%s, line %d, has fewer cells than the header. The missing ones count as blank.", path, short)
    for number, cells in rows:
        place = f"{path}, line {number}"
        if extra := next((cell for cell in cells[width:] if cell.strip()), None):
            raise ValueError(
                f"{place}, has more cells than the header on line {header.line}: name the column of {quote(extra)}, "
                f"or put quotes around text with {header.delimiter!r}."
            )
        if len(cells) == 1 < header.filled and cells[0].startswith("#"):
            raise ValueError(f"{place}, could be a comment or a row: remove {quote(cells[0])}, or add its other cells.")
        record: dict[str, Any] = {}
        for column, (name, cell) in enumerate(zip(header.names, cells, strict=False), 1):
            if name in MAIN and cell in _SPREADSHEET_ERRORS:
                raise ValueError(f"{place}, has the spreadsheet error {cell} in {name!r}: enter that cell as text.")
            record[name or ("index" if column == 1 else f"column_{column}")] = Cell(cell)
        yield place, record
