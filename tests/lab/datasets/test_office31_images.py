"""The Office-31 images, and their features."""

import numpy as np
import pytest
import torch

from covlib import CovlibError
from covlib.io import backbone
from covlib.lab.datasets import office31_images
from covlib.lab.datasets.office31_features import load_office31_features


def test_missing_data_set_is_reported_with_its_url(tmp_path):
    with pytest.raises(CovlibError, match="amazon is missing. Download Office-31 from https"):
        office31_images.read_office31(tmp_path)


@pytest.mark.slow
def test_features_separate_the_classes(office31_directory, monkeypatch):
    dslr_images = office31_images.read_office31(office31_directory)["dslr"][:150]
    monkeypatch.setattr(office31_images, "read_office31", lambda _: {"dslr": dslr_images})
    features, labels, is_validation, digest = load_office31_features()["dslr"]
    assert features.shape == (150, 512)
    assert digest.endswith(backbone.DEFAULT_BACKBONE_DIGEST)
    assert 0.2 < is_validation.mean() < 0.4
    distances = torch.cdist(torch.from_numpy(features), torch.from_numpy(features))
    nearest_neighbors = distances.fill_diagonal_(np.inf).argmin(1)
    assert (labels[nearest_neighbors] == labels).mean() > 0.7
