"""Which CIFAR-10 images each task trains on and is evaluated on."""

import pytest
import torch
from small_study import make_toy_config

from covlib.lab.datasets import cifar
from covlib.lab.datasets.augment import normalize_images
from covlib.lab.datasets.corruptions import CORRUPTIONS, Corruption, corrupt_images
from covlib.lab.planning.training_study import Planner
from covlib.lab.studies.cifar10_finetune import SHIFT
from covlib.lab.training import tasks

TRAINING, VALIDATION, TEST = range(3)


@pytest.fixture
def constant_images_directory(monkeypatch, tmp_path):
    """Replace CIFAR-10 with constant images whose value and label are their subset's number."""
    subsets = torch.tensor([TRAINING] * 45_000 + [VALIDATION] * 5_000 + [TEST] * 10_000)
    images = (128 + 32 * subsets).byte()[:, None, None, None].expand(-1, 32, 32, 3)
    monkeypatch.setattr(tasks, "load_cifar10", lambda _: cifar.Cifar10(images, subsets, ""))
    for split in tasks.SPLITS.values():
        monkeypatch.setitem(CORRUPTIONS, split.corruption, Corruption())
    return tmp_path  # A unique directory keeps these images out of other tests' caches.


def get_subsets(batches):
    return {subset for batch in batches for subset in (2 * batch[:, 0, 0, 0]).tolist()}


@pytest.mark.parametrize("task_name", ["views", "shift"])
@pytest.mark.parametrize(
    ("split", "trained", "scored"),
    [("validation", {TRAINING}, {VALIDATION}), ("test", {TRAINING, VALIDATION}, {TEST})],
)
def test_splits_do_not_leak(task_name, split, trained, scored, constant_images_directory):
    config = make_toy_config(task=task_name, split=split, batch=500, held_out=10_000)
    task = tasks.build_task(config, constant_images_directory)
    assert get_subsets(inputs for inputs, _ in task.batches) == trained
    assert get_subsets(task.held_out_inputs) == scored
    assert set(task.held_out_labels.tolist()) == scored
    assert get_subsets(task.probe_inputs) <= trained


def test_tuning_does_not_use_the_test_corruption():
    assert tasks.SPLITS["validation"].corruption != tasks.SPLITS["test"].corruption


def test_resnet_tuning_does_not_use_a_test_corruption():
    planner = Planner(SHIFT, "full", {})
    tuning_config = planner.build_config("tune", "none", 0, {}, split="validation")
    test_configs = [planner.build_config("main", "none", seed, {}) for seed in range(8)]
    assert tuning_config["corruption"] not in {config["corruption"] for config in test_configs}


def test_shift_task_corrupts_only_the_target_images_that_it_uses(
    constant_images_directory, monkeypatch
):
    corrupted_counts = []

    def brighten(images):
        corrupted_counts.append(len(images))
        return images + 64

    monkeypatch.setitem(CORRUPTIONS, "pixelate+impulse", Corruption(brighten))
    config = make_toy_config(task="shift", split="validation", steps=3, batch=2, held_out=8)
    task = tasks.build_task(config, constant_images_directory)
    assert sum(corrupted_counts) == 3 * 2 + 8
    assert [inputs[:, 0, 0, 0].tolist() for inputs, _ in task.batches] == [[0, 0, 1, 1]] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "corruption"), [(0, "noise"), (1, "blur")])
def test_seed_selects_test_images_corruption_and_adabn_images(seed, corruption, cifar10_directory):
    images, labels, _ = cifar.load_cifar10(cifar10_directory)
    config = Planner(SHIFT, "smoke", {}).build_config("main", "none", seed, {})
    task = tasks.build_task(config, cifar10_directory)
    scored = slice(16 * seed, 16 * (seed + 1))
    expected = corrupt_images(images[50_000:51_000], corruption)[scored]
    assert torch.equal(next(task.held_out_inputs), normalize_images(expected))
    assert torch.equal(task.held_out_labels, labels[50_000:][scored])
    # AdaBN uses the target's training images, and no test image.
    expected_adabn = corrupt_images(images[25_000:25_016], corruption)
    assert torch.equal(next(task.adabn_inputs[1]), normalize_images(expected_adabn))
