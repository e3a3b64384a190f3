"""The options for reading tables. Each field has the name of its command-line flag."""

from collections.abc import Sequence
from typing import NamedTuple

TABLE_EXTENSIONS = ".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq"


class CsvOptions(NamedTuple):
    """The format of a text file. A field that is None is read from the file."""

    encoding: str | None = None  # None means UTF-8.
    delimiter: str | None = None
    decimal: str | None = None


class ColumnOptions(NamedTuple):
    """The roles of a table's columns and values in `fit`."""

    label_column: str | None = None
    domain_column: str | None = None
    target_domain: Sequence[str] = ()  # Values of `domain_column`.
    ignore_column: Sequence[str] = ()
    text_column: Sequence[str] = ()
    missing_value: Sequence[str] = ()
