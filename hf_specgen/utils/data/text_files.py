"""From a file to its text."""

import io
import logging
import re
from pathlib import Path

from bs4 import UnicodeDammit

from .fields import quote
from .limits import MOST_BYTES, USE_LESS

logger = logging.getLogger(__name__)
FENCE = re.compile(r"\s*(?:`{3,}|~{3,})[\w+-]*\s*")  # a line that opens or closes a Markdown code block
NOT_TEXT = "save it as UTF-8 text (from a spreadsheet, as 'CSV UTF-8'), or unpack it if it is compressed"


def read_text(path: Path) -> str:
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise ValueError(f"{path} has {size:,} bytes, more than the limit of {MOST_BYTES / 1e9:g} GB: {USE_LESS}.")
        content = path.read_bytes()
    except OSError as error:
        raise OSError(f"Cannot read {str(path)!r} ({error.strerror}): check the path.") from error
    if not content:
        return ""
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text = io.IncrementalNewlineDecoder(None, translate=True).decode(decoded.unicode_markup or "", final=True)
    encoding = decoded.original_encoding or ""
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}, holds a NUL character, as binary files do: {NOT_TEXT}.")
    if text and (decoded.contains_replacement_characters or not encoding.startswith(("utf", "cp1252"))):
        raise ValueError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text: {NOT_TEXT}.")
    if encoding == "cp1252" and (non_ascii := re.search(r"[^\x00-\x7f]", text)):
        # Other code pages decode without an error too, so only the user can tell whether this one is right.
        logger.warning(
            "%s is not UTF-8, so it is read as Windows-1252. If %s looks wrong, save it as UTF-8.",
            path,
            quote(text[max(non_ascii.start() - 20, 0) : non_ascii.end() + 20]),
        )
    return text
