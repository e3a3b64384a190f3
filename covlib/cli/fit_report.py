"""The report that `covlib fit` prints: the shift that it found, and the held-out accuracy."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from ..adapt import ShiftClassifier
from ..adapt.domains import make_domains
from ..io.formatting import format_class_values, format_names
from ..io.samples import Domain
from .fit_inputs import FitInputs

_FOLD_COUNT = 3
_MAX_FEATURES_SHOWN = 5
_MIN_DIVERGENCE_RATIO = 0.02  # To the largest divergence, for a feature to be shown.
_EXPLANATIONS = {
    "prior": "a change in the class prior",
    "offset": "a class prior, and an offset for each column",
    "gain": "a class prior, and an offset and a gain for each column",
}

# Fits to the source, and adapts to the given target features unless they are None.
FitFunction = Callable[[np.ndarray | None], ShiftClassifier]


def format_screening(classifier: ShiftClassifier, feature_names: Sequence[str]) -> list[str]:
    """Describe the features and the samples that the classifier left out."""
    notes = []
    if names := [feature_names[index] for index in classifier.ignored_features_.tolist()]:
        notes.append(f"Ignored features that are constant, an ID or a time: {format_names(names)}")
    if classifier.n_outliers_:
        notes.append(f"Left out source samples with a gross outlier: {classifier.n_outliers_:,}")
    return notes


def format_adaptation(classifier: ShiftClassifier, inputs: FitInputs, is_prior_given: bool) -> str:
    """Describe the shift that the classifier corrects, or its reason for not adapting."""
    if not classifier.adapted_:
        return f"Nothing was adapted, because {classifier.reason_}. The model is source-only."
    prior = zip(classifier.classes_.tolist(), classifier.class_mix_, strict=True)
    lines = [
        f"The shift is modeled as {_EXPLANATIONS[classifier.explanation_]}.",
        f"The target's {'given' if is_prior_given else 'estimated'} class prior is:",
        format_class_values({label: f"{probability:.1%}" for label, probability in prior}),
    ]
    if target := inputs.samples.get("target"):
        if classifier.explanation_ != "prior":
            lines += _format_largest_shifts(classifier, inputs)
        lines.append(
            f"Adaptation changed {classifier.n_changed_:,} of {len(target):,} predictions."
        )
    return "\n".join(lines)


def compute_means(classifier: ShiftClassifier, inputs: FitInputs) -> tuple[np.ndarray, np.ndarray]:
    """Return the source's mean under the target's class prior, and the target's mean."""
    class_indices = np.searchsorted(classifier.classes_, inputs.labels)
    domains = make_domains(
        inputs.features["source"], class_indices, inputs.features["target"], None
    )
    return domains.source_moments.mix(classifier.class_mix_).mean, domains.target_moments.mean


def _format_largest_shifts(classifier: ShiftClassifier, inputs: FitInputs) -> list[str]:
    """Tabulate the features with the largest divergence between the domains."""
    source_mean, target_mean = compute_means(classifier, inputs)
    mean_shift, divergence = target_mean - source_mean, classifier.divergence_
    feature_names = inputs.feature_names
    indices = np.argsort(-divergence, kind="stable")[:_MAX_FEATURES_SHOWN]
    indices = indices[divergence[indices] >= _MIN_DIVERGENCE_RATIO * divergence.max()]
    width = max(len(feature_names[index]) for index in indices)
    return [
        "The columns that moved most, with target = gain * source + offset:",
        f"  {'':<{width}}  {'mean shift':>10}  {'gain':>8}  {'offset':>10}  {'KL (nats)':>9}",
        *(
            f"  {feature_names[index]:<{width}}  {mean_shift[index]:>+10.4g}  "
            f"{classifier.gain_[index]:>8.3g}  {classifier.offset_[index]:>+10.4g}  "
            f"{divergence[index]:>9.2f}"
            for index in indices
        ),
    ]


def format_held_out_accuracy(
    inputs: FitInputs, source_only: np.ndarray, fit_classifier: FitFunction
) -> str:
    """Measure and describe the accuracy on the target, with and without adaptation.

    `source_only` holds the source-only model's predictions for the target.
    Samples that are unlabeled, or also in the source, are not scored.
    """
    target, target_features = inputs.samples["target"], inputs.features["target"]
    is_labeled = np.array([sample.label is not None for sample in target])
    is_in_source = _find_source_copies(inputs)
    is_scored = is_labeled & ~is_in_source
    if not is_scored.any():
        return "No accuracy is reported, as every labeled target sample is also in the source."

    labels = np.array([sample.label for sample in target], object)
    adapted = _predict_held_out(target, target_features, source_only, fit_classifier)
    source_only_correct = (source_only == labels)[is_scored]
    adapted_correct = (adapted == labels)[is_scored]
    corrected_count = np.sum(adapted_correct & ~source_only_correct)
    new_error_count = np.sum(source_only_correct & ~adapted_correct)

    report = (
        f"Accuracy on {is_scored.sum():,} held-out target samples: "
        f"{adapted_correct.mean():.1%} with adaptation, {source_only_correct.mean():.1%} without."
    )
    if excluded_count := np.sum(is_labeled & is_in_source):
        report += f" This excludes {excluded_count:,} that are also in the source."
    return (
        f"{report}\n  Adaptation corrected {corrected_count:,} errors and introduced "
        f"{new_error_count:,}."
    )


def _find_source_copies(inputs: FitInputs) -> np.ndarray:
    """Return a mask of the target's samples that are copies of the source's."""
    counts = Counter(sample.digest for sample in inputs.samples["source"])
    is_in_source = np.array([sample.digest in counts for sample in inputs.samples["target"]])
    # Rows of a few discrete columns coincide by chance, about as often as within the source.
    # Excluding those would score only the rare rows.
    chance_rate = sum(count for count in counts.values() if count > 1) / counts.total()
    if inputs.table and is_in_source.mean() < 2 * chance_rate:
        is_in_source[:] = False
    return is_in_source


def _predict_held_out(
    target: Domain, features: np.ndarray, source_only: np.ndarray, fit_classifier: FitFunction
) -> np.ndarray:
    """Predict each fold with a classifier adapted to the others, or use `source_only` if none exist.

    Duplicates share a fold, so no classifier has seen the sample that it predicts, even unlabeled.
    """
    _, unique_indices = np.unique([sample.digest for sample in target], return_inverse=True)
    folds = unique_indices % _FOLD_COUNT
    adapted = source_only.copy()
    for fold in np.unique(folds):
        is_held_out = folds == fold
        if not is_held_out.all():
            classifier = fit_classifier(features[~is_held_out])
            adapted[is_held_out] = classifier.predict(features[is_held_out])
    return adapted
