"""Reference definitions of every loss under every option, with dense float64 matrices and autograd."""

from typing import NamedTuple

import torch
from cases import LOSS_OPTIONS

from covlib.lab.benchmarks import reference


class WeightedSamples(NamedTuple):
    samples: torch.Tensor  # [n, p]
    weights: torch.Tensor  # [n], all positive.


def flatten_samples(batch, weights, channel_dim):
    """Flatten `batch` to [n, p] in float64, and drop the samples with zero weight."""
    if channel_dim is not None:
        batch = batch.movedim(channel_dim, -1).reshape(-1, batch.shape[channel_dim])
    weights = torch.ones(len(batch)) if weights is None else weights.flatten()
    return WeightedSamples(batch.double()[weights > 0], weights.double()[weights > 0])


def compute_mean(batch):
    return batch.weights @ batch.samples / batch.weights.sum()


def compute_covariance(batch):
    shifted = batch.samples - batch.samples[0]  # Makes a constant channel exactly zero.
    return torch.atleast_2d(torch.cov(shifted.T, aweights=batch.weights))


def make_unweighted_equivalent(batch):
    """Return 2n unweighted samples with the weighted covariance: each scaled deviation and its negation."""
    q = batch.weights / batch.weights.sum()
    shifted = batch.samples - batch.samples[0]
    scales = (q / (1 - q @ q) * (2 * len(q) - 1) / 2).sqrt()
    deviations = (shifted - q @ shifted) * scales[:, None]
    samples = torch.cat([deviations, -deviations])
    torch.testing.assert_close(torch.atleast_2d(samples.T.cov()), compute_covariance(batch))
    return samples


def embed_gaussian(mean, covariance):
    """Return [[covariance + mean·meanᵀ, mean], [meanᵀ, 1]]."""
    augmented_mean = torch.cat([mean, mean.new_ones(1)])
    return torch.block_diag(covariance, mean.new_zeros(1, 1)) + augmented_mean.outer(augmented_mean)


def compute_covariance_loss(name, first, second, means, options):
    """Compute a covariance loss between two `WeightedSamples`, with the means' term if `means`."""
    x, y = make_unweighted_equivalent(first), make_unweighted_equivalent(second)
    if not (x.any() or y.any()):  # The two halves of a constant batch, under debias=True.
        return 0 * (x.sum() + y.sum())
    value = getattr(reference, f"{name}_loss")(x, y, **options)
    if not means:
        return value
    p = x.shape[1]
    mean_diff = compute_mean(first) - compute_mean(second)
    a, b = reference.compute_ridged_covariances(x, y, options.get("eps", 1e-4))
    if name == "airm":
        embedded_a, embedded_b = embed_gaussian(mean_diff / 2, a), embed_gaussian(-mean_diff / 2, b)
        return reference.compute_squared_airm(embedded_a, embedded_b)
    if name in ("ridge_ot", "kl_uot"):
        system = (options["kappa"] * p * torch.eye(p)).to(a) + 2 * (a + b)
        return value + mean_diff @ torch.linalg.solve(system, mean_diff) / p
    weight = {"bures": 1, "frobenius": p, "coral": 1 / (4 * p)}[name]
    return value + weight * mean_diff @ mean_diff


def compute_squared_distances(x, y):
    return (x[:, None] - y).square().sum(2)


def compute_mmd(first, second, debias, bandwidth):
    """Compute the squared MMD between two `WeightedSamples`, with a Gaussian kernel."""
    first, second = (
        WeightedSamples(samples, weights / weights.sum()) for samples, weights in (first, second)
    )
    # Pool the batches, each in proportion to its effective sample size.
    pooled_weights = torch.cat([weights / (weights @ weights) for _, weights in (first, second)])
    pooled = torch.cat([first.samples, second.samples]).detach()
    total_distance = pooled_weights @ compute_squared_distances(pooled, pooled) @ pooled_weights
    kernel_scale = bandwidth * total_distance / pooled_weights.sum() ** 2

    def compute_mean_kernel(left, right):
        weights = left.weights.outer(right.weights)
        if debias and len(left.samples) == len(right.samples):
            weights.fill_diagonal_(0)
        distances = compute_squared_distances(left.samples, right.samples)
        return (weights * (-distances / (kernel_scale or 1)).exp()).sum() / weights.sum()

    within = compute_mean_kernel(first, first) + compute_mean_kernel(second, second)
    return within - 2 * compute_mean_kernel(first, second)


def split_in_halves(batch, sample_count):
    """Select `sample_count` evenly spaced samples, and return the even ones and the odd ones."""
    indices = [index * len(batch.samples) // sample_count for index in range(sample_count)]
    return [
        WeightedSamples(batch.samples[half], batch.weights[half])
        for half in (indices[0::2], indices[1::2])
    ]


def compute_expected_loss(
    name,
    x,
    y,
    x_weights=None,
    y_weights=None,
    channel_dim=None,
    means=False,
    debias=False,
    **options,
):
    """Compute the expected value of the loss `name`, which takes the same arguments."""
    first = flatten_samples(x, x_weights, channel_dim)
    second = flatten_samples(y, y_weights, channel_dim)
    if name == "mmd":
        return compute_mmd(first, second, debias, options.get("bandwidth", 1.0))

    def compute_loss(left, right):
        return compute_covariance_loss(name, left, right, means, LOSS_OPTIONS[name] | options)

    if not debias:
        return compute_loss(first, second)
    sample_count = min(len(first.samples), len(second.samples)) // 2 * 2
    x1, x2 = split_in_halves(first, sample_count)
    y1, y2 = split_in_halves(second, sample_count)
    between = compute_loss(x1, y2) + compute_loss(x2, y1)
    return (between - compute_loss(x1, x2) - compute_loss(y1, y2)) / 2


def append_class_columns(
    x, y, x_classes, y_classes, x_weights=None, y_weights=None, channel_dim=None
):
    """Append the scaled class probabilities to the features, as `covlib.with_classes` does."""
    variance_x = compute_covariance(flatten_samples(x, x_weights, channel_dim)).trace()
    variance_y = compute_covariance(flatten_samples(y, y_weights, channel_dim)).trace()
    scale = ((variance_x + variance_y) / 2).sqrt().detach()
    dim = 1 if channel_dim is None else channel_dim
    return torch.cat([x, scale * x_classes], dim), torch.cat([y, scale * y_classes], dim)
