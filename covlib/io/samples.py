"""The two types of sample that the readers return: an image file, and a row of features.

Both have a `digest` of their content, a `label`, a `key` and a `split`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

VALIDATION_FRACTION = 0.3


class ImageRecord(NamedTuple):
    """An image file, with the settings that are needed to decode it."""

    digest: str  # SHA-256 of the file's bytes.
    label: str | None
    path: Path
    white_level: float | None = None  # None unless the image has more than 8 bits per channel.
    is_inverted: bool = False  # Whether such an image stores white as zero.

    @property
    def key(self) -> str:
        """An identifier of the decoded pixels: the digest and the decoding settings."""
        if self.white_level is None:
            return self.digest
        suffix = "-inverted" if self.is_inverted else ""
        return f"{self.digest}-{self.white_level}{suffix}"

    @property
    def split(self) -> str:
        return assign_split(self.digest)


class ImageList(list[ImageRecord]):
    """Images sorted by digest, with `notes` on what was skipped while reading them."""

    notes: Sequence[str] = ()


class FeatureRow(NamedTuple):
    """One row of a feature file."""

    digest: str  # SHA-256 of the values as float64.
    label: Any  # None for an unlabeled row.
    row_index: int  # In its file.
    values: np.ndarray

    @property
    def key(self) -> str:
        """An identifier of the values."""
        return self.digest

    @property
    def split(self) -> str:
        return assign_split(self.digest)


Domain = Sequence[ImageRecord | FeatureRow]  # All of one type.


def assign_split(digest: str) -> str:
    """Return "validation" or "test" from a sample's digest, so that duplicates share a split."""
    is_validation = int(digest[-8:], 16) < VALIDATION_FRACTION * 16**8
    return "validation" if is_validation else "test"
