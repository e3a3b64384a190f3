"""The studies' training loop, beside the same network on a fixed batch and on a DataLoader."""

from itertools import repeat

import pytest
import torch
from benchmarks.targets import require_speedup
from torch.utils.data import DataLoader
from torchvision import transforms

from covlib.lab.benchmarks.convnet_features import make_training_config
from covlib.lab.datasets.cifar import load_cifar10
from covlib.lab.options import RunOptions
from covlib.lab.training import loop, models
from covlib.lab.training.tasks import build_task

TARGETS = [require_speedup(0.9, over=["fixed batch"]), require_speedup(1, over=["DataLoader"])]

pytestmark = pytest.mark.sizes(timed=[("mlp", 200), ("convnet", 40)], untimed=[("mlp", 2)])


@pytest.fixture
def config(size):
    model, steps = size
    return make_training_config("step", task="views", model=model, steps=steps, lr=0.01)


@pytest.fixture
def run_options(cifar10_directory):
    return RunOptions(data_dir=cifar10_directory)


@pytest.fixture
def measure_training(measure, config):
    """Return a function that times `train(network, data)` on a new network and `make_data()`."""

    def measure_function(implementation, train, make_data):
        def setup():
            return models.build_network(config), make_data()

        group = f"{config['steps']} training steps of the {config['model']}"
        measure(train, group, implementation, TARGETS, setup)

    return measure_function


@pytest.fixture
def train_in_plain_loop(config):
    def train(network, batches):
        optimizer = loop.build_optimizer(network.parameters(), config)
        for images, labels in batches:
            logits = network.head(network.body(images))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()

    return train


def test_covlib_loop(measure_training, config, run_options):
    def train(network, task):
        loop.fit(network, task, config, None, run_options.deadline)

    measure_training(
        "covlib", train, lambda: build_task(config, run_options.data_directory, run_options.device)
    )


def test_fixed_batch(measure_training, train_in_plain_loop, config, run_options):
    batch = next(build_task(config, run_options.data_directory, run_options.device).batches)
    measure_training("fixed batch", train_in_plain_loop, lambda: repeat(batch, config["steps"]))


def test_data_loader(measure_training, train_in_plain_loop, config, cifar10_directory):
    dataset = load_cifar10(cifar10_directory)
    augment = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=2, padding_mode="reflect"),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(0.5, 0.25),
        ]
    )

    def collate_two_views(indices):
        images = [transforms.functional.to_pil_image(dataset.images[i].numpy()) for i in indices]
        return torch.stack([augment(image) for image in images * 2]), dataset.labels[indices * 2]

    indices = range(config["steps"] * config["batch"])
    loader = DataLoader(indices, config["batch"], shuffle=True, collate_fn=collate_two_views)
    measure_training("DataLoader", train_in_plain_loop, lambda: loader)
