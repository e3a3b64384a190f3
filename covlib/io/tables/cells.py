"""Conversion of a table's cells to numbers, text and missing values."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import islice

import numpy as np
import pandas as pd

from ...exceptions import CovlibError

MISSING_LABELS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?"})
MISSING_VALUES = MISSING_LABELS | {"None", "<NA>", "-", "–", "—", ".", "#DIV/0!", "#VALUE!"}

_MAX_DECIMAL_SAMPLE = 5000  # The number of distinct cells that select the decimal mark.
_DECIMAL_MAJORITY = (
    4  # Some text, such as a version or a list, looks like a number with either mark.
)
_BOOLEANS = {"true": 1.0, "false": 0.0}
_NUMBER_PATTERNS = {
    decimal: re.compile(
        r"(?P<sign>[-+−]?)[$€£¥]?\s?"
        # Digits in groups of three, plain digits, or none before a fraction.
        rf"(?P<integer>[1-9]\d{{0,2}}(?:[{thousands}'’\s]\d{{3}})+|\d+|(?=[{decimal}]\d))"
        rf"(?:[{decimal}](?P<fraction>\d*))?(?P<exponent>[eE][-+]?\d+)?"
        r"\s?(?P<unit>[%$€£¥]?)"
    )
    for decimal, thousands in ((".", ","), (",", "."))
}


def normalize_text(text: str) -> str:
    """Remove surrounding whitespace, and give equivalent Unicode sequences one form."""
    return unicodedata.normalize("NFC", text.strip())


def parse_number(text: str, decimal: str) -> float | None:
    """Return the value of `text`, such as `1,234.5`, `$3` or `12%`, or None if it has none."""
    if not (match := _NUMBER_PATTERNS[decimal].fullmatch(text)):
        return _BOOLEANS.get(text.lower())
    integer = "".join(filter(str.isdecimal, match["integer"]))
    value = float(f"0{integer}.{match['fraction'] or ''}{match['exponent'] or ''}")
    if match["unit"] == "%":
        value /= 100
    return -value if match["sign"] in ("-", "−") else value


def select_decimal_mark(cells: Iterable[str], delimiter: str, table_name: str) -> str:
    """Return the decimal mark that `cells` require. Raise CovlibError if the choice is ambiguous."""
    point_cells, comma_cells, ambiguous_cells = [], [], []
    marked_cells = dict.fromkeys(cell.strip() for cell in cells if "." in cell or "," in cell)
    for cell in islice(marked_cells, _MAX_DECIMAL_SAMPLE):
        with_point, with_comma = parse_number(cell, "."), parse_number(cell, ",")
        if with_point == with_comma:
            continue
        if with_comma is None:
            point_cells.append(cell)
        elif with_point is None:
            comma_cells.append(cell)
        elif "," in cell or delimiter == ";":
            ambiguous_cells.append(cell)
    if len(comma_cells) > _DECIMAL_MAJORITY * len(point_cells):
        return ","
    if len(point_cells) > _DECIMAL_MAJORITY * len(comma_cells):
        return "."
    if comma_cells:
        cause = f"numbers with both decimal marks, such as {point_cells[0]} and {comma_cells[0]}"
    elif ambiguous_cells:
        cause = f"the number {ambiguous_cells[0]}, whose separator may mark decimals or thousands"
    else:
        return "."
    raise CovlibError(f"{table_name} has {cause}. Pass its decimal mark as `decimal`.")


def parse_column(column: pd.Series, decimal: str, missing_values: Collection[str]) -> np.ndarray:
    """Return the cells as floats, with NaN if missing. If any is text, the dtype is object.

    Args:
        column: Cells of any dtype.
        decimal: The decimal mark of the numbers that are stored as text.
        missing_values: Text or numbers that count as missing, besides `MISSING_VALUES`.
    """

    def parse_cell(text: str) -> float | str:
        text = normalize_text(text)
        if text in MISSING_VALUES or text in missing_values:
            return math.nan
        number = parse_number(text, decimal)
        return text if number is None else number

    if column.dtype.kind in "biuf":
        values = column.to_numpy(float, na_value=np.nan)
    else:
        codes, texts = pd.factorize(column.astype(str).fillna(""))
        cells = [parse_cell(text) for text in texts.tolist()]
        has_text = any(isinstance(cell, str) for cell in cells)
        values = np.array(cells, object if has_text else float)[codes]
    for text in missing_values:
        if (sentinel := parse_number(text, ".")) is not None:
            values = np.where(values == sentinel, np.nan, values)
    return values


def parse_text_column(column: pd.Series) -> np.ndarray:
    """Return the cells as strings, which are empty for a missing value."""
    codes, texts = pd.factorize(column.astype(str).fillna(""))
    return np.array([normalize_text(text) for text in texts.tolist()], object)[codes]
