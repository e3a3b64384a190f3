"""`classifier-shifts`: ShiftClassifier against seven baselines, on 95 real adaptation tasks."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from ..config import Config, Fields, RunResult, make_config
from ..datasets import real_shifts
from ..options import RunOptions
from ..runner.records import RecordIndex
from ..runner.study import Plan, Study
from ..training.classifiers import CLASSIFIERS
from ..training.table_baselines import TABLE_BASELINES
from .shift_classifier import plan_tuning

TRIAL_COUNT = 4
SMOKE_GROUP = "myo_subjects"
SPLITS: tuple[real_shifts.Split, ...] = "development", "test"
COMPARED_CLASSIFIERS = {
    "shift_classifier": CLASSIFIERS["shift_classifier"],
    "none": CLASSIFIERS["none"],
    **TABLE_BASELINES,
}


@dataclass(frozen=True, kw_only=True)
class ClassifierShiftsStudy(Study):
    """Tunes each baseline on the development tasks, then scores every method on both splits."""

    def hash_data(self, run_options: RunOptions) -> str:
        fields = _get_profile_fields(run_options.profile)
        tasks = [task for split in SPLITS for task in _list_tasks(split, fields.get("group"))]
        return real_shifts.compute_digest(tasks, run_options.data_directory)

    def plan(self, profile: str, done: RecordIndex) -> Plan:
        fields = _get_profile_fields(profile)
        tuning_fields = fields | {"split": "development", "label_shift": False}
        tuning_plan, best_hyperparameters = plan_tuning(
            COMPARED_CLASSIFIERS, TRIAL_COUNT, tuning_fields, profile, done
        )
        main_plan: Plan = []
        # One seed suffices, because each task draws its own label shift from it.
        for label_shift, split, method in product((False, True), SPLITS, best_hyperparameters):
            run_fields = fields | {"split": split, "label_shift": label_shift}
            run_fields |= COMPARED_CLASSIFIERS[method].config_fields
            hyperparameters = best_hyperparameters[method]
            main_plan.append(make_config("main", method, 0, hyperparameters, **run_fields))
        if None in best_hyperparameters.values():  # No test task is scored until tuning ends.
            return tuning_plan + [None] * len(main_plan)
        return tuning_plan + main_plan

    def execute(self, config: Config, run_options: RunOptions) -> RunResult:
        assert config["split"] != "validation"
        tasks, task_metrics = _list_tasks(config["split"], config.get("group")), {}
        for task in tasks:
            run_options.check_deadline()
            task_metrics[f"{task.group}: {task.name}"] = evaluate_task(task, config, run_options)
        accuracies = pd.Series([metrics["accuracy"] for metrics in task_metrics.values()])
        accuracy = float(accuracies.groupby([task.group for task in tasks]).mean().mean())
        details = {} if config["stage"] == "tune" else {"tasks": task_metrics}
        return {"metrics": {"accuracy": accuracy, **details}, "curves": {}}


def _get_profile_fields(profile: str) -> Fields:
    fields: Fields = {"task": "real_shifts"}
    return fields | {"group": SMOKE_GROUP} if profile == "smoke" else fields


def _list_tasks(split: real_shifts.Split, group: str | None) -> list[real_shifts.Task]:
    """List the tasks of `split`, or only its first task of `group`."""
    tasks = real_shifts.list_tasks(split, group)
    return tasks[:1] if group else tasks


def evaluate_task(
    task: real_shifts.Task, config: Config, run_options: RunOptions
) -> dict[str, float]:
    """Fit the config's classifier, and return its target accuracy and mean confidence in percent."""
    label_shift_seed = config["seed"] if config["label_shift"] else None
    source, target = real_shifts.load_task(task, run_options.data_directory, label_shift_seed)
    classes, labels = np.unique(source.labels, return_inverse=True)  # A source can lack a class.
    predict_proba = COMPARED_CLASSIFIERS[config["method"]].predict_proba
    assert predict_proba is not None
    probabilities = predict_proba(source.features, labels, target.features, **config["options"])
    return {
        "accuracy": round(
            100 * float(np.mean(classes[probabilities.argmax(1)] == target.labels)), 2
        ),
        "confidence": round(100 * float(probabilities.max(1).mean()), 2),
    }


CLASSIFIER_SHIFTS = ClassifierShiftsStudy(
    name="classifier-shifts", title="ShiftClassifier on real shifts"
)
