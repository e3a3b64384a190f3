"""Loading of CIFAR-10's two layouts, and the errors for missing or damaged files."""

import os
import pickle
import shutil

import numpy as np
import pytest
import torchvision
from torchvision.datasets import CIFAR10
from torchvision.datasets.utils import calculate_md5

from covlib import paths
from covlib.exceptions import CovlibError
from covlib.lab.datasets import cifar

load_uncached = cifar.load_cifar10.__wrapped__


@pytest.fixture
def binary_directory(fake_cifar10_directory, tmp_path):
    """A copy of the fake binary layout, made of hard links."""
    return shutil.copytree(fake_cifar10_directory, tmp_path / "a copy", copy_function=os.link)


@pytest.fixture
def pickled_directory(tmp_path, monkeypatch):
    """The pickled layout with two images in each file, and torchvision's checksums set to match."""
    layout_directory = tmp_path / cifar.PICKLED_LAYOUT
    layout_directory.mkdir()

    def write_pickle(name, content):
        (layout_directory / name).write_bytes(pickle.dumps(content))
        return calculate_md5(layout_directory / name)

    batch = {"data": (np.arange(2 * 3072) % 251).astype(np.uint8).reshape(2, -1), "labels": [3, 7]}
    for attribute in "train_list", "test_list":
        checksums = [[name, write_pickle(name, batch)] for name, _ in getattr(CIFAR10, attribute)]
        monkeypatch.setattr(CIFAR10, attribute, checksums)
    metadata_checksum = write_pickle("batches.meta", {"label_names": list("abcdefghij")})
    monkeypatch.setitem(CIFAR10.meta, "md5", metadata_checksum)
    return tmp_path


def test_load_binary_layout(fake_cifar10_directory):
    layout_directory = fake_cifar10_directory / cifar.BINARY_LAYOUT
    second_record = (layout_directory / "test_batch.bin").read_bytes()[3073:]
    images, labels, digest = load_uncached(fake_cifar10_directory)
    assert images.shape == (60_000, 32, 32, 3)
    assert labels[50_001] == second_record[0]
    assert images[50_001, 2, 5, 1] == second_record[1 + 1024 + 2 * 32 + 5]
    assert load_uncached(layout_directory).digest == digest


def test_load_pickled_layout(pickled_directory):
    images, labels, _ = load_uncached(pickled_directory)
    assert labels.tolist() == [3, 7] * 6
    assert images[11, 2, 5, 1] == (3072 + 1024 + 2 * 32 + 5) % 251


def test_load_real_data_set(cifar10_directory):
    images, labels, _ = cifar.load_cifar10(cifar10_directory)
    assert labels[:5].tolist() == [6, 9, 9, 4, 1]
    assert images[0, 0, 0].tolist() == [59, 62, 63]
    assert labels.bincount().tolist() == [6000] * 10


@pytest.mark.parametrize(
    ("byte_count", "problem"), [(0, "is missing"), (99, "has 99 bytes"), (30_730_000, "is damaged")]
)
def test_error_names_the_invalid_binary_file(binary_directory, byte_count, problem):
    path = binary_directory / cifar.BINARY_LAYOUT / "data_batch_3.bin"
    path.unlink()
    if byte_count:
        path.write_bytes(b"x" * byte_count)
    with pytest.raises(CovlibError, match=f"data_batch_3.bin {problem}.*Unpack.*a copy again"):
        load_uncached(binary_directory)


def test_error_names_the_invalid_pickled_file(pickled_directory):
    path = pickled_directory / cifar.PICKLED_LAYOUT / "data_batch_2"
    path.write_bytes(b"cut")
    with pytest.raises(CovlibError, match="data_batch_2 is truncated.*Unpack"):
        load_uncached(pickled_directory)
    path.unlink()
    with pytest.raises(CovlibError, match="data_batch_2 is missing"):
        load_uncached(pickled_directory)


def test_failed_download_reports_its_cause(tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.datasets.cifar, "download_and_extract_archive", fail_download)
    with pytest.raises(CovlibError, match=r"download failed \(no route\).*COVLIB_DATA"):
        load_uncached(tmp_path)


def test_data_directory_argument_overrides_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("COVLIB_DATA", str(tmp_path / "environment"))
    assert paths.get_data_directory(tmp_path) == tmp_path
    assert paths.get_data_directory(None) == tmp_path / "environment"
