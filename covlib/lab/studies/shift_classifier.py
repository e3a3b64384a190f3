"""`shift-classifier`: ShiftClassifier against its source-only model and skada's adapters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations, product
from statistics import mean

from ...io import domains, pretrained
from ..config import Config, Fields, Hyperparameters, RunResult, get_config_key, make_config
from ..datasets import corrupted_features, office31_images
from ..datasets.cifar import load_cifar10
from ..datasets.office31_features import Features, load_office31_features
from ..options import PROFILES, RunOptions
from ..planning.frozen_features_study import SMOKE_SAMPLE_COUNT
from ..planning.search import search_hyperparameters
from ..runner.records import RecordIndex
from ..runner.study import Plan, Study
from ..training.alignment import Method
from ..training.classifiers import CLASSIFIERS, evaluate_classifier
from ..training.head_training import format_task_name
from .stages import ON_VALIDATION

LABEL_SHIFT_SEED_COUNT = 6
TRIAL_COUNT = 8
SKADA_METHODS = "skada_coral", "skada_subspace", "skada_linear_ot"

# The target's class priors.
ALL_CLASSES, THIRD_OF_CLASSES, LONG_TAIL = CLASS_PRIORS = "all classes", "a third", "long tail"

# The data sets of frozen features, and their config fields.
RESNET18, RESNET50, CIFAR = "Office-31, ResNet-18", "Office-31, ResNet-50", "corrupted CIFAR-10"
DATASET_FIELDS: dict[str, Fields] = {
    RESNET18: {"task": "transfer", "classes": 31, "model": pretrained.DEFAULT_BACKBONE},
    RESNET50: {"task": "transfer", "classes": 31, "model": "timm/resnet50.a1_in1k"},
    CIFAR: {"task": "shift", "classes": 10, "model": pretrained.DEFAULT_BACKBONE},
}


def get_target_fields(dataset: str, class_prior: str) -> Fields:
    """Return the config fields of a data set whose target has `class_prior`."""
    prior_fields: dict[str, Fields] = {
        ALL_CLASSES: {},
        THIRD_OF_CLASSES: {"target_classes": DATASET_FIELDS[dataset]["classes"] // 3},
        LONG_TAIL: {"target_tail": 0.05},
    }
    return DATASET_FIELDS[dataset] | prior_fields[class_prior]


@dataclass(frozen=True, kw_only=True)
class ClassifierStudy(Study):
    """Tunes each classifier on Office-31's validation images, then tests it on every data set."""

    def hash_data(self, run_options: RunOptions) -> str:
        office31_digest = domains.hash_domains(
            list(office31_images.read_office31(run_options.data_directory).values())
        )
        return f"{office31_digest[:16]}+{load_cifar10(run_options.data_directory).digest}"

    def plan(self, profile: str, records: RecordIndex) -> Plan:
        fields = DATASET_FIELDS[RESNET18] | _get_size_fields(profile) | ON_VALIDATION
        tuning_plan, best_hyperparameters = plan_tuning(
            CLASSIFIERS, TRIAL_COUNT, fields, profile, records
        )
        test_configs = list(_plan_tests(profile, best_hyperparameters))
        if None in best_hyperparameters.values():  # No test image is scored until tuning ends.
            return tuning_plan + [None] * len(test_configs)
        return [*tuning_plan, *test_configs]

    def prepare_data(self, run_options: RunOptions) -> None:
        """Compute the missing features, on every core. The smoke profile computes its own few."""
        if run_options.profile != "smoke":
            for dataset in _get_datasets(run_options.profile):
                load_tasks(DATASET_FIELDS[dataset], run_options)

    def execute(self, config: Config, run_options: RunOptions) -> RunResult:
        task_metrics = {}
        for name, (source, target) in load_tasks(config, run_options).items():
            run_options.check_deadline()
            task_metrics[name] = evaluate_classifier(source, target, config)
        accuracy = mean(metrics["accuracy"] for metrics in task_metrics.values())
        return {"metrics": {"accuracy": accuracy, "tasks": task_metrics}, "curves": {}}


def plan_tuning(
    classifiers: dict[str, Method],
    max_trials: int,
    fields: Fields,
    profile: str,
    records: RecordIndex,
) -> tuple[Plan, dict[str, Hyperparameters | None]]:
    """Return the tuning trials, and each method's best hyperparameters (None until it is tuned)."""
    plan: Plan = []
    best_hyperparameters = {}
    for method, classifier in classifiers.items():
        if method in SKADA_METHODS and profile != "full":
            continue
        make_trial = partial(make_config, "tune", method, 0, **fields | classifier.config_fields)
        trial_count = (
            min(max_trials, PROFILES[profile].max_trials) if classifier.search_ranges else 1
        )
        candidates, best_hyperparameters[method] = search_hyperparameters(
            classifier.search_ranges,
            trial_count,
            partial(_get_recorded_accuracy, records, make_trial),
        )
        plan += map(make_trial, candidates)
        plan += [None] * (trial_count - len(candidates))
    return plan, best_hyperparameters


def _get_recorded_accuracy(
    records: RecordIndex,
    make_trial: Callable[[Hyperparameters], Config],
    hyperparameters: Hyperparameters,
) -> float | None:
    """Return the accuracy of the trial with `hyperparameters`, or None if it has not run."""
    record = records.get(get_config_key(make_trial(hyperparameters)))
    return record["metrics"]["accuracy"] if record else None


def _plan_tests(
    profile: str, best_hyperparameters: dict[str, Hyperparameters | None]
) -> Iterator[Config]:
    """Yield each method's config for each data set, class prior and seed."""
    datasets = _get_datasets(profile)
    # The seed only selects the target's subset under label shift, so ALL_CLASSES has one run.
    targets = list(product(datasets, [ALL_CLASSES], [0]))
    for seed in range(min(LABEL_SHIFT_SEED_COUNT, PROFILES[profile].max_seeds)):
        targets += product(datasets, [THIRD_OF_CLASSES, LONG_TAIL], [seed])

    for dataset, class_prior, seed in targets:
        fields = get_target_fields(dataset, class_prior) | _get_size_fields(profile)
        fields["split"] = "test"
        for method, hyperparameters in best_hyperparameters.items():
            # At ResNet-50's 2,048 features, each tuned baseline takes minutes per seed.
            if (
                dataset == RESNET50
                and class_prior != ALL_CLASSES
                and CLASSIFIERS[method].search_ranges
            ):
                continue
            method_fields = fields | CLASSIFIERS[method].config_fields
            yield make_config("main", method, seed, hyperparameters, **method_fields)


def _get_datasets(profile: str) -> list[str]:
    return list(DATASET_FIELDS) if profile == "full" else [RESNET18]


def _get_size_fields(profile: str) -> Fields:
    return {"held_out": SMOKE_SAMPLE_COUNT} if profile == "smoke" else {}


def load_tasks(fields: Fields, run_options: RunOptions) -> dict[str, tuple[Features, Features]]:
    """Load the source and target features of each transfer task of a config, by task name."""
    if fields["task"] == "shift":
        features = corrupted_features.load_cifar10_features(
            run_options.data_directory, run_options.device, run_options.deadline
        )
        domain_pairs = [
            (corrupted_features.SOURCE_DOMAIN, name) for name in corrupted_features.TARGET_DOMAINS
        ]
    else:
        max_image_count = fields.get("held_out")
        features = load_office31_features(
            fields["model"],
            run_options.data_directory,
            run_options.device,
            run_options.deadline,
            max_image_count,
        )
        domain_pairs = list(permutations(features, 2))
        if max_image_count:
            domain_pairs = domain_pairs[:1]
    return {
        format_task_name(source, target): (features[source], features[target])
        for source, target in domain_pairs
    }


SHIFT_CLASSIFIER = ClassifierStudy(name="shift-classifier", title="ShiftClassifier")
