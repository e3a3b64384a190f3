"""`covlib fit` and `covlib predict`. They import torch only for images, and pandas only for tables."""

import sys
import warnings
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from .. import saved
from ..adapt import ShiftClassifier
from ..exceptions import CovlibError
from ..io import csv_output, domains
from ..io.batches import IDENTIFIER_NAMES, Batch, ReadOptions
from ..io.formatting import escape_undecodable, format_names
from . import fit_report, shift_plot
from .fit_inputs import FitInputs, read_fit_inputs
from .output_path import validate_output_path

_CSV_HEADERS = {name: f"{name},class,probability" for name in IDENTIFIER_NAMES}


def run_fit(
    out: Path,
    target_prior: Sequence[Sequence[tuple[str, float]]],
    plot: Path | None,
    **input_options: Any,
) -> None:
    """Fit a classifier to the source, adapt it to the target if there is one, and save it to `out`.

    The target's labels are used only to report the accuracy. See `read_fit_inputs` for the inputs.
    """
    validate_output_path(out, saved.is_model_file, "a covlib model")
    if plot:
        shift_plot.validate_plot_path(plot)
        if plot.resolve() == out.resolve():
            raise CovlibError(f"--plot and --out are both {plot}.")
        if not (input_options["target"] or input_options["domain_column"]):
            raise CovlibError("--plot needs a target.")
    inputs = read_fit_inputs(**input_options)
    source, target = inputs.samples["source"], inputs.samples.get("target", [])
    target_features = inputs.features.get("target")
    prior = _resolve_prior(list(chain(*target_prior)), domains.get_classes(source))

    with warnings.catch_warnings(record=True) as caught_warnings:
        classifier = _fit_classifier(inputs, target_features, prior, use_names=True)
    for warning in caught_warnings:
        print(f"Warning: {warning.message}", file=sys.stderr)
    saved.save(saved.Model(classifier, inputs.backbone, inputs.table), out)

    notes = fit_report.format_screening(classifier, inputs.feature_names)
    if target or prior:
        notes.append(fit_report.format_adaptation(classifier, inputs, bool(prior)))
    for note in notes:
        print(note, flush=True)

    def refit_classifier(features: np.ndarray | None) -> ShiftClassifier:
        with warnings.catch_warnings(action="ignore"):  # They were printed for the first fit.
            return _fit_classifier(inputs, features, None if features is None else prior)

    has_target_labels = bool(domains.get_classes(target))
    if target_features is not None and (has_target_labels or plot):
        source_only_labels = refit_classifier(None).predict(target_features)
        if has_target_labels:
            print(fit_report.format_held_out_accuracy(inputs, source_only_labels, refit_classifier))
        if plot:
            shift_plot.write_shift_plot(plot, classifier, inputs, source_only_labels)
            print(f"Plotted the shift in {escape_undecodable(plot)}")
    suffix = f", with the backbone {inputs.backbone.name}" if inputs.backbone else ""
    print(f"Saved {escape_undecodable(out)}{suffix}")


def run_predict(model_path: Path, input_path: Path, out: Path | None, **options: Any) -> None:
    """Write each sample's predicted class and its probability as CSV, to `out` or to stdout."""
    if out:
        validate_output_path(out, _is_predictions_file, "a file of predictions")
    model = saved.load(model_path)
    print_note = partial(print, file=sys.stderr)
    batches = model.predict_batches(input_path, ReadOptions(**options), print_note)
    sample_count = 0

    def generate_csv_chunks() -> Iterator[str]:
        nonlocal sample_count
        for batch, probabilities in batches:
            # The header waits for the first batch, so that invalid input produces no output.
            if sample_count == 0:
                yield f"{_CSV_HEADERS[batch.identifier_name]}\n"
            sample_count += len(probabilities)
            yield _format_predictions(batch, probabilities, model.classifier.classes_)

    if out:
        csv_output.write_csv_chunks(out, generate_csv_chunks())
        print_note(f"Wrote {sample_count:,} predictions to {escape_undecodable(out)}")
    else:
        for chunk in generate_csv_chunks():
            sys.stdout.write(chunk)


COMMANDS: dict[str, Callable[..., None]] = {"fit": run_fit, "predict": run_predict}


def _resolve_prior(
    pairs: Sequence[tuple[str, float]], classes: Sequence[Any]
) -> dict[Any, float] | None:
    """Return the shares of --target-prior by class, or None if there are none."""
    if not pairs:
        return None
    class_by_name = {str(label): label for label in classes}
    prior = {}
    for name, share in pairs:
        if name not in class_by_name:
            raise CovlibError(
                f"--target-prior names {name!r}, and the classes are {format_names(classes, 20)}."
            )
        if class_by_name[name] in prior:
            raise CovlibError(f"--target-prior names {name!r} twice.")
        prior[class_by_name[name]] = share
    total = sum(prior.values())
    if total == 0 or (total < 0.98 and len(prior) < len(classes)):
        raise CovlibError(
            f"The shares of --target-prior sum to {total:g}. Name every class that the target has."
        )
    return prior


def _fit_classifier(
    inputs: FitInputs,
    target: np.ndarray | None,
    prior: dict[Any, float] | None,
    use_names: bool = False,
) -> ShiftClassifier:
    """Fit to the source of `inputs`. With `use_names`, the classifier gets a table's column names."""
    source = inputs.features["source"]
    if use_names:
        source, target = inputs.add_names(source), inputs.add_names(target)
    try:
        return ShiftClassifier().fit(source, inputs.labels, target=target, target_prior=prior)
    except ValueError as error:
        raise CovlibError(f"Cannot fit to {inputs.source_name}: {error}") from error


def _is_predictions_file(path: Path) -> bool:
    """Return whether `path` starts with one of the headers that `predict` writes."""
    with path.open("rb") as file:
        header = file.readline(100).removeprefix(BOM_UTF8).rstrip()
    return header.decode(errors="replace") in _CSV_HEADERS.values()


def _format_predictions(batch: Batch, probabilities: np.ndarray, classes: np.ndarray) -> str:
    """Return a CSV row for each sample: its identifier, predicted class and probability."""
    labels = classes[probabilities.argmax(axis=1)].tolist()
    confidences = probabilities.max(axis=1).astype(float).round(4).tolist()
    return csv_output.format_csv(zip(batch.identifiers, labels, confidences, strict=True))
