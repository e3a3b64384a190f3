import numpy as np
import pandas as pd
import pytest

from covlib.lab.config import get_config_key, make_config
from covlib.lab.datasets.office31_features import Features
from covlib.lab.reporting.classifier_results import compare_classifiers
from covlib.lab.studies import shift_classifier as study
from covlib.lab.training import classifiers
from covlib.lab.training.metrics import unpack_correctness


def make_domain(seed, offset=0.0, sample_count=620):
    """Return Gaussian features of 31 classes, translated in proportion to `offset`."""
    rng, labels = np.random.default_rng(seed), np.arange(sample_count) % 31
    features = (
        1
        + 3 * np.eye(40)[labels]
        + rng.normal(size=(sample_count, 40))
        + offset * np.cos(range(40))
    )
    return Features(np.float32(features), labels, rng.random(sample_count) < 0.3, "")


def make_classifier_config(
    method, class_prior=study.ALL_CLASSES, seed=0, split="test", **hyperparameters
):
    return make_config(
        "main",
        method,
        seed,
        hyperparameters,
        split=split,
        **study.get_target_fields(study.RESNET18, class_prior),
    )


def test_plan_has_no_test_run_until_tuning_ends():
    plan, records = [None], {}
    while None in plan:
        plan = study.SHIFT_CLASSIFIER.plan("full", records)
        assert None not in plan or {run["split"] for run in plan if run} == {"validation"}
        records |= {get_config_key(run): {"metrics": {"accuracy": 50.0}} for run in plan if run}
    assert {run["split"] for run in plan if run["stage"] == "main"} == {"test"}


def test_validation_score_ignores_test_labels():
    source, target = make_domain(0), make_domain(1, 0.5)
    masked_target = target._replace(labels=np.where(target.validation, target.labels, 0))
    run = make_classifier_config("shift_classifier", split="validation")
    assert classifiers.evaluate_classifier(
        source, masked_target, run
    ) == classifiers.evaluate_classifier(source, target, run)


def test_label_shift_scores_only_the_retained_classes():
    source, target = make_domain(0), make_domain(1, 0.5)
    result = classifiers.evaluate_classifier(
        source, target, make_classifier_config("none", study.THIRD_OF_CLASSES)
    )
    scored, labels = unpack_correctness(result["scored"]) > 0, target.labels[~target.validation]
    assert len(set(labels[scored])) == 10
    assert not set(labels[scored]) & set(labels[~scored])
    probabilities = classifiers.predict_source_only(source.features, source.labels, target.features)
    correct = (probabilities.argmax(1) == target.labels)[~target.validation]
    assert result["accuracy"] == pytest.approx(100 * correct[scored].mean())
    assert np.array_equal(unpack_correctness(result["correct"]), correct & scored)


@pytest.mark.parametrize("method", ["self_training", "skada_coral", "skada_linear_ot"])
def test_adapting_baselines_correct_an_offset(method, request):
    if method in study.SKADA_METHODS:
        request.getfixturevalue("require_skada")
    source, target = make_domain(0), make_domain(1, 1.2)
    hyperparameters = {
        name: search_range.grid[0]
        for name, search_range in classifiers.CLASSIFIERS[method].search_ranges.items()
    }
    adapted = classifiers.evaluate_classifier(
        source, target, make_classifier_config(method, **hyperparameters)
    )
    unadapted = classifiers.evaluate_classifier(
        source, target, make_classifier_config("logistic", C=10)
    )
    assert adapted["accuracy"] > unadapted["accuracy"] + 10


@pytest.mark.parametrize("class_prior", [study.ALL_CLASSES, study.LONG_TAIL])
def test_image_variance_matches_a_bootstrap(class_prior):
    """Two tasks share their target's images, so the bootstrap resamples them together."""
    target, sources = make_domain(1, 0.5), {"a→t": make_domain(0), "b→t": make_domain(2)}
    seeds = range(1 if class_prior == study.ALL_CLASSES else 3)
    runs = [
        make_classifier_config(method, class_prior, seed)
        for method in ("shift_classifier", "none")
        for seed in seeds
    ]
    tasks = [
        {
            name: classifiers.evaluate_classifier(source, target, run)
            for name, source in sources.items()
        }
        for run in runs
    ]
    accuracy = [np.mean([task["accuracy"] for task in run.values()]) for run in tasks]
    table = pd.DataFrame(runs).assign(tasks=tasks, accuracy=accuracy)
    effect = compare_classifiers(table, study.RESNET18, class_prior)
    correct, scored = (
        np.array([[unpack_correctness(task[key]) for task in run.values()] for run in tasks])
        for key in ("correct", "scored")
    )
    image_count = correct.shape[2]
    resample_counts = (
        np.random.default_rng(0).multinomial(image_count, [1 / image_count] * image_count, 3000).T
    )
    accuracies, baseline_accuracies = np.split(
        100 * (correct @ resample_counts) / (scored @ resample_counts), 2
    )
    differences = (accuracies - baseline_accuracies).mean((0, 1))
    assert effect.mean == pytest.approx(differences.mean(), abs=0.2)
    assert np.sqrt(effect.image_variance) == pytest.approx(differences.std(), rel=0.05)
    assert np.diff(effect.interval)[0] >= 0.95 * 2 * 1.96 * differences.std()
