"""The screened features of both domains, with their moments."""

from typing import NamedTuple

import numpy as np

from .moments import ClassMoments, Moments, compute_divergence
from .screening import find_informative_columns, find_inliers

# Moments agree if their divergence is under this multiple of its expectation from sampling.
SAMPLING_TOLERANCE = 3


class Domains(NamedTuple):
    """The source and the target, without outliers. The target may have no samples."""

    source: np.ndarray
    labels: np.ndarray  # The source's class indices.
    target: np.ndarray
    is_used: np.ndarray  # A mask of the informative columns.
    source_moments: ClassMoments
    target_moments: Moments  # The source's, if the target has no samples.
    known_prior: np.ndarray | None  # The target's class prior, if the caller gave it.

    @property
    def initial_prior(self) -> np.ndarray:
        return self.source_moments.prior if self.known_prior is None else self.known_prior

    def moments_agree(self, prior: np.ndarray) -> bool:
        """Test whether the source, reweighted to `prior`, has the target's moments."""
        source = self.source_moments
        divergence = compute_divergence(source.mix(prior), self.target_moments)[self.is_used].mean()
        effective_count = len(self.source) / np.sum(np.square(prior) / source.prior)
        expectation = 1 / effective_count + 1 / len(self.target)
        # Moments that agree far better than sampling allows were standardized, and prove nothing.
        return bool(expectation / 100 < divergence < SAMPLING_TOLERANCE * expectation)


def make_domains(
    source: np.ndarray, labels: np.ndarray, target: np.ndarray, known_prior: np.ndarray | None
) -> Domains:
    """Remove the samples that have a gross outlier, and compute the moments of the others."""
    is_inlier = find_inliers(source, labels)
    source, labels = source[is_inlier], labels[is_inlier]
    source_moments = ClassMoments.from_samples(source, labels)
    if len(target):
        target = target[find_inliers(target)]
        target_moments = Moments.from_samples(target)
    else:
        target_moments = source_moments.mix(source_moments.prior)
    is_used = find_informative_columns(source, target)
    return Domains(source, labels, target, is_used, source_moments, target_moments, known_prior)
