"""The map from features to the rows that the linear rule sees."""

from typing import NamedTuple

import numpy as np

from .domains import Domains
from .moments import Moments

# Scaling to unit length removes one of a row's dimensions, which only a wide row can spare.
MIN_UNIT_LENGTH_WIDTH = 32
# Columns share a unit if the widest range is within this factor of the lower quartile of ranges.
# The factor is about 15 at most for image and text features, and over 100 for gas and EMG sensors.
MAX_RANGE_RATIO = 50
# The width of the embeddings on which a ridge equal to the mean variance was selected.
REFERENCE_WIDTH = 512


class Preprocessor(NamedTuple):
    """Computes `(features - center) * scale`, then optionally scales each row to unit length."""

    center: np.ndarray
    scale: np.ndarray  # 0 for an ignored column.
    unit_length: bool
    is_embedding: bool = False  # Whether all columns have one scale.

    def transform(self, features: np.ndarray, dtype: type = np.float32) -> np.ndarray:
        """Return the rows of `features`."""
        rows = features - self.center
        rows *= self.scale
        rows.clip(-1e9, 1e9, out=rows)  # The square of an outlier must not overflow float32.
        if self.unit_length:
            rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-30)[:, None]
        return rows.astype(dtype, copy=False)

    def compute_ridge(self, sample_count: float) -> float:
        """Compute the ridge, as a multiple of the trace of the within-class covariance."""
        width = len(self.scale)
        if self.unit_length:  # This ridge covers the shift, which more samples do not reduce.
            return min((width / REFERENCE_WIDTH) ** 0.5, 1) / width
        return min(max(2 * width / sample_count, 1e-3), 1) / width


def list_preprocessors(domains: Domains) -> list[Preprocessor]:
    """List the preprocessors that suit the source, the default first."""
    source, moments, is_used = domains.source, domains.source_moments, domains.is_used
    low, high = source.min(0), source.max(0)
    mean, variance = moments.mix(moments.prior)
    # A column that is constant within each class would get an infinite scale.
    within = np.maximum(
        moments.prior @ moments.variances, 0.01 * np.square(high - low, dtype=float)
    )
    table = Preprocessor(mean.astype(source.dtype), _invert(within, is_used, source.dtype), False)
    if is_used.sum() < MIN_UNIT_LENGTH_WIDTH:
        return [table]
    # Rows are not centered before scaling to unit length, so that a gain per sample cancels.
    origin, ranges = np.zeros_like(low), (high - low)[is_used]
    if ranges.max() > MAX_RANGE_RATIO * np.quantile(ranges, 0.25):
        return [Preprocessor(origin, _invert(variance, is_used, source.dtype), True), table]
    return [Preprocessor(origin, is_used / ranges.max(), True, is_embedding=True), table]


def make_standardizer(base: Preprocessor, moments: Moments) -> Preprocessor:
    """Make a preprocessor that standardizes the columns of `base` in a domain with `moments`."""
    dtype = base.scale.dtype
    varies = np.sqrt(moments.variance) > 8 * np.finfo(dtype).eps * np.abs(moments.mean)
    scale = _invert(moments.variance, varies & (base.scale > 0), dtype)
    return Preprocessor(moments.mean.astype(dtype), scale, base.unit_length)


def _invert(variance: np.ndarray, is_used: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the inverse standard deviations of the used columns, and 0 for the others."""
    return (is_used / np.sqrt(np.where(is_used, variance, 1))).astype(dtype)
