"""Feature extraction from images with a pretrained timm network."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from tqdm import tqdm

from ..exceptions import CovlibError
from ..paths import get_cache_directory, make_absolute
from . import inference, pretrained
from .feature_cache import FeatureCache
from .images import pixels
from .samples import ImageRecord

DEFAULT_BACKBONE_DIGEST = "79de7aa9c0616b1d"
_PREPROCESSING_VERSION = 1  # Increment this with any change to how an image becomes features.
_DATA_CONFIG_KEYS = "crop_mode", "crop_pct", "input_size", "interpolation", "mean", "std"
_BATCH_SIZE = 16
_MAX_ASPECT_RATIO = 20
_DEFAULT_INPUT_SIZE = 224
_DEFAULT_CROP_MARGIN = 0.025  # The fraction of the image that is removed at each edge.


class Backbone:
    """A frozen network with its preprocessing and its feature cache. See `load_backbone`.

    Attributes:
        name: The model's Hugging Face name, such as `timm/resnet18.a1_in1k`.
        revision: The commit of the weights, or None if they did not come from Hugging Face.
        digest: A hash of the weights and the preprocessing.
        cache_directory: The directory of the cached features, which is named after `digest`.
    """

    def __init__(self, name: str, revision: str | None, network: nn.Module) -> None:
        from timm.data import create_transform, resolve_model_data_config

        self.name = name
        self.revision = revision
        self._network = network.float().eval().requires_grad_(False)
        full_data_config = resolve_model_data_config(network)
        self._data_config = {key: full_data_config[key] for key in _DATA_CONFIG_KEYS}
        self._transform = create_transform(**self._data_config)
        self.digest = _hash_backbone(name, self._data_config, network)
        self.cache_directory = get_cache_directory() / "features" / self.digest

    @cached_property
    def width(self) -> int:
        """The number of features for each image."""
        batch = self._preprocess_image(Image.new("RGB", (1, 1))).unsqueeze(0)
        return self._network(batch).shape[1]

    @cached_property
    def _cache(self) -> FeatureCache:
        return FeatureCache(self.cache_directory, self.width)

    def extract_features(
        self,
        images: Sequence[ImageRecord],
        device: str = "cpu",
        before_batch: Callable[[], None] | None = None,
    ) -> Tensor:
        """Return the images' features, computing those that are not cached.

        Args:
            images: The images, which may include duplicates.
            device: The device that runs the network.
            before_batch: Called in a worker thread before each batch. It may raise to stop the
                extraction; the finished batches stay cached.

        Returns:
            A float32 tensor of shape [images, width], on the CPU.

        Raises:
            CovlibError: If an image is unreadable, its features are not finite, or `device` is not
                available.
        """
        unique_images = {image.key: image for image in images}
        uncached_images = [
            image for key, image in unique_images.items() if self._cache.get_vector(key) is None
        ]
        if uncached_images:
            self.populate_cache(uncached_images, device, before_batch)
        vectors: list[Any] = [self._cache.get_vector(image.key) for image in images]
        return torch.from_numpy(np.stack(vectors))

    def populate_cache(
        self,
        images: Sequence[ImageRecord],
        device: str = "cpu",
        before_batch: Callable[[], None] | None = None,
    ) -> None:
        """Compute and cache the features of all `images`, with one batch on each thread."""
        forward = inference.make_forward_function(self._network, device)
        cache = self._cache

        @torch.no_grad()
        def process_batch(batch: Sequence[ImageRecord]) -> int:
            if before_batch:
                before_batch()
            vectors = forward(self._load_batch(batch)).numpy()
            for image, vector in zip(batch, vectors, strict=True):
                if not np.isfinite(vector).all():
                    raise CovlibError(
                        f"The weights of {self.name} give NaN or infinity for {image.path}."
                    )
                cache.store_vector(image.key, vector)
            return len(batch)

        with (
            tqdm(desc="features", total=len(images), unit="image") as progress_bar,
            pixels.tolerate_invalid_metadata(),
            inference.use_full_precision(),
            inference.create_thread_pool() as pool,
        ):
            for image_count in pool.map(process_batch, batched(images, _BATCH_SIZE)):
                progress_bar.update(image_count)

    def _load_batch(self, images: Sequence[ImageRecord]) -> Tensor:
        """Decode and preprocess `images`, as [images, 3, height, width] in channels-last layout."""
        inputs = [
            self._preprocess_image(pixels.load_rgb_image(image.path, image.white_level))
            for image in images
        ]
        channels_last = torch.stack([tensor.permute(1, 2, 0) for tensor in inputs])
        return channels_last.permute(0, 3, 1, 2)

    def _preprocess_image(self, image: Image.Image) -> Tensor:
        """Crop, resize and normalize `image`, as [3, height, width]."""
        if self.name == pretrained.DEFAULT_BACKBONE:
            return _preprocess_for_default_backbone(image, self._data_config)
        # timm resizes before it crops, which would make a very elongated image enormous.
        max_side = _MAX_ASPECT_RATIO * min(image.size)
        if max(image.size) > max_side:
            image = ImageOps.fit(image, (min(image.width, max_side), min(image.height, max_side)))
        return self._transform(image).float()


def _preprocess_for_default_backbone(image: Image.Image, data_config: Mapping[str, Any]) -> Tensor:
    """Apply timm's crop in one resampling step, as was done for the committed run records."""
    size = _DEFAULT_INPUT_SIZE
    image = ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC, _DEFAULT_CROP_MARGIN)
    # Broadcasting over whole pixel rows is much faster than over three channels.
    pixel_rows = np.asarray(image).reshape(size, -1) / np.float32(255)
    pixel_rows -= np.tile(np.float32(data_config["mean"]), size)
    pixel_rows /= np.tile(np.float32(data_config["std"]), size)
    return torch.from_numpy(pixel_rows).view(size, size, 3).permute(2, 0, 1)


def _hash_backbone(name: str, data_config: Mapping[str, Any], network: nn.Module) -> str:
    """Hash everything that determines the features. Run records and model files store the result."""
    hasher = hashlib.sha256(bytes([_PREPROCESSING_VERSION]))
    if name != pretrained.DEFAULT_BACKBONE:
        hasher.update(repr((name, list(data_config.items()))).encode())
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            hasher.update(tensor.contiguous().numpy().data)
    return hasher.hexdigest()[:16]


def load_backbone(weights: str | Path | None = None, name: str | None = None) -> Backbone:
    """Load a pretrained backbone, by default an ImageNet ResNet-18.

    Args:
        weights: A file with a state dict, to use instead of the published weights.
        name: A timm model, such as `timm/resnet50.a1_in1k`. It may end in `@` and a revision.

    Returns:
        The backbone. Repeated calls share one instance while the weights file is unchanged.

    Raises:
        CovlibError: If `name` is unknown, or the weights are unavailable or do not match it.
    """
    weights_path = make_absolute(weights) if weights else None
    if weights_path and not weights_path.is_file():
        raise CovlibError(f"The weights file {weights_path} does not exist.")
    change_time = weights_path.stat().st_ctime_ns if weights_path else None
    cache_key = change_time, get_cache_directory()
    try:
        return _load_cached(weights_path, name or pretrained.DEFAULT_BACKBONE, cache_key)
    except CovlibError as error:
        if weights and not name:
            raise CovlibError(f"{error} For another architecture, pass `backbone` too.") from error
        raise


@lru_cache(maxsize=2)
def _load_cached(weights_path: Path | None, name: str, cache_key: object) -> Backbone:
    """Load a backbone. `cache_key` is unused, apart from invalidating the memoized result."""
    name, _, revision = name.partition("@")
    name = pretrained.resolve_model_name(name)
    if weights_path:
        return Backbone(name, None, pretrained.load_from_file(name, weights_path))
    network, commit = pretrained.load_from_hub(name, revision)
    return Backbone(name, commit, network)
