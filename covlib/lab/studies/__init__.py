"""The registry of studies. To add one, declare it in a module here and list it in `_ALL`."""

from ...exceptions import CovlibError
from ..runner.study import Study
from . import (
    channel_scales,
    cifar10_finetune,
    cifar10_resnet18,
    cifar10_small,
    classifier_shifts,
    office31,
    office31_strong,
    shift_classifier,
    speed,
    width_scaling,
)

_ALL: list[Study] = [
    speed.SPEED,
    *cifar10_small.STUDIES,
    cifar10_finetune.VIEWS,
    cifar10_finetune.SHIFT,
    *cifar10_resnet18.GPU_STUDIES,
    office31.OFFICE31,
    office31_strong.STRONG,
    office31_strong.ON_RESNET50,
    width_scaling.WIDTH_SCALING,
    channel_scales.CHANNEL_SCALES,
    shift_classifier.SHIFT_CLASSIFIER,
    classifier_shifts.CLASSIFIER_SHIFTS,
]
STUDIES = {study.name: study for study in _ALL}


def get_study(study: str | Study) -> Study:
    """Return the registered study with this name. A `Study` is returned unchanged.

    Raises:
        CovlibError: If no study has the name.
    """
    if not isinstance(study, str):
        return study
    if study not in STUDIES:
        raise CovlibError(
            f"There is no study named {study!r}. The studies are {', '.join(STUDIES)}."
        )
    return STUDIES[study]
