"""Linear discriminant analysis with a ridge, from sufficient statistics, and its calibration."""

from typing import NamedTuple, Self

import numpy as np
from scipy.linalg.blas import ssyrk
from scipy.linalg.lapack import sposv
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from .preprocessing import Preprocessor

FOLD_COUNT = 5
# Cross-validation stops at this many held-out samples, which measure accuracy to 2.5 points.
HELD_OUT_COUNT = 400


class LinearRule(NamedTuple):
    """The logits `rows @ weights + bias`."""

    weights: np.ndarray
    bias: np.ndarray

    def compute_logits(self, rows: np.ndarray) -> np.ndarray:
        """Return an array of shape [samples, classes]."""
        # BLAS is twice as fast with the long dimension last.
        return (self.weights.T @ rows.T).T + self.bias

    def scale(self, factor: float) -> Self:
        """Multiply the logits by `factor`."""
        return type(self)(float(factor) * self.weights, factor * self.bias)

    def add_prior(self, prior: np.ndarray) -> Self:
        """Add `log(prior)` to the logits."""
        return type(self)(self.weights, self.bias + np.log(prior))

    def translate(self, offset: np.ndarray) -> Self:
        """Return the rule for rows that have moved by `offset`."""
        return type(self)(self.weights, self.bias - offset @ self.weights)


class SufficientStatistics(NamedTuple):
    """All that a discriminant needs from labeled float32 rows."""

    counts: np.ndarray  # [classes]
    sums: np.ndarray  # [classes, width]
    gram: np.ndarray  # [width, width], the sum of outer products, in the upper triangle.

    @property
    def means(self) -> np.ndarray:
        return self.sums / self.counts[:, None]

    @property
    def prior(self) -> np.ndarray:
        return self.counts / self.counts.sum()


def sum_by_class(
    rows: np.ndarray, labels: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's count and sum of rows. Rows with the label -1 are left out."""
    membership = (labels == np.arange(class_count)[:, None]).astype(rows.dtype)
    return membership.sum(1), membership @ rows


def add_outer_products(
    gram: np.ndarray, rows: np.ndarray, weight: float = 1, in_place: bool = False
) -> np.ndarray:
    """Return `gram + weight * rows.T @ rows`, in the upper triangle."""
    return (
        ssyrk(weight, np.atleast_2d(rows).T, 1, gram, overwrite_c=in_place) if rows.size else gram
    )


def compute_statistics(rows: np.ndarray, labels: np.ndarray) -> SufficientStatistics:
    """Compute the statistics of rows among which every class occurs."""
    return SufficientStatistics(*sum_by_class(rows, labels, labels.max() + 1), ssyrk(1, rows.T))


def rank_within_class(labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return each sample's rank among the samples with its label, by ascending key."""
    order, counts = np.lexsort((keys, labels)), np.bincount(labels)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts)
    return ranks


def fit_discriminant(statistics: SufficientStatistics, preprocessor: Preprocessor) -> LinearRule:
    """Fit the rule of the nearest class mean under the ridged within-class covariance.

    Rows of unit length are compared by angle about the centroid of the class means, because a
    shift shortens the class signal more than it rotates it. The logits have no prior, and are in
    units of the class means' mean squared distance from the centroid.
    """
    counts, means = statistics.counts, statistics.means
    scatter = add_outer_products(statistics.gram, means * np.sqrt(counts)[:, None], -1)
    ridge = preprocessor.compute_ridge(counts.sum()) * np.trace(scatter)
    rounding_error = 1e-5 * np.trace(statistics.gram) + 1e-12
    scatter[np.diag_indices_from(scatter)] += max(ridge, rounding_error)

    centroid = means.mean(0)
    centered_means = (means - centroid).T
    directions = _solve_in_place(scatter, centered_means).astype(float)
    squared_norms = np.maximum((centered_means * directions).sum(0), 1e-12)
    if preprocessor.unit_length:
        weights = directions / np.sqrt(squared_norms * squared_norms.mean())
        bias = np.zeros(len(counts))
    else:
        weights = directions / squared_norms.mean()
        bias = -squared_norms / (2 * squared_norms.mean())
    return LinearRule(weights.astype(np.float32), bias).translate(centroid)


def _solve_in_place(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Solve a positive definite system, overwriting `matrix`. SciPy's solvers would copy it."""
    _, solution, status = sposv(matrix, columns, overwrite_a=True)
    if status:
        raise np.linalg.LinAlgError("The ridged within-class covariance is not positive definite.")
    return solution


class Calibration(NamedTuple):
    """The result of cross-validation on the source."""

    inverse_temperature: float  # Turns the logits of `fit_discriminant` into log-likelihoods.
    is_correct: np.ndarray  # For each held-out sample.


def cross_validate(
    rows: np.ndarray,
    labels: np.ndarray,
    statistics: SufficientStatistics,
    preprocessor: Preprocessor,
) -> Calibration:
    """Fit the inverse temperature by maximum likelihood on stratified, deterministic folds."""
    counts, sums, gram = statistics
    folds = (rank_within_class(labels, np.arange(len(labels))) + labels) % FOLD_COUNT
    folds[counts[labels] == 1] = -1  # The only sample of a class is never held out.
    logits, held_out_labels = np.empty((0, len(counts))), labels[:0]
    for fold in range(FOLD_COUNT):
        in_fold = folds == fold
        if len(logits) < HELD_OUT_COUNT and in_fold.any():
            fold_rows, fold_labels = rows[in_fold], labels[in_fold]
            fold_counts, fold_sums = sum_by_class(fold_rows, fold_labels, len(counts))
            remainder = SufficientStatistics(
                counts - fold_counts, sums - fold_sums, add_outer_products(gram, fold_rows, -1)
            )
            rule = fit_discriminant(remainder, preprocessor)
            logits = np.concatenate([logits, rule.compute_logits(fold_rows)])
            held_out_labels = np.concatenate([held_out_labels, fold_labels])
    if not len(logits):  # One sample a class: nothing can be measured, so be confident.
        return Calibration(5.0, np.ones(0, bool))

    def compute_loss(log_scale: float) -> float:
        log_probabilities = log_softmax(np.exp(log_scale) * logits + np.log(counts), 1)
        log_likelihood = log_probabilities[np.arange(len(logits)), held_out_labels].sum()
        # The penalty keeps the scale finite if every held-out sample is correct.
        return np.logaddexp(0, log_scale) - log_likelihood

    scale = np.exp(minimize_scalar(compute_loss, bounds=(-7, 9), options={"xatol": 0.01}).x)
    return Calibration(scale, (scale * logits + np.log(counts)).argmax(1) == held_out_labels)
