# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The toy gate
#
# **Is each new loss sound, does it have the property that it was designed for, and does it help on
# a synthetic domain adaptation task?**
#
# These three criteria are the *gate* that a loss must pass before it is benchmarked. Every loss
# passes except the quotient as proposed. [The verdict](#the-verdict) is computed as this page is built.
#
# ## The criteria
#
# 1. **Sound.** On ten singular float32 batches the loss is finite and non-negative, it is zero for
#    equal batches, and its gradient is within 2% of a finite difference, both along itself and
#    along a random direction.
# 2. **Mechanism.**
#    - For ridge-OT and [exact KL-UOT](01_ridge_ot.ipynb#the-exact-transport-problem): between
#      white-noise batches with $n = p$, from 32 to 256, the *finite-sample bias*, here $p$ times
#      the mean loss, varies by under 10% at $\tau = p$, and grows at $\tau = 1$.
#    - For [the quotient](02_scale_quotient.ipynb), as proposed, repaired or approximated:
#      per-channel scales change the value by a relative amount under $10^{-6}$. And at the
#      studies' shape, 64 samples by 128 channels, a batch with other correlations scores above a
#      second batch from the same distribution in ten draws out of ten.
# 3. **Helps.** On a synthetic task where the baseline without alignment scores 60% to 90%, target
#    accuracy rises and the held-out covariance *discrepancy*,
#    $2\lVert S_x - S_y \rVert / \lVert S_x + S_y \rVert$, falls. Both changes must be significant
#    at 95%, over 20 paired seeds.
#
# No hyperparameter is tuned. Every loss is weighted so that its gradient norm is 0.3 times the task
# loss's, with $\kappa = 0.01$ or $\varepsilon = 1$. The quotient as proposed keeps its own
# hyperparameters. Here and in the studies it runs in its most stable form: in float64, and with a
# Cholesky factor where the proposal uses `eigh`, whose gradient is NaN for repeated eigenvalues.
#
# ## The verdict

# %% tags=["hide-input", "nbval-ignore-output"]
import matplotlib.pyplot as plt
import pandas as pd

import covlib
from covlib.exceptions import CovlibError
from covlib.lab import gate, plots, show
from covlib.lab.stats import compare_paired

show.begin(4)
baseline = gate.toy_runs(None, vectorize=True)
gate_results = gate.judge_candidates(baseline)
gate.check_verdicts(gate_results)  # The other chapters read the committed verdicts.

# %% tags=["hide-input", "nbval-ignore-output"]
failed_losses = [name for name, result in gate_results.items() if not result.passed]
plain_findings = gate_results["plain_quotient"].findings
show.claim(
    "**Ridge-OT, exact KL-UOT, the repaired quotient and its approximation pass. The quotient as "
    "proposed fails all three criteria.** Even its gradient disagrees with a finite difference.",
    failed_losses == ["plain_quotient"]
    and not any(finding.passed for finding in plain_findings.values())
    and "gradient wrong" in plain_findings["sound"].evidence,
)
rows = {
    plots.label(name): {
        criterion: f"{'pass' if finding.passed else 'FAIL'}: {finding.evidence}"
        for criterion, finding in result.findings.items()
    }
    for name, result in gate_results.items()
}
show.table(pd.DataFrame(rows).T, "gate", "Only the quotient as proposed fails a criterion.")

# %% [markdown]
# That gradient is wrong because it treats unconverged scales as constants. We benchmark the loss
# anyway, by naming it in the parameter `despite_failing`, and mark its results with a dagger (†).
#
# ## The mechanism of ridge-OT
#
# The claim that $\tau = \kappa p$ keeps the finite-sample bias constant is asymptotic. It requires
# $\tau$ to exceed the eigenvalues of the noise's sample covariance, which reach 4 here. Criterion 3
# uses $\kappa = 0.01$, which is too small for that. The Bures distance divided by $\tau$ would also
# meet criterion 2, so the criterion confirms a scaling law and does not distinguish ridge-OT.

# %% tags=["hide-input"]
# For each label: the method whose color it takes, its line style, and the loss's options.
tau_choices = {
    "τ = 1": ("ridge_ot_fixed", "-", {"tau": 1}),
    "τ = 0.01 p": ("ridge_ot", ":", {"kappa": 0.01}),
    "τ = p": ("ridge_ot", "-", {"kappa": 1}),
}
figure, axes = plt.subplots()
bias_growth = {}
for label, (method, linestyle, options) in tau_choices.items():
    bias = gate.measure_sampling_bias(covlib.ridge_ot_loss, **options)
    bias_growth[label] = bias.iloc[-1] / bias.iloc[0]
    axes.loglog(bias, "o", linestyle=linestyle, **plots.get_style(method) | {"label": label})
axes.set(xlabel="width p, with n = p", ylabel="mean of p·L on white noise")
axes.set_xticks(gate.BIAS_WIDTHS, map(str, gate.BIAS_WIDTHS))
axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
axes.legend()
assert [label for label, factor in bias_growth.items() if 0.9 < factor < 1.1] == ["τ = p"]
factors = show.join_items(f"{factor:.1f} at {label}" for label, factor in bias_growth.items())
show.figure(
    figure,
    f"Only τ = p keeps the finite-sample bias constant. It changes by a factor of {factors}.",
    "floor",
)

# %% [markdown]
# ## The learning task
#
# The task is unsupervised domain adaptation between mixtures of ten Gaussian classes in 32
# dimensions. The unlabeled target domain has the source's classes, with strong extra noise along
# four random directions, so the two domains differ in covariance and not in mean. A network with 48
# hidden units trains on batches of 32 samples from each domain, so every batch covariance is
# singular. For one seed, all methods share their initial weights and their batches. A method's 20
# seeds train together, as one ensemble under `torch.func.vmap`.

# %% tags=["hide-input", "nbval-ignore-output"]
panels = {
    "accuracy (points)": {name: result.accuracy for name, result in gate_results.items()},
    "discrepancy (ratio)": {name: result.discrepancy for name, result in gate_results.items()},
}
accuracy_gains = [result.accuracy.mean for result in gate_results.values() if result.passed]
assert 0 < gate_results["ridge_ot"].accuracy.mean < 0.5
show.figure(
    plots.forest(panels, "against the baseline without alignment, on held-out target samples"),
    f"The losses that pass improve the baseline's {baseline['accuracy'].mean():.1f}% by "
    f"{min(accuracy_gains):.1f} to {max(accuracy_gains):.1f} points. Dots are means, lines are 95% "
    "intervals and ticks are seeds. The gray bands mark negligible changes, ±0.5 points and ±10%. "
    "Ridge-OT's mean gain lies within that band.",
    "toy",
)

# %% [markdown]
# ## Can the gate fail?
#
# Two negative controls must be rejected: a loss that pushes the covariances apart, and a loss
# whose value is correct while its gradient is not.


# %%
def negated_coral_loss(x, y):
    return -covlib.coral_loss(x, y)


def half_detached_coral_loss(x, y):
    return covlib.coral_loss(x, y.detach()) + 0 * y.sum()


negated = gate.judge(negated_coral_loss, baseline, vectorize=True)
failed_criteria = show.join_items(
    name for name, finding in negated.findings.items() if not finding.passed
)
show.confirm(f"a loss with its sign flipped fails on: {failed_criteria}", not negated.passed)
soundness = gate.check_soundness(half_detached_coral_loss)
show.confirm(f"a loss with half its gradient is caught: {soundness.evidence}", not soundness.passed)

# %% [markdown]
# ## Why the task needs headroom
#
# An earlier test of ridge-OT, reported with the proposal, used one seed of an easy two-class task.
# Every method scored the same, and the loss was said to have failed. We reproduce that ceiling
# effect by moving our own classes far apart.

# %% tags=["nbval-ignore-output"]
easy_task = {"seeds": 5, "separation": 3.0, "vectorize": True}
easy_baseline = gate.toy_runs(None, **easy_task)
easy_accuracy = easy_baseline["accuracy"]
for name, loss in {"ridge-OT": covlib.ridge_ot_loss, "CORAL": covlib.coral_loss}.items():
    effect = compare_paired(gate.toy_runs(loss, **easy_task)["accuracy"], easy_accuracy)
    print(f"{name}, against {easy_accuracy.mean():.1f}% without alignment: {effect}")

# %%
error_message = ""
try:
    gate.judge(covlib.ridge_ot_loss, easy_baseline)
except CovlibError as error:
    error_message = str(error)
show.confirm("the gate rejects that task", "the gate needs 60% to 90%" in error_message)

# %% [markdown]
# When the baseline makes almost no errors, no loss can improve on it, whatever its merit.
#
# ## What this does not show
#
# The toy task's distribution shift is purely in the covariance, which is the best case for these
# losses. A pass means that a loss works as described and deserves a benchmark. It does not mean that
# it outperforms CORAL, or that it helps on images. Nor does a failure with untuned hyperparameters
# mean that a loss is useless: see [Office-31](07_office31.ipynb).
