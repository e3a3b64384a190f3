"""Reproducible image corruptions, which turn CIFAR-10 into a shifted target domain."""

import io
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Generator, Tensor

from ...exceptions import CovlibError

_CHUNK_SIZE = 1000


def _add_gaussian_noise(images: Tensor, generator: Generator, std: float) -> Tensor:
    return images + std * torch.randn(images.shape, generator=generator)


def _add_impulse_noise(images: Tensor, generator: Generator, fraction: float) -> Tensor:
    """Set `fraction` of the values to 0 or 255, half to each."""
    uniform = torch.rand(images.shape, generator=generator)
    with_black = images.masked_fill(uniform < fraction / 2, 0)
    return with_black.masked_fill(uniform > 1 - fraction / 2, 255)


def _pixelate(images: Tensor, block_size: int) -> Tensor:
    return F.interpolate(F.avg_pool2d(images, block_size), scale_factor=block_size)


def _blur_without_rounding(images: Tensor, sigma: float) -> Tensor:
    """Convolve with a 9 × 9 Gaussian kernel, keeping fractional pixel values."""
    weights = torch.arange(-4.0, 5.0).square().div(-2 * sigma**2).softmax(0)
    kernel = weights.outer(weights).expand(3, 1, 9, 9)
    return F.conv2d(F.pad(images, (4,) * 4, "reflect"), kernel, groups=3)


def compress_jpeg(images: Tensor, quality: int) -> Tensor:
    """Encode each of the uint8 [n, 3, height, width] `images` as JPEG, and decode it again."""
    arrays = images.permute(0, 2, 3, 1).contiguous().numpy()
    decoded = np.empty_like(arrays)
    for index, array in enumerate(arrays):
        image = Image.fromarray(array)
        image.save(encoded := io.BytesIO(), "JPEG", quality=quality)
        # The size and mode are known, so skip Image.open, which parses the header in Python.
        image.frombytes(encoded.getvalue(), "jpeg", "RGB", "")
        decoded[index] = image
    return torch.from_numpy(decoded).permute(0, 3, 1, 2).contiguous()


def _apply_torchvision(images: Tensor, function_name: str, *arguments: float) -> Tensor:
    """Apply a function of `torchvision.transforms.v2.functional` in uint8."""
    from torchvision.transforms.v2 import functional  # Importing torchvision takes a second.

    return getattr(functional, function_name)(images.byte().contiguous(), *arguments).float()


class Corruption(NamedTuple):
    """A deterministic transform followed by noise, on floats [n, 3, 32, 32] from 0 to 255."""

    transform: Callable[[Tensor], Tensor] | None = None
    noise_std: float = 0
    impulse_fraction: float = 0

    @property
    def is_random(self) -> bool:
        return self.noise_std > 0 or self.impulse_fraction > 0

    def apply(self, images: Tensor, generator: Generator) -> Tensor:
        """Corrupt `images`. The result is neither rounded nor clamped."""
        if self.transform:
            images = self.transform(images)
        if self.noise_std:
            images = _add_gaussian_noise(images, generator, self.noise_std)
        if self.impulse_fraction:
            images = _add_impulse_noise(images, generator, self.impulse_fraction)
        return images


def _make_torchvision_corruption(function_name: str, *arguments: float) -> Corruption:
    return Corruption(lambda images: _apply_torchvision(images, function_name, *arguments))


def _make_jpeg_corruption(quality: int) -> Corruption:
    return Corruption(lambda images: compress_jpeg(images.byte(), quality).float())


# One for each reported seed of a ResNet study. The severities were not tuned on any score.
TEST_CORRUPTIONS = {
    "noise": Corruption(noise_std=24),
    "blur": _make_torchvision_corruption("gaussian_blur", 7, 1.0),
    "jpeg": _make_jpeg_corruption(quality=15),
    "rotation": _make_torchvision_corruption("rotate", 30),
    "solarize": _make_torchvision_corruption("solarize", 128),
    "pixelate": Corruption(lambda images: _pixelate(images, block_size=2)),
    "posterize": _make_torchvision_corruption("posterize", 2),
    "contrast": _make_torchvision_corruption("adjust_contrast", 0.2),
}
# The values of a config's "corruption".
CORRUPTIONS = TEST_CORRUPTIONS | {
    "impulse": Corruption(impulse_fraction=0.06),
    # These two are equally severe: each lowers the baseline ConvNet's accuracy by a third.
    "blur+noise": Corruption(lambda images: _blur_without_rounding(images, 1.5), noise_std=40),
    "pixelate+impulse": Corruption(lambda images: _pixelate(images, 4), impulse_fraction=0.15),
}
# Milder severities for a frozen backbone. The keys are target domains in the run records.
FROZEN_BACKBONE_CORRUPTIONS = {
    "noise": Corruption(noise_std=12),
    "blur": _make_torchvision_corruption("gaussian_blur", 5, 0.8),
    "JPEG": _make_jpeg_corruption(quality=25),
    "contrast": TEST_CORRUPTIONS["contrast"],
    "rotation": _make_torchvision_corruption("rotate", 20),
}


def _get_corruption(name: str) -> Corruption:
    if name not in CORRUPTIONS:
        raise CovlibError(f"corruption is {name!r}; pass one of {', '.join(CORRUPTIONS)}.")
    return CORRUPTIONS[name]


def corrupt_images(images: Tensor, name: str) -> Tensor:
    """Return a corrupted copy of `images`, with the same noise at every call.

    Args:
        images: uint8 [n, 32, 32, 3].
        name: A key of `CORRUPTIONS`.

    Returns:
        uint8 [n, 32, 32, 3].

    Raises:
        CovlibError: If `name` is unknown.
    """
    corruption, generator = _get_corruption(name), Generator().manual_seed(0)
    chunks = []
    for chunk in images.split(_CHUNK_SIZE):
        corrupted = corruption.apply(chunk.permute(0, 3, 1, 2).float(), generator)
        chunks.append(corrupted.round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous())
    return torch.cat(chunks)


class CorruptedImages:
    """The result of `corrupt_images(images, name)`, computed on demand and cached."""

    def __init__(self, images: Tensor, name: str) -> None:
        self._images, self._name = images, name
        self._is_random = _get_corruption(name).is_random
        self._cache = images.new_empty(images.shape)
        self._is_cached = torch.zeros(len(images), dtype=torch.bool)

    def load(self, indices: Tensor) -> Tensor:
        """Return the corrupted images at the one-dimensional `indices`."""
        missing = indices[~self._is_cached[indices]]
        if len(missing):
            if self._is_random:  # An image's noise depends on the draws for all earlier images.
                chunk_count = math.ceil((int(missing.max()) + 1) / _CHUNK_SIZE)
                missing = torch.arange(min(chunk_count * _CHUNK_SIZE, len(self._images)))
            corrupted = corrupt_images(self._images.index_select(0, missing), self._name)
            self._cache.index_copy_(0, missing, corrupted)
            self._is_cached[missing] = True
        return self._cache.index_select(0, indices)
