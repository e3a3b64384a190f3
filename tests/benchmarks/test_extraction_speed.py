"""Feature extraction, beside torchvision's ResNet-18 on one image at a time.

Both decode the same Office-31 images, and write each image's features to a file.
"""

import numpy as np
import pytest
import torch
from benchmarks.targets import require_speedup
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torchvision.models import resnet18

from covlib.io import backbone
from covlib.lab.benchmarks.reference import compute_relative_error
from covlib.lab.datasets import office31_images

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])
TARGETS = [require_speedup(1, over=["torchvision"])]

pytestmark = pytest.mark.sizes(timed=[256], untimed=[2])


@pytest.fixture
def image_records(size, office31_directory):
    """Return `size` distinct images, drawn from all domains by their hashes."""
    domains = office31_images.read_office31(office31_directory).values()
    by_digest = {record.digest: record for domain in domains for record in domain}
    return [by_digest[digest] for digest in sorted(by_digest)[:size]]


@pytest.fixture(scope="module")
def torchvision_network(weights):
    network = resnet18()
    network.load_state_dict(load_file(weights))
    network.fc = torch.nn.Identity()
    return network.eval().to(memory_format=torch.channels_last)


@torch.no_grad()
def extract_one_at_a_time(network, image_records, output_directory):
    """Return the images' features, and save each image's in `output_directory`."""
    features = []
    for record in image_records:
        with Image.open(record.path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
        cropped = np.array(ImageOps.fit(image, (224, 224), Image.Resampling.BICUBIC, 0.025))
        normalized = (torch.from_numpy(cropped) / 255 - IMAGENET_MEAN) / IMAGENET_STD
        features.append(network(normalized[None].permute(0, 3, 1, 2))[0])
        np.save(output_directory / record.digest, features[-1].numpy())
    return torch.stack(features)


def test_covlib_extraction(
    measure, image_records, weights, torchvision_network, isolated_cache, tmp_path
):
    model = backbone.load_backbone(weights)
    group = f"features of {len(image_records)} images"
    measure(lambda: model.populate_cache(image_records), group, "covlib", TARGETS)
    expected = extract_one_at_a_time(torchvision_network, image_records[:2], tmp_path)
    assert compute_relative_error(model.extract_features(image_records[:2]), expected) < 1e-4


def test_torchvision_extraction(measure, image_records, torchvision_network, tmp_path):
    def extract():
        extract_one_at_a_time(torchvision_network, image_records, tmp_path)

    measure(extract, f"features of {len(image_records)} images", "torchvision", TARGETS)
