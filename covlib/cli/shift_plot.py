"""The figure that `covlib fit --plot` writes: both domains, before and after adaptation."""

import io
import warnings
from pathlib import Path

import numpy as np

from ..adapt import ShiftClassifier
from ..adapt.screening import find_inliers
from ..exceptions import CovlibError
from ..io.files import write_atomically
from ..io.formatting import escape_undecodable
from .fit_inputs import FitInputs
from .fit_report import compute_means
from .output_path import validate_output_path

_EXTENSIONS = ".png", ".svg", ".pdf"
_CREATOR = "covlib fit --plot"  # In the file's metadata. Only such a file is replaced.
_MAX_POINT_COUNT = 1000  # For each domain.
_CLASS_COLORS = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"
_OTHER_COLOR = "#999999"


def validate_plot_path(path: Path) -> None:
    """Raise CovlibError unless a plot can be written to `path`."""
    import matplotlib  # noqa: F401  # If it is missing, the command must fail before it fits.

    if path.suffix.lower() not in _EXTENSIONS:
        raise CovlibError(f"--plot must end in one of {', '.join(_EXTENSIONS)}; got {path}.")
    validate_output_path(
        path, lambda file: _CREATOR.encode() in file.read_bytes(), "an earlier plot", "--plot"
    )


def remove_shift(classifier: ShiftClassifier, inputs: FitInputs) -> np.ndarray:
    """Map the target to the source's units, by undoing the shift of the selected explanation."""
    target = inputs.features["target"]
    if classifier.explanation_ not in ("offset", "gain"):
        return target
    source_mean, target_mean = compute_means(classifier, inputs)
    centered = target - target_mean
    if classifier.explanation_ == "gain":
        centered /= np.where(classifier.gain_ > 0, classifier.gain_, 1)
    return source_mean + centered


def write_shift_plot(
    path: Path, classifier: ShiftClassifier, inputs: FitInputs, source_only_labels: np.ndarray
) -> None:
    """Draw both domains on the same two principal components, in two panels.

    Args:
        path: The file to write. Its extension selects the format.
        classifier: The classifier that was fitted to `inputs`.
        inputs: The source and the target.
        source_only_labels: The target's predicted classes without adaptation.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    source, source_labels, target = (
        inputs.features["source"],
        inputs.labels,
        inputs.features["target"],
    )
    target_labels = source_only_labels, classifier.predict(inputs.add_names(target))
    source_indices, target_indices = _sample_inliers(source), _sample_inliers(target)
    corrected = remove_shift(classifier, inputs)[target_indices]
    source_points, *target_points = _project(
        classifier, source[source_indices], target[target_indices], corrected
    )
    classes, counts = np.unique(source_labels, return_counts=True)
    frequent_classes = classes[np.argsort(-counts, kind="stable")].tolist()
    colors = dict(zip(frequent_classes, _CLASS_COLORS, strict=False))

    def get_colors(labels: np.ndarray) -> list[str]:
        return [colors.get(label, _OTHER_COLOR) for label in labels.tolist()]

    legend = {escape_undecodable(label): (color, "s") for label, color in colors.items()}
    if len(classes) > len(colors):
        legend["other classes"] = _OTHER_COLOR, "s"
    legend |= {"source, by label": ("#BBBBBB", "o"), "target, by prediction": ("#333333", "x")}
    titles = (
        "Before",
        f"After ({classifier.explanation_})" if classifier.adapted_ else "Not adapted",
    )

    buffer = io.BytesIO()
    # Class names are not TeX, and may have characters that the font lacks.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(11, 4.5), layout="constrained")
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        for axes, title, points, labels in zip(
            panels, titles, target_points, target_labels, strict=True
        ):
            source_colors = get_colors(source_labels[source_indices])
            axes.scatter(*source_points.T, c=source_colors, s=28, alpha=0.3, linewidths=0)
            target_colors = get_colors(labels[target_indices])
            axes.scatter(*points.T, c=target_colors, s=14, marker="x", linewidths=0.9)
            axes.set(title=title, xlabel="Principal component 1")
        panels[0].set_ylabel("Principal component 2")
        handles = [Line2D([], [], c=color, marker=mark, ls="") for color, mark in legend.values()]
        figure.legend(handles, list(legend), loc="outside right upper", frameon=False)
        figure.savefig(buffer, format=path.suffix[1:], dpi=130, metadata={"Creator": _CREATOR})
    write_atomically(path, buffer.getvalue())


def _sample_inliers(features: np.ndarray) -> np.ndarray:
    """Return the indices of a random subset of the samples that have no gross outlier."""
    indices = np.flatnonzero(find_inliers(features))
    return np.random.default_rng(0).permutation(indices)[:_MAX_POINT_COUNT]


def _project(
    classifier: ShiftClassifier, source: np.ndarray, target: np.ndarray, corrected: np.ndarray
) -> list[np.ndarray]:
    """Project all three onto the first two principal components of `source` and `target`."""
    from sklearn.utils.extmath import randomized_svd

    pooled = np.concatenate([source, target], dtype=float)
    center = pooled.mean(axis=0)
    deviation = pooled.std(axis=0)
    scale = np.ones_like(center) if classifier.embedding_ else 1 / np.where(deviation, deviation, 1)
    scale[classifier.ignored_features_] = 0
    _, _, components = randomized_svd((pooled - center) * scale, 2, random_state=0)
    components = np.pad(components, [(0, 2 - len(components)), (0, 0)])  # For one feature.
    return [(points - center) * scale @ components.T for points in (source, target, corrected)]
