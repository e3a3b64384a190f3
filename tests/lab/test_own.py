"""Comparing a user's loss with a study's methods."""

import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import covlib
from covlib.exceptions import CovlibError
from covlib.lab import own
from covlib.lab.results import Results
from covlib.lab.studies.toy import TOY


def make_loss(power=2):
    def loss(x, y, extra=0.5):
        return (x.var(0) - y.var(0)).abs().pow(power).sum() + extra * covlib.coral_loss(x, y)

    return loss


def count_lines(path):
    return len(path.read_text().splitlines())


def test_editing_loss_retrains_only_its_runs(tmp_path):
    record_counts, weights = [], []
    for power in 2, 2, 1:
        results = own.compare(make_loss(power), profile="smoke", runs_dir=tmp_path, jobs=1)
        assert results.arms[-1] == "your loss"
        record_counts.append(count_lines(results.path))
        weights.append(results.scores("your loss", "weight"))
    assert record_counts == [15, 15, 18]
    assert (weights[0] != weights[2]).all()


@pytest.mark.slow
def test_stochastic_loss_is_reproducible_in_worker_processes(tmp_path):
    def sliced(x, y, power):
        directions = torch.randn(x.shape[1], 8)
        return ((x @ directions).std(0) - (y @ directions).std(0)).abs().pow(power).sum()

    def get_weights(jobs):
        options, runs_dir = {"power": (2, 1)}, tmp_path / str(jobs)
        results = own.compare(sliced, "toy", "smoke", options=options, runs_dir=runs_dir, jobs=jobs)
        return results.scores("your sliced", "weight")

    serial_weights = get_weights(jobs=1)
    assert (serial_weights > 0).all()
    assert get_weights(jobs=2).equals(serial_weights)


@pytest.mark.slow
def test_committed_baselines_are_not_retrained(cifar10_directory, tmp_path):
    with pytest.raises(CovlibError, match="own-cifar10-ssl"):  # The deadline precedes every run.
        own.compare(make_loss(), "cifar10-ssl", runs_dir=tmp_path, max_minutes=1e-3, jobs=1)
    expected_count = Results("cifar10-ssl").runs["stage"].isin(["tune", "main"]).sum()
    assert count_lines(tmp_path / "own-cifar10-ssl.jsonl") == expected_count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"study": "speed"}, "must start with hyperparameter tuning.*speed does not"),
        ({"options": {"extra": (0, 1)}}, "extra needs two or more positive"),
        ({"options": {"weight": (1, 2)}}, "weight is reserved for training"),
        ({"options": {"extar": (1, 2)}}, "loss cannot take the option extar"),
        ({"options": {"x": (1, 2)}}, "loss cannot take the option x"),
        ({"loss": lambda x, y, **_: 0, "options": {"a": (1, 2, 3), "b": (1, 2)}}, "grid of 18"),
        ({"loss": partial(make_loss(), extra=threading.Lock())}, "cannot be pickled"),
    ],
)
def test_invalid_argument_raises(arguments, message, tmp_path):
    with pytest.raises(CovlibError, match=message):
        own.compare(**{"loss": make_loss()} | arguments, runs_dir=tmp_path)


@pytest.mark.parametrize(
    "values",
    [("a", "b"), "ab", (True, False), (None, 1, 2), 0.1, (1, 1.0), (1, np.nan), (1, np.inf), ()],
    ids=repr,
)
def test_invalid_option_values_raise_and_suggest_partial(values, tmp_path):
    with pytest.raises(CovlibError, match=r"functools.partial\(loss, extra=value\)"):
        own.compare(make_loss(), options={"extra": values}, runs_dir=tmp_path)


@pytest.mark.slow
def test_partial_binds_non_numeric_option(tmp_path):
    def moment_loss(x, y, mode, power):
        return (getattr(x, mode)(0) - getattr(y, mode)(0)).abs().pow(power).sum()

    def get_weights(mode):
        loss, options = partial(moment_loss, mode=mode), {"power": np.array([2, 1])}
        results = own.compare(loss, "toy", "smoke", options=options, runs_dir=tmp_path, jobs=1)
        return results.scores("your moment_loss", "weight")

    assert (get_weights("mean") != get_weights("std")).all()


@pytest.mark.parametrize("on_field", [{}, {"on": "weights"}])
def test_study_without_valid_on_field_raises(on_field):
    fields = {name: value for name, value in TOY.fields.items() if name != "on"}
    with pytest.raises(CovlibError, match=r'fields\["on"\] of the study .toy.*Use "parameters"'):
        replace(TOY, fields=fields | on_field)


@pytest.mark.slow
def test_on_field_selects_gradient_ratio_and_features_is_not_recorded(tmp_path):
    results, weights = {}, {}
    for on in "features", "parameters":
        study = replace(TOY, fields=TOY.fields | {"on": on}, arms=("none",))
        results[on] = own.compare(make_loss(), study, "smoke", runs_dir=tmp_path, jobs=1)
        weights[on] = results[on].scores("your loss", "weight")
    assert "on" not in results["features"].runs
    assert set(results["parameters"].runs["on"]) == {"parameters"}
    assert (weights["features"] != weights["parameters"]).all()


@pytest.mark.slow
def test_module_with_parameters_and_logits_is_compared_on_selected_runs(tmp_path):
    class Confusion(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.LazyLinear(4)

        def forward(self, x, y, y_logits):
            return self.linear(x - y).square().mean() - y_logits.softmax(1).square().mean()

    results = own.compare(
        Confusion(), "toy", "smoke", runs_dir=tmp_path, jobs=1, arms="mmd", seeds=1
    )
    assert results.arms == ["mmd", "your Confusion"]
    assert results.scores("your Confusion", "weight").index.tolist() == [1]


def test_summary_of_unlabeled_target_reports_changed_predictions():
    results = Results("office31")
    predictions_by_method = {"none": [0, 1, 2, 2], "mmd": [0, 2, 2, 2]}
    results.runs = pd.DataFrame(
        {"stage": "main", "method": method, "seed": 0, "diverged": False, "discrepancy": 0.1}
        | {"tasks": {"source→target": {"predictions": predictions}}}
        for method, predictions in predictions_by_method.items()
    )
    assert own.summary(results).loc["MMD"].to_dict() == {
        "seeds": "1",
        "predictions changed (%)": "25",
        "largest class (%)": "75",
        "diverged": "0",
    }
