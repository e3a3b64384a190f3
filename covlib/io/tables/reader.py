"""Reading of a table in chunks of bounded size, with pandas for CSV and PyArrow for Parquet."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, compress, islice
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd

from ...exceptions import CovlibError
from . import cells
from .header import find_header, match_header, validate_present, validate_unique
from .options import CsvOptions

_MAX_CHUNK_CELLS = 2**19
_MAX_CHUNK_ROWS = 2**14
_MAX_TITLE_ROWS = 30
_SAMPLE_CHARACTERS = 2**18  # The start of a file, which has the header and shows the decimal mark.
_DELIMITERS = ",;\t|"


class TableRequest(NamedTuple):
    """What to read from a table."""

    names: Collection[str]  # The expected columns. They locate the header, and fix its spelling.
    required_names: Collection[str]
    text_names: Collection[str]  # Columns whose cells are not parsed, such as the labels.
    missing_values: Collection[str]
    csv_options: CsvOptions
    keep_other_columns: bool = False

    def selects(self, name: str) -> bool:
        """Return whether the column `name` is to be read."""
        return self.keep_other_columns or name in self.names


class _OpenTable(NamedTuple):
    header: list[str]
    chunks: Iterator[pd.DataFrame]  # Unparsed, with the columns in the order of `header`.
    decimal: str = "."


def get_table_name(table: Path | pd.DataFrame) -> str:
    """Return the name of `table` in messages."""
    return str(table) if isinstance(table, Path) else "The data frame"


def read_table_chunks(table: Path | pd.DataFrame, request: TableRequest) -> Iterator[pd.DataFrame]:
    """Yield the parsed cells of consecutive rows.

    Args:
        table: A file, whose extension selects Parquet or text, or a data frame.
        request: The columns to read.

    Yields:
        Frames of `cells.parse_column` results. The index counts rows from 0, below the header.

    Raises:
        CovlibError: If the table is unreadable, ambiguous or empty, or lacks a required column.
    """
    table_name, row_count = get_table_name(table), 0
    with _translate_errors(table_name), ExitStack() as stack:
        if isinstance(table, pd.DataFrame):
            header = match_header(list(map(str, table.columns)), request.names)
            opened = _OpenTable(header, iter([table.reset_index(drop=True)]))
        elif table.suffix.lower() in (".parquet", ".pq"):
            opened = _open_parquet(table, request, stack)
        else:
            encoding = request.csv_options.encoding or "utf-8-sig"
            opened = _open_csv(stack.enter_context(table.open(encoding=encoding)), request)
        validate_present(opened.header, request.required_names, table_name)
        validate_unique(list(filter(request.selects, opened.header)), table_name)

        for chunk in opened.chunks:
            columns = {
                name: cells.parse_text_column(column)
                if name in request.text_names
                else cells.parse_column(column, opened.decimal, request.missing_values)
                for name, (_, column) in zip(opened.header, chunk.items(), strict=False)
                if request.selects(name)
            }
            if len(chunk):
                row_count += len(chunk)
                yield pd.DataFrame(columns, chunk.index)
    if not row_count:
        raise CovlibError(f"{table_name} has no rows below its header.")


def _get_chunk_rows(header: list[str]) -> int:
    return min(_MAX_CHUNK_ROWS, _MAX_CHUNK_CELLS // (len(header) + 1) + 1)


def _open_parquet(path: Path, request: TableRequest, stack: ExitStack) -> _OpenTable:
    from pyarrow.parquet import ParquetFile

    # Without a buffer size, a whole column of a row group is read at once.
    file = stack.enter_context(ParquetFile(path, buffer_size=2**16, pre_buffer=False))
    header = match_header(file.schema_arrow.names, request.names)

    def generate_chunks() -> Iterator[pd.DataFrame]:
        start = 0
        for batch in file.iter_batches(_get_chunk_rows(header), use_threads=False):
            chunk = batch.to_pandas(ignore_metadata=True, integer_object_nulls=True)
            yield chunk.set_axis(range(start, start + len(chunk)))
            start += len(chunk)

    return _OpenTable(header, generate_chunks())


def _open_csv(file: TextIO, request: TableRequest) -> _OpenTable:
    """Read the header, which may follow title rows, and pass the rest of `file` to pandas."""
    if request.csv_options.decimal not in (None, ".", ","):
        raise CovlibError(f'`decimal` must be "." or ","; got {request.csv_options.decimal!r}.')
    lines = file.readlines(_SAMPLE_CHARACTERS)
    if not lines:
        raise CovlibError(f"{file.name} is empty.")
    lines[0] = lines[0].removeprefix("\ufeff")
    delimiter = request.csv_options.delimiter or _sniff_delimiter(lines, request.names)
    rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    header_index = find_header(rows[:_MAX_TITLE_ROWS], request.names)
    header = match_header(rows[header_index], request.names)
    validate_present(header, request.required_names, file.name)
    is_parsed = [request.selects(name) and name not in request.text_names for name in header]
    sample_cells = chain.from_iterable(compress(row, is_parsed) for row in rows[header_index + 1 :])
    decimal = request.csv_options.decimal or cells.select_decimal_mark(
        sample_cells, delimiter, file.name
    )

    file.seek(0)
    for _ in islice(csv.reader(file, delimiter=delimiter, skipinitialspace=True), header_index + 1):
        pass
    text_indices = {index for index, name in enumerate(header) if name in request.text_names}
    column_indices = range(len(header) + 1)  # The extra column receives cells that have no name.
    chunks = pd.read_csv(
        file,
        sep=delimiter,
        decimal=decimal,
        skipinitialspace=True,
        names=column_indices,
        index_col=False,
        dtype=dict.fromkeys(text_indices, str),
        keep_default_na=False,
        na_values={
            index: [""] if index in text_indices else ["", "NA"] for index in column_indices
        },
        chunksize=_get_chunk_rows(header),
        low_memory=False,
    )
    return _OpenTable(header, (_validate_rows(chunk, file.name) for chunk in chunks), decimal)


def _sniff_delimiter(lines: list[str], names: Collection[str]) -> str:
    """Return the delimiter of the header's line. A header of one column has none."""
    fields = [re.split(f'[{_DELIMITERS}"]', line) for line in lines[:_MAX_TITLE_ROWS]]
    header_line = lines[find_header(fields, names)]
    if set(header_line).isdisjoint(_DELIMITERS):
        return ","
    return csv.Sniffer().sniff(header_line[:2000], _DELIMITERS).delimiter


def _validate_rows(chunk: pd.DataFrame, table_name: str) -> pd.DataFrame:
    """Return `chunk` without its empty rows. Raise CovlibError if its extra column has a value."""
    is_filled = chunk.notna().to_numpy()
    if is_filled[:, -1].any():
        raise CovlibError(
            f"Row {chunk.index[np.argmax(is_filled[:, -1])]} of {table_name} has more cells than "
            "the header has names. Quote each cell that contains the delimiter, and name every "
            "column."
        )
    return chunk[is_filled.any(axis=1)]


@contextmanager
def _translate_errors(table_name: str) -> Iterator[None]:
    """Raise CovlibError for a failure to read or parse a table."""
    try:
        yield
    except UnicodeError as error:
        raise CovlibError(
            f"Cannot decode {table_name}: {error}. Save it as UTF-8, or pass its `encoding`: Excel "
            'on Windows writes cp1252, and utf-16 for "Unicode text".'
        ) from error
    except OSError as error:
        raise CovlibError(f"Cannot read {table_name}: {error.strerror or error}.") from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise CovlibError(
            f"{table_name} has an unclosed quote, or a row with more cells than its header. "
            f"Counting from below the header: {str(error).rpartition('error: ')[2].strip()}."
        ) from error
    except ValueError as error:
        raise CovlibError(f"{table_name} is corrupt, or is not a table: {error}") from error
