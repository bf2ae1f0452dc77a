"""Chooses the reader for a file or a data set."""

import logging
import os
import re
from collections.abc import Sized
from itertools import islice
from pathlib import Path
from typing import Any

from .fields import MAIN, Records
from .headers import as_header
from .hub import read_dataset
from .json_files import read_json
from .limits import MOST_ROWS
from .tables import read_table
from .text_files import FENCE, read_text

logger = logging.getLogger(__name__)
_JSON_RECORD = re.compile(rf'[\s\[]*\{{[^{{}}]*?"(?:{"|".join(MAIN)})"\s*:')
_REMEDIES = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "save the sheet as 'CSV UTF-8'"),
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".tar"), "unpack it first"),
}


def read_records(source: Any) -> Records:
    if not isinstance(source, str | os.PathLike):
        return _in_memory(source)
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    readers = {".txt": _read_lines, ".csv": read_table, ".tsv": read_table}
    readers |= dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json)
    if path.is_dir() or (path.is_file() and suffix == ".parquet"):
        return read_dataset(str(path))
    if suffix in readers:
        # Joining files leaves their byte-order marks inside, and Windows' `copy` adds a Ctrl-Z.
        return readers[suffix](path, read_text(path).replace("\n\ufeff", "\n").rstrip("\x1a"))
    if path.exists():
        remedy = _REMEDIES.get(suffix, "give a .txt, .jsonl, .json, .csv, .tsv or .parquet file")
        raise ValueError(f"Cannot read the format of {str(path)!r}: {remedy}.")
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[^:]*){0,2}", source) and suffix != ".parquet":
        return read_dataset(*source.split(":"))
    raise FileNotFoundError(f"There is no file {str(source)!r}: check the path, or give a data set as 'owner/name'.")


def _in_memory(data: Any) -> Records:
    if isinstance(data, dict) and hasattr(data, "cast_column"):
        raise ValueError(f"`data` holds the splits {', '.join(map(str, data))}: pass one of them, as in data['train'].")
    if not isinstance(data, list | tuple) and not hasattr(data, "cast_column"):  # which all kinds of data sets have
        raise TypeError(f"`data` must be a file, a data set or a list of records, not a {type(data).__name__}.")
    rows = data if isinstance(data, list | tuple) else data.with_format(None)
    rows = rows if isinstance(data, Sized) else islice(rows, MOST_ROWS)
    return ((f"`data`, item {number}", row) for number, row in enumerate(rows))


def _read_lines(path: Path, text: str) -> Records:
    # `splitlines` would also split at rarer characters.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    fences = [number for number, line in lines if FENCE.fullmatch(line)]
    kept = [(number, line) for number, line in lines if not FENCE.fullmatch(line)]
    header = as_header(*kept[0]) if kept else None
    if header and not header.is_prose and (header.known > 1 or (header.delimiter == "\t" and header.filled > 1)):
        return read_table(path, text)  # Excel names its tab-separated files .txt
    if _JSON_RECORD.match("".join(line[:1000] for _, line in kept[:10])):
        raise ValueError(
            f"{path}, line {kept[0][0]}, starts a JSON record: end the file's name with .jsonl. "
            "To use JSON as plain text, put it in the 'text' field of a record."
        )
    if fences and fences != [lines[0][0], lines[-1][0]]:
        logger.warning(
            "%s, line %d, is a Markdown fence. Fences are skipped, and every other line is an example of its own. "
            "For examples of several lines, use JSON Lines.",
            path,
            fences[0],
        )
    return ((f"{path}, line {number}", line) for number, line in kept)
