"""The corruptions' severities and their reproducibility."""

import hashlib

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from covlib.exceptions import CovlibError
from covlib.lab.datasets import corruptions
from covlib.lab.datasets.cifar import load_cifar10
from covlib.lab.datasets.corruptions import CORRUPTIONS, compress_jpeg, corrupt_images


@pytest.fixture(scope="module")
def images():
    """400 copies of one image, with mid-range values so that noise is rarely clamped."""
    blocks = np.random.default_rng(0).integers(2, size=(8, 8, 3)).repeat(4, 0).repeat(4, 1)
    texture = np.random.default_rng(1).integers(16, size=(32, 32, 3))
    return torch.from_numpy(100 + 40 * blocks + texture).byte().expand(400, -1, -1, -1)


def test_blur_and_noise(images):
    blurred = gaussian_filter(1.0 * images[0].numpy(), (1.5, 1.5, 0), mode="mirror", radius=4)
    residual = corrupt_images(images, "blur+noise").numpy() - blurred
    assert residual.std() == pytest.approx(40, rel=0.01)
    # A wrong blur would leave a pattern that does not average out over the copies.
    assert residual.mean(0).std() == pytest.approx(40 / 400**0.5, rel=0.05)


def test_pixelation_and_impulse_noise(images):
    pixelated = images[0].numpy().reshape(8, 4, 8, 4, 3).mean((1, 3)).repeat(4, 0).repeat(4, 1)
    actual = corrupt_images(images, "pixelate+impulse").numpy()
    is_black, is_white = actual == 0, actual == 255
    assert is_black.mean() == pytest.approx(0.075, rel=0.02)
    assert is_white.mean() == pytest.approx(0.075, rel=0.02)
    assert np.abs(actual - pixelated)[~is_black & ~is_white].max() <= 0.5


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruption_is_reproducible_and_noise_differs_between_images(name, images):
    corrupted = corrupt_images(images[:2], name)
    assert torch.equal(corrupted, corrupt_images(images[:2], name))
    assert not torch.equal(corrupted, images[:2])
    has_noise = "noise" in name or "impulse" in name
    assert torch.equal(corrupted[0], corrupted[1]) != has_noise


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruption_on_demand_matches_corruption_of_all_images(name, monkeypatch):
    monkeypatch.setattr(corruptions, "_CHUNK_SIZE", 8)
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (20, 32, 32, 3), dtype=torch.uint8, generator=generator)
    expected, on_demand = corrupt_images(images, name), corruptions.CorruptedImages(images, name)
    for indices in [8], [3, 8, 0, 3], [19, 9], list(range(20)):
        assert torch.equal(on_demand.load(torch.tensor(indices)), expected[indices])


def test_unknown_corruption_raises(images):
    with pytest.raises(CovlibError, match="corruption is 'blurred'; pass one of noise, blur"):
        corrupt_images(images, "blurred")


@pytest.mark.slow
@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_jpeg_corruptions_match_the_recorded_runs(cifar10_directory):
    """The expected hashes are those of torchvision 0.26's codec, which the records used."""
    images = load_cifar10(cifar10_directory).images[:100]
    outputs = {
        "b336aaf428551253": corrupt_images(images, "jpeg").permute(0, 3, 1, 2),
        "2f3d2dbc1ada691e": compress_jpeg(images.permute(0, 3, 1, 2), 25),
    }
    for expected, output in outputs.items():
        assert hashlib.sha256(output.numpy().tobytes()).hexdigest()[:16] == expected
