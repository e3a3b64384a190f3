"""Classifiers on frozen features that need no training loop, and their evaluation on a target.

Each `predict_*` function takes the source features `X`, the source labels `y`, the unlabeled
`X_target` and its hyperparameters. It returns class probabilities for `X_target`.
"""

from typing import Any

import numpy as np
import torch
from scipy.linalg import solve
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from ...adapt import ALGORITHM_VERSION, ShiftClassifier
from ...exceptions import CovlibError
from ..config import Config, Fields, SearchRange
from ..datasets.label_shift import sample_label_shift
from ..datasets.office31_features import Features
from .alignment import Method
from .metrics import pack_correctness


def predict_source_only(X: np.ndarray, y: np.ndarray, X_target: np.ndarray) -> np.ndarray:
    """Predict with a ShiftClassifier that is fitted without the target."""
    return ShiftClassifier().fit(X, y).predict_proba(X_target)


def predict_shift_classifier(X: np.ndarray, y: np.ndarray, X_target: np.ndarray) -> np.ndarray:
    """Predict with a ShiftClassifier that is adapted to the target."""
    return ShiftClassifier().fit(X, y, X_target).predict_proba(X_target)


def _compute_lda_scores(X: np.ndarray, one_hot: np.ndarray, X_target: np.ndarray) -> np.ndarray:
    """Project `X_target` on each class's normalized discriminant direction of ridge LDA."""
    class_means = normalize(one_hot.T, "l1") @ X
    residuals = X - class_means[one_hot.argmax(1)]
    scatter = residuals.T @ residuals
    scatter[np.diag_indices_from(scatter)] += scatter.diagonal().mean()
    directions = solve(scatter, class_means.T, assume_a="pos")
    return X_target @ directions / np.sqrt((class_means.T * directions).sum(0))


def _select_confident(scores: np.ndarray, fraction: float) -> np.ndarray:
    """Return the indices of the `fraction` of each predicted class with the largest margins."""
    runner_up, best = np.sort(scores)[:, -2:].T
    by_margin = np.argsort(-(best - runner_up))
    predictions = scores.argmax(1)
    selected = []
    for label in range(scores.shape[1]):
        members = by_margin[predictions[by_margin] == label]
        selected.append(members[: int(np.ceil(fraction * len(members)))])
    return np.concatenate(selected)


def predict_self_training(X: np.ndarray, y: np.ndarray, X_target: np.ndarray) -> np.ndarray:
    """Center each domain, and refit LDA on a growing fraction of pseudo-labeled target samples."""
    X, X_target = (domain - domain.mean(0) for domain in (normalize(X), normalize(X_target)))
    one_hot = np.eye(y.max() + 1, dtype=X.dtype)
    scores = _compute_lda_scores(X, one_hot[y], X_target)
    for fraction in np.arange(1, 9) / 8:
        selected = _select_confident(scores, fraction)
        labels = np.r_[y, scores.argmax(1)[selected]]
        scores = _compute_lda_scores(np.r_[X, X_target[selected]], one_hot[labels], X_target)
    return one_hot[scores.argmax(1)]


def _build_logistic_regression(C: float) -> LogisticRegression:
    return LogisticRegression(alpha=1 / C, max_iter=500)


def predict_logistic(X: np.ndarray, y: np.ndarray, X_target: np.ndarray, C: float) -> np.ndarray:
    """Predict with logistic regression on L2-normalized features, fitted without the target."""
    return _build_logistic_regression(C).fit(normalize(X), y).predict_proba(normalize(X_target))


def _import_skada() -> Any:
    try:
        import skada
    except ModuleNotFoundError as error:
        raise CovlibError(
            "The full profile compares with skada. Run: pip install skada. On Python 3.15 that "
            "compiles its dependency POT, which has wheels for 3.14."
        ) from error
    return skada


def _predict_with_adapter(
    adapter: Any, X: np.ndarray, y: np.ndarray, X_target: np.ndarray, C: float
) -> np.ndarray:
    """Predict with a skada adapter followed by logistic regression, on L2-normalized features."""
    pipeline = _import_skada().make_da_pipeline(adapter, _build_logistic_regression(C))
    features = normalize(np.r_[X, X_target])
    # skada marks target samples with a negative domain and the label -1.
    sample_domain = np.repeat([1, -2], [len(X), len(X_target)])
    pipeline.fit(features, np.r_[y, np.full(len(X_target), -1)], sample_domain=sample_domain)
    return pipeline.predict_proba(features[len(X) :])


def predict_skada_coral(
    X: np.ndarray, y: np.ndarray, X_target: np.ndarray, C: float, shrinkage: float
) -> np.ndarray:
    """Predict after skada's CORAL. `shrinkage` is the ridge divided by the mean variance."""
    adapter = _import_skada().CORALAdapter(reg=shrinkage / (1 + shrinkage))
    return _predict_with_adapter(adapter, X, y, X_target, C)


def predict_skada_subspace(
    X: np.ndarray, y: np.ndarray, X_target: np.ndarray, C: float, components: float
) -> np.ndarray:
    """Predict after skada's subspace alignment, with at most `components` dimensions."""
    component_count = min(int(components), *X.shape, len(X_target))
    adapter = _import_skada().SubspaceAlignmentAdapter(component_count, 0)
    return _predict_with_adapter(adapter, X, y, X_target, C)


def predict_skada_linear_ot(
    X: np.ndarray, y: np.ndarray, X_target: np.ndarray, C: float, ridge: float
) -> np.ndarray:
    """Predict after skada's linear OT mapping. `ridge` is relative to a feature's mean square."""
    adapter = _import_skada().LinearOTMappingAdapter(reg=ridge / X.shape[1])
    return _predict_with_adapter(adapter, X, y, X_target, C)


_C_RANGE = SearchRange((10, 100), low=0.1, high=1e4)
_RIDGE_RANGE = SearchRange((0.3, 3), low=1e-3, high=1e3)
_VERSION_FIELDS: Fields = {"estimator": ALGORITHM_VERSION}
# The methods of the study "shift-classifier". `methods.METHODS` reuses the first two.
CLASSIFIERS = {
    "none": Method(
        "source only",
        "closed",
        "#BBBBBB",
        predict_proba=predict_source_only,
        config_fields=_VERSION_FIELDS,
    ),
    "shift_classifier": Method(
        "ShiftClassifier",
        "closed",
        "#661100",
        predict_proba=predict_shift_classifier,
        config_fields=_VERSION_FIELDS,
    ),
    "self_training": Method("plain self-training", "closed", predict_proba=predict_self_training),
    "logistic": Method(
        "logistic regression",
        "closed",
        search_ranges={"C": _C_RANGE},
        predict_proba=predict_logistic,
    ),
    "skada_coral": Method(
        "skada: CORAL",
        "closed",
        search_ranges={"C": _C_RANGE, "shrinkage": _RIDGE_RANGE},
        predict_proba=predict_skada_coral,
    ),
    "skada_subspace": Method(
        "skada: subspace alignment",
        "closed",
        search_ranges={"C": _C_RANGE, "components": SearchRange((64, 256), low=16, high=480)},
        predict_proba=predict_skada_subspace,
    ),
    "skada_linear_ot": Method(
        "skada: linear OT",
        "closed",
        search_ranges={"C": _C_RANGE, "ridge": _RIDGE_RANGE},
        predict_proba=predict_skada_linear_ot,
    ),
}


def evaluate_classifier(source: Features, target: Features, config: Config) -> dict[str, Any]:
    """Fit the config's classifier on one pair of domains, and score it on the config's split.

    The classifier sees, without labels, every target sample that remains under the label shift.
    The metrics are percentages. `mix_error` is the total variation distance between the predicted
    and the true class prior, and `correct` and `scored` are packed masks over the test split.
    """
    predict_proba = CLASSIFIERS[config["method"]].predict_proba
    assert predict_proba is not None
    in_split = target.validation == (config["split"] == "validation")
    is_kept = sample_label_shift(torch.tensor(target.labels), config).numpy()
    probabilities = predict_proba(
        source.features, source.labels, target.features[is_kept], **config["options"]
    )
    is_scored = in_split & is_kept
    is_correct = np.zeros_like(is_kept)
    is_correct[is_kept] = probabilities.argmax(1) == target.labels[is_kept]
    accuracy = 100 * float(is_correct[is_scored].mean())
    if config["split"] != "test":
        return {"accuracy": accuracy}

    probabilities, labels = probabilities[in_split[is_kept]], target.labels[is_scored]
    class_prior = np.bincount(labels, minlength=probabilities.shape[1]) / len(labels)
    return {
        "accuracy": accuracy,
        "confidence": 100 * float(probabilities.max(1).mean()),
        "mix_error": 50 * float(np.abs(probabilities.mean(0) - class_prior).sum()),
        "correct": pack_correctness(torch.from_numpy(is_correct[in_split])),
        "scored": pack_correctness(torch.from_numpy(is_scored[in_split])),
    }
