"""Frozen features of Office-31, or of any other domain that `covlib.io` has read."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...io import backbone as backbones
from ...io import domains
from ...io.backbone import Backbone
from ...io.samples import Domain
from ...paths import get_data_directory
from ..deadline import check_deadline
from . import office31_images


class Features(NamedTuple):
    """The frozen features of one domain."""

    features: np.ndarray  # [samples, width]
    labels: np.ndarray  # Class indices. Empty if the domain is unlabeled.
    validation: np.ndarray  # True for the validation split, and False for the test split.
    digest: str  # A hash of the samples, their labels and the backbone.


def load_domain_features(
    domain: Domain, classes: Sequence[Any], backbone: Backbone | None, device: str, deadline: float
) -> Features:
    """Extract a domain's features, and encode its labels as indices into `classes`.

    `backbone` is None for a domain whose samples are feature vectors already.
    """
    class_indices = {label: index for index, label in enumerate(classes)}
    labels = [class_indices[sample.label] for sample in domain if sample.label is not None]
    digest = domains.hash_domains([domain])[:16]
    return Features(
        domains.extract_features(domain, backbone, device, lambda: check_deadline(deadline)),
        np.array(labels, np.int64),
        np.array([sample.split == "validation" for sample in domain]),
        f"{digest}+{backbone.digest}" if backbone else digest,
    )


def load_office31_features(
    backbone: str | None = None,
    data_dir: str | Path | None = None,
    device: str = "cpu",
    deadline: float = math.inf,
    max_images: int | None = None,
) -> dict[str, Features]:
    """Load the features of Office-31's three domains.

    Args:
        backbone: The name of a timm model. The default is ResNet-18.
        data_dir: The directory that contains Office-31. The default is covlib's data directory.
        device: The device that extracts features that are not cached.
        deadline: The `time.time()` at which extraction raises `DeadlineExceededError`.
        max_images: If given, use only this many images of each domain.

    Returns:
        The features by domain name.
    """
    model = backbones.load_backbone(name=backbone)
    features = {}
    for name, domain in office31_images.read_office31(get_data_directory(data_dir)).items():
        subset = domain[:max_images]
        features[name] = load_domain_features(
            subset, domains.get_classes(subset), model, device, deadline
        )
    return features
