import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch

from covlib.exceptions import CovlibError
from covlib.lab.results import Results, load
from covlib.lab.studies.cifar10_small import CONTRASTIVE
from covlib.lab.training import metrics


@pytest.fixture(scope="module")
def shift():
    return Results("cifar10-shift")


@pytest.fixture(scope="module")
def office31():
    return Results("office31")


def test_missing_file_error_names_the_path(tmp_path):
    for arguments in ("cifar10-shift", "full", tmp_path), (tmp_path / "cifar10-shift.jsonl",):
        with pytest.raises(CovlibError, match=f"no records at {tmp_path}/cifar10-shift.jsonl"):
            Results(*arguments)


def test_file_has_every_record_and_study_only_its_plan(office31, tmp_path):
    from_file = Results(str(shutil.copy(office31.path, tmp_path / "retired.jsonl")))
    assert len(from_file.runs) == len(office31.path.read_text().splitlines())
    assert not from_file.missing
    assert from_file.arms == office31.arms
    assert str(from_file.effect("mmd")) == str(office31.effect("mmd"))
    assert office31.where("improved").empty
    assert from_file.scores("ridge_ot", stage="improved").mean() == pytest.approx(81.0, abs=0.05)


def test_load_error_gives_the_command_that_trains_missing_runs(tmp_path):
    with pytest.raises(CovlibError, match="covlib run cifar10-ssl --runs-dir=.* --arms=coral"):
        load(CONTRASTIVE, "committed", tmp_path, arms="coral")
    with pytest.raises(CovlibError, match='lacks .* pass the profile "full"$'):
        load(replace(CONTRASTIVE, arms=(*CONTRASTIVE.arms, "airm")))


def test_effect_rejects_unknown_names_and_ambiguous_seeds(shift):
    for arguments, message in [
        ({"method": "ridge-ot"}, "no method named 'ridge-ot'"),
        ({"method": "mmd", "metric": "acuracy"}, "metric named 'acuracy'"),
        ({"method": "ridge_ot", "stage": "sweep"}, "Several runs share a seed"),
    ]:
        with pytest.raises(CovlibError, match=message):
            shift.effect(**arguments)


def test_best_baseline_is_selected_on_validation_only():
    results = Results("cifar10-shift")
    trials = {"none": 99, "ridge_ot": 98, "means": 97, "bures": 60, "coral": 50}
    results.runs = pd.DataFrame(
        [{"stage": "tune", "method": method, "accuracy": score} for method, score in trials.items()]
        + [{"stage": "tune", "method": "bures", "accuracy": 1}]
        + [{"stage": "main", "method": "coral", "accuracy": 100}]
    )
    assert results.find_best_baseline() == "bures"


def test_step_cost_is_a_ratio_within_one_run(shift):
    speed = Results("speed")
    timing = speed.where("step", method="coral", task="shift").iloc[0]
    assert shift.get_step_cost("coral", speed).to_dict() == pytest.approx(
        {unit: timing[unit] / timing[f"none_{unit}"] for unit in ("seconds", "flops")}
    )
    # The quotient was tuned to an eps above the largest that was timed.
    timing = speed.where("step", method="scale_quotient", task="shift", eps=3).iloc[0]
    ratio = timing["seconds"] / timing["none_seconds"]
    assert shift.get_step_cost("scale_quotient", speed)["seconds"] == pytest.approx(ratio)
    assert shift.get_step_cost("coral").isna().all()


def test_equal_compute_interpolates_and_never_extrapolates():
    results = Results("cifar10-mlp")
    longer_scores = results.scores("none", stage="longer", steps=3000)
    interpolated = (longer_scores + results.scores("none")) / 2
    assert results.compare_at_equal_compute("coral", 2**0.5).mean == pytest.approx(
        (results.scores("coral") - interpolated).mean()
    )
    assert results.compare_at_equal_compute("coral", 100).verdict == "not run"


def test_equal_compute_stops_the_baseline_at_its_best_step_count(office31):
    assert office31.scores("none", stage="longer").mean() < office31.scores("none").mean() - 1
    same_steps = (office31.scores("coral") - office31.scores("none")).sort_index().iloc[:5]
    assert office31.compare_at_equal_compute("coral", 30).mean == pytest.approx(same_steps.mean())


def test_count_spikes_inverts_the_measured_rate():
    series = torch.ones(90)  # The logged part of a 100-step run.
    series[[20, 40, 60]] = 2
    rate, _ = metrics.measure_spikes(series)
    results = Results("cifar10-shift")
    results.runs = pd.DataFrame(
        {"stage": "main", "method": "coral", "steps": 100, "loss_spike_rate": [rate, 0, None]}
    )
    assert str(results.count_spikes("coral", "loss")) == "3 of 170 (1.8%)"
    assert str(results.count_spikes("mmd", "loss")) == "–"


@pytest.mark.parametrize("name", ["shift", "office31"])
def test_count_spikes_matches_the_recorded_rates(name, request):
    results = request.getfixturevalue(name)
    expected = results.scores("correlation", "loss_spike_rate").mean()
    assert results.count_spikes("correlation", "loss").rate == pytest.approx(expected, rel=1e-4)


def test_compare_on_tasks_restricts_the_mean_and_the_interval():
    results = Results("office31-strong")
    tasks = list(results.where()["tasks"].iloc[0])
    for subset, metric in (tasks, "accuracy"), (tasks[:1], f"accuracy {tasks[0]}"):
        actual = results.compare_on_tasks("mcc", "coral", subset)
        expected = results.effect("mcc", "coral", metric)
        assert actual.interval == pytest.approx(expected.interval, abs=1e-3)
    with pytest.raises(CovlibError, match="accuracy amazon→phone"):
        results.compare_on_tasks("mcc", "coral", ["amazon→phone"])


@pytest.mark.parametrize("from_file", [False, True])
def test_best_trials_maximize_the_tuning_metric(from_file):
    results = Results("channel-scales")
    if from_file:
        results = Results(results.path)
    best_trials = results.best_trials()
    expected_scores = results.where("tune").groupby("method")["renormalised"].max()
    assert best_trials["renormalised"].to_dict() == expected_scores.to_dict()
    columns = ["lr", "weight_decay", "rho", "eps"]
    reported_runs = results.where(seed=400).set_index("method")
    pd.testing.assert_frame_equal(best_trials[columns], reported_runs[columns])


def test_best_baseline_maximizes_the_tuning_metric():
    results = Results("channel-scales")
    results.runs = pd.DataFrame(
        {"stage": "tune", "method": ["coral", "airm"], "accuracy": [2, 1], "renormalised": [3, 4]}
    )
    assert results.find_best_baseline() == "airm"


def test_where_selects_nothing_for_an_absent_column(shift):
    assert shift.where(target_classes=10).empty
