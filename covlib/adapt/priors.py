"""Estimators of the target's class prior."""

import numpy as np

EM_ITERATIONS = 50
# The χ² divergence from the true prior that classification errors alone give to the mean prediction
# on a shifted target.
PREDICTION_BIAS = 0.25


def maximize_prior_likelihood(probabilities: np.ndarray, source_prior: np.ndarray) -> np.ndarray:
    """Estimate the prior by EM, from a calibrated source classifier's target `probabilities`."""
    likelihoods, prior = probabilities / source_prior, source_prior
    for _ in range(EM_ITERATIONS):
        expected_counts = prior * ((1 / (likelihoods @ prior)) @ likelihoods)
        prior = (expected_counts + 1) / (expected_counts + 1).sum()  # Laplace's rule of succession.
    return prior


def shrink_prior(predicted_prior: np.ndarray, source_prior: np.ndarray) -> np.ndarray:
    """Shrink `predicted_prior` toward `source_prior` by the positive-part James-Stein rule."""
    change = predicted_prior - source_prior
    chi_square = np.sum(np.square(change) / source_prior)
    return source_prior + change * (1 - PREDICTION_BIAS / max(chi_square, PREDICTION_BIAS))
