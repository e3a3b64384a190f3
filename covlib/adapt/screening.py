"""Detection of samples and columns that must not enter a fit: gross outliers and row indices."""

import numpy as np

# In units of a column's range from its 5th to its 95th percentile. That is 66 standard deviations
# of a Gaussian, which sentinels such as -9999 exceed and heavy-tailed measurements rarely do.
OUTLIER_DISTANCE = 20
# A column of independent measurements has no tie, where this many are expected, with probability
# exp(-20).
MIN_EXPECTED_TIES = 20


def find_inliers(features: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
    """Return a mask of the samples that have no gross outlier in any column.

    If most samples of a class are outliers, the distance is that class's signal, and it is kept.
    """
    ranks = np.round(np.array([0.05, 0.25, 0.75, 0.95]) * (len(features) - 1)).astype(int)
    low, first_quartile, third_quartile, high = sort_columns(features)[:, ranks].T
    # A sparse column's percentiles say nothing about the size of its nonzero values.
    margin = np.where(third_quartile > first_quartile, OUTLIER_DISTANCE * (high - low), np.inf)
    is_inlier = ((features >= low - margin) & (features <= high + margin)).all(1)
    if labels is None:
        labels = np.zeros(len(features), int)
    is_distant_class = np.bincount(labels, is_inlier) < np.bincount(labels) / 2
    return is_inlier | is_distant_class[labels]


def find_informative_columns(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that vary in the source and are not an ID or a timestamp."""
    ordered, precision = sort_columns(source), np.finfo(source.dtype)
    low, high = ordered[:, 0], ordered[:, -1]
    varies = high - low > 8 * precision.eps * np.abs(high) + precision.tiny**0.5
    is_informative = varies & ~_find_identifiers(ordered) & ~_find_timestamps(source, target)
    return is_informative if is_informative.any() else varies


def sort_columns(features: np.ndarray) -> np.ndarray:
    """Return each column in ascending order, as an array of shape [columns, samples]."""
    columns = features.T.copy()
    columns.sort()
    return columns


def _find_identifiers(ordered: np.ndarray) -> np.ndarray:
    """Find columns whose values are distinct, on a grid so coarse that measurements would tie."""
    sample_count = ordered.shape[1]
    grid_step, extent = np.diff(ordered).min(1), ordered[:, -1] - ordered[:, 0]
    pair_count = sample_count * (sample_count - 1) / 2
    return grid_step > extent * (MIN_EXPECTED_TIES / pair_count)


def _find_timestamps(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Find columns that are monotonic in the source, and outside its range in all of the target."""
    is_timestamp = np.zeros(source.shape[1], bool)
    if len(target):
        is_disjoint = (target.min(0) >= source.max(0)) | (target.max(0) <= source.min(0))
        steps = np.diff(source[:, is_disjoint], axis=0)
        is_monotonic = (steps >= 0).all(0) | (steps <= 0).all(0)
        # In a table sorted by class, an indicator of one class is monotonic too, but has few steps.
        is_timestamp[is_disjoint] = is_monotonic & ((steps != 0).mean(0) > 0.5)
    return is_timestamp
