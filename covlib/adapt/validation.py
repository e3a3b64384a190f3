"""Conversion and validation of the arguments of `ShiftClassifier.fit`."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets

from .domains import Domains
from .labels import validate_source_labels
from .moments import compute_divergence

# An embedding's values on the two sides may differ by this factor. A larger one means a missed step.
MAX_MAGNITUDE_RATIO = 5
# In nats: an offset of two standard deviations, in most columns.
MAX_SCALED_DIVERGENCE = 2
_PIPELINE_HINT = (
    "Preprocess both alike: a Pipeline transforms target only if it is built with "
    "transform_input=['target']."
)


def convert_tensor(values: Any) -> Any:
    """Convert a tensor of any device and precision to an array. Return other values unchanged."""
    torch = sys.modules.get("torch")  # A caller who has a tensor has imported torch.
    if torch is None or not isinstance(values, torch.Tensor):
        return values
    is_half = values.is_floating_point() and values.itemsize < 4
    return (values.float() if is_half else values).numpy(force=True)


def convert_labels(y: Any) -> np.ndarray | None:
    """Return `y` as an array of its own dtype. Raise ValueError if a label is missing."""
    if y is None:
        return None  # validate_data raises scikit-learn's standard error.
    if isinstance(y, list | tuple) and len({isinstance(label, str) for label in y}) > 1:
        y = np.fromiter(y, object)  # NumPy would convert all of them to strings.
    if hasattr(y, "iloc") and y.shape[1:] == (1,):
        y = y.iloc[:, 0]  # A pandas DataFrame would convert a nullable dtype to object.
    labels = np.asanyarray(convert_tensor(y))  # validate_data would make nullable dtypes float.
    validate_source_labels(labels.ravel().tolist(), "y")
    return labels


def encode_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes, and each sample's index among them."""
    if y.dtype.kind == "f":
        check_classification_targets(y)  # Rejects a regression target.
    if y.dtype != object:
        return np.unique(y, return_inverse=True)
    classes = list(dict.fromkeys(y))
    with suppress(TypeError):  # Labels that cannot be sorted stay in order of first occurrence.
        classes = sorted(classes)
    indices = {label: index for index, label in enumerate(classes)}
    return np.fromiter(classes, object), np.array([indices[label] for label in y])


def convert_prior(target_prior: Any, classes: np.ndarray) -> np.ndarray:
    """Return `target_prior` as probabilities in the order of `classes`, or raise ValueError."""
    if hasattr(target_prior, "iloc"):  # A pandas Series, as from value_counts, is keyed by class.
        target_prior = target_prior.to_dict()
    if isinstance(target_prior, Mapping):
        known = list(classes)
        if unknown := [label for label in target_prior if label not in known]:
            raise ValueError(f"target_prior has the class {unknown[0]!r}, which is not in y.")
        target_prior = [target_prior.get(label, 0) for label in known]
    message = (
        f"target_prior must hold a finite, nonnegative number for each of the {len(classes)} "
        f"classes, with a positive sum; got {target_prior!r}."
    )
    try:
        weights = np.asarray(convert_tensor(target_prior), float)
    except (TypeError, ValueError) as error:
        raise ValueError(message) from error
    if weights.shape != classes.shape or weights.min() < 0 or not 0 < weights.sum() < np.inf:
        raise ValueError(message)
    # An absent class gets the smallest positive probability, so that its logit is finite.
    return np.maximum(weights / weights.sum(), np.finfo(float).tiny)


def validate_embedding_magnitude(domains: Domains) -> None:
    """Raise ValueError if one side's embeddings are many times the size of the other's."""
    source = domains.source_moments.mix(domains.source_moments.prior)
    source_size, target_size = (
        np.sqrt(np.square(side.mean) + side.variance)[domains.is_used].mean()
        for side in (source, domains.target_moments)
    )
    if 0 < MAX_MAGNITUDE_RATIO * min(source_size, target_size) < max(source_size, target_size):
        raise ValueError(
            f"The values of target are {target_size / source_size:.2g} times the size of those "
            f"of X. {_PIPELINE_HINT}"
        )


def warn_if_scaler_was_skipped(domains: Domains, column_names: Sequence[Any]) -> None:
    """Warn if the source is the output of a scaler, and most columns of the target are far from it.

    That is a valid shift, which a gain corrects. But if a Pipeline skipped the scaler only in
    `fit`, it applies the scaler in `predict`, and the correction then does harm.
    """
    source, target, is_used = domains.source, domains.target_moments, domains.is_used
    moments = domains.source_moments.mix(domains.source_moments.prior)
    is_standardized = (np.abs(moments.mean) < 1e-3) & (np.abs(moments.variance - 1) < 0.05)
    spans_unit_interval = np.isclose(source.min(0), 0, atol=1e-6) & np.isclose(source.max(0), 1)
    if not is_used.any() or not (is_standardized | spans_unit_interval)[is_used].all():
        return
    divergence = np.where(is_used, compute_divergence(moments, target), 0)
    if np.median(divergence[is_used]) > MAX_SCALED_DIVERGENCE:
        column = int(divergence.argmax())
        warnings.warn(
            f"X is scaled, but target seems not to be: column {column_names[column]!r} has the "
            f"mean {target.mean[column]:.3g} and the standard deviation "
            f"{target.variance[column] ** 0.5:.3g} in target. {_PIPELINE_HINT}",
            stacklevel=3,
        )
