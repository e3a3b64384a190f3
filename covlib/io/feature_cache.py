"""A cache of image features, in memory and on disk."""

import io
from pathlib import Path

import numpy as np

from .files import write_atomically


class FeatureCache:
    """One backbone's feature vectors by image key, stored as one `.npy` file for each image."""

    def __init__(self, directory: Path, width: int) -> None:
        self.directory = directory
        self.width = width
        self._vectors: dict[str, np.ndarray] = {}

    def get_vector(self, key: str) -> np.ndarray | None:
        """Return the cached vector, or None if it is missing or its file is corrupt."""
        if key not in self._vectors:
            try:
                vector = np.load(self._get_path(key))
            except Exception:  # NumPy's parser raises many types on a corrupt header.
                return None
            if not self._is_valid(vector):
                return None
            self._vectors[key] = vector
        return self._vectors[key]

    def store_vector(self, key: str, vector: np.ndarray) -> None:
        """Add `vector` to the cache. There is no fsync, since a corrupt file is only a cache miss."""
        buffer = io.BytesIO()
        np.save(buffer, vector)
        write_atomically(self._get_path(key), buffer.getvalue(), durable=False)
        self._vectors[key] = vector

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}.npy"

    def _is_valid(self, vector: np.ndarray) -> bool:
        if vector.shape != (self.width,) or vector.dtype != np.float32:
            return False
        return bool(np.isfinite(vector).all())
