"""Values and gradients against references that share no code with the losses."""

from functools import partial

import mpmath as mp
import pytest
import torch
from cases import (
    LOSS_OPTIONS,
    SCALE_INVARIANT_LOSSES,
    TRANSPORT_LOSSES,
    assert_matches_reference,
    for_covariance_losses,
    for_wide_and_tall,
    get_loss,
    get_reference_loss,
    make_batches,
    use_matmul_backend,
)
from torch import nn

import covlib
from covlib.lab.benchmarks.peers import compute_frechet_distance
from covlib.lab.benchmarks.reference import compute_relative_error, compute_value_and_gradient
from covlib.lab.datasets.cifar import load_cifar10

mp.mp.dps = 80
BACKENDS = "eigh", "matmul"

for_tiny_shapes = pytest.mark.parametrize(
    "shape", [(3, 4, 7), (4, 5, 6), (9, 8, 4)], ids=["wide", "singular", "tall"]
)


def to_mpmath(tensor):
    return mp.matrix(tensor.double().tolist())


def compute_exact_trace(matrix):
    return sum(matrix[i, i] for i in range(matrix.rows))


def compute_exact_covariance(batch, standardize):
    """Return the sample covariance, or the correlation matrix if `standardize`."""
    n, p = batch.rows, batch.cols
    centered = batch - mp.ones(n, 1) * (mp.ones(1, n) * batch / n)
    covariance = centered.T * centered / (n - 1)
    if not standardize:
        return covariance
    inverse_stds = mp.diag([covariance[i, i] ** -0.5 for i in range(p)])
    return inverse_stds * covariance * inverse_stds


def compute_product_eigenvalues(a, b):
    """Return the eigenvalues of A·B, for positive-definite A and B."""
    lower = mp.cholesky(a)
    return mp.eigsy(lower.T * b * lower, eigvals_only=True)


def compute_exact_loss(name, x, y, eps=1e-4, kappa=None, scales=None):
    """Evaluate the loss's definition to 80 digits. The quotient is evaluated at the given `scales`."""
    p, identity = x.cols, mp.eye(x.cols)
    a, b = (compute_exact_covariance(batch, name in SCALE_INVARIANT_LOSSES) for batch in (x, y))
    if name in ("frobenius", "coral", "correlation"):
        return mp.mnorm(a - b, "F") ** 2 / (4 * p * p if name == "coral" else 1)

    a, b = (matrix + eps * compute_exact_trace(matrix) / p * identity for matrix in (a, b))
    if name == "bures":
        return compute_exact_trace(a + b) - 2 * sum(map(mp.sqrt, compute_product_eigenvalues(a, b)))
    if name in ("airm", "correlation_airm", "scale_quotient"):
        if scales is not None:
            b = mp.diag(scales) * b * mp.diag(scales)
        return sum(mp.log(value) ** 2 for value in compute_product_eigenvalues(a**-1, b))

    scale = mp.mpf(kappa) * p / (2 if name == "kl_uot" else 1)
    a, b = a / scale, b / scale
    logdets = mp.log(mp.det(identity + a) * mp.det(identity + b))
    if name == "ridge_ot":
        coupling = sum(mp.log1p(mp.sqrt(value)) for value in compute_product_eigenvalues(a, b))
        return (logdets - 2 * coupling) / p
    damped = compute_product_eigenvalues(a * (a + identity) ** -1, b * (b + identity) ** -1)
    return (logdets + 2 * sum(mp.log1p(-mp.sqrt(value)) for value in damped)) / (2 * p)


def get_exact_loss(name, x, y, **options):
    """Return the 80-digit loss. For the quotient, fix its scales at the minimizer for x and y."""
    if name == "scale_quotient":
        options["scales"] = covlib.solve_scale_quotient(x, y, steps=50, **options).scales.tolist()
    return partial(compute_exact_loss, name, **options)


def assert_matches_80_digits(loss, name, x, y, **options):
    """Check the value, and the derivatives along the gradient and along a random direction."""
    value, gradient = compute_value_and_gradient(loss, x, y)
    exact_loss = get_exact_loss(name, x, y, **options)
    samples = to_mpmath(torch.cat([x, y]))

    def evaluate(samples):
        return exact_loss(samples[: len(x), :], samples[len(x) :, :])

    expected_value, step_size = evaluate(samples), mp.mpf(10) ** -30
    assert abs(value.item() / expected_value - 1) < 1e-6
    random_direction = torch.randn(gradient.shape, generator=torch.Generator().manual_seed(0))
    for direction in gradient, random_direction:
        direction = direction.double() / direction.norm()
        difference = evaluate(samples + step_size * to_mpmath(direction)) - expected_value
        derivative = (gradient * direction).sum().item()
        assert abs(difference / step_size - derivative) < 1e-6 * gradient.norm().item()


def assert_backends_match_80_digits(name, x, y, **options):
    """Check the eigh backend against 80 digits, and the matmul backend against the eigh backend."""
    options = LOSS_OPTIONS[name] | options
    loss = get_loss(name, **options)
    assert_matches_80_digits(loss, name, x, y, **options)
    expected = compute_value_and_gradient(loss, x, y)
    if name == "scale_quotient":  # The matmul backend runs every step.
        loss = partial(loss, steps=6)
    with use_matmul_backend():
        actual = compute_value_and_gradient(loss, x, y)
    assert max(map(compute_relative_error, actual, expected)) < 1e-6


@for_covariance_losses
@for_tiny_shapes
@pytest.mark.parametrize(
    "scale", [1, *(pytest.param(scale, marks=pytest.mark.slow) for scale in (1e-4, 1e4))]
)
def test_float32_input_matches_80_digits(name, shape, scale):
    x, y = make_batches(*shape)
    assert_backends_match_80_digits(name, scale * x, scale * y)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ridge_ot", "kl_uot"])
@for_tiny_shapes
@pytest.mark.parametrize(("scale_x", "scale_y"), [(1e-9, 1e-9), (1e9, 1e9), (1e4, 1e-4), (30, 30)])
def test_log_determinants_do_not_cancel(name, shape, scale_x, scale_y):
    x, y = make_batches(*shape)
    assert_backends_match_80_digits(name, scale_x * x, scale_y * y)


@pytest.mark.slow
@for_covariance_losses
@for_tiny_shapes
def test_float64_reference_matches_80_digits(name, shape):
    x, y = make_batches(*shape, dtype=torch.float64)
    assert_matches_80_digits(get_reference_loss(name), name, x, y, **LOSS_OPTIONS[name])


@pytest.mark.parametrize("name", TRANSPORT_LOSSES)
@for_tiny_shapes
def test_zero_ridge_is_the_limit_of_the_definition(name, shape):
    """The definition at eps = 1e-40 is within about 1e-20 of its limit."""
    x, y = make_batches(*shape)
    for loss in get_loss(name, eps=0), get_reference_loss(name, eps=0):
        assert_matches_80_digits(
            loss, name, x.double(), y.double(), eps=1e-40, **LOSS_OPTIONS[name]
        )


@pytest.mark.parametrize("name", ["airm", "correlation_airm"])
@pytest.mark.parametrize("shape", [(3, 4, 8), (4, 5, 6)], ids=["wide", "singular"])
def test_tiny_ridge_matches_80_digits(name, shape):
    """These matrices are as ill-conditioned as those of 10,000 features at eps = 1e-5."""
    assert_backends_match_80_digits(name, *make_batches(*shape, dtype=torch.float64), eps=1e-8)


@pytest.mark.slow
@for_covariance_losses
@pytest.mark.parametrize("shape", [(32, 32, 128), (64, 65, 128), (65, 65, 128), (200, 150, 48)])
def test_training_sizes_match_reference(name, shape, device):
    assert_matches_reference(name, *make_batches(*shape, device=device))


@pytest.fixture(scope="module")
def convnet_features(cifar10_directory):
    """Return a briefly trained ConvNet's [128, 256] features of clean and of noisy CIFAR-10 images."""
    dataset = load_cifar10(cifar10_directory)
    images = dataset.images[:2048].permute(0, 3, 1, 2) / 255
    labels = dataset.labels[:2048].long()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        body = nn.Sequential()
        for widths in (3, 16), (16, 32), (32, 256):
            body.extend([nn.Conv2d(*widths, 3, stride=2), nn.BatchNorm2d(widths[1]), nn.ReLU()])
        body.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        network = nn.Sequential(body, nn.Linear(256, 10))
        noisy_images = images[128:256] + 0.1 * torch.randn(128, 3, 32, 32)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    for batch, batch_labels in zip(images.split(32), labels.split(32), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(batch), batch_labels).backward()
        optimizer.step()
    body.eval()
    with torch.no_grad():
        return body(images[:128]), body(noisy_images)


@pytest.mark.slow
@for_covariance_losses
@pytest.mark.parametrize(("n", "p"), [(64, 128), (48, 256), (128, 128)])
def test_convnet_features_match_reference(name, n, p, convnet_features, device):
    assert_matches_reference(name, *(batch[:n, :p].to(device) for batch in convnet_features))


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSPORT_LOSSES)
@pytest.mark.parametrize("eps", [0, 1e-4])
@pytest.mark.parametrize("noise_scale", [0.1, 0.01, 1e-4])
def test_two_views_of_convnet_features_match_reference(name, eps, noise_scale, convnet_features):
    x = convnet_features[0][:80, :200]
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    assert_matches_reference(name, x, x + noise_scale * x.std() * noise, eps=eps)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["airm", "correlation_airm", "bures", "ridge_ot", "kl_uot"])
@pytest.mark.parametrize("shape", [(24, 24, 200), (60, 60, 80), (120, 120, 200)])
@pytest.mark.parametrize("dominance", [0, 2, 30])
def test_small_ridge_with_dominant_direction_matches_reference(name, shape, dominance):
    x, y = (
        batch[:6].repeat(len(batch) // 6, 1) + dominance * batch[:, :1]
        for batch in make_batches(*shape)
    )
    expected = compute_value_and_gradient(
        get_reference_loss(name, eps=1e-4), x.double(), y.double()
    )
    for backend in BACKENDS:
        with covlib.use_backend(backend):
            actual = compute_value_and_gradient(get_loss(name, eps=1e-4), x, y)
        assert max(map(compute_relative_error, actual, expected)) < 1e-5


def make_nearly_equal_batches(n, p, noise_scale):
    x, noise = torch.randn(2, n, p, generator=torch.Generator().manual_seed(0))
    return x, (x + noise_scale * noise).flip(0)


@pytest.mark.parametrize("name", [name for name in LOSS_OPTIONS if name != "scale_quotient"])
@pytest.mark.parametrize("shape", [(16, 48), (40, 48), (40, 96), (100, 20)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_nearly_equal_batches_have_small_relative_error(name, shape, backend):
    x, y = make_nearly_equal_batches(*shape, 1e-4)
    with covlib.use_backend(backend):
        actual = compute_value_and_gradient(get_loss(name), x, y)
    expected = compute_value_and_gradient(get_reference_loss(name), x.double(), y.double())
    assert max(map(compute_relative_error, actual, expected)) < 1e-5


@for_covariance_losses
@pytest.mark.parametrize("shape", [(4, 9), (4, 5), (12, 3)])
def test_batches_equal_to_six_digits_have_small_absolute_error(name, shape):
    x, y = make_nearly_equal_batches(*shape, 1e-6)
    loss = get_loss(name)
    expected = get_exact_loss(name, x, y, **LOSS_OPTIONS[name])(to_mpmath(x), to_mpmath(y))
    absolute_tolerance = 1e-13 * loss(x, 2 * y.roll(1, 1)).item()
    assert abs(loss(x, y).item() - expected) < 1e-5 * expected + absolute_tolerance


@for_wide_and_tall
@pytest.mark.parametrize("name", TRANSPORT_LOSSES)
@pytest.mark.parametrize("eps", [0, 1e-4])
def test_value_without_gradient_matches_reference(name, shape, eps):
    x, y = make_batches(*shape, dtype=torch.float64)
    for other in y, x + 1e-4 * x.roll(1, 1):  # The second needs the singular vectors after all.
        expected = get_reference_loss(name, eps=eps)(x, other)
        assert compute_relative_error(get_loss(name, eps=eps)(x, other), expected) < 1e-6


def test_frechet_distance_of_many_features_matches_scipy():
    """From 768 features, the products are computed by blocks."""
    x, y = torch.randn(2, 900, 780, generator=torch.Generator().manual_seed(0)).double()
    y = y.relu()
    expected = compute_frechet_distance(x, y)
    assert covlib.bures_loss(x, y, eps=0, means=True).item() == pytest.approx(expected, rel=1e-9)
    assert covlib.bures_loss(x, y, eps=1e-10, means=True).item() == pytest.approx(
        expected, rel=1e-7
    )


@for_wide_and_tall
def test_plain_ridge_ot_has_same_value(shape):
    x, y = make_batches(*shape, dtype=torch.float64)
    actual = covlib.plain.ridge_ot_loss(x, y, tau=2)
    assert compute_relative_error(actual, covlib.ridge_ot_loss(x, y, tau=2)) < 1e-7


@for_wide_and_tall
def test_plain_quotient_value_is_independent_of_whitening(shape):
    x, y = make_batches(*shape, dtype=torch.float64)
    loss = partial(covlib.plain.scale_quotient_loss, x, y, eps=0.01)
    assert compute_relative_error(loss(cholesky=True), loss(cholesky=False)) < 1e-9


def test_plain_quotient_converges_with_many_steps():
    x, y = make_batches(40, 40, 4, dtype=torch.float64)
    actual = covlib.plain.scale_quotient_loss(x, y, eps=1e-10, steps=300, step_size=0.03)
    assert compute_relative_error(actual, get_loss("scale_quotient", eps=1e-10)(x, y)) < 1e-6
