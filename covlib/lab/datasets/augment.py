"""Batched augmentation of 32 × 32 images on the training device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

PADDING = 2
_PADDED_SIZE = 32 + 2 * PADDING
_CHUNK_SIZE = 1000
_LUMA_WEIGHTS = torch.tensor([0.299, 0.587, 0.114])


def _center_pixels(images: Tensor) -> Tensor:
    """Subtract 128 from uint8 `images`, giving int8."""
    return (images ^ 128).view(torch.int8)


def _scale_pixels(centered: Tensor) -> Tensor:
    """Convert int8 [n, 32, 32, 3] to channels-last float32 [n, 3, 32, 32] of about unit variance."""
    return centered.float().mul_(1 / 64).permute(0, 3, 1, 2)


def normalize_images(images: Tensor) -> Tensor:
    """Convert uint8 [n, 32, 32, 3] images to network inputs, (pixel - 128) / 64, unaugmented."""
    return _scale_pixels(_center_pixels(images))


class RandomCrops:
    """Random crops and horizontal flips of a pool of images, with one memory copy for each batch.

    An image is padded and stored twice, once flipped, when it is first sampled. A crop is then
    an offset into that storage.

    Args:
        load_images: Maps indices into the pool to uint8 [n, 32, 32, 3] images.
        image_count: The size of the pool.
        device: The device of the storage and of the crops.
    """

    def __init__(
        self, load_images: Callable[[Tensor], Tensor], image_count: int, device: str
    ) -> None:
        self._load_images = load_images
        self._is_stored = torch.zeros(image_count, dtype=torch.bool)
        shape = image_count, 2, _PADDED_SIZE, _PADDED_SIZE, 3
        self._storage = torch.empty(shape, dtype=torch.int8, device=device)
        # _windows[offset] is the 32 rows of 32 RGB pixels that start at that byte of the storage.
        row_stride, row_bytes = _PADDED_SIZE * 3, 32 * 3
        window_count = self._storage.numel() - (31 * row_stride + row_bytes) + 1
        self._windows = self._storage.as_strided((window_count, 32, row_bytes), (1, row_stride, 1))

    def _store_missing(self, indices: Tensor) -> None:
        """Load, pad and flip the images at `indices` that are not stored yet."""
        missing = indices[~self._is_stored[indices]].unique()
        if not len(missing):
            return
        device, images = self._storage.device, self._load_images(missing)
        for rows, chunk in zip(missing.split(_CHUNK_SIZE), images.split(_CHUNK_SIZE), strict=True):
            channels_first = _center_pixels(chunk.to(device)).permute(0, 3, 1, 2)
            padded = F.pad(channels_first, (PADDING,) * 4, "reflect").permute(0, 2, 3, 1)
            self._storage.index_copy_(0, rows.to(device), torch.stack([padded, padded.flip(2)], 1))
        self._is_stored[missing] = True

    def sample_offsets(self, indices: Tensor, generator: Generator) -> Tensor:
        """Draw a crop of each image in `indices`, and return the offsets that `extract_crops` takes."""
        self._store_missing(indices)
        top, left = torch.randint(2 * PADDING + 1, (2, *indices.shape), generator=generator)
        flipped = torch.randint(2, indices.shape, generator=generator)
        offsets = (((2 * indices + flipped) * _PADDED_SIZE + top) * _PADDED_SIZE + left) * 3
        return offsets.to(self._storage.device)

    def extract_crops(self, offsets: Tensor) -> Tensor:
        """Return the crops at the one-dimensional `offsets` as normalized network inputs."""
        return _scale_pixels(self._windows.index_select(0, offsets).view(-1, 32, 32, 3))


def jitter_colors(batch: Tensor, generator: Generator) -> Tensor:
    """Randomize each image's contrast, saturation, tint and brightness; 20% become grayscale."""
    uniform = torch.rand(4, len(batch), 1, 1, generator=generator)
    contrast = 0.6 + 0.8 * uniform[0]
    saturation = (0.5 + uniform[1]).where(uniform[2] > 0.2, 0)
    brightness = uniform[3] - 0.5
    tint = 0.8 + 0.4 * torch.rand(len(batch), 1, 3, generator=generator)

    saturation_matrix = saturation * torch.eye(3) + (1 - saturation) * _LUMA_WEIGHTS[:, None]
    color_matrix = saturation_matrix * tint * contrast
    pixels = batch.permute(0, 2, 3, 1).reshape(len(batch), -1, 3)
    jittered = torch.baddbmm(brightness.to(batch), pixels, color_matrix.to(batch))
    return jittered.view(-1, 32, 32, 3).permute(0, 3, 1, 2)
