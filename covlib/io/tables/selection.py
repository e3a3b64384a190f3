"""The choice of each column's role: numeric, one-hot encoded, or ignored."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ...adapt.screening import find_informative_columns
from .encoding import ColumnEncoding, find_text, list_categories

MAX_CATEGORIES = 50
# A column is numeric if numbers outnumber text by this factor, in cells or in distinct values.
NUMERIC_RATIO = 9

_IDENTIFIER_NAME = re.compile(
    r"(?i:index|idx|row|uuid|#|(.*[\W_])?id|unnamed: \d+|__index_level_\d+__)|.*[a-z]I[dD]"
)
_DATE_NAME = re.compile(r"(.*[\W_])?(date|datetime|timestamp)", re.IGNORECASE)
_TIME_NAME = re.compile(r"time([\W_].*)?", re.IGNORECASE)
_DATE_VALUE = re.compile(r"\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3})\1\d{1,4}\b|\d{4}-\d\d-|\d\d?:\d\d")


def select_column(
    name: str, sources: Sequence[pd.Series], target: pd.Series, is_text: bool
) -> ColumnEncoding | str:
    """Return a column's encoding, without `fill`, or else the reason to ignore the column.

    Args:
        name: The column's name.
        sources: Its parsed cells in each source file, in the file's order.
        target: Its parsed cells in the target, which may have no rows.
        is_text: Whether the caller asked for one-hot encoding.
    """
    source = pd.concat(sources) if len(sources) > 1 else sources[0]
    values = source.dropna().to_numpy()
    if not is_text and _IDENTIFIER_NAME.fullmatch(name):
        return "named like an ID or index"
    if not is_text and _DATE_NAME.fullmatch(name):
        return "a date or time"
    if not len(values):
        return "empty in the source"
    if len(target) and target.isna().all():
        return "empty in the target"

    text_mask = find_text(values)
    texts, numbers = values[text_mask], values[~text_mask]
    is_numeric = len(numbers) >= NUMERIC_RATIO * len(texts) or (
        len(set(numbers)) >= NUMERIC_RATIO * len(set(texts))
    )
    if is_numeric and not is_text:
        return _find_reason_to_ignore_numbers(name, sources, target) or ColumnEncoding(name)
    if not is_text and all(map(_DATE_VALUE.match, texts[:100])):
        return "a date or time"
    return _select_categories(name, source, target)


def _find_reason_to_ignore_numbers(
    name: str, sources: Sequence[pd.Series], target: pd.Series
) -> str | None:
    """Apply the classifier's own screening here, where the rows are still in the files' order."""

    def get_numbers(column: pd.Series) -> np.ndarray:
        values = column.to_numpy()
        numbers = values[~find_text(values)].astype(float)
        return numbers[np.isfinite(numbers)]

    def is_row_identifier(numbers: np.ndarray) -> bool:
        if len(numbers) < 3 or np.ptp(numbers) == 0:
            return False
        if _TIME_NAME.fullmatch(name) and (np.diff(numbers) >= 0).all():
            return True
        # The screening keeps all columns unless one is informative, so one such is added.
        source, other = (
            np.column_stack([values, np.arange(len(values)) % 2])
            for values in (numbers, target_numbers)
        )
        return not find_informative_columns(source, other)[0]

    source_numbers, target_numbers = list(map(get_numbers, sources)), get_numbers(target)
    pooled_numbers = np.concatenate(source_numbers)
    if len(pooled_numbers) and np.ptp(pooled_numbers) == 0:
        return "constant in the source"
    # An index restarts in each file, so the pooled values would have ties.
    if all(map(is_row_identifier, source_numbers)):
        return "values like an ID or a time"
    return None


def _select_categories(name: str, source: pd.Series, target: pd.Series) -> ColumnEncoding | str:
    """Encode the most frequent of the values that occur more than once in the source."""
    counts = Counter(list_categories(source))
    if len(counts) == 1:
        return "constant in the source"
    ranked = sorted(counts, key=lambda category: (-counts[category], str(category)))
    categories = [category for category in ranked[:MAX_CATEGORIES] if counts[category] > 1]
    covered_count = sum(counts[category] for category in categories if category != "")
    if covered_count < source.count() / 2:
        return "text with too many distinct values"
    encoding = ColumnEncoding(name, sorted(categories, key=str))
    if len(target) and np.isnan(encoding.encode(target, name)[:, 0]).all():
        return "other categories in the target"
    return encoding
