"""CSV output that a spreadsheet opens with the right encoding and without evaluating formulas."""

import csv
import io
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

from .files import is_stream, open_output
from .formatting import escape_undecodable

# Text that starts with =, +, - or @, unless it is only a signed number.
_FORMULA_PATTERN = re.compile(r"(?![+-]\d+(\.\d+)?\Z)\s*[=+\-@]")


def escape_cell(value: Any) -> Any:
    """Prefix a value that a spreadsheet would evaluate: a path with `./`, a string with `'`."""
    if not isinstance(value, (str, PurePath)):
        return value
    text = escape_undecodable(value)
    if not _FORMULA_PATTERN.match(text):
        return text
    return f"./{text}" if isinstance(value, PurePath) else f"'{text}"


def format_csv(rows: Iterable[Iterable[Any]]) -> str:
    """Return `rows` as CSV text, with `escape_cell` applied to every value."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(escape_cell, row) for row in rows)
    return buffer.getvalue()


def write_csv_chunks(path: Path, chunks: Iterable[str]) -> None:
    """Write CSV text as UTF-8. A regular file starts with the byte-order mark that Excel needs."""
    with open_output(path) as file:
        if not is_stream(path):
            file.write(BOM_UTF8)
        file.writelines(chunk.encode() for chunk in chunks)


def write_csv(path: Path, columns: Mapping[str, Iterable[Any]]) -> None:
    """Write a table, given as the values of each column by its name."""
    rows = zip(*columns.values(), strict=True)
    write_csv_chunks(path, [format_csv([columns.keys(), *rows])])
