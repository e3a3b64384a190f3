"""Random crops against NumPy's padding and slicing."""

from itertools import product

import numpy as np
import torch

from covlib.lab.datasets.augment import RandomCrops


def list_crops(image):
    """Return the bytes of every normalized crop of `image` and of its horizontal flip."""
    normalized = (image.numpy() - np.float32(128)) / 64
    padded = np.pad(normalized, [(2, 2), (2, 2), (0, 0)], "reflect")
    return {
        version[top : top + 32, left : left + 32].tobytes()
        for version, top, left in product((padded, padded[:, ::-1]), range(5), range(5))
    }


def test_crops_are_exactly_the_shifts_and_flips_and_each_image_loads_once(device):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8, generator=generator)
    loaded_indices = []

    def load_images(indices):
        loaded_indices.extend(indices.tolist())
        return images[indices]

    crops = RandomCrops(load_images, len(images), device)
    for index in 2, 0, 2:
        offsets = crops.sample_offsets(torch.full((800,), index), generator)
        batch = crops.extract_crops(offsets).permute(0, 2, 3, 1).cpu()
        assert {crop.numpy().tobytes() for crop in batch} == list_crops(images[index])
    assert loaded_indices == [2, 0]
