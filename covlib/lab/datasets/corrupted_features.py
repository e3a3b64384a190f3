"""ResNet-18 features of CIFAR-10: clean training images, and test images under corruptions."""

import io
import math
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from tqdm import tqdm

from ...io import inference, pretrained
from ...io.files import write_atomically
from ...paths import get_cache_directory
from ..deadline import check_deadline
from .cifar import load_cifar10
from .corruptions import FROZEN_BACKBONE_CORRUPTIONS
from .office31_features import Features

SOURCE_DOMAIN = "training"
TARGET_DOMAINS = "clean", *FROZEN_BACKBONE_CORRUPTIONS
SOURCE_IMAGES, TARGET_IMAGES = slice(0, 2000), slice(50_000, 51_000)
INPUT_SIZE = 96  # The images are enlarged to this height and width.
_BATCH_SIZE = 50
_REVISION = pretrained.PINNED_REVISIONS[pretrained.DEFAULT_BACKBONE]


def _extract_features(images: Tensor, domain: str, device: str, deadline: float) -> np.ndarray:
    """Apply the corruption of `domain`, if any, to uint8 `images`, and run the backbone on them."""
    pixels = images.permute(0, 3, 1, 2).contiguous().float()
    if corruption := FROZEN_BACKBONE_CORRUPTIONS.get(domain):
        pixels = corruption.apply(pixels, Generator().manual_seed(0))
    pixels = pixels.clamp(0, 255) / 255

    network = pretrained.load_from_hub(pretrained.DEFAULT_BACKBONE, _REVISION)[0]
    preprocessing: dict = network.pretrained_cfg  # type: ignore[assignment]
    mean, std = (torch.tensor(preprocessing[key])[:, None, None] for key in ("mean", "std"))
    forward = inference.make_forward_function(network.eval().requires_grad_(False), device)
    features = []
    for batch in tqdm(pixels.split(_BATCH_SIZE), f"features, {domain}", unit="batch"):
        check_deadline(deadline)
        inputs = (F.interpolate(batch, INPUT_SIZE, mode="bilinear") - mean) / std
        with torch.no_grad(), inference.use_full_precision():
            features.append(forward(inputs.contiguous(memory_format=torch.channels_last)))
    return torch.cat(features).numpy()


@lru_cache(maxsize=len(TARGET_DOMAINS) + 1)
def _load_domain(domain: str, data_directory: Path, device: str, deadline: float) -> Features:
    """Load a domain's features from the cache directory, extracting them first if necessary."""
    cifar = load_cifar10(data_directory)
    subset = SOURCE_IMAGES if domain == SOURCE_DOMAIN else TARGET_IMAGES
    labels = cifar.labels[subset].numpy()
    digest = f"{cifar.digest}+{_REVISION[:8]}"
    cache_directory = get_cache_directory() / "features" / f"cifar10-{digest}"
    path = cache_directory / f"{domain}-{len(labels)}-{INPUT_SIZE}.npy"
    if not path.exists():
        buffer = io.BytesIO()
        np.save(buffer, _extract_features(cifar.images[subset], domain, device, deadline))
        write_atomically(path, buffer.getvalue())
    return Features(np.load(path), labels, np.zeros(len(labels), bool), digest)


def load_cifar10_features(
    data_directory: Path, device: str = "cpu", deadline: float = math.inf
) -> dict[str, Features]:
    """Load the features of the source domain and of every target domain.

    Args:
        data_directory: The directory that contains CIFAR-10.
        device: The device that extracts features that are not cached.
        deadline: The `time.time()` at which extraction raises `DeadlineExceededError`.

    Returns:
        The features by domain name. All targets share their images, and have no validation split.
    """
    return {
        domain: _load_domain(domain, data_directory, device, deadline)
        for domain in (SOURCE_DOMAIN, *TARGET_DOMAINS)
    }
