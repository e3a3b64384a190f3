"""Loading of CIFAR-10, from its binary or its pickled layout."""

import hashlib
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ...exceptions import CovlibError

BINARY_LAYOUT, PICKLED_LAYOUT = "cifar-10-batches-bin", "cifar-10-batches-py"  # Directory names.
_BINARY_FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
_RECORD_BYTES = 1 + 3 * 32 * 32  # The label, then the red, green and blue planes.
_FILE_BYTES = 10_000 * _RECORD_BYTES


class Cifar10(NamedTuple):
    """The 50,000 training images followed by the 10,000 test images."""

    images: Tensor  # uint8 [60000, 32, 32, 3]
    labels: Tensor
    digest: str  # A hash of the images and labels, equal for both layouts.


@lru_cache(maxsize=1)
def load_cifar10(directory: Path) -> Cifar10:
    """Load CIFAR-10, downloading it if neither layout is present.

    Args:
        directory: The data directory, or the layout's own directory inside it.

    Returns:
        The images, the labels and their hash.

    Raises:
        CovlibError: If a file is missing or damaged, or the download fails.
    """
    if directory.name in (BINARY_LAYOUT, PICKLED_LAYOUT):
        directory = directory.parent
    if (directory / BINARY_LAYOUT).is_dir():
        images, labels = _read_binary_layout(directory)
    else:
        if not (directory / PICKLED_LAYOUT).is_dir():
            _download_pickled_layout(directory)
        images, labels = _read_pickled_layout(directory)
    images, labels = np.ascontiguousarray(images), labels.astype(np.uint8)
    digest = hashlib.sha256(images.data)
    digest.update(labels.data)
    return Cifar10(
        torch.from_numpy(images), torch.from_numpy(labels).long(), digest.hexdigest()[:16]
    )


def _make_file_error(path: Path, problem: str) -> CovlibError:
    return CovlibError(
        f"{path} {problem}. Unpack the archive from https://www.cs.toronto.edu/~kriz/cifar.html "
        f"into {path.parents[1]} again."
    )


def _read_binary_file(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Validate one file of the binary layout, and return its images and labels."""
    if not path.is_file():
        raise _make_file_error(path, "is missing")
    if (size := path.stat().st_size) != _FILE_BYTES:
        raise _make_file_error(path, f"has {size:,} bytes, not {_FILE_BYTES:,}")
    records = np.fromfile(path, np.uint8).reshape(-1, _RECORD_BYTES)
    labels, planes = records[:, 0].copy(), records[:, 1:].reshape(-1, 3, 32, 32)
    if labels.max() > 9:
        raise _make_file_error(path, "is damaged: it has a label above 9")
    # Interleaving whole planes is faster than copying a transposed view.
    return np.stack([planes[:, channel] for channel in range(3)], axis=-1), labels


def _read_binary_layout(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    files = [_read_binary_file(directory / BINARY_LAYOUT / name) for name in _BINARY_FILES]
    images, labels = zip(*files, strict=True)
    return np.concatenate(images), np.concatenate(labels)


def _download_pickled_layout(directory: Path) -> None:
    """Download into a temporary directory and rename it, so no process reads a partial copy."""
    from torchvision.datasets import CIFAR10

    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / ".download.lock"), TemporaryDirectory(dir=directory) as temporary:
            if not (directory / PICKLED_LAYOUT).is_dir():  # Another process may have finished.
                CIFAR10(temporary, download=True)
                Path(temporary, PICKLED_LAYOUT).rename(directory / PICKLED_LAYOUT)
    except (OSError, RuntimeError) as error:
        raise CovlibError(
            f"{directory} contains neither {BINARY_LAYOUT} nor {PICKLED_LAYOUT}, and the download "
            f"failed ({error}). Put one of them there, or change the data directory, for example "
            "with the environment variable COVLIB_DATA."
        ) from error


def _read_pickled_layout(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Verify each file's checksum, and return the images and labels."""
    from torchvision.datasets import CIFAR10
    from torchvision.datasets.utils import check_integrity

    metadata_file = CIFAR10.meta["filename"], CIFAR10.meta["md5"]
    for name, md5 in [*CIFAR10.train_list, *CIFAR10.test_list, metadata_file]:
        path = directory / PICKLED_LAYOUT / name
        if not path.exists():
            raise _make_file_error(path, "is missing")
        if not check_integrity(path, md5):
            raise _make_file_error(path, "is truncated or damaged")
    train, test = CIFAR10(directory, train=True), CIFAR10(directory, train=False)
    return np.concatenate([train.data, test.data]), np.concatenate([train.targets, test.targets])
