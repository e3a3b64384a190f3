# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # CIFAR-10 with small networks
#
# **Does either loss make a network more accurate, steadier or more robust than simpler things do?**

# %% tags=["parameters", "remove-cell"]
profile = "committed"  # reads the committed records; "smoke", "quick" and "full" train the rest
runs_dir = None  # default: reports/runs, or a subdirectory of it for a small profile
data_dir = None  # default: $COVLIB_DATA, else ~/.cache/covlib
device = "cpu"
jobs = None  # runs at a time; default: one a core
scheduler = None  # the address of a Dask cluster
max_minutes = None
arms = None  # train only these, as in "ridge_ot,mmd"
seeds = None  # train only these, as in "0,1,2"
despite_failing = ["plain_quotient"]  # losses that enter although they fail the toy gate
loss = "ridge_ot"  # the live run's loss: a method's name, such as "scale_quotient" or "mmd"
kappa = 0.01  # its κ, if it has one
eps = 1.0  # its ε, if it is a quotient or affine-invariant
rho = 0.3  # its gradient, as a multiple of the task's
seed = 0  # the first of its three seeds

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

from covlib.lab import plots, results, show
from covlib.lab.config import make_config
from covlib.lab.datasets import cifar, corruptions
from covlib.lab.reporting.chapter import Chapter, select_hyperparameters
from covlib.lab.reporting.listings import show_assignments, show_source
from covlib.lab.reporting.tables import build_overview, show_effects
from covlib.lab.stats import compare_paired, format_effect
from covlib.lab.studies import cifar10_small
from covlib.lab.studies.tuned_hyperparameters import TUNED_HYPERPARAMETERS
from covlib.lab.training import loop, models
from covlib.lab.training.methods import METHODS, PRIMARY_METHODS, PROPOSED_METHODS

chapter = Chapter(5, globals())
get_label = chapter.get_label
studies = {
    study_results.study.title: study_results
    for study_results in chapter.load_results(*cifar10_small.STUDIES)
}
mlp, convnet, contrastive, shift = studies.values()
speed = results.load("speed")

ridge, quotient = (shift.effect(proposed) for proposed in PROPOSED_METHODS)
renormalization_gain = compare_paired(shift.scores("none", "renormalised"), shift.scores("none"))
renormalized_gains = {method: shift.effect(method, metric="renormalised") for method in shift.arms}
show.claim(
    f"**No.** On corrupted images both help: ridge-OT by {ridge.mean:.1f} points and the quotient by "
    f"{quotient.mean:.1f}. But matching the two domains' means alone wins "
    f"{shift.effect('means').mean:.1f}, and rescaling the channels after training, with no loss at "
    f"all, wins {renormalization_gain.mean:.1f}. On two views of the same images, neither loss helps a "
    "supervised network.",
    ridge.verdict == quotient.verdict == "better"
    and all(shift.effect(proposed, "means").verdict == "worse" for proposed in PROPOSED_METHODS)
    and all(
        study.effect(proposed).verdict != "better"
        for study in (mlp, convnet)
        for proposed in PROPOSED_METHODS
    ),
)

# %% [markdown]
# ## The data
#
# Each step sends two *branches* of 64 images through the network, and a loss compares their
# features. The studies differ in what the branches are.
#
# - **Shifted target.** Half the training images are clean and labelled: the *source*. The other
#   half, the *target*, are blurred, noisy and unlabelled. The score is accuracy on test images with
#   that corruption. Tuning uses another corruption.
# - **Two views.** Two random crops of the same labelled images. They have one covariance, so a loss
#   sees only sampling noise.
# - **Contrastive.** Two views with colour changes too, and no labels. A linear classifier on the
#   features, the *probe*, gives the score.

# %% tags=["hide-input", "nbval-ignore-output"]
if chapter.has_data(cifar10_small.SHIFT):
    clean = cifar.load_cifar10(chapter.run_options.data_directory).images[:8]
    strips = {
        "source": clean,
        "target": corruptions.corrupt_images(clean, "blur+noise"),
        "tuning": corruptions.corrupt_images(clean, "pixelate+impulse"),
    }
    figure, column = plt.subplots(3, figsize=(4.8, 1.9))
    for axes, (name, strip) in zip(column, strips.items(), strict=True):
        axes.imshow(np.hstack(strip.numpy()))
        axes.set(ylabel=name, xticks=[], yticks=[], frame_on=False)
    show.figure(
        figure,
        "The shift is severe. These are CIFAR-10 images (Krizhevsky, 2009) under each corruption.",
        "images",
        alt="Eight small photographs: clean, blurred and noisy, and pixelated with speckles.",
    )

# %% [markdown]
# ## The network and its training step
#
# The ConvNet has four layers and ends in $p = 128$ features, which the classifier and the loss both
# see. One study uses a one-layer MLP instead. The code below is printed from the package as it ran.

# %% tags=["remove-input"]
show_source(models.build_convnet, loop.train_step)

# %% [markdown]
# The optimiser is SGD with Nesterov momentum 0.9. Its rate warms up over the first tenth of the steps,
# then falls linearly to zero. The alignment loss starts after the warm-up. For a twentieth of the
# steps, `choose_weight` sets its weight λ so that its gradient on the features is **ρ** times the
# task loss's. Then λ stays fixed.
#
# ## One comparison, live
#
# An *arm* is a method under test, and *no alignment* is the arm with no loss. For one seed, all arms
# get the same initial weights and batches, so we can compare them seed by seed. Here is a short
# version on validation images. Alter it with, say,
# `papermill notebooks/05_cifar10_small.ipynb out.ipynb -p loss mmd -p rho 0.1`.

# %% tags=["nbval-ignore-output"]
live_study = chapter.make_live_study(cifar10_small.SHIFT, steps=60, held_out=1000)
hyperparameters = {"none": {}, loss: select_hyperparameters(loss, rho=rho, kappa=kappa, eps=eps)}


def train_and_score(method, seed):
    config = make_config(
        "main",
        method,
        seed,
        TUNED_HYPERPARAMETERS["shift"]["none"] | hyperparameters[method],
        **live_study.fields,
    )
    return live_study.execute(config, chapter.run_options)["metrics"]["accuracy"]


scores = pd.DataFrame(
    {
        method: [train_and_score(method, seed + offset) for offset in range(3)]
        for method in hyperparameters
    }
)
differences = scores[loss] - scores["none"]
half_width = stats.t.ppf(0.975, df=2) * differences.std() / 3**0.5
print(scores.round(1), f"{loss} gains {differences.mean():.1f} ± {half_width:.1f} points", sep="\n")
expected_interval = [differences.mean() - half_width, differences.mean() + half_width]
show.check(
    "the report computes intervals this way",
    compare_paired(scores[loss], scores["none"]).interval,
    expected_interval,
)

# %% [markdown]
# Brackets in this report hold such 95% intervals. An arm is *better* or *worse* if its interval
# excludes zero, *equivalent* if it lies within ±0.5 points (±10% for a ratio), and otherwise the
# comparison is *inconclusive*.
#
# ## The study

# %% tags=["remove-input"]
show_assignments(cifar10_small, "SHIFT")

# %% [markdown]
# `Tune` gives every arm 12 trials on one seed that is never reported, scored on 5,000 held-out
# training images. No alignment spends them on the learning rate and weight decay, which all arms
# inherit. `Runs` trains the given seeds and scores test images, and `gain` means random channel scales.
# `PRIMARY` is no alignment, the two new losses, CORAL and the correlation loss. All four studies are in
# `covlib/lab/studies/cifar10_small.py`.
#
# - The **new losses** are ridge-OT, with its option κ, and the repaired quotient, with its ridge ε.
#   Their relatives are [exact KL-UOT](01_ridge_ot.ipynb#the-exact-transport-problem) (unbalanced
#   transport), the quotient as proposed († for failing [the gate](04_toy_gate.ipynb)), and the
#   correlation approximation, which skips the quotient's inner search over scales.
# - The **baselines** are CORAL (the entrywise distance between covariances), the same between
#   correlations, Bures, the affine-invariant distance, ridge-OT at a fixed τ = 1, and MMD (a kernel
#   distance, which sees the means too).
# - The **controls** ask whether less would do: shrinking the features' norm, and matching only
#   their means, or the features themselves.
#
# Each study has four *primary* contrasts, fixed beforehand, whose intervals are Bonferroni-corrected
# and labelled so. Everything else is exploratory, with uncorrected intervals.
#
# ## Is accuracy higher?

# %% tags=["hide-input"]
gains = {method: shift.effect(method) for method in shift.arms}
show.figure(
    plots.forest(
        {"as trained": gains, "renormalised": renormalized_gains},
        "points over no alignment, on corrupted images",
        chapter.exploratory,
    ),
    f"Renormalising takes back most of the gain: ridge-OT's {ridge.formatted} points become "
    f"{renormalized_gains['ridge_ot'].formatted}. On the right, every arm's target channels are rescaled to their size "
    "on the source, which needs no labels. Lines are 95% intervals, and ticks are single seeds.",
    "shift",
    alt="Gains of each loss on the shifted target, large as trained and small once renormalised.",
)
against_means = {proposed: shift.effect(proposed, "means") for proposed in PROPOSED_METHODS}
show.claim(
    "So most of what a loss corrects here is each channel's size. And covariances are not the best thing "
    f"to match: against the means alone, ridge-OT scores {against_means['ridge_ot'].formatted} points and "
    f"the quotient {against_means['scale_quotient'].formatted}.",
    all(
        renormalized_gains[proposed].mean < gains[proposed].mean / 2
        and against_means[proposed].verdict == "worse"
        for proposed in PROPOSED_METHODS
    ),
)

columns = {"against no alignment": {}, "against the best baseline": {}, "at equal compute": {}}
for title, study in studies.items():
    primary, best_baseline = study.primary(), study.find_best_baseline()
    for proposed in PROPOSED_METHODS:
        row, cost = (
            (f"{title} ({get_label(best_baseline)})", get_label(proposed)),
            study.get_step_cost(proposed, speed)["seconds"],
        )
        columns["against no alignment"][row] = primary[proposed, "none"]
        columns["against the best baseline"][row] = primary[proposed, best_baseline]
        columns["at equal compute"][row] = study.compare_at_equal_compute(proposed, cost)
show_effects(
    columns,
    "primary",
    "The primary contrasts, in points, with Bonferroni-corrected intervals. The best baseline, in "
    "parentheses, was picked on validation images. In the last column, which is exploratory and "
    "uncorrected, the baseline without alignment spends the loss's time on more steps.",
)
against_coral = {proposed: shift.effect(proposed, "coral") for proposed in PROPOSED_METHODS}
show.claim(
    "On the shifted target, the comparison with MMD is confounded: MMD also aligns the means, and the new "
    "losses as run here do not. But CORAL, which ignores the means too, also beats both. Against it, ridge-OT "
    f"scores {against_coral['ridge_ot'].formatted} and the quotient {against_coral['scale_quotient'].formatted}.",
    shift.find_best_baseline() == "mmd"
    and all(effect.verdict == "worse" for effect in against_coral.values()),
)
tuned_rhos = [
    study.best_trials().loc[proposed, "rho"]
    for study in (mlp, convnet)
    for proposed in PROPOSED_METHODS
]
show.claim(
    f"On two labelled views, tuning turned both losses down to ρ ≤ {max(tuned_rhos):g}, which all but "
    "switches them off. The time that they take is better spent on more steps.",
    max(tuned_rhos) <= 0.03
    and all(
        effect.verdict == "worse"
        for (row, _), effect in columns["at equal compute"].items()
        if "views" in row
    ),
)
contrastive_gain = contrastive.primary()["ridge_ot", "none"]
eigenvalue_ratio = contrastive.effect("ridge_ot", metric="top_eigenvalue").mean
show.claim(
    f"Ridge-OT's one gain without a shift is in the contrastive study, {format_effect(contrastive_gain)}. Bures gains "
    f"as much, {contrastive.effect('bures').formatted}. Both shrink the features, ridge-OT until their top "
    f"eigenvalue is {eigenvalue_ratio:.4f} of no alignment's. A tuned penalty on their norm gains less, "
    f"{contrastive.effect('norm').formatted}, though it never shrinks them so far.",
    contrastive_gain.verdict == contrastive.effect("bures").verdict == "better"
    and contrastive.effect("ridge_ot", "bures").verdict in ("equivalent", "inconclusive")
    and contrastive.effect("ridge_ot", "norm").verdict == "better"
    and contrastive.effect("norm", metric="top_eigenvalue").mean > 10 * eigenvalue_ratio,
)

# %% [markdown]
# ## Is ridge-OT anything more than Bures?
#
# Ridge-OT differs from the Bures distance only in eigenvalues that come near τ or pass it. Where
# they are all far below τ, it *is* Bures, times a constant that λ cancels.

# %% tags=["hide-input"]
rows = {}
for title, study in studies.items():
    runs = study.where(method="ridge_ot")
    rows[title] = {
        "ρ": runs["rho"].iloc[0],
        "κ": runs["kappa"].iloc[0],
        "top eigenvalue / τ": (runs["top_eigenvalue"] / (runs["kappa"] * runs["width"])).median(),
        "against Bures (points)": study.effect("ridge_ot", "bures").formatted,
    }
show.table(pd.DataFrame(rows).T, "bures", "Ridge-OT as tuned. Far below τ, it is Bures.", ".2g")
ratios = [rows[study.study.title]["top eigenvalue / τ"] for study in (shift, contrastive)]
show.claim(
    "**Both results in which ridge-OT helps are really results for Bures.** On the shifted target the "
    f"top eigenvalue is {ratios[0]:.3f} τ, and in the contrastive study {ratios[1]:.0e} τ. Where τ does "
    "shape the loss, on two labelled views, the loss is nearly off. So these studies cannot test "
    "τ = κp, and [a later one](07_office31.ipynb#figure-widths) does.",
    max(ratios) < 0.01,
)
show_effects(
    {
        held_quantity: {
            f"{study.study.title}, {batch} × {width}": study.effect(
                "ridge_ot", "ridge_ot_fixed", stage=stage, width=width, batch=batch
            )
            for study in (mlp, convnet)
            for (width, batch), _ in study.where("held").groupby(["width", "batch"])
        }
        for held_quantity, stage in {"same ρ": "carry", "same λ": "held"}.items()
    },
    "wider",
    "With the loss nearly off, τ = κp and a fixed τ all but tie. Points for the first over the "
    "second, by batch × width, keeping the ρ or the λ of width 128.",
    folded=True,
)

# %% [markdown]
# ## Are covariances steadier, and spikes fewer?
#
# We take the variance of the covariance $S$ across held-out batches of $n$ images, over its own
# squared size, so that shrinking earns nothing. For Gaussian features that is about
# $(1 + (\operatorname{tr} S)^2 / \lVert S \rVert^2)/(n - 1)$. It therefore also falls when the
# features collapse into fewer directions, which the *effective rank* counts. A *spike* is a step at
# which a series is over 1.5 times its median of the last 50.

# %% tags=["hide-input"]
shown_methods = *PRIMARY_METHODS[1:], "bures"
stability = {
    "covariance variance": {
        method: shift.effect(method, metric="relative_variance") for method in shown_methods
    },
    "effective rank": {
        method: shift.effect(method, metric="effective_rank") for method in shown_methods
    },
}
show_effects(
    {
        title: {get_label(method): effect for method, effect in column.items()}
        for title, column in stability.items()
    },
    "steadiness",
    "The variance falls about as much as the rank does. On the shifted target, as multiples of the "
    "baseline without alignment.",
)
variance, rank = (column["ridge_ot"] for column in stability.values())
show.claim(
    f"Ridge-OT cuts the variance to {variance.mean:.2f} of no alignment's, by cutting the rank to "
    f"{rank.mean:.2f}.",
    variance.verdict == "better" and rank.mean <= variance.mean,
)

SERIES = {"loss": "alignment loss", "gradient": "its gradient", "task_loss": "task loss"}
spike_counts = pd.DataFrame(
    {
        series: {method: shift.count_spikes(method, series) for method in ("none", *shown_methods)}
        for series in SERIES
    }
)
show.table(
    spike_counts.map(str).rename(index=get_label, columns=SERIES),
    "spikes",
    "Ridge-OT and Bures spike less often than CORAL, and the task loss almost never spikes. Steps with a "
    "spike after the warm-up, summed over seeds, on the shifted target.",
)
spike_rates = spike_counts.map(lambda count: count.rate)
show.claim(
    f"The first proposal asks about spikes in the loss itself. Ridge-OT has them on "
    f"{spike_rates.loc['ridge_ot', 'loss']:.1%} of steps and CORAL on {spike_rates.loc['coral', 'loss']:.1%}, "
    f"a paired ratio of {shift.effect('ridge_ot', 'coral', 'loss_spike_rate').formatted}. Bures has them on "
    f"{spike_rates.loc['bures', 'loss']:.1%}, so τ is not the cause. We give no ratio for the gradient or "
    "the task loss, since most of ridge-OT's runs have no spike in either.",
    all(
        shift.effect(method, "coral", "loss_spike_rate").verdict == "better"
        for method in ("ridge_ot", "bures")
    )
    and all(
        shift.scores("ridge_ot", f"{series}_spike_rate").median() == 0
        for series in ("gradient", "task_loss")
    )
    and spike_rates["task_loss"].max() < 0.001,
)
other_studies = list(map(results.load, ("office31", "office31-strong", "cifar10-finetune-shift")))
max_rates = {
    method: max(study.count_spikes(method, "loss").rate for study in other_studies)
    for method in ("ridge_ot", "coral")
}
show.claim(
    "The advantage does not recur on Office-31 or with a fine-tuned ResNet-18. In those studies ridge-OT "
    f"spikes on at most {max_rates['ridge_ot']:.2%} of steps, and CORAL on at most {max_rates['coral']:.2%}.",
    max_rates["coral"] <= max_rates["ridge_ot"] < 0.005,
)

# %% [markdown]
# ## What survives rescaled channels?
#
# Multiply each target channel by a random scale $\exp \mathcal N(0, 1)$, either after training or
# all through it. A loss that ignores scales leaves them in place, and the classifier then suffers
# from them. The last column therefore undoes them before scoring, a step that the quotient's proposal
# does not mention.

# %% tags=["hide-input"]
conditions = {
    "no scales": ("accuracy", "main"),
    "scaled after training": ("rescaled_1", "main"),
    "scaled throughout": ("accuracy", "gain"),
    "throughout, then renormalised": ("renormalised", "gain"),
}
show_effects(
    {
        name: {
            get_label(method): shift.scores(method, *selection).mean() for method in PRIMARY_METHODS
        }
        | {"quotient minus CORAL": shift.effect("scale_quotient", "coral", *selection)}
        for name, selection in conditions.items()
    },
    "scales",
    "The quotient catches up with CORAL only once the scales are undone. Target accuracy (%).",
)

# %% [markdown]
# [A later study](07_office31.ipynb#table-scale-contrasts) repeats that last comparison on fresh seeds.
#
# ## How much do the settings matter?

# %% tags=["hide-input"]
SYMBOLS = {"rho": "ρ", "kappa": "κ", "eps": "ε"}
figure, grid = plt.subplots(2, 3, sharey="row", sharex="col", figsize=(5, 3.8))
at_default = {}
for axes_row, study in zip(grid, (shift, mlp), strict=True):
    for method, option, values, other_options in cifar10_small.SWEEP.lines:
        sweep_gains = {
            value: study.scores(method, stage="sweep", **other_options | {option: value})
            for value in values
        }
        sweep_gains = pd.DataFrame(sweep_gains).sub(study.scores("none", stage="sweep"), axis=0)
        plots.draw_sweep(axes_row[list(SYMBOLS).index(option)], sweep_gains.dropna(axis=1), method)
        if option == "rho":
            at_default[study.study.title, method] = sweep_gains[0.3].mean()
    axes_row[0].set(ylabel=f"{study.study.title}\n(points)")
for axes, symbol in zip(grid[1], SYMBOLS.values(), strict=True):
    axes.set(xlabel=symbol)
plots.add_legend_below(figure, ncols=2)
shift_gain, views_gain = (at_default[study.study.title, "ridge_ot"] for study in (shift, mlp))
show.figure(
    figure,
    "Every setting helps under the shift, and none on two views. At ρ = 0.3 ridge-OT wins "
    f"{shift_gain:.1f} points and loses {-views_gain:.1f}, respectively. Validation images, with one option "
    "moved at a time from ρ = 0.3, κ = 0.01 and ε = 1.",
    "sweeps",
    alt="Accuracy against three options. Under a shift the curves are above zero, and on two views below.",
)

# %% [markdown]
# ## Every arm
#
# The *discrepancy* is the distance between the two branches' covariances, over the norm of their
# mean. The gains above use only the seeds that two arms share, so they can differ from the gaps here.

# %% tags=["hide-input"]
for title, study in reversed(studies.items()):
    table, best_trials = build_overview(study, speed), study.best_trials()
    table["setting"] = [
        ", ".join(
            f"{SYMBOLS.get(name, name)} {best_trials.loc[method, name]:g}"
            for name in METHODS[method].search_ranges
        )
        for method in table.index
    ]
    caption = f"Every arm of the study “{title}”. Costs are for one CPU core."
    show.table(table.rename(index=get_label), study.study.name, caption, folded=True)

# %% [markdown]
# ## What this does not show
#
# - The networks are small and train for an epoch or two. They underfit, so a regulariser has little
#   to offer them and more steps have a lot.
# - The shift is one synthetic corruption. The intervals cover seeds, and not other shifts.
# - Tuning used one seed, short runs and target labels, so close settings are chosen partly by noise.
# - Every arm shares BatchNorm's statistics between the branches. [The next
#   chapter](06_cifar10_resnet18.ipynb) takes them afresh on the target (AdaBN), with a fine-tuned
#   ResNet-18 and eight corruptions.
#
# | Change of protocol | When |
# |---|---|
# | Both corruptions were made harsher, since milder ones left nothing to recover | After runs on validation images |
# | The two-view ConvNet went from 1,000 steps to 1,200, for all arms | After one test score of no alignment |
# | The contrastive study gained its Bures and feature-norm arms | After its other arms were scored |
