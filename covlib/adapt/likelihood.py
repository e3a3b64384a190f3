"""The likelihood of the target under a labeling, by which explanations are compared."""

import numpy as np
from scipy.linalg import qr
from scipy.special import logsumexp

from .discriminant import sum_by_class
from .domains import Domains
from .moments import ClassMoments, Moments, compute_gain
from .preprocessing import Preprocessor
from .screening import sort_columns

MAX_COMPONENT_COUNT = 40
MIN_SAMPLES_PER_COMPONENT = 4
# Added to the whitened within-class covariance, which is singular if a class does not vary.
COVARIANCE_FLOOR = 1e-3
# Added to each variance, as a multiple of their mean, because few samples determine the gain of a
# sparse channel.
GAIN_SHRINKAGE = 0.1
# A finer grid gets no dequantization noise, which would be negligible.
MAX_LEVEL_COUNT = 100


class TargetLikelihood:
    """A Gaussian mixture with a tied covariance, on the target's leading principal components.

    Every labeling is evaluated in the same whitened coordinates, so their likelihoods compare.
    """

    def __init__(self, domains: Domains, preprocessor: Preprocessor) -> None:
        generator = np.random.default_rng(0)
        rows = preprocessor.transform(_dequantize(domains.target, generator))
        self._source = ClassMoments.from_samples(
            preprocessor.transform(domains.source), domains.labels
        )
        self._target = Moments.from_samples(rows)
        rows -= self._target.mean
        self._whitening = _compute_whitening(rows, generator)
        self._components = rows @ self._whitening

    def compute_penalty(self, vector_count: int) -> float:
        """Compute Akaike's penalty a sample, for vectors with a parameter for each component."""
        return vector_count * self._components.shape[1] / len(self._components)

    def has_clusters(self, labels: np.ndarray) -> bool:
        """Test whether the mixture for `labels` beats a single Gaussian by more than chance."""
        # By Wilks's theorem, fitting noise gains half of Akaike's penalty.
        return self.evaluate(labels) > self.compute_penalty(len(np.unique(labels))) / 2

    def evaluate(self, labels: np.ndarray) -> float:
        """Return the mean log-likelihood ratio of the mixture for `labels` to a single Gaussian.

        A class's mean lies halfway between its mean in the target and its mean in the source after
        offset and gain. Clusters that do not match their source classes therefore score lower.
        """
        points, identity = self._components, np.eye(self._components.shape[1])
        counts, sums = sum_by_class(points, labels, len(self._source.prior))
        is_present, prior = counts > 0, counts / len(points)
        target_means = sums[is_present] / counts[is_present, None]
        source_means = self._map_source_means(prior)[is_present]
        means = (source_means + target_means) / 2

        prior, errors = prior[is_present], target_means - means
        covariance = (
            identity - (target_means.T * prior) @ target_means + (errors.T * prior) @ errors
        )
        covariance += COVARIANCE_FLOOR * identity
        precision = np.linalg.inv(covariance)
        directions = precision @ means.T
        logits = points @ directions - (means.T * directions).sum(0) / 2 + np.log(prior)
        # The points are white, so their mean quadratic form is the trace of the precision.
        shared_term = np.linalg.slogdet(covariance)[1] + np.trace(precision - identity)
        return float(logsumexp(logits, 1).mean() - shared_term / 2)

    def _map_source_means(self, prior: np.ndarray) -> np.ndarray:
        """Map the source's class means by the offset and gain that match moments under `prior`."""
        expected = self._source.mix(prior)
        gain = compute_gain(_add_floor(expected), _add_floor(self._target))
        return (gain * (self._source.means - expected.mean)) @ self._whitening


def _add_floor(moments: Moments) -> Moments:
    return moments._replace(variance=moments.variance + GAIN_SHRINKAGE * moments.variance.mean())


def _dequantize(features: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Add noise of half of each column's smallest step, so that its levels are not clusters."""
    ordered = sort_columns(features)
    gaps, extent = np.diff(ordered), ordered[:, -1] - ordered[:, 0]
    step = gaps.min(1, where=gaps > 0, initial=np.inf)
    is_discrete = (step <= extent) & (step > extent / MAX_LEVEL_COUNT)
    noise = generator.standard_normal((len(features), is_discrete.sum()), np.float32)
    features = features.copy()
    features[:, is_discrete] += step[is_discrete] / 2 * noise
    return features


def _compute_whitening(rows: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Compute the map from centered rows to their leading principal components, at unit variance."""
    count = min(MAX_COMPONENT_COUNT, len(rows) // MIN_SAMPLES_PER_COMPONENT, rows.shape[1])
    basis = generator.standard_normal((rows.shape[1], count), np.float32)
    for _ in range(3):  # Subspace iteration, which is linear in the samples and in the width.
        basis = qr(rows.T @ (rows @ basis), mode="economic", check_finite=False)[0]
    projected = rows @ basis.astype(float)
    variances, rotation = np.linalg.eigh(projected.T @ projected / len(rows))
    is_resolved = variances > np.finfo(np.float32).eps * variances.max()
    return basis @ rotation[:, is_resolved] / np.sqrt(variances[is_resolved])
