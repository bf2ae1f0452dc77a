"""Raw records from a file or a data set, each with its location for error messages."""

import codecs
import csv
import io
import json
import os
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..text import first_sentence

Records = Iterator[tuple[str, Any]]
MOST_ROWS = 50_000  # the most rows read from a data set, since a streamed one may be endless
_TITLE_ROWS = 10
_SUFFIXES = ".txt, .jsonl, .json, .csv, .tsv or .parquet"
_BETWEEN = re.compile(r"[\s,]*")


def field_name(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def read_records(source: str | os.PathLike[str], fields: Collection[str]) -> Records:
    """A table's header is the first row that names one of the `fields`."""
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    readers = {".txt": _lines, ".jsonl": _json, ".ndjson": _json, ".json": _json}
    if path.is_dir() or (path.is_file() and suffix == ".parquet"):
        return _dataset(str(path))
    if suffix in (".csv", ".tsv"):
        return _table(path, _text(path), fields)
    if suffix in readers:
        return readers[suffix](path, _text(path))
    if path.exists():
        raise ValueError(f"Cannot tell the format of {str(path)!r}: end its name with {_SUFFIXES}.")
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[^:]*){0,2}", source) and suffix != ".parquet":
        return _dataset(*source.split(":"))
    raise FileNotFoundError(f"There is no file {str(source)!r}: check the path, or give a data set as 'owner/name'.")


def _text(path: Path) -> str:
    try:
        content = path.read_bytes()
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise OSError(f"Cannot read {str(path)!r} ({error.strerror}): check the path.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}, is not UTF-8 text: save the file as UTF-8.") from error
    # Concatenated files can have byte-order marks in the middle.
    text = re.sub(r"\r+\n|\r", "\n", text).replace("\n\ufeff", "\n").rstrip("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}, holds a NUL character: remove it, or save the file as UTF-8.")
    return text


def _lines(path: Path, text: str) -> Records:
    for number, line in enumerate(text.split("\n"), start=1):  # `splitlines` also splits at rarer characters
        if line.strip():
            yield f"{path}, line {number}", line


def _json(path: Path, text: str) -> Records:
    """Reads either one JSON list of records or a sequence of JSON records, whatever the file's suffix is."""
    is_list = re.fullmatch(r"\s*\[.*\]\s*", text, re.DOTALL) and _is_one_value(text)
    position, end = (text.index("[") + 1, text.rindex("]")) if is_list else (0, len(text))
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (position := _BETWEEN.match(text, position).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            record, position = decoder.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            if path.suffix.lower() == ".json":  # in a .json file, a record may span many lines
                line = getattr(error, "lineno", line)
            cause = getattr(error, "msg", "Nested too deeply")
            raise ValueError(f"{path}, line {line}, is not JSON ({cause}): fix or remove that record.") from error
        yield f"{path}, line {line}", record


def _is_one_value(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _table(path: Path, text: str, fields: Collection[str]) -> Records:
    found = _find_header(text, fields)
    if found is None:
        raise ValueError(f"{path}, line 1, names no known column: add a header with 'prompt', 'text' or 'messages'.")
    skipped, delimiter = found
    body = text.split("\n", skipped)[-1]
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    if path.suffix.lower() == ".tsv" and not _quotes_pair_up(body):  # many writers of this format never quote
        reader = csv.reader(io.StringIO(body), delimiter=delimiter, quoting=csv.QUOTE_NONE)
    header, line = None, skipped + 1
    try:
        for cells in reader:
            place = f"{path}, line {line}"
            if header is None:
                header = [field_name(cell) for cell in cells]
                if repeated := [name for name in fields if header.count(name) > 1]:
                    raise ValueError(f"{place}, has two columns named {repeated[0]!r}: rename one.")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"{place}, has more cells than the header: put quotes around text with {delimiter!r}.")
            elif any(cell.strip() for cell in cells) and [field_name(cell) for cell in cells] != header:
                yield place, dict(zip(header, cells, strict=False))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}, is not CSV ({error}): check its quotes, or use JSON Lines.") from error


def _quotes_pair_up(body: str) -> bool:
    try:
        list(csv.reader(io.StringIO(body), delimiter="\t", skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _find_header(text: str, fields: Collection[str]) -> tuple[int, str] | None:
    filled = ((index, line) for index, line in enumerate(text.split("\n", 1000)) if line.strip())
    for index, line in islice(filled, _TITLE_ROWS):
        splits = {mark: next(csv.reader([line[:10_000]], delimiter=mark, skipinitialspace=True)) for mark in "\t,;|"}
        widths = {mark: len(cells) for mark, cells in splits.items() if set(map(field_name, cells)) & set(fields)}
        if widths:  # with only one column the tab wins the tie, so that its text may hold unquoted commas
            return index, max(widths, key=widths.__getitem__)
    return None


def _dataset(name: str, config: str = "", split: str = "") -> Records:
    try:
        import datasets
    except ImportError as error:
        raise ValueError(f"Reading {name!r} needs `datasets`: run `pip install 'hf_specgen[train]'`.") from error
    try:
        if os.path.isfile(name):
            splits = datasets.load_dataset("parquet", data_files=name, streaming=True)
        elif os.path.isfile(os.path.join(name, "state.json")):  # from `Dataset.save_to_disk`
            splits = {"train": datasets.load_from_disk(name)}
        else:
            splits = datasets.load_dataset(name, config or None, streaming=True)
        split = split or next((one for one in splits if one.startswith("train")), next(iter(splits)))
        if split not in splits:
            raise LookupError(f"its splits are {', '.join(splits)}")
        for number, row in enumerate(islice(splits[split], MOST_ROWS), start=1):
            yield f"{name}, row {number}", row
    except Exception as error:  # `datasets` and the libraries that it uses raise many exception types
        raise OSError(
            f"Cannot read the data set {name!r} ({first_sentence(error)}): check your connection and the name, "
            "which is 'owner/name[:config[:split]]'."
        ) from error
