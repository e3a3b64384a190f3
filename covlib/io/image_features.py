"""Features of an image directory, with the description of the backbone that a saved model stores."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..exceptions import CovlibError
from ..paths import make_absolute
from . import domains

if TYPE_CHECKING:
    from .backbone import Backbone


class BackboneInfo(NamedTuple):
    """The backbone and preprocessing that turned images into features.

    The field names are keys in the model file's header.
    """

    name: str
    revision: str | None  # The Hugging Face commit, if the weights were downloaded.
    weights: str | None  # The path of the weights file, if they were not.
    digest: str  # A hash of the weights and the preprocessing.
    white: float | None  # The white level of images with more than 8 bits per channel.


class ImageFeatures(NamedTuple):
    """The result of `extract_image_features`, in the order of the images' paths."""

    features: np.ndarray  # [images, width]
    labels: np.ndarray | None
    paths: list[Path]
    backbone: BackboneInfo
    notes: Sequence[str]  # On the files that were skipped.


def extract_image_features(
    directory: str | Path,
    *,
    labeled: bool = True,
    backbone: str | BackboneInfo | None = None,
    weights: str | Path | None = None,
    device: str = "cpu",
) -> ImageFeatures:
    """Compute the features of every image under a directory, as `covlib fit` does.

    Args:
        directory: The images. It may be one image if `labeled` is false.
        labeled: Whether each subdirectory is a class. Otherwise any layout is accepted.
        backbone: A timm model's name, by default an ImageNet ResNet-18. A model's `BackboneInfo`
            repeats its preprocessing, and verifies the weights.
        weights: A file with a state dict, to use instead of the published weights.
        device: The device that runs the backbone.

    Returns:
        The features, the labels if `labeled`, the paths, and the backbone's description.

    Raises:
        CovlibError: If an image, the layout, the backbone or `device` is invalid.
    """
    from .backbone import load_backbone
    from .images.reader import read_image_domains, read_unlabeled_images
    from .inference import check_device

    path = Path(directory).expanduser()
    domains.detect_input_kind(path)  # Raises if it does not exist.
    check_device(device)
    if labeled:
        (images,) = read_image_domains({"source": [path]}).values()
    else:
        white_level = backbone.white if isinstance(backbone, BackboneInfo) else None
        images = read_unlabeled_images(path, white_level)
    images.sort(key=lambda image: image.path)
    if isinstance(backbone, BackboneInfo):
        weights = weights or _get_saved_weights(backbone)
        loaded_backbone = _load_saved_backbone(backbone, weights)
    else:
        loaded_backbone = load_backbone(weights, backbone)
    return ImageFeatures(
        features=domains.extract_features(images, loaded_backbone, device),
        labels=np.array([image.label for image in images]) if labeled else None,
        paths=[image.path for image in images],
        backbone=make_backbone_info(loaded_backbone, weights, images),
        notes=images.notes,
    )


def make_backbone_info(
    backbone: "Backbone", weights: str | Path | None, images: Sequence[Any]
) -> BackboneInfo:
    """Collect what is needed to process new images in the same way as `images`."""
    return BackboneInfo(
        name=backbone.name,
        revision=backbone.revision,
        weights=str(make_absolute(weights)) if weights else None,
        digest=backbone.digest,
        white=next((image.white_level for image in images if image.white_level), None),
    )


def _get_saved_weights(info: BackboneInfo) -> str | None:
    if info.weights and not os.path.isfile(info.weights):
        raise CovlibError(
            f"The model's weights were in {info.weights}, which no longer exists. "
            "Pass their current path as `weights`."
        )
    return info.weights


def _load_saved_backbone(info: BackboneInfo, weights: str | Path | None) -> "Backbone":
    """Load the backbone that `info` describes, and verify its digest."""
    from .backbone import load_backbone

    backbone = load_backbone(weights, f"{info.name}@{info.revision or ''}")
    if backbone.digest != info.digest:
        raise CovlibError(
            f"{weights or info.name} is not the backbone that the model was fitted with: the "
            "weights or timm's preprocessing differ. Pass the original weights as `weights`, or "
            "fit the model again."
        )
    return backbone
