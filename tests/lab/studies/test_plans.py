"""The plans of the registered studies, and their agreement with the committed records."""

from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest

from covlib.lab.config import get_config_key
from covlib.lab.options import RunOptions
from covlib.lab.planning.training_study import TrainingStudy
from covlib.lab.results import Results
from covlib.lab.runner import execution, records
from covlib.lab.studies import STUDIES
from covlib.lab.studies.cifar10_resnet18 import GPU_STUDIES
from covlib.lab.studies.cifar10_small import SHIFT
from covlib.lab.studies.office31_strong import FINALISTS
from covlib.lab.studies.stages import Runs, Tune
from covlib.lab.studies.tuned_hyperparameters import TUNED_HYPERPARAMETERS
from covlib.lab.training.methods import METHODS, PROPOSED_METHODS

TUNING_STAGES = {
    study.name: (study, stage)
    for study in STUDIES.values()
    if isinstance(study, TrainingStudy)
    for stage in study.stages
    if isinstance(stage, Tune)
}
# The stages that have committed records and are in no plan, by study.
RETIRED_STAGES = {
    "speed": {"loop", "options"},
    "office31": {"develop", "combine", "improved", "carry", "held"},
}


def simulate_study(study):
    """Complete the full plan with synthetic metrics, and return each iteration's new configs."""
    finished, iterations = {}, []
    while True:
        plan = study.plan("full", finished)
        pending = [config for config in plan if config and get_config_key(config) not in finished]
        if not pending:
            return iterations
        iterations.append(pending)
        for config in pending:
            metrics = {"accuracy": len(finished) % 7, "renormalised": 1, "weight": 2.0}
            finished[get_config_key(config)] = {"metrics": metrics}


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_committed_records_equal_plan(study):
    committed = records.read_records(study.get_records_path(RunOptions())).values()
    retired_stages = RETIRED_STAGES.get(study.name, set())
    current = [record for record in committed if record["config"]["stage"] not in retired_stages]
    status = execution.get_status(study, RunOptions())
    assert status.completed_count == len(current)
    if study not in GPU_STUDIES:  # Those are reported from the seeds that they have.
        assert status.missing_count == 0


@pytest.mark.parametrize(("study", "tuning"), TUNING_STAGES.values(), ids=TUNING_STAGES)
def test_methods_get_equal_budgets_and_tuning_precedes_test_runs(study, tuning):
    iterations = simulate_study(study)
    configs = [config for iteration in iterations for config in iteration]
    assert len(configs) == len(set(map(get_config_key, configs)))
    assert len(configs) == len(study.plan("full", {}))

    trials = [config for config in configs if config["stage"] == "tune"]
    tuned_methods = [method for method in study.arms if study.get_search_space(method)]
    expected_counts = dict.fromkeys(tuned_methods, tuning.trials) | {"none": tuning.baseline_trials}
    assert Counter(trial["method"] for trial in trials) == expected_counts
    assert tuning.baseline_trials >= tuning.trials

    main_runs = [config for config in configs if config["stage"] == "main"]
    main_seeds = [run["seed"] for run in main_runs]
    assert main_seeds == sorted(main_seeds)
    assert {trial["seed"] for trial in trials}.isdisjoint(main_seeds)
    assert len({(run["steps"], run["lr"], run["weight_decay"]) for run in main_runs}) == 1

    while not any(config["stage"] == "tune" for config in iterations[-1]):
        iterations.pop()
    splits_during_tuning = {config["split"] for iteration in iterations for config in iteration}
    assert splits_during_tuning == {"validation"}


def test_restricted_study_is_subset_of_full_study():
    subset = Results(SHIFT, RunOptions.parse(arms="mmd, coral", seeds="1,3"))
    assert not subset.missing
    assert set(subset.runs["method"]) == {"none", "mmd", "coral"}
    assert set(subset.runs["seed"]) == {1, 3, 100}
    assert subset.scores("mmd").equals(Results(SHIFT).scores("mmd").loc[[1, 3]])


def test_extended_study_lacks_only_new_runs():
    extended = replace(SHIFT, stages=(*SHIFT.stages, Runs("main", range(5, 7), ["mmd"])))
    done_count = execution.get_status(SHIFT, RunOptions()).completed_count
    assert execution.get_status(extended, RunOptions()) == (done_count, 2)


@pytest.mark.parametrize(
    ("key", "study_name"),
    [("views", "cifar10-convnet"), ("shift", "cifar10-shift"), ("transfer", "office31")],
)
def test_hyperparameter_literals_equal_best_trials(key, study_name):
    best = Results(study_name).best_trials()
    expected = {
        name: dict(best.loc[name, list(METHODS[name].search_ranges)]) for name in best.index
    }
    assert TUNED_HYPERPARAMETERS[key] == expected


def test_finalists_are_best_on_validation():
    accuracy = Results("office31-strong").best_trials().drop(["none", "mcc"])["accuracy"]
    groups = [
        (name.endswith("+mcc"), not name.startswith(PROPOSED_METHODS)) for name in accuracy.index
    ]
    assert tuple(accuracy.groupby(pd.Index(groups, tupleize_cols=False)).idxmax()) == FINALISTS


def test_resnet50_study_uses_hyperparameters_tuned_on_resnet18():
    def get_first_seed_keys(study_name):
        configs = [record["config"] for record in Results(study_name).records]
        main_runs = [config for config in configs if config["stage"] == "main"]
        return {get_config_key(config) for config in main_runs if config["seed"] == 0}

    assert get_first_seed_keys("office31-strong-resnet50") < get_first_seed_keys("office31-strong")
