# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A classifier for shifted features
#
# **How far can fixed features be adapted with no training loop and no target labels? And is that
# safe under label shift, when the target has another class prior?**

# %% tags=["parameters", "remove-cell"]
profile = "committed"  # "full" runs what the records lack; any other reads the committed ones
runs_dir = None  # of the full profile; default: reports/runs
data_dir = None  # default: $COVLIB_DATA, else ~/.cache/covlib
jobs = None  # runs at a time; default: one a core

# %% tags=["hide-input"]
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.datasets import load_breast_cancer

from covlib.adapt import ShiftClassifier
from covlib.lab import plots, results, show
from covlib.lab.datasets.real_shifts import GROUP_TITLES
from covlib.lab.options import RunOptions
from covlib.lab.reporting.classifier_results import (
    HARM_THRESHOLD,
    compare_classifiers,
    compare_over_groups,
    compute_primary_contrasts,
    find_best_adapter,
    select_runs,
    select_task_scores,
    summarize_methods,
)
from covlib.lab.reporting.tables import show_effects
from covlib.lab.studies.classifier_shifts import CLASSIFIER_SHIFTS, COMPARED_CLASSIFIERS, SPLITS
from covlib.lab.studies.shift_classifier import (
    ALL_CLASSES,
    CIFAR,
    CLASS_PRIORS,
    DATASET_FIELDS,
    RESNET18,
    RESNET50,
    SHIFT_CLASSIFIER,
    SKADA_METHODS,
    THIRD_OF_CLASSES,
)
from covlib.lab.training.classifiers import CLASSIFIERS

run_options = (
    RunOptions.from_parameters(globals()) if profile == "full" else RunOptions(train=False)
)
show.begin(9, strict=not run_options.train)
OURS = "shift_classifier"
study = results.load(CLASSIFIER_SHIFTS, run_options)
image_runs = results.load(SHIFT_CLASSIFIER, run_options).runs
task_scores = {
    (split, label_shift): select_task_scores(study.runs, split, label_shift)
    for split, label_shift in product(SPLITS, (False, True))
}
summaries = {key: summarize_methods(scores) for key, scores in task_scores.items()}
test_scores, shifted_scores = task_scores["test", False], task_scores["test", True]
test_summary, shifted_summary = summaries["test", False], summaries["test", True]
gain, shifted_gain = compare_over_groups(test_scores), compare_over_groups(shifted_scores)
display_names = {method: each.label for method, each in COMPARED_CLASSIFIERS.items()}
over_self_training, shifted_over_self_training = (
    compare_over_groups(scores, baseline="self_training")
    for scores in (test_scores, shifted_scores)
)
harmed, shifted_harmed = test_summary["harmed_count"], shifted_summary["harmed_count"]
adapting_baselines = [method for method in display_names if method not in (OURS, "none")]
show.claim(
    f"On {len(test_scores)} test tasks from sensors, images and text, "
    f"`ShiftClassifier` **gains {gain.formatted} points "
    f"over ignoring the target, and {shifted_gain.formatted} under label shift.** It loses more than "
    f"{HARM_THRESHOLD} points on no task without label shift, and on {shifted_harmed[OURS]} with it.",
    gain.verdict == shifted_gain.verdict == "better" and harmed[OURS] == 0,
)
show.claim(
    "**Without label shift it is not the most accurate method.** Plain self-training on standardized domains scores "
    f"{test_summary['accuracy']['self_training']:.1f}% against its "
    f"{test_summary['accuracy'][OURS]:.1f}%. What it offers is "
    f"safety: under label shift, that baseline loses more than {HARM_THRESHOLD} points on "
    f"{shifted_harmed['self_training']} tasks, and every adapting baseline does on at least "
    f"{shifted_harmed[adapting_baselines].min()}. It takes no hyperparameters, but "
    "[we tuned its constants](#the-study) on other tasks from the same data sets.",
    test_summary["accuracy"].idxmax() == "self_training"
    and shifted_summary["accuracy"].idxmax() == OURS
    and shifted_harmed[adapting_baselines].min() > shifted_harmed[OURS],
)

# %% [markdown]
# ## The model
#
# The *source* has labels and the *target* has none. The model says that a target sample is
#
# $$z = g \odot x + b, \qquad x \sim \sum_k \pi_k \, p_\text{source}(x \mid k),$$
#
# with a class prior $\pi$, and an offset $b_j$ and a gain $g_j$ for each channel $j$. Four nested
# *explanations* free these in turn: **source** (nothing changed), **prior** (label shift alone), **offset** and
# **gain**. The estimator fits a linear rule under each, and keeps the one that explains the target best.
#
# The toy below is a table of 12 channels and 4 classes. Its three targets follow the last three explanations.

# %%
rng = np.random.default_rng(0)
CLASS_COUNT, WIDTH = 4, 12
centers = 0.8 * rng.normal(size=(CLASS_COUNT, WIDTH))


def sample_domain(class_sizes, gain=1, offset=0):
    labels = np.repeat(np.arange(CLASS_COUNT), class_sizes)
    return gain * (centers[labels] + rng.normal(size=(len(labels), WIDTH))) + offset, labels


source, labels = sample_domain([150] * 4)
source_prior = np.bincount(labels) / len(labels)
true_offset, true_gain = 1.5 * rng.normal(size=WIDTH), np.exp(0.5 * rng.normal(size=WIDTH))
targets = {
    "label shift": sample_domain([250, 150, 20, 20]),
    "offset and label shift": sample_domain([250, 150, 20, 20], offset=true_offset),
    "gain and offset": sample_domain([110] * 4, true_gain, true_offset),
}

# %% [markdown]
# ### The source-only rule
#
# Each channel is divided by its within-class standard deviation. The rule is linear discriminant analysis (LDA).
# With class means $\mu_k$ about their centroid $c$, and a ridged within-class covariance $W$, the logits are
#
# $$s_k(z) = \beta \left( (z - c)^\top W^{-1} \mu_k - \tfrac12 \mu_k^\top W^{-1} \mu_k \right) + \log \pi_k.$$
#
# The estimator fits the inverse temperature $\beta$ by cross-validation on the source. Here we read it back.


# %%
def compute_class_means(rows, labels):
    return np.array([rows[labels == k].mean(0) for k in np.unique(labels)])


def fit_lda(rows, labels):
    means = compute_class_means(rows, labels)
    covariance = np.cov((rows - means[labels]).T)
    covariance += 2 * WIDTH / len(rows) * covariance.diagonal().mean() * np.eye(WIDTH)
    centroid = means.mean(0)
    directions = np.linalg.solve(covariance, (means - centroid).T)
    squared_norms = np.diag((means - centroid) @ directions)
    return lambda z: ((z - centroid) @ directions - squared_norms / 2) / squared_norms.mean()


within_deviation = (source - compute_class_means(source, labels)[labels]).std(0)
unit = np.maximum(within_deviation, 0.1 * np.ptp(source, axis=0))  # The floor bounds 1 / unit.
x = source / unit
expected = ShiftClassifier().fit(source, labels).predict_proba(source)
beta = np.log(expected).std(1).mean() / fit_lda(x, labels)(x).std(1).mean()
actual = softmax(beta * fit_lda(x, labels)(x), 1)
show.confirm("this is the estimator's source-only model", np.allclose(actual, expected, atol=1e-3))

# %% [markdown]
# ### The prior
#
# If only the prior changed, expectation maximization (EM) finds it (Saerens and others, 2002): reweight the
# predictions by the current prior, and average them.


# %%
def estimate_prior(logits):
    prior = source_prior
    for _ in range(50):
        counts = softmax(logits + np.log(prior), 1).sum(0) + 1
        prior = counts / counts.sum()
    return prior


# %% [markdown]
# ### The offset and the gain
#
# With an offset, the target's mean is $\bar z = b + \sum_k \pi_k \mu_k$. Centering each domain solves this with the
# source's prior, and so mistakes label shift for an offset. We alternate instead. Each of eight rounds estimates
# $\pi$ from the predictions, solves for $b$, and refits LDA with a growing share of each class's most confident
# target samples. That is selective pseudo-labeling, as in Wang and Breckon (2020).
#
# The gain explanation runs the same loop after standardizing each domain, which matches $g$ under the source's
# prior. So it shrinks its estimate of $\pi$ toward that prior, unless their χ² divergence is large.


# %%
def self_train(x, z, min_chi_square=0):
    means = compute_class_means(x, labels)
    logits = beta * fit_lda(x, labels)(z - z.mean(0) + x.mean(0)) + np.log(source_prior)
    for round_number in range(1, 9):
        change = softmax(logits, 1).mean(0) - source_prior
        chi_square = np.sum(change**2 / source_prior)
        prior = source_prior + change * max(0, 1 - min_chi_square / chi_square)
        offset = 0.9 * (z.mean(0) - prior @ means)  # Under 1, so that ties favor a small offset.
        class_sizes = len(z) * prior + 1

        guesses, margins = logits.argmax(1), np.ptp(np.sort(logits)[:, -2:], axis=1)
        ranks = ((guesses == guesses[:, None]) & (margins > margins[:, None])).sum(1)
        is_selected = ranks < class_sizes[guesses] * round_number / 8
        rule = fit_lda(np.r_[x, z[is_selected] - offset], np.r_[labels, guesses[is_selected]])
        # The estimated prior reinforces itself, so use its geometric mean with the source's.
        logits = beta * rule(z - offset) + np.log(class_sizes * source_prior) / 2
    return logits.argmax(1)


def standardize(rows):
    return (rows - rows.mean(0)) / rows.std(0)


# %% [markdown]
# ### The criterion
#
# Each explanation labels the $m$ target samples. Good labels describe the target's clusters, so we fit a Gaussian
# mixture with one covariance to them, and take its mean log-likelihood ratio $\ell$ to a single Gaussian. A class's
# mean lies halfway between its mean in the target and its source mean after offset and gain, so that
# permuted labels score lower. The score, in nats a sample, is
#
# $$\ell - \frac{v \, d}{m} - 0.1 \operatorname{median}_j \mathrm{KL}_j + 0.05 \, [\text{source}].$$
#
# The second term is Akaike's penalty for $v$ vectors in $d$ dimensions: the class means, and the gains if any.
# $\mathrm{KL}_j$ is the Gaussian divergence that the explanation leaves in channel $j$. The last term is a margin
# in favor of not adapting. The baseline is *prior* if that alone reproduces each channel's mean and variance up to
# sampling error, and *source* otherwise.


# %%
def compute_source_moments(prior):
    """Each channel's mean and variance, if the source had this prior."""
    weights = (prior / source_prior)[labels]
    mean = np.average(x, 0, weights)
    return mean, np.average((x - mean) ** 2, 0, weights)


def compute_divergence(z, mean, variance):
    ratio = z.var(0) / variance
    return ((z.mean(0) - mean) ** 2 / variance + ratio - 1 - np.log(ratio)) / 2


def compute_likelihood_ratio(z, guesses):
    classes, indices, counts = np.unique(guesses, return_inverse=True, return_counts=True)
    mean, variance = compute_source_moments(np.bincount(guesses, minlength=CLASS_COUNT) / len(z))
    gain = np.sqrt((z.var(0) + 0.1 * z.var(0).mean()) / (variance + 0.1 * variance.mean()))
    mapped_means = gain * (compute_class_means(x, labels)[classes] - mean) + z.mean(0)
    means = (mapped_means + compute_class_means(z, guesses)) / 2
    residuals, total = z - means[indices], np.cov(z.T, bias=True)
    covariance = residuals.T @ residuals / len(z) + 1e-3 * total
    densities = [multivariate_normal(mean, covariance).pdf(z) for mean in means]
    single = multivariate_normal(z.mean(0), total).logpdf(z)
    return np.mean(np.log(counts / len(z) @ densities) - single)


def compute_score(name, z, guesses):
    mean, variance = compute_source_moments(np.bincount(guesses, minlength=CLASS_COUNT) / len(z))
    divergence = compute_divergence(z, z.mean(0) if name == "offset" else mean, variance)
    residual = 0 if name == "gain" else np.median(divergence)
    penalty = (len(set(guesses)) + (name == "gain")) * WIDTH / len(z)
    margin = 0.05 if name == "source" else 0
    return compute_likelihood_ratio(z, guesses) - penalty - 0.1 * residual + margin


def fit_explanations(z):
    """Return the target's labels under the baseline, the offset and the gain."""
    logits = beta * fit_lda(x, labels)(z)
    prior = estimate_prior(logits)
    sampling_error = np.sum(prior**2 / source_prior) / len(x) + 1 / len(z)
    if compute_divergence(z, *compute_source_moments(prior)).mean() < 3 * sampling_error:
        baseline = {"prior": (logits + np.log(prior)).argmax(1)}
    else:
        baseline = {"source": (logits + np.log(source_prior)).argmax(1)}
    gain = self_train(standardize(x), standardize(z), min_chi_square=0.25)
    return baseline | {"offset": self_train(x, z), "gain": gain}


toy_rows = {}
for title, (target, target_labels) in targets.items():
    explanations = fit_explanations(target / unit)
    scores = {name: compute_score(name, target / unit, each) for name, each in explanations.items()}
    best = max(scores, key=scores.get)
    model = ShiftClassifier().fit(source, labels, target)
    agreement = np.mean(explanations[best] == model.predict(target))
    show.confirm(
        f"{title}: this code and the estimator select '{best}', and agree on {agreement:.0%} of the samples",
        best == model.explanation_ and agreement > 0.995,
    )
    for name, guesses in explanations.items():
        toy_rows[f"{title}: {name}"] = scores[name], 100 * np.mean(guesses == target_labels)

# %% tags=["hide-input"]
toy = pd.DataFrame(toy_rows, ["score", "accuracy (%)"]).T
by_target = toy.groupby(toy.index.str.split(":").str[0])
show.confirm(
    "on each target, the highest score belongs to the most accurate explanation",
    (by_target["score"].idxmax() == by_target["accuracy (%)"].idxmax()).all(),
)
show.table(
    toy,
    "toy",
    "Without target labels, the criterion selects the most accurate explanation of each toy target.",
    ".2f",
)
show.check("the estimator's `gain_` recovers the toy's gains", model.gain_, true_gain, 0.05)

# %% [markdown]
# ### What the estimator adds
#
# - **Wide features.** From 32 channels, it scales rows to unit length and compares class means by angle, unless
#   cross-validation on the source prefers the rule above. The likelihood uses at most $d = 40$ principal components.
# - **Two safeguards.** It does not self-train if the winning mixture is no better than one Gaussian, or if one class
#   holds over 75% of the source. It then keeps the baseline, or only standardizes each domain if the channels
#   moved far.
# - **Calibration.** It scales an adapted rule's logits down until its mean confidence equals the mean probability that
#   all the fitted rules give to its predictions.
# - **Screening.** It leaves out gross outliers, and columns that are constant, an ID or a timestamp.
#
# [The manual](../reports/manual/classifier.md) covers its interface, including a known target prior.
#
# ## The study
#
# There are 95 tasks in eight groups: gas sensors that drift over time, muscle signals (Myo EMG), activity recognition
# from a phone (HAR), two kinds of image features, and product reviews. Every method sees the whole target without
# labels, and is scored on it. Under *label shift*, a random half of the target's classes keep a tenth of their samples.
#
# A task is a *development* or a *test* task [by its target](../reports/manual/studies.md#the-95-tasks). The
# estimator was designed on the 46 development tasks, frozen, and then scored once on the 49 test tasks. **The test
# tasks are not fully independent:** the two sets share their sources, and the pilots that suggested the design saw
# both.
#
# | Method | Features | Tuned |
# |---|---|---|
# | Source only: `ShiftClassifier` without a target | As given | |
# | Standardized logistic regression | Each domain standardized | The penalty |
# | Plain self-training of LDA, with no estimate of the prior | Each domain standardized | |
# | EM prior correction of logistic regression | Standardized together | The penalty |
# | skada's CORAL, subspace alignment, linear OT | Standardized together, at unit length | Penalty; ridge or dimension |
#
# Each adapter of [skada](https://github.com/scikit-adaptation/skada) is followed by logistic regression.
# On DeCAF's 4,096 features, skada and plain self-training get 256 common principal components.
#
# **The tuning is unequal.** Each tuned baseline had four trials, on the development tasks without label shift, and
# keeps one setting for all groups. `ShiftClassifier` had about 190, which have no run records. They used the
# labels of the development targets and of Office-31's validation images. Some constants come from its first
# version, which had about
# 200 trials on Office-31, corrupted CIFAR-10 and small tables.
#
# A mean weights the eight groups equally. Its 95% interval treats each group as one observation, so it covers the
# choice of tasks. No interval in this section is corrected. To run the study again, install skada and run
# `covlib run classifier-shifts --runs-dir DIRECTORY`.
#
# ## On the test tasks


# %% tags=["hide-input"]
def show_summary(split, label_shift, caption):
    """Display each method's mean, its paired gain, its harm and its calibration."""
    scores, summary = task_scores[split, label_shift], summaries[split, label_shift]
    gains = pd.Series({method: compare_over_groups(scores, method) for method in display_names})
    columns = {
        "accuracy (%)": summary["accuracy"],
        "over source only": gains.drop("none").map(lambda effect: effect.formatted),
        f"harmed, of {len(scores)}": summary["harmed_count"],
        "worst task": summary["worst_gain"],
        # Plain self-training predicts labels only.
        "confidence less accuracy": summary["confidence_gap"].drop("self_training"),
    }
    table = pd.DataFrame(columns).loc[list(display_names)]
    numbers = table.drop(columns="over source only")
    numbers[["gain", "gain, low", "gain, high"]] = [(each.mean, *each.interval) for each in gains]
    show.table(
        table.rename(index=display_names),
        f"{split} label shift" if label_shift else split,
        caption,
        ".1f",
        data=numbers.rename(index=display_names),
        folded=split == "development",
    )


show_summary(
    "test",
    False,
    "Without label shift, plain self-training has the highest mean, and "
    "ShiftClassifier is the one adapting method that harms no task. A task "
    f"is harmed if it is over {HARM_THRESHOLD} points below source "
    "only. The worst task is in points over source only too.",
)
show_summary(
    "test",
    True,
    "Under label shift, ShiftClassifier has the highest mean, and of the adapting methods it harms the fewest tasks.",
)
show.claim(
    f"Against plain self-training, `ShiftClassifier` scores {over_self_training.formatted} without label shift, and "
    f"{shifted_over_self_training.formatted} with it. Against standardized logistic regression it scores "
    f"{compare_over_groups(test_scores, baseline='standardized').formatted} and "
    f"{compare_over_groups(shifted_scores, baseline='standardized').formatted}. The groups differ so much that each of "
    "these intervals includes zero.",
    harmed[adapting_baselines].min() > 0
    and all(
        compare_over_groups(scores, baseline=baseline).verdict == "inconclusive"
        for scores in (test_scores, shifted_scores)
        for baseline in ("self_training", "standardized")
    ),
)

COLORS = {OURS: "#0072B2", "self_training": "#E69F00"}
figure, panels = plt.subplots(2, figsize=(5.2, 5.8), sharex=True)
for axes, label_shift in zip(panels, (False, True), strict=True):
    accuracy = task_scores["test", label_shift]["accuracy"]
    rows = accuracy.index.get_level_values("group").map(list(GROUP_TITLES).index)
    for index, (method, color) in enumerate(COLORS.items()):
        axes.plot(
            accuracy[method] - accuracy["none"],
            rows + 0.3 * index - 0.15,
            "os"[index],
            color=color,
            alpha=0.7,
            label=display_names[method],
        )
    axes.axvline(0, color="0.4", lw=0.8)
    axes.axvline(-HARM_THRESHOLD, color="0.4", lw=0.8, ls=":")
    axes.set_yticks(range(len(GROUP_TITLES)), GROUP_TITLES.values())
    axes.set(title="label shift" if label_shift else "no label shift", ylim=(7.6, -0.6))
panels[-1].set_xlabel("points over source only")
plots.add_legend_below(figure, 2)
show.figure(
    figure,
    "Plain self-training often gains more, but under label shift it harms many tasks. Each marker is a test task, "
    "and those left of the dotted line are harmed.",
    "tasks",
    alt="Each test task's gain for ShiftClassifier and plain self-training, with and without label shift",
)

best_task = (shifted_scores["accuracy", OURS] - shifted_scores["accuracy", "none"]).idxmax()
without_best_task = compare_over_groups(shifted_scores.drop(best_task))
show.claim(
    "The gain under label shift rests partly on the one task at the far right. Without it, the gain is "
    f"{without_best_task.formatted}.",
    without_best_task.mean < shifted_gain.mean - 1,
)

by_group, shifted_by_group = (
    scores.groupby("group").mean().loc[list(GROUP_TITLES)]
    for scores in (test_scores, shifted_scores)
)
confidence_gaps = pd.DataFrame(
    {
        title: means["confidence", OURS] - means["accuracy", OURS]
        for title, means in {"no label shift": by_group, "label shift": shifted_by_group}.items()
    }
)
show.table(
    pd.concat(
        [
            by_group["accuracy"][["none", OURS, "self_training"]].rename(columns=display_names),
            confidence_gaps.add_prefix("confidence less accuracy, "),
        ],
        axis=1,
    )
    .rename(index=GROUP_TITLES)
    .rename_axis(index=None, columns=None),
    "groups",
    "ShiftClassifier gains nothing on the reviews, and is overconfident on the hardest groups. Accuracy (%) "
    "on the test tasks without label shift, and ShiftClassifier's calibration in points.",
    ".1f",
)
overconfident = confidence_gaps.index[confidence_gaps.min(axis=1) > 10]
show.claim(
    f"**Its confidence is right on average, but not on hard shifts.** Over the groups it is "
    f"{test_summary['confidence_gap'][OURS]:.1f} points above the accuracy, and "
    f"{shifted_summary['confidence_gap'][OURS]:.1f} under label shift. On the {len(overconfident)} groups where it is "
    f"least accurate, the gap is {confidence_gaps.loc[overconfident].min(axis=None):.0f} to "
    f"{confidence_gaps.max(axis=None):.0f} points. It also forgoes real gains: on the reviews it stays with the "
    f"source-only model, where plain self-training gains "
    f"{by_group['accuracy', 'self_training']['reviews'] - by_group['accuracy', 'none']['reviews']:.1f}.",
    max(abs(summary["confidence_gap"][OURS]) for summary in (test_summary, shifted_summary)) < 10
    and set(overconfident) == set(by_group["accuracy", OURS].nsmallest(len(overconfident)).index)
    and by_group["accuracy", OURS]["reviews"] == by_group["accuracy", "none"]["reviews"]
    and by_group["accuracy", "self_training"]["reviews"] > by_group["accuracy", "none"]["reviews"],
)

# %% [markdown]
# ### On the development tasks

# %% tags=["hide-input"]
development_gain = compare_over_groups(task_scores["development", False])
development_lead = compare_over_groups(task_scores["development", False], baseline="self_training")
show.claim(
    "The tasks on which it was designed overstate its gain. There "
    f"it gains {development_gain.mean:.1f} points, against "
    f"{gain.mean:.1f} on the test tasks, and leads plain self-training by {development_lead.mean:.1f}.",
    development_gain.mean > gain.mean
    and all(summaries["development", each]["accuracy"].idxmax() == OURS for each in (False, True)),
)
show_summary(
    "development", False, "On the development tasks, ShiftClassifier has the highest mean."
)
show_summary("development", True, "It also has the highest mean on them under label shift.")

# %% [markdown]
# ### Beside published figures
#
# The published rows are from the
# [benchmark page of jindongwang/transferlearning](https://github.com/jindongwang/transferlearning/blob/master/data/benchmark.md),
# which gathers them from several papers. Of our eight groups, it lists figures as text for SURF only.

# %% tags=["hide-input"]
# The tasks' order is C→A, C→W, C→D, A→C, A→W, A→D, W→C, W→A, W→D, D→C, D→A, D→W.
PUBLISHED_SURF = {
    "SVM, source only": [55.64, 45.22, 43.73, 45.77, 42.04, 39.66, 31.43, 34.76, 82.8, 29.39, 26.62, 63.39],
    "subspace alignment": [49.27, 40, 39.49, 39.98, 33.22, 33.76, 35.17, 39.25, 75.16, 34.55, 39.87, 76.95],
    "JGSA": [53.13, 48.47, 48.41, 41.5, 45.08, 45.22, 33.57, 40.81, 88.54, 30.28, 38.73, 93.22],
    "TKL": [54.28, 46.5, 51.19, 45.59, 49.04, 46.44, 34.82, 40.92, 83.44, 35.8, 40.71, 84.75],
}  # fmt: skip
surf = pd.concat(task_scores[split, False]["accuracy"].loc["surf"] for split in SPLITS).mean()
published = pd.Series({name: np.mean(row) for name, row in PUBLISHED_SURF.items()})
show.table(
    pd.concat(
        [
            surf[["none", OURS, "self_training", "skada_subspace"]].rename(display_names),
            published.add_prefix("published: "),
        ]
    ).to_frame("accuracy (%)"),
    "published",
    "On Office-Caltech's SURF features, ShiftClassifier trails the best published methods, and plain "
    "self-training matches them. Means over all 12 tasks; the preprocessing and tuning differ.",
    ".1f",
)
show.claim(
    f"`ShiftClassifier` is {published.max() - surf[OURS]:.1f} points behind {published.idxmax()} there.",
    surf[OURS] < published.max() - 2 and abs(surf["self_training"] - published.max()) < 1,
)

# %% [markdown]
# ## On Office-31 and corrupted CIFAR-10
#
# A second study, `shift-classifier`, uses a frozen ResNet's embeddings. Office-31 has the six tasks and the test images
# of [chapter 7](07_office31.ipynb). For CIFAR-10 the source is 2,000 clean training images, and the six targets
# are 1,000 test images: clean, and under five corruptions. A target holds *all classes*, *a third* of them, or a
# *long tail* whose rarest class keeps 5%. The last two are drawn six times. The baselines run on rows of unit
# length, and each had eight trials on Office-31's validation images.

# %% tags=["hide-input"]
show_effects(
    {
        f"{dataset}, {prior}": {
            classifier.label: select_runs(image_runs, method, dataset, prior)["accuracy"].mean()
            for method, classifier in CLASSIFIERS.items()
        }
        for dataset in DATASET_FIELDS
        for prior in (ALL_CLASSES, THIRD_OF_CLASSES)
    },
    "accuracy",
    "Under label shift, skada's adapters fall far below the source-only model. Accuracy (%), as means over six "
    "tasks. A dash means not run.",
)
primary, best_adapter = compute_primary_contrasts(image_runs), find_best_adapter(image_runs)
show_effects(
    {
        "points": {
            f"{dataset}, {prior}: over {CLASSIFIERS[baseline].label}": effect
            for (dataset, prior, baseline), effect in primary.items()
        }
    },
    "primary",
    "ShiftClassifier improves on its baselines, except with a third of the classes. The intervals "
    "cover draws and test images, and are Bonferroni-corrected.",
)
office_over_self_training = [
    compare_classifiers(image_runs, RESNET18, prior, baseline="self_training")
    for prior in CLASS_PRIORS
]
cifar_over_self_training = compare_classifiers(
    image_runs, CIFAR, THIRD_OF_CLASSES, baseline="self_training"
)
cifar_over_coral = compare_classifiers(image_runs, CIFAR, baseline=best_adapter)
show.claim(
    "On Office-31 with ResNet-18, plain self-training ties it under each prior: with all classes the difference is "
    f"{office_over_self_training[0].formatted}. On CIFAR-10 with a third of the classes, `ShiftClassifier` beats plain "
    f"self-training by {cifar_over_self_training.formatted}. With all of CIFAR-10's classes it scores "
    f"{cifar_over_coral.formatted} against skada's CORAL, whose assumption of an unchanged prior then holds.",
    all(effect.verdict in ("equivalent", "inconclusive") for effect in office_over_self_training)
    and cifar_over_self_training.verdict == "better"
    and (best_adapter, cifar_over_coral.verdict) == ("skada_coral", "worse")
    and all(
        effect.verdict == ("inconclusive" if prior == THIRD_OF_CLASSES else "better")
        for (_, prior, _), effect in primary.items()
    )
    and all(
        compare_classifiers(image_runs, dataset, THIRD_OF_CLASSES, method).mean < -5
        for dataset, method in product((RESNET18, CIFAR), SKADA_METHODS)
    ),
)
resnet50_over_self_training = compare_classifiers(image_runs, RESNET50, baseline="self_training")
resnet50_partial_gain = primary[RESNET50, THIRD_OF_CLASSES, "none"]
show.claim(
    f"**It does less well on ResNet-50's features.** It scores {resnet50_over_self_training.formatted} against plain "
    f"self-training, and {resnet50_partial_gain.formatted} against source only with a third of the classes.",
    resnet50_over_self_training.verdict == "worse" and resnet50_partial_gain.mean < 0,
)

# %% [markdown]
# ## Limitations
#
# The safeguard against self-training can also reject a shift that the model describes exactly. Here each column of
# scikit-learn's breast cancer table gets a random gain in the target, and nothing else changes.

# %% tags=["hide-input"]
cancer_features, cancer_labels = load_breast_cancer(return_X_y=True)
cancer_rows = []
for seed in range(10):
    generator = np.random.default_rng(seed)
    in_source = generator.random(len(cancer_labels)) < 0.5
    gains = np.exp(0.4 * generator.normal(size=cancer_features.shape[1]))
    cancer_source = cancer_features[in_source], cancer_labels[in_source]
    unshifted, true_labels = cancer_features[~in_source], cancer_labels[~in_source]
    source_only = ShiftClassifier().fit(*cancer_source)
    adapted = ShiftClassifier().fit(*cancer_source, gains * unshifted)
    cancer_rows.append(
        {
            "is_adapted": adapted.adapted_,
            "unshifted": source_only.score(unshifted, true_labels),
            "source only": source_only.score(gains * unshifted, true_labels),
            "adapted": adapted.score(gains * unshifted, true_labels),
        }
    )
cancer = pd.DataFrame(cancer_rows)
cancer_means = cancer.mean()
show.claim(
    f"It adapts on {cancer['is_adapted'].sum()} of {len(cancer)} draws, and scores {cancer_means['adapted']:.0%} "
    f"on average. Source only scores {cancer_means['source only']:.0%}, and {cancer_means['unshifted']:.0%} without "
    "the shift. If you know that the class prior is unchanged, standardize each domain first.",
    not cancer["is_adapted"].all()
    and cancer_means["source only"] < cancer_means["adapted"] < cancer_means["unshifted"] - 0.03,
)

# %% [markdown]
# - Gains that are spread much more widely than the toy's can trigger the same safeguard.
# - The test tasks come from the same five data sets as the development tasks, so new kinds of data may gain less.
#   The two gas groups share their targets and the two Myo groups their sources, so the intervals are somewhat too
#   narrow.
# - Each task has one draw of the label shift, of one kind.
# - Four trials tune a baseline coarsely. The best values of skada's adapters and of EM prior correction lie on the
#   edge of those tried, and none was tuned for label shift or for one group. skada has other methods, some made
#   for label shift.
# - The gains are matched once, under the source's prior. A strong label shift therefore
#   biases them, and no explanation covers a shift that mixes channels.
# - Every method is scored on the samples that it adapted to. New samples from the same target may gain less.
# - Office-31's and CIFAR-10's test scores were known for the estimator's first version.
# - Every target sample belongs to one of the source's classes. An unknown class is labeled as a known one.
