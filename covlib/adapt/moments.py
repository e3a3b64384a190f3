"""The mean and variance of each channel, and the offset and gain that match two domains'."""

from typing import NamedTuple, Self

import numpy as np

# Added to both variances of a channel, as a multiple of their mean. It bounds the divergence of a
# channel that is constant in one domain.
VARIANCE_FLOOR = 0.01


class Moments(NamedTuple):
    """Each channel's mean and variance."""

    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> Self:
        """Compute the moments in float64, whose squares neither overflow nor underflow."""
        mean = samples.mean(0, dtype=float)
        centered = samples - mean
        return cls(mean, np.einsum("ij,ij->j", centered, centered) / len(samples))


class ClassMoments(NamedTuple):
    """The source's class prior, and each class's moments, of shape [classes, channels]."""

    prior: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    @classmethod
    def from_samples(cls, samples: np.ndarray, labels: np.ndarray) -> Self:
        """Compute the moments of each class. Every class must have a sample."""
        counts = np.bincount(labels)
        by_class = [Moments.from_samples(samples[labels == label]) for label in range(len(counts))]
        means, variances = np.stack(by_class, 1)
        return cls(counts / counts.sum(), means, variances)

    def mix(self, prior: np.ndarray) -> Moments:
        """Compute the moments that the source would have with the class prior `prior`."""
        mean = prior @ self.means
        return Moments(mean, prior @ (self.variances + np.square(self.means - mean)))


def compute_gain(source: Moments, target: Moments) -> np.ndarray:
    """Compute each channel's ratio of standard deviations, or 1 if the source's is 0."""
    ratio = np.ones_like(source.variance)
    np.divide(target.variance, source.variance, out=ratio, where=source.variance > 0)
    return np.sqrt(ratio)


def compute_divergence(source: Moments, target: Moments) -> np.ndarray:
    """Compute each channel's KL(target ‖ source), in nats, between Gaussians with these moments."""
    floor = VARIANCE_FLOOR * (source.variance + target.variance) / 2 + np.finfo(float).tiny ** 0.5
    ratio = (target.variance + floor) / (source.variance + floor)
    squared_offset = np.square(target.mean - source.mean) / (source.variance + floor)
    return (squared_offset + ratio - 1 - np.log(ratio)) / 2
