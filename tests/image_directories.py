"""Synthetic test data: image directories whose classes are colors, backbone weights, and features."""

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

TINY_BACKBONE = "test_resnet.r160_in1k"
CLASS_COLORS = {"red": (200, 40, 40), "vert pâle": (120, 220, 120)}
IMAGES_PER_CLASS = 12


def make_image(seed, color):
    """Return an RGB image of a random size from 20 to 59 pixels, with uniform noise around `color`."""
    generator = np.random.default_rng(seed)
    height, width = generator.integers(20, 60, 2)
    noise = generator.integers(-30, 30, (height, width, 3))
    return Image.fromarray((noise + color).clip(0, 255).astype(np.uint8))


def write_domain(directory, seed):
    """Write `directory/<class>/<index>.png` for each class in CLASS_COLORS, and return `directory`."""
    for class_index, (name, color) in enumerate(CLASS_COLORS.items()):
        (directory / name).mkdir(parents=True)
        for index in range(IMAGES_PER_CLASS):
            make_image([seed, class_index, index], color).save(directory / name / f"{index}.png")
    return directory


def remove_labels(directory):
    """Move each image from `<class>/<name>` to `<class>-<name>`."""
    for path in list(directory.glob("*/*")):
        path.rename(directory / f"{path.parent.name}-{path.name}")


def write_random_weights(path, name=TINY_BACKBONE, seed=0):
    """Save an untrained network, whose batch norms are far from the identity, and return it."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        network = timm.create_model(name)
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                for tensor in layer.weight, layer.bias, layer.running_mean, layer.running_var:
                    tensor.uniform_(0.5, 1.5)
    path.parent.mkdir(exist_ok=True, parents=True)
    save_file(network.state_dict(), path)
    return network.eval()


def make_shifted_features(seed, shift=0.0, sample_count=300):
    """Return features of width 8 and their labels, in three classes.

    All samples move by `shift` times the vector from the first class's mean to the second's.
    """
    class_indices = np.arange(sample_count) % 3
    centers = 4 * np.eye(3, 8) + 2
    noise = np.random.default_rng(seed).normal(size=(sample_count, 8))
    features = centers[class_indices] + noise + shift * (centers[1] - centers[0])
    return features, np.array(["ant", "bee", "=1+1"])[class_indices]
