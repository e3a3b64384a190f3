"""The map from a table's columns to features, which a saved model stores."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...exceptions import CovlibError
from ..formatting import format_class_values

if TYPE_CHECKING:
    import pandas as pd


class ColumnEncoding(NamedTuple):
    """One column. The field names are keys in the model file's header."""

    name: str
    categories: list[str | float] | None = None  # None if numeric. "" stands for an empty cell.
    # The features of an empty numeric cell, or of a value outside `categories`. None rejects those.
    fill: list[float] | None = None

    @property
    def feature_names(self) -> list[str]:
        if self.categories is None:
            return [self.name]
        return [f"{self.name}={str(category).removesuffix('.0')}" for category in self.categories]

    def encode(self, column: "pd.Series", table_name: str) -> np.ndarray:
        """Return the features of parsed cells, as [rows, features], with NaN where `fill` applies."""
        if self.categories is None:
            return _validate_numbers(column, table_name)[:, None]
        folded_indices = {str(each).casefold(): index for index, each in enumerate(self.categories)}
        indices = {category: index for index, category in enumerate(self.categories)}
        values = list_categories(column)
        for value in set(values).difference(indices):  # Match another letter case, or nothing.
            indices[value] = folded_indices.get(str(value).casefold(), -1)
        width = len(self.categories)
        one_hot_rows = np.vstack([np.eye(width), np.full(width, np.nan)])
        return one_hot_rows[[indices[value] for value in values]]


class TableEncoding(NamedTuple):
    """All that is needed to turn a new table into a classifier's features."""

    columns: list[ColumnEncoding]
    missing_values: Sequence[str] = ()

    @property
    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.feature_names]

    def encode(self, table: "pd.DataFrame", table_name: str, fill_counts: Counter) -> np.ndarray:
        """Return the features of parsed cells, and add each column's filled cells to `fill_counts`.

        Raises:
            CovlibError: If a numeric column has text or infinity, or an empty cell and no `fill`.
        """
        blocks = []
        for column in self.columns:
            block = column.encode(table[column.name], table_name)
            if (is_missing := np.isnan(block[:, 0])).any():
                if column.fill is None:
                    raise CovlibError(
                        f"Row {table.index[is_missing.argmax()]} of {table_name} has no value for "
                        f"{column.name!r}. Only a model from `covlib fit` fills empty cells."
                    )
                block = np.where(is_missing[:, None], column.fill, block)
                fill_counts[column.name] += int(is_missing.sum())
            blocks.append(block.T)
        return np.ascontiguousarray(np.concatenate(blocks).T)


def find_text(values: np.ndarray) -> np.ndarray:
    """Return a mask of the strings in a result of `cells.parse_column`."""
    if values.dtype != object:
        return np.zeros(len(values), bool)
    return np.array([isinstance(value, str) for value in values], bool)


def list_categories(column: "pd.Series") -> list[str | float]:
    """Return parsed cells as categories, with "" for a missing value."""
    return [value if value == value else "" for value in column.tolist()]


def format_fill_counts(fill_counts: Counter) -> str:
    """Describe the cells that `TableEncoding.encode` filled."""
    counts = {name: f"{count:,}" for name, count in fill_counts.most_common()}
    return f"Filled empty cells and unknown categories:\n{format_class_values(counts)}"


def _validate_numbers(column: "pd.Series", table_name: str) -> np.ndarray:
    """Return parsed cells as floats. Raise CovlibError if one is text or infinite."""
    values = column.to_numpy()
    is_invalid = find_text(values)
    if not is_invalid.any():
        values = values.astype(float, copy=False)
        is_invalid = np.isinf(values)
    if is_invalid.any():
        index = is_invalid.argmax()
        raise CovlibError(
            f"Row {column.index[index]} of {table_name} has {str(values[index])!r} in the numeric "
            f"column {column.name!r}. Correct the cell, pass it as `missing_value`, or pass the "
            "file's decimal mark as `decimal`."
        )
    return values
