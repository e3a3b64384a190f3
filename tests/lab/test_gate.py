"""Each criterion of the toy gate must reject a loss that violates it."""

import json
import re

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from small_study import make_toy_config

import covlib
from covlib.exceptions import CovlibError
from covlib.lab import gate
from covlib.lab.training import loop, models
from covlib.lab.training.tasks import build_toy_task


@pytest.mark.parametrize(
    ("loss", "fault"),
    [
        (lambda x, y: -covlib.bures_loss(x, y), "negative"),
        (lambda x, y: covlib.bures_loss(x, y.detach()) + 0 * y.sum(), "gradient wrong"),
        (lambda x, y: covlib.bures_loss(x, y.detach()), "gradient wrong"),
        (lambda x, y: 0 * covlib.bures_loss(x, y), "zero gradient"),
        (lambda x, y: covlib.bures_loss(x, y) + 1, "not zero at equality"),
        (lambda x, y: covlib.bures_loss(x, y) * torch.nan, "not finite"),
        (lambda x, y: torch.linalg.cholesky(x.T.cov() - y.T.cov()).sum(), "not finite"),
        (
            lambda x, y: 2 * covlib.bures_loss(x, y) - covlib.bures_loss(x, y).detach(),
            "gradient wrong",
        ),
    ],
)
def test_unsound_loss_fails(loss, fault):
    finding = gate.check_soundness(loss)
    assert not finding.passed
    assert f"{fault} on gate.make_batches(" in finding.evidence


@pytest.mark.parametrize(
    "sample_directions", [lambda: torch.randn(48, 8), lambda: torch.tensor(np.random.randn(48, 8))]
)
def test_soundness_fixes_the_draws_of_a_random_loss(sample_directions):
    def sliced_variance_loss(x, y):
        directions = sample_directions().to(x)
        return ((x @ directions).var(0) - (y @ directions).var(0)).square().sum()

    assert gate.check_soundness(sliced_variance_loss) == (True, "no fault")


def test_scale_dependent_loss_fails_the_invariance_check():
    assert not gate.check_scale_invariance(covlib.coral_loss).passed


@pytest.mark.slow
def test_loss_with_fixed_tau_fails_the_width_scaling_check():
    assert not gate.check_width_scaling(lambda x, y, **_: covlib.ridge_ot_loss(x, y, tau=1)).passed


@pytest.mark.slow
def test_sound_loss_without_effect_fails(monkeypatch):
    monkeypatch.setattr(gate, "RHO", 1e-30)
    result = gate.judge(covlib.coral_loss, gate.toy_runs(None, 4, vectorize=True), vectorize=True)
    assert result.findings["sound"].passed
    assert not result.passed


@pytest.mark.parametrize("loss", [None, covlib.coral_loss])
def test_vectorized_runs_match_separate_runs(loss):
    fields = {"steps": 20, "held_out": 200}
    with joblib.parallel_config(backend="sequential"):  # Avoids the workers' start-up time.
        expected = gate.toy_runs(loss, 3, **fields)
    actual = gate.toy_runs(loss, 3, vectorize=True, **fields)
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("first_nan_call", [0, 10], ids=["in the window", "after the window"])
def test_one_diverging_seed_does_not_affect_the_others(first_nan_call):
    """The loss is NaN for one batch of the first seed, which it recognizes by its features."""
    fields, first_batches = {"steps": 20, "held_out": 200}, []

    def recording_loss(x, y):
        first_batches.append(x.detach().clone())
        return covlib.coral_loss(x, y)

    config = make_toy_config(**fields)
    loop.fit(models.build_network(config), build_toy_task(config), config, recording_loss)
    trigger = first_batches[first_nan_call]

    def loss(x, y):
        is_trigger = x.shape == trigger.shape and (x - trigger).abs().max() < 1e-3
        return covlib.coral_loss(x, y) * torch.where(torch.as_tensor(is_trigger), torch.nan, 1)

    with joblib.parallel_config(backend="sequential"):
        actual = gate.toy_runs(loss, 2, vectorize=True, **fields)
    expected = gate.toy_runs(covlib.coral_loss, 2, vectorize=True, **fields)
    expected.loc[0] = 10, np.nan
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5)


def test_saturated_baseline_raises():
    baseline = gate.toy_runs(None, 2, vectorize=True, separation=3.0)
    with pytest.raises(CovlibError, match="needs 60% to 90%"):
        gate.judge(covlib.coral_loss, baseline)


def test_failed_loss_must_be_named_in_despite_failing(tmp_path, monkeypatch):
    path = tmp_path / "verdicts.json"
    path.write_text(json.dumps({"good": {"sound": True}, "bad": {"sound": True, "helps": False}}))
    monkeypatch.setattr(gate, "VERDICTS_PATH", path)
    with pytest.raises(CovlibError, match="bad failed the toy gate"):
        gate.get_exploratory_losses(["good"])
    assert gate.get_exploratory_losses(["good", "bad"]) == ["bad"]


def test_evidence_names_the_failing_batch_and_both_derivatives():
    faulty_x, _ = gate.make_batches(7)

    def loss(x, y):
        value = (x - y).square().sum()
        return 2 * value - value.detach() if x.equal(faulty_x) else value

    match = re.fullmatch(
        r"gradient wrong on gate.make_batches\(7\): "
        r"directional derivative (\S+) by autograd, (\S+) by finite difference",
        gate.check_soundness(loss).evidence,
    )
    assert float(match[1]) == pytest.approx(2 * float(match[2]), rel=0.1)


@pytest.mark.parametrize(
    ("loss", "error_type", "message"),
    [
        (lambda x, y: (x - y).square().mean(0), CovlibError, r"scalar tensor; got shape \[48\]"),
        (lambda x, y: (x - y).square().sum().view(1), CovlibError, r"got shape \[1\]"),
        (lambda x, y: 1.0, CovlibError, "scalar tensor; got float"),
        (lambda x, y: (x - y).square().sum().detach(), CovlibError, "detached from x and y"),
        (lambda x, y: ((x - y) @ torch.ones(48)).square().sum(), RuntimeError, "then in float64"),
    ],
)
def test_invalid_loss_raises_before_training(loss, error_type, message, monkeypatch):
    monkeypatch.setattr(gate, "toy_runs", lambda *_, **__: pytest.fail("the gate trained"))
    with pytest.raises(error_type, match=rf"(?s)(?=.*make_batches\(0\)).*{message}"):
        gate.judge(loss, pd.DataFrame({"accuracy": [75.0]}))


def test_verdicts_that_differ_from_the_committed_file_raise():
    results = {}
    for name, verdicts in gate.load_verdicts().items():
        findings = {criterion: gate.Finding(passed, "") for criterion, passed in verdicts.items()}
        results[name] = gate.GateResult(findings, accuracy=None, discrepancy=None)
    assert results.keys() == gate.CANDIDATES.keys()
    gate.check_verdicts(results)
    results["kl_uot"].findings["helps"] = gate.Finding(False, "")
    with pytest.raises(CovlibError, match="json: kl_uot is .*'helps': False.*-m covlib.lab.gate"):
        gate.check_verdicts(results)
