"""Finds the header of a table, which may lie below title rows, and the separator of its cells."""

import csv
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from .fields import KNOWN, field_name, has_main_field, quote

_TITLE_ROWS = 30


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool  # a space follows a separator

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))

    @property
    def known(self) -> int:
        return len(KNOWN.intersection(self.names))

    @property
    def is_prose(self) -> bool:
        """Whether this is more likely a sentence, such as "Input, output and storage"."""
        return self.is_spaced and self.known < self.filled


def find_header(path: Path, lines: list[str]) -> Header:
    rows = list(islice(((number, line) for number, line in enumerate(lines, 1) if line.strip(" \t,;")), _TITLE_ROWS))
    candidates = [header for number, line in rows if (header := as_header(number, line))]
    if not candidates:
        if not rows:
            raise ValueError(f"{path} holds no rows: add a header, such as 'prompt', and a row for each example.")
        number, line = rows[0]
        raise ValueError(
            f"{path}, line {number}, names no known column in {quote(line)}: "
            "add a header with 'prompt', 'text' or 'messages'."
        )
    header = candidates[0]
    below = next((number for number, _ in rows if number > header.line), None)
    for later in candidates[1:] if header.known == 1 else []:  # a title may be one known word, such as "Question"
        if later.names == header.names or (later.is_prose and (later.line != below or later.known == 1)):
            continue
        if later.known > 1 and not later.is_prose:
            header = later
            break
        if header.filled == 1 and (later.line == below or later.filled > 1):
            raise ValueError(f"{path}, line {header.line}, or line {later.line} could be the header: remove the other.")
    if repeated := [name for name in header.names if name in KNOWN and header.names.count(name) > 1]:
        raise ValueError(f"{path}, line {header.line}, has two columns named {repeated[0]!r}: rename one.")
    if len(header.names) == 1 and path.suffix.lower() == ".csv":
        return header._replace(delimiter="\0")  # which no text holds, so that unquoted commas and tabs are kept
    return header


def as_header(number: int, line: str) -> Header | None:
    """The line as a header, if it names a column that holds prompts or texts."""
    headers = []
    for delimiter in "\t,;|":
        cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
        names = [field_name(re.sub(r"^#|:$", "", cell.strip())) for cell in cells]
        if has_main_field(names):
            headers.append(Header(number, delimiter, names, f"{delimiter} " in line))
    return max(headers, key=lambda header: len(header.names), default=None)  # a tie goes to the tab
