# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # CIFAR-10 with ResNet-18
#
# **When every layer of a deep network is trained, does either loss add anything to AdaBN?**

# %% tags=["parameters", "remove-cell"]
profile = "committed"  # reads the committed records; "smoke", "quick" and "full" train the rest
runs_dir = None  # default: reports/runs, or a subdirectory of it for a small profile
data_dir = None  # default: $COVLIB_DATA, else ~/.cache/covlib
device = "cpu"  # "cuda" also trains the studies from scratch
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
corruption = "noise"  # its target: one of the names in this chapter's first figure
seed = 0  # the first of its three seeds

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import pandas as pd
from scipy import stats

from covlib.lab import plots, show
from covlib.lab.comparison import compare_runs
from covlib.lab.config import make_config
from covlib.lab.datasets import cifar, corruptions
from covlib.lab.reporting.chapter import Chapter, select_hyperparameters
from covlib.lab.reporting.listings import show_assignments, show_source
from covlib.lab.reporting.tables import build_overview, show_effects
from covlib.lab.runner import execution
from covlib.lab.stats import compare_paired
from covlib.lab.studies import cifar10_finetune, cifar10_resnet18
from covlib.lab.studies.cifar10_finetune import SHIFT, VIEWS, VIEWS_CONTRASTS
from covlib.lab.studies.cifar10_resnet18 import DEFAULT_RHO, GPU_STUDIES, HIGH_RHO
from covlib.lab.training import metrics, resnets
from covlib.lab.training.methods import PRIMARY_METHODS, PROPOSED_METHODS

chapter = Chapter(6, globals())
get_label = chapter.get_label
NOT_SIGNIFICANT = "equivalent", "inconclusive"
views, shift = chapter.load_results(VIEWS, SHIFT)
best_baseline = shift.find_best_baseline()
primary_effects, views_effects = shift.primary(), views.compare_pairs(VIEWS_CONTRASTS)
adabn = compare_paired(shift.scores("none"), shift.scores("none", "source_only_accuracy"))
show.claim(
    "**Perhaps a point, as older losses do.** AdaBN, which only measures BatchNorm's statistics again, "
    f"gains {adabn.formatted} points on corrupted images. On top of it ridge-OT adds "
    f"{primary_effects['ridge_ot', 'none'].formatted} and the quotient "
    f"{primary_effects['scale_quotient', 'none'].formatted}, with "
    "Bonferroni-corrected intervals. Neither "
    f"beats the best baseline, which adds {shift.effect(best_baseline).mean:.1f}. With no shift, neither moves "
    "accuracy by as much as a point.",
    adabn.verdict == "better"
    and all(
        effect.verdict in NOT_SIGNIFICANT
        for effect in [*primary_effects.values(), *views_effects.values()]
    )
    and all(
        abs(bound) < 1
        for proposed in PROPOSED_METHODS
        for bound in views_effects[proposed, "none"].interval
    ),
)

# %% [markdown]
# ## The data
#
# There are two settings, as for [the small networks](05_cifar10_small.ipynb#the-data). On **two views**
# both branches are crops of the same labelled images. Under a **shifted target** the second branch is
# corrupted and unlabelled. Each of that setting's eight seeds has its own corruption, so its intervals cover
# shifts as well as seeds. Tuning uses a ninth corruption.

# %% tags=["hide-input", "nbval-ignore-output"]
if chapter.has_data(SHIFT):
    clean = cifar.load_cifar10(chapter.run_options.data_directory).images[[4, 7]]
    examples = {"source": clean}
    examples |= {
        name: corruptions.corrupt_images(clean, name)
        for name in [*corruptions.TEST_CORRUPTIONS, "impulse"]
    }
    figure, grid = plt.subplots(2, 5, figsize=(4.4, 3.7))
    for axes, (name, pair) in zip(grid.flat, examples.items(), strict=True):
        axes.imshow(pair.flatten(0, 1))
        axes.set(title=name, xticks=[], yticks=[], frame_on=False)
    show.figure(
        figure,
        "The shifts range from mild to severe. The last is for tuning. Images from CIFAR-10 (Krizhevsky, 2009).",
        "corruptions",
        alt="A car and a horse: clean, and under nine corruptions.",
    )

# %% [markdown]
# ## The network
#
# It is torchvision's ResNet-18 with its ImageNet weights, on images enlarged to 64 × 64. The loss sees the
# 512 features before the classifier, from 64 images a branch, so every covariance is singular. To fit a CPU,
# all runs share a *head start* on clean images. Each then goes on with
# [the usual step](05_cifar10_small.ipynb#the-network-and-its-training-step), and all layers train throughout.
# In this chapter **ρ** compares the loss's gradient with the task's on the network's parameters.
#
# Under a shift, BatchNorm normalises each domain apart. Afterwards **AdaBN** (Li and others, 2016) takes its
# statistics afresh from 500 unlabelled target images. That costs almost nothing, so every arm gets it.

# %% tags=["remove-input"]
show_source(
    resnets.build_pretrained_resnet18, resnets.DomainSpecificBatchNorm2d, metrics.apply_adabn
)

# %% [markdown]
# ## One comparison, live
#
# This is a toy-sized version, with no head start, on validation images. The parameters `loss`, `kappa`,
# `eps`, `rho`, `corruption` and `seed` alter it.

# %% tags=["nbval-ignore-output"]
live_study = chapter.make_live_study(
    SHIFT, head_start=0, steps=10, batch=8, held_out=50, corruption=corruption
)
hyperparameters = {"none": {}, loss: select_hyperparameters(loss, rho=rho, kappa=kappa, eps=eps)}


def train_and_score(method, seed):
    values = {"lr": 0.004, "weight_decay": 5e-4} | hyperparameters[method]
    config = make_config("tune", method, seed, values, **live_study.fields)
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

# %% [markdown]
# ## The studies

# %% tags=["remove-input"]
show_assignments(cifar10_finetune, "FINE_TUNING", "VIEWS", "SHIFT")

# %% [markdown]
# Every loss has the library's default options, and the quotient as proposed takes the repaired one's ε. On two
# views all run at ρ = 0.3, since for the small networks tuning all but turned them off. Under the shift, three
# short trials with no alignment choose the learning rate for all arms, and three for each loss choose its ρ.
# Successive seeds score successive quarters of the test images.
#
# ## Is accuracy higher?


# %% tags=["hide-input"]
def plot_gains(study):
    metrics_by_title = {"as trained": "as_trained_accuracy", "after AdaBN": "accuracy"}
    panels = {
        title: {method: study.effect(method, metric=metric) for method in study.arms}
        for title, metric in metrics_by_title.items()
    }
    return plots.forest(panels, "points over no alignment", chapter.exploratory)


def tabulate_accuracies(study):
    metrics_by_title = {
        "clean images": "clean_accuracy",
        "target, source's statistics": "source_only_accuracy",
        "target, as trained": "as_trained_accuracy",
        "target, after AdaBN": "accuracy",
    }
    return {
        title: {
            get_label(method): study.scores(method, metric).mean()
            for method in ["none", *study.arms]
        }
        for title, metric in metrics_by_title.items()
    }


def tabulate_contrasts(contrasts):
    return {
        "points": {
            (title, f"{get_label(proposed)} minus {get_label(baseline)}"): effect
            for title, effects in contrasts.items()
            for (proposed, baseline), effect in effects.items()
        }
    }


show.figure(
    plot_gains(shift),
    "Most losses win about a point, with AdaBN or without. Ticks are single corruptions. Lines are 95% "
    "intervals for each arm alone, and so narrower than those of the table below.",
    "shift",
    alt="Each loss's gain on corrupted images, as trained and after AdaBN. Most are near one point.",
)
show_effects(
    tabulate_contrasts({SHIFT.title: primary_effects, VIEWS.title: views_effects}),
    "primary",
    "None of the contrasts that were fixed beforehand excludes zero. Their intervals are Bonferroni-corrected in each "
    f"setting. Under the shift, the best baseline on validation images was {get_label(best_baseline)}.",
)
show_effects(
    tabulate_accuracies(shift),
    "levels",
    f"BatchNorm's statistics matter far more than the loss: AdaBN gains {adabn.formatted}. "
    "Accuracy (%), as means over corruptions. "
    "As trained, its running averages mix both domains. No alignment with the source's statistics is the "
    "usual source-only baseline.",
)
clean_effects = {
    proposed: shift.effect(proposed, metric="clean_accuracy") for proposed in PROPOSED_METHODS
}
fixed_tau_clean_effect = shift.effect("ridge_ot_fixed", metric="clean_accuracy")
show.claim(
    f"With no alignment the network scores {shift.scores('none', 'clean_accuracy').mean():.1f}% on clean "
    f"images. The new losses lower that: the change is {clean_effects['ridge_ot'].formatted} for ridge-OT and "
    f"{clean_effects['scale_quotient'].formatted} for the quotient. MMD costs nothing, "
    f"and gains {shift.effect('mmd').formatted} on the target, "
    "though that comparison is exploratory. Ridge-OT with a fixed τ shows the danger of a large ρ. Its short "
    f"trials chose {shift.best_trials().loc['ridge_ot_fixed', 'rho']:g}, which over a full run costs "
    f"{-fixed_tau_clean_effect.mean:.1f} points on clean images.",
    shift.scores("none", "clean_accuracy").mean() > 85
    and all(
        effect.verdict == "worse" for effect in [*clean_effects.values(), fixed_tau_clean_effect]
    )
    and shift.effect("mmd").verdict == "better"
    and shift.effect("mmd", metric="clean_accuracy").verdict != "worse",
)
by_corruption = shift.where().pivot(index="corruption", columns="method", values="accuracy")
table = by_corruption[list(dict.fromkeys([*PROPOSED_METHODS, "coral", "mmd", best_baseline]))]
table = table.sub(by_corruption["none"], axis=0).rename(columns=get_label)
table.insert(0, "no alignment (%)", by_corruption["none"])
hard, easy = table.sort_values("no alignment (%)").iloc[:4], table.nlargest(4, "no alignment (%)")
mean_gains = [part[list(map(get_label, PROPOSED_METHODS))].mean(axis=None) for part in (hard, easy)]
caption = (
    f"The new losses gain {mean_gains[0]:.1f} points on the four hardest corruptions, and {mean_gains[1]:.1f} on "
    "the others. Points after AdaBN, from one run a cell."
)
show.table(table, "corruptions", caption, ".1f")

# %% [markdown]
# ## What else do the proposals promise?
#
# Both name steadier covariances, fewer spikes, robustness to rescaled channels and a low cost.
# [Chapter 5](05_cifar10_small.ipynb#are-covariances-steadier-and-spikes-fewer) defines these measures.


# %% tags=["hide-input"]
def tabulate_secondary_metrics(study):
    metrics_by_title = {
        "accuracy": "accuracy",
        "linear probe": "probe_accuracy",
        "rescaled channels": "rescaled_1",
        "covariance variance": "relative_variance",
        "effective rank": "effective_rank",
    }
    columns = {
        name: {get_label(method): study.effect(method, metric=metric) for method in study.arms}
        for name, metric in metrics_by_title.items()
    }
    columns["task-loss spikes"] = {
        get_label(method): study.compare_spike_rates(method, "none", "task_loss")
        for method in study.arms
    }
    columns["steps with a loss spike (%)"] = {
        get_label(method): 100 * study.count_spikes(method, "loss").rate for method in study.arms
    }
    return columns


variance, rank = (
    {method: shift.effect(method, metric=metric).mean for method in ("ridge_ot", "coral")}
    for metric in ("relative_variance", "effective_rank")
)
show.claim(
    f"Under the shift ridge-OT cuts the covariance's variance to {variance['ridge_ot']:.2f} of no "
    f"alignment's, and the features' rank to {rank['ridge_ot']:.2f}. CORAL steadies it more, to "
    f"{variance['coral']:.2f}, and keeps more rank, {rank['coral']:.2f}. Neither new loss has a clear "
    "effect on the task loss's spikes. Under rescaled channels they gain what they gain without.",
    shift.effect("ridge_ot", "coral", "relative_variance").verdict == "worse"
    and variance["ridge_ot"] < 1
    and rank["ridge_ot"] < rank["coral"]
    and all(
        study.compare_spike_rates(proposed, "none", "task_loss").verdict in NOT_SIGNIFICANT
        and abs(study.effect(proposed, metric="rescaled_1").mean - study.effect(proposed).mean)
        < 0.3
        for study in (shift, views)
        for proposed in PROPOSED_METHODS
    ),
)
for study in shift, views:
    title = study.study.title
    caption = (
        f"{title.capitalize()}: each loss against no alignment, in points or as a multiple (×)."
    )
    show_effects(tabulate_secondary_metrics(study), f"promises-{title}", caption, folded=True)


def tabulate_overview(study):
    table = build_overview(study)
    table["at equal compute"] = [
        study.compare_at_equal_compute(method, study.get_step_cost(method)["seconds"]).formatted
        for method in table.index
    ]
    return table.rename(index=get_label)


overhead = {proposed: views.get_step_cost(proposed)["seconds"] - 1 for proposed in PROPOSED_METHODS}
show.table(
    tabulate_overview(views),
    "overview",
    f"Beside a deep network, ridge-OT adds {overhead['ridge_ot']:.0%} to a step on one CPU core, and the "
    f"quotient {overhead['scale_quotient']:.0%}. On two views every loss lowers the discrepancy, so each is strong "
    "enough to act. "
    "The SD is over seeds, and the FLOPs include the passes that set λ.",
)

# %% [markdown]
# ## From scratch, on a GPU
#
# Two more studies train ResNet-18 from scratch on 32 × 32 images, with a 3 × 3 stem and 256 images a branch. SGD with
# Nesterov momentum 0.9 trains it in bfloat16. The learning rate rises linearly over the first tenth of the steps, and
# then falls to zero. The loss is on after that warm-up. Nothing is tuned: every loss has the library's default
# options and ρ, and the four primary losses also run at a higher ρ.
# [One command](../reports/manual/studies.md#on-a-gpu) runs both studies.

# %% tags=["remove-input"]
show_assignments(cifar10_resnet18, "FROM_SCRATCH", "DEFAULT_RHO", "HIGH_RHO")

# %% tags=["hide-input"]
if chapter.run_options.train and device != "cpu":
    execution.run_studies(GPU_STUDIES, chapter.run_options)
if not (from_scratch := chapter.load_partial_results(*GPU_STUDIES)):
    show.say("**They have not been run.**")


def compare_at_high_rho(study, method, metric="accuracy"):
    return compare_runs(study.where("high_rho", method=method), study.where(method="none"), metric)


def plot_gains_by_rho(study):
    panels = {
        f"ρ = {DEFAULT_RHO}": {method: study.effect(method) for method in study.arms},
        f"ρ = {HIGH_RHO}": {
            method: compare_at_high_rho(study, method) for method in PRIMARY_METHODS[1:]
        },
    }
    return plots.forest(panels, "points over no alignment", chapter.exploratory)


for title, study in from_scratch.items():
    name, is_shift = study.study.name, title == SHIFT.title
    gpu_names = show.join_items(sorted({run["device"] for run in study.runs["provenance"]}))
    show.say(
        f"**{title.capitalize()}:** no alignment scores {study.scores('none').mean():.1f}% over "
        f"{study.count_complete_seeds()} seeds, on {gpu_names}."
    )
    contrasts = study.primary(shift) if is_shift else study.compare_pairs(VIEWS_CONTRASTS)
    caption = "From scratch: the primary contrasts, with Bonferroni-corrected intervals."
    show_effects(tabulate_contrasts({title: contrasts}), f"{name}-primary", caption)
    caption = "From scratch: a method differs from no alignment only if its interval excludes zero."
    show.figure(plot_gains_by_rho(study), caption, name)
    if is_shift:
        show_effects(
            tabulate_accuracies(study), f"{name}-levels", "From scratch: accuracy (%).", folded=True
        )
    caption = f"From scratch, {title}: against no alignment, in points or as multiples."
    show_effects(tabulate_secondary_metrics(study), f"{name}-promises", caption, folded=True)
    caption = f"From scratch, {title}: each method's accuracy and overhead."
    show.table(tabulate_overview(study), name, caption, folded=True)

# %% [markdown]
# ## What this does not show
#
# - The loss is on for about a hundred steps, at the end of a short fine-tuning. It may do more, or more harm,
#   over a long training.
# - All seeds share one head start, so no interval covers the luck of that.
# - The corruptions are synthetic, and each is run once. Three trials on one other corruption tune ρ coarsely.
# - The best learning rate was the least that was tried, since more training on the source does not help the
#   target. A low rate also limits what a loss can do.
# - The arm with no alignment still sends the target through. Training on the source alone would learn the
#   same weights in about half the time.
#
# | Choice | Made |
# |---|---|
# | The head start's length and rate, to pass 85% on clean images | In some eight pilot runs on validation images |
# | BatchNorm apart, which on one seed tied on the target and led on clean images | On validation images, first |
# | Seven trials dropped, as a bug kept the learning rate from varying | Before any corrupted test image was scored |
