"""Synthetic tables with numeric, text, ID and date columns, and empty cells."""

import numpy as np
import pandas as pd

CLASSES = np.array(["ash", "birch", "cèdre"])


def make_table(seed, is_shifted=False, row_count=150):
    """Return a labeled table. The shift is `mass * 2 + 300` and `height + 5`."""
    generator = np.random.default_rng(seed)
    class_indices = np.arange(row_count) % 3
    values = 4 * np.eye(3)[class_indices] + generator.normal(size=(row_count, 3))
    soil_indices = np.where(generator.random(row_count) < 0.5, class_indices, 0)
    table = pd.DataFrame(
        {
            "tree_id": [f"{seed}{index:04}" for index in range(row_count)],
            "height": values[:, 0] + 10 + 5 * is_shifted,
            "mass": (100 * values[:, 1] + 1000) * (1 + is_shifted) + 300 * is_shifted,
            "tilt": values[:, 2],
            "soil": np.array(["clay", "loam, wet", "sand"])[soil_indices],
            "seen": pd.date_range("2024-01-01", periods=row_count, freq="h").astype(str),
            "species": CLASSES[class_indices],
        }
    ).round(2)
    table.loc[[4, 11], "tilt"] = np.nan
    return table
