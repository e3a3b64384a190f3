"""Office-31 with a regularized MLP head: do the losses improve on that head, or on MCC?"""

from dataclasses import replace

from ..config import Fields, Hyperparameters, SearchRange
from ..planning.frozen_features_study import FrozenFeaturesStudy
from .office31 import HARD_TASKS, HEAD_FIELDS
from .stages import Runs, Tune
from .tuned_hyperparameters import TUNED_HYPERPARAMETERS

# Each loss keeps the options that were tuned with the unregularized head. The exception is the
# quotient, which uses the eps of airm because its own tuned eps is several times as slow.
_LOSS_OPTIONS: dict[str, Hyperparameters] = {
    "ridge_ot": {"kappa": 0.01},
    "scale_quotient": {"eps": 0.03},
    "airm": {"eps": 0.03},
    "mmd": {"bandwidth": 1.0},
    "dann": {"weight": 1.0},
}
_SUFFIXES = {
    "ridge_ot": ("", "+means", "+debias", "+classes"),
    "scale_quotient": ("", "+debias", "+classes"),
    "coral": ("", "+means", "+debias", "+classes"),
    "airm": ("", "+means", "+debias", "+classes"),
    "mmd": ("", "+debias", "+classes"),
    "lmmd": ("",),
}
_VARIANTS = [loss + suffix for loss, suffixes in _SUFFIXES.items() for suffix in suffixes]
_VARIANTS_WITH_MCC = [f"{method}+mcc" for method in _VARIANTS]
SCREENED_METHODS = "none", "mcc", "dann", "bures", "halves", *_VARIANTS, *_VARIANTS_WITH_MCC

# The first two trials are the grid, and the third extends it beyond the better one.
_RHO_RANGE = SearchRange((0.5, 1.5), low=0.03, high=30)
_SEARCH_SPACES = {method: {"rho": _RHO_RANGE} for method in SCREENED_METHODS[1:]} | {
    "mcc": {"mcc": SearchRange((2, 6), low=0.03, high=30)},
    "dann": {"reversal": SearchRange((0.5, 1.5), low=0.03, high=30)},
}
SCREENING = Tune(
    steps=300,
    trials=3,
    overrides=HARD_TASKS,
    search_spaces=_SEARCH_SPACES,
    fixed={method: _LOSS_OPTIONS.get(method.split("+")[0], {}) for method in SCREENED_METHODS},
)

# The best proposed loss and the best baseline on validation, first without MCC and then with it.
FINALISTS = "ridge_ot+classes", "mmd+classes", "scale_quotient+mcc", "lmmd+mcc"
CLOSED_FORM_METHODS = "source_classifier", "shift_classifier"
MAIN_METHODS = "none", "ridge_ot", "mmd", "mcc", *FINALISTS, *CLOSED_FORM_METHODS
OTHER_METHODS = "scale_quotient", "coral", "bures", "airm", "halves", "lmmd", "dann"
LABEL_SHIFTS: dict[str, Fields] = {
    "a third of the classes": {"target_classes": 10},
    "a long tail": {"target_tail": 0.05},
}

STRONG = FrozenFeaturesStudy(
    name="office31-strong",
    title="ResNet-18",
    fields=HEAD_FIELDS | {"model": "regularised"},
    arms=(*SCREENED_METHODS, *CLOSED_FORM_METHODS),
    stages=(
        SCREENING,
        Runs("main", range(4), (*MAIN_METHODS, *OTHER_METHODS)),
        Runs(
            "remixed",
            range(5),
            MAIN_METHODS,
            overrides=[HARD_TASKS | shift for shift in LABEL_SHIFTS.values()],
        ),
    ),
)

ON_RESNET50 = replace(
    STRONG,
    name="office31-strong-resnet50",
    title="ResNet-50",
    backbone="timm/resnet50.a1_in1k",
    arms=MAIN_METHODS,
    stages=(
        Runs("main", range(3), hyperparameters=TUNED_HYPERPARAMETERS["strong"], use_tuned=False),
    ),
)

# The (method, baseline) pairs for ResNet-18, specified before any test image was evaluated and
# Bonferroni-corrected together.
CONTRASTS = [
    ("ridge_ot", "none"),
    ("scale_quotient", "none"),
    ("ridge_ot+classes", "mcc"),
    ("scale_quotient+mcc", "mcc"),
    ("scale_quotient+mcc", "shift_classifier"),
]
