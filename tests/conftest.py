import os
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import settings
from image_directories import write_domain
from safetensors.torch import save_file
from torchvision.models import resnet18

from covlib import paths
from covlib.lab.datasets import cifar

collect_ignore = ["recipes"]  # They need frameworks, and run under `make recipes`.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def skip_or_fail():
    """Return the function to call if a prerequisite is missing: `skip`, or `fail` in CI."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def require_skada(skip_or_fail):
    """Skip the test if skada is not installed. In CI on Python 3.14, fail it instead."""
    if not find_spec("skada"):
        if sys.version_info >= (3, 15):
            pytest.skip("skada requires POT, which has no wheel for Python 3.15")
        skip_or_fail("skada is not installed")


@pytest.fixture(scope="session")
def cifar10_directory(skip_or_fail):
    directory = paths.get_data_directory(None)
    if not any(
        (directory / layout).is_dir() for layout in (cifar.BINARY_LAYOUT, cifar.PICKLED_LAYOUT)
    ):
        skip_or_fail(f"CIFAR-10 is not in {directory}")
    return directory


@pytest.fixture(scope="session")
def fake_cifar10_directory(tmp_path_factory):
    """Noise in CIFAR-10's binary layout."""
    directory = tmp_path_factory.mktemp("data")
    (directory / cifar.BINARY_LAYOUT).mkdir()
    rows = np.random.default_rng(0).integers(256, size=(10_000, 3073), dtype=np.uint8)
    rows[:, 0] %= 10
    rows.tofile(first := directory / cifar.BINARY_LAYOUT / "test_batch.bin")
    for number in range(1, 6):
        os.link(first, directory / cifar.BINARY_LAYOUT / f"data_batch_{number}.bin")
    return directory


@pytest.fixture(scope="session")
def office31_directory(skip_or_fail):
    if not ((directory := paths.get_data_directory(None)) / "office31").is_dir():
        skip_or_fail(f"Office-31 is not in {directory}")
    return directory


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """An untrained ResNet-18, whose features separate images by color."""
    path = tmp_path_factory.mktemp("weights") / "resnet.safetensors"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_file(resnet18().state_dict(), path)
    return path


@pytest.fixture
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "covlib"


@pytest.fixture
def domain_directories(tmp_path):
    return {
        name: write_domain(tmp_path / f"my {name}", seed)
        for seed, name in enumerate(("source", "target"))
    }
