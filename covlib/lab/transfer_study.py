"""The Office-31 study, applied to a user's images, features or backbone."""

from dataclasses import replace
from pathlib import Path

from ..exceptions import CovlibError
from ..io import domains
from ..io.backbone import DEFAULT_BACKBONE_DIGEST, load_backbone
from ..io.samples import Domain
from ..paths import make_absolute
from .options import RunOptions
from .planning.frozen_features_study import FrozenFeaturesStudy
from .studies.office31 import OFFICE31
from .studies.stages import Runs
from .studies.tuned_hyperparameters import TUNED_HYPERPARAMETERS

MIN_SAMPLES_PER_DOMAIN = 4
MIN_SAMPLES_PER_SPLIT = 2
_LABELED_TARGET_STAGES = OFFICE31.stages[:3]  # The stages "tune", "main" and "carried".
_UNLABELED_TARGET_STAGES = (
    Runs("main", range(10), hyperparameters=TUNED_HYPERPARAMETERS["transfer"], use_tuned=False),
)


def on_images(
    source: str | Path | None = None,
    target: str | Path | None = None,
    weights: str | Path | None = None,
    backbone: str | None = None,
) -> FrozenFeaturesStudy:
    """Return the Office-31 study for other data or another backbone, and print the data's classes.

    Args:
        source: A directory of labeled images, with a subdirectory for each class, or a ``.npz``
            file with the arrays ``features`` and ``labels``. The default is Office-31.
        target: The domain to adapt to, in the same format, with the source's classes or unlabeled.
        weights: A file of backbone weights that replace the published ones.
        backbone: The name of a timm model. The default is ResNet-18.

    Returns:
        The study. Unless it equals ``office31``, its name contains a hash of the data and the
        backbone, and its records default to the subdirectory ``own``.

    Raises:
        CovlibError: If only one of ``source`` and ``target`` is given, if a domain is unreadable or
            too small, or if a labeled target shares a sample with the source.
    """
    weights_path = _parse_path(weights)
    study = replace(OFFICE31, weights=weights_path, backbone=backbone)
    source_path, target_path = _parse_path(source), _parse_path(target)
    if source_path and target_path:
        return _replace_domains(study, {"source": source_path, "target": target_path})
    if source_path or target_path:
        raise CovlibError(f"Pass both source and target, or neither; got {source=} and {target=}.")
    if weights_path or backbone:
        backbone_digest = load_backbone(weights_path, backbone).digest
        if backbone_digest != DEFAULT_BACKBONE_DIGEST:
            return replace(study, name=f"office31-{backbone_digest[:8]}", private=True)
    return study


def _parse_path(value: str | Path | None) -> Path | None:
    # papermill parses a directory named 2023 as an int.
    return None if value in (None, "") else make_absolute(str(value))


def _replace_domains(study: FrozenFeaturesStudy, paths: dict[str, Path]) -> FrozenFeaturesStudy:
    """Validate the domains at paths["source"] and paths["target"], and return `study` on them."""
    samples = domains.read_domains(paths)
    print(domains.format_summary(samples), flush=True)
    for name, domain in samples.items():
        if len(domain) < MIN_SAMPLES_PER_DOMAIN:
            raise CovlibError(
                f"{paths[name]} has {len(domain)} samples, and needs at least "
                f"{MIN_SAMPLES_PER_DOMAIN}."
            )
    is_labeled = bool(domains.get_classes(samples["target"]))
    if is_labeled:
        _check_no_overlap(samples, paths)
        _check_split_sizes(samples["target"], paths["target"])
    class_count = len(domains.get_classes(samples["source"]))
    study = replace(
        study,
        fields=study.fields | {"classes": class_count, "pairs": [["source", "target"]]},
        stages=_LABELED_TARGET_STAGES if is_labeled else _UNLABELED_TARGET_STAGES,
        domain_paths=paths,
        labelled=is_labeled,
        private=True,
    )
    hash_prefixes = [part[:8] for part in study.hash_data(RunOptions()).split("+")]
    return replace(study, name="-".join(["images", *hash_prefixes]))


def _check_no_overlap(samples: dict[str, Domain], paths: dict[str, Path]) -> None:
    """Raise CovlibError if a target sample is also in the source, which would leak its label."""
    source, target = samples["source"], samples["target"]
    source_locations = domains.get_identifiers(source, paths["source"])
    target_locations = domains.get_identifiers(target, paths["target"])
    source_digests = [sample.digest for sample in source]
    target_digests = [sample.digest for sample in target]
    source_by_digest = dict(zip(source_digests, source_locations, strict=True))
    duplicates = [
        (location, source_by_digest[digest])
        for digest, location in zip(target_digests, target_locations, strict=True)
        if digest in source_by_digest
    ]
    if duplicates:
        unit = domains.get_identifier_name(target)
        target_location, source_location = duplicates[0]
        raise CovlibError(
            f"{len(duplicates)} of the target's {unit}s are in the source too, so their labels "
            f"would leak into training. The target's {unit} {target_location} is a copy of the "
            f"source's {source_location}."
        )


def _check_split_sizes(target: Domain, path: Path) -> None:
    """Raise CovlibError if the validation or the test split of `target` is too small."""
    splits = [sample.split for sample in target]
    validation_count, test_count = splits.count("validation"), splits.count("test")
    if min(validation_count, test_count) < MIN_SAMPLES_PER_SPLIT:
        raise CovlibError(
            f"{path} is too small to split: it has {validation_count} validation and {test_count} "
            f"test samples, and needs at least {MIN_SAMPLES_PER_SPLIT} of each."
        )
