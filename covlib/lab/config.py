"""The config of a run, which determines the run and is its key in the records.

The keys and values of a config are a stored format. Renaming one, or adding a default, detaches
the existing records from their study.
"""

import json
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

RECIPE = 1  # The version of the training code. Increment it if a run's results would change.

# reports/manual/records.md describes each stage. Some occur only in the records of retired studies.
Stage = Literal[
    "tune", "main", "longer", "gain", "sweep", "carry", "held", "carried", "defaults",
    "source_only", "remixed", "step", "losses", "wide", "options", "loop", "race", "high_rho",
    "backends", "tests", "unridged",
]  # fmt: skip
Split = Literal["validation", "development", "test"]

# A method's tunable values by name: its loss weight, its loss's options and the optimizer's.
Hyperparameters = dict[str, float]
# The hyperparameters that are top-level keys of a config. All others go into config["options"].
TRAINING_HYPERPARAMETERS = "lr", "weight_decay", "rho", "weight", "mcc"


class Fields(TypedDict, total=False):
    """The optional keys of a config, grouped by the code that reads them."""

    # The model.
    model: str  # The architecture. In a `ShiftClassifier` study, the pretrained backbone.
    width: int  # The feature dimension p.
    classes: int  # The number of classes. Absent means 10.
    apart: bool  # Whether BatchNorm uses separate statistics for each branch during training.
    gain: float  # If present, the target's channels have fixed scales exp(gain · N(0, 1)).
    head_start: int  # If present, the number of steps that trained the warm-start checkpoint.

    # The training loop.
    steps: int  # The number of optimizer steps.
    batch: int  # The number of samples in each of the two branches.
    lr: float  # The peak learning rate.
    weight_decay: float  # SGD's L2 penalty.
    rho: float  # The ratio of gradient norms, weighted loss over task, that sets the loss weight.
    on: Literal["parameters", "features"]  # Where rho compares gradients. Absent means features.
    weight: float  # If present, a fixed loss weight that replaces rho.
    mcc: float  # If present, the weight of minimum class confusion in the task loss.
    options: dict[str, float]  # The keyword arguments of the method's loss.

    # Every task.
    task: Literal["toy", "source", "views", "contrastive", "shift", "transfer", "real_shifts"]
    split: Split  # Which held-out samples are evaluated. With "real_shifts", which tasks.
    # The maximum number of evaluated samples. With "transfer", of samples read from each domain.
    held_out: int | None

    # The CIFAR-10 tasks: "source", "views", "contrastive" and "shift".
    held_from: int  # The index of the first evaluated image in the split. Absent means 0.
    corruption: str  # If present, the target's corruption. Evaluation then follows AdaBN.

    # The "transfer" task, on frozen features.
    pairs: list[list[str]]  # The [source, target] domain names of each task.
    target_classes: int  # If present, the number of classes that the target keeps.
    target_tail: float  # If present, the fraction of its samples that the rarest class keeps.

    # The "real_shifts" task.
    label_shift: bool  # Whether half of each target's classes keep a tenth of their samples.
    group: str  # If present, only the first task of this group runs.

    # The "toy" task.
    separation: float  # The standard deviation of the class centers.
    shift: float  # The standard deviation of the noise that only the target has.

    # The benchmarks and the CUDA tests.
    libraries: bool  # Whether third-party libraries are timed too.
    copies: int  # The number of noisy copies of the samples, in the retired stage "race".
    keywords: str  # The pytest marker expression that selects the tests.

    # Keys that only tell runs apart, for the records and the chapters.
    recipe: int  # The version of the code that measures the run.
    estimator: int  # `ShiftClassifier`'s ALGORITHM_VERSION, if the method uses it.
    source: str  # The hash of a user's loss. In the stage "tests", of the package's source.
    swept: str  # The hyperparameter that a sweep varies.
    alpha: float  # The exponent in tau ∝ width ** alpha.


class Config(Fields):
    """Everything that determines a run."""

    stage: Stage
    method: str
    seed: int


class RunResult(TypedDict):
    """The final metrics and the training curves of a run."""

    metrics: dict[str, Any]
    curves: dict[str, list[float]]


class SearchRange(NamedTuple):
    """A hyperparameter's initial grid, in trial order, and the bounds of its search."""

    grid: tuple[float, ...]
    low: float
    high: float


def make_config(
    stage: Stage,
    method: str,
    seed: int,
    hyperparameters: Hyperparameters | None = None,
    **fields: Unpack[Fields],
) -> Config:
    """Build a config. `fields` take precedence over `hyperparameters`."""
    config: Any = {"recipe": RECIPE, "stage": stage, "method": method, "seed": seed}
    if hyperparameters is not None:
        loss_options = {}
        for name, value in hyperparameters.items():
            if name in TRAINING_HYPERPARAMETERS:
                config[name] = value
            else:
                loss_options[name] = value
        config["options"] = loss_options
    return config | fields


def get_config_key(config: Config) -> str:
    """Return a canonical string for `config`, which ignores key order and equates 1 with 1.0."""
    with_floats = json.loads(json.dumps(config), parse_int=float)
    return json.dumps(with_floats, sort_keys=True)
