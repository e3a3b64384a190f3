"""Detection of missing labels, for the classifier and for the readers of its input files."""

from collections.abc import Sequence
from typing import Any

# What str() makes of NumPy's and pandas's missing values, and so what an array of strings stores.
_MISSING_VALUES = {"", "nan", "NaN", "None", "<NA>", "NaT"}


def validate_present(labels: Sequence[Any], name: str) -> None:
    """Raise ValueError if a label is a missing value, or the string form of one.

    Args:
        labels: One label for each sample.
        name: The argument or file that holds `labels`, for the message.
    """
    for label in dict.fromkeys(labels):
        if _is_missing(label):
            indices = [index for index, each in enumerate(labels) if _is_missing(each)]
            raise ValueError(
                f"{name} has missing labels, such as {label!r} at index {indices[0]} "
                f"({len(indices):,} of {len(labels):,} samples). Pass unlabeled samples as a "
                "target without labels. If this is a real class, rename it."
            )


def _is_missing(label: Any) -> bool:
    text = label.decode("latin-1") if isinstance(label, bytes) else str(label)
    return text.strip() in _MISSING_VALUES


def validate_source_labels(labels: Sequence[Any], name: str) -> None:
    """Also reject -1, which marks an unlabeled sample, unless the classes are exactly -1 and +1."""
    validate_present(labels, name)
    classes = set(labels)
    if -1 in classes and classes != {-1, 1}:
        raise ValueError(
            f"{name} has the label -1 ({labels.count(-1):,} of {len(labels):,} samples), which "
            "marks an unlabeled sample in scikit-learn and skada. Pass those samples as a target "
            "without labels. If -1 is a real class, renumber the classes or use strings."
        )
