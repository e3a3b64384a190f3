# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Your loop, your loss, your images
#
# **How do I use one of these losses, test a loss of my own, or classify my own data under distribution shift?**
#
# Each takes a few lines, and none needs an edit to `covlib`. Install it from a clone with
# `pip install '.[report]' jupyterlab`. Then open this notebook in `jupyter lab`, or run it
# with papermill and any of these parameters.

# %% tags=["parameters"]
study = "toy"  # where your loss is compared: "office31", "cifar10-shift" or another tuned study
despite_failing = []  # name your loss here to compare it even if it fails the gate
source = None  # your labeled images, one subdirectory per class
target = None  # your images to adapt to, with the same subdirectories or with none
weights = None  # a file of ResNet-18 weights; default: timm/resnet18.a1_in1k from Hugging Face
profile = "full"  # or "quick" or "smoke"; the toy study always runs in full
runs_dir = None  # default: reports/runs/own, which git ignores
data_dir = None  # default: $COVLIB_DATA, else ~/.cache/covlib
device = "cpu"
jobs = None  # parallel runs; default: one per core
scheduler = None  # the address of a Dask cluster
max_minutes = None  # the time limit for each study
arms = None  # the methods to keep beside your loss, as in "ridge_ot,mmd"
seeds = None  # train only these, as in "0,1,2"

# %%
from dataclasses import replace

import pandas as pd
import torch

import covlib
from covlib.adapt import ShiftClassifier
from covlib.exceptions import CovlibError
from covlib.lab import gate, own, plots, results, show, transfer_study
from covlib.lab.options import RunOptions

show.begin(10)
run_options = RunOptions.from_parameters(
    globals() | {"profile": profile.replace("committed", "full")}
)
# Read the image directories first, so that an error in them is raised before any training.
image_study = transfer_study.on_images(source, target, weights) if source or target else None

# %% [markdown]
# ## 1. A loss in your training loop
#
# This synthetic task is one of unsupervised domain adaptation. The labeled source domain has ten Gaussian
# classes. The unlabeled target domain has the same classes, with strong extra noise in four directions.

# %%
class_means, noise_directions = 0.7 * torch.randn(10, 32), 1.5 * torch.randn(4, 32)


def sample_batch(size, shifted=False):
    """Return inputs and labels from the source domain, or from the target if `shifted`."""
    labels = torch.randint(10, (size,))
    inputs = class_means[labels] + torch.randn(size, 32)
    if shifted:
        inputs += torch.randn(size, 4) @ noise_directions
    return inputs, labels


# %% [markdown]
# An ordinary loop needs three more lines, marked below. Send both domains through the network as
# one batch, and give the loss the features that the classifier sees. Raw loss values differ by many
# orders of magnitude, so let `GradientRatioWeight` choose the weight. It makes the norm of the loss's gradient
# `rho` times that of the task's; a network this small can take [more than the
# default](../reports/manual/weight.md). Under autocast a covariance loss still computes in float64, and
# with float16 a `GradScaler` works as usual.


# %% tags=["nbval-ignore-output"]
def train_and_evaluate(alignment_loss):
    """Train a small network, with `alignment_loss` unless it is None. Return its target accuracy."""
    torch.manual_seed(0)
    body = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.BatchNorm1d(48), torch.nn.ReLU())
    head = torch.nn.Linear(48, 10)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.05, momentum=0.9)
    weight = covlib.GradientRatioWeight(rho=0.3, warmup=20)  # 1

    for _ in range(300):
        source_inputs, labels = sample_batch(32)
        target_inputs, _ = sample_batch(32, shifted=True)
        with torch.autocast("cpu", torch.bfloat16):
            x, y = body(torch.cat([source_inputs, target_inputs])).chunk(2)
            loss = torch.nn.functional.cross_entropy(head(x), labels)
            if alignment_loss:
                discrepancy = alignment_loss(x, y)  # 2
                loss = loss + weight(loss, discrepancy) * discrepancy  # 3
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    inputs, labels = sample_batch(5000, shifted=True)
    return (head(body.eval()(inputs)).argmax(1) == labels).float().mean()


baseline_accuracy = train_and_evaluate(None)
aligned_accuracy = train_and_evaluate(covlib.RidgeOTLoss())
print(
    f"Target accuracy is {baseline_accuracy:.0%} without alignment, "
    f"and {aligned_accuracy:.0%} with ridge-OT."
)

# %% [markdown]
# That is one seed, on a task built for such losses. [The findings](00_findings.ipynb) say what to
# expect on images, and [the API page](../reports/manual/api.md) lists the losses.
#
# ## 2. A loss of your own
#
# Any function or module from two feature batches to a scalar will do. This one is the Stein
# divergence between ridged covariances. Replace it with yours, and set `search_space` to the keyword
# options to tune, or to `{}`. The hyperparameter search has twelve trials, enough for one option with four
# values, or two with two each. A loss that has arguments named `x_logits`, `y_logits` or `labels` gets those
# too, and a module's parameters train with the network.


# %%
def stein(x, y, ridge=0.1):
    identity = torch.eye(x.shape[1], device=x.device)
    a, b = (batch.double().T.cov() + ridge * identity for batch in (x, y))
    return ((a + b) / 2).logdet() - (a.logdet() + b.logdet()) / 2


my_loss, search_space = stein, {"ridge": (0.1, 0.01, 1)}

# %% [markdown]
# First comes [the gate](04_toy_gate.ipynb). It checks the value and the gradient on batches with singular
# covariances, and then whether the loss improves accuracy on a small synthetic task, the *toy*. A failed check
# names its inputs, which `gate.make_batches(seed)` returns. To add a test of your
# own, pass its result as a `gate.Finding` in the third argument.

# %%
gate_result = gate.judge(my_loss, gate.toy_runs(None))
for criterion, finding in gate_result.findings.items():
    print(f"{criterion}: {'pass' if finding.passed else 'FAIL'} ({finding.evidence})")
if not gate_result.passed and own.name_of(my_loss) not in despite_failing:
    failures = [finding.evidence for finding in gate_result.findings.values() if not finding.passed]
    raise CovlibError(
        f"The gate failed: {'; '.join(failures)}. "
        f"To continue, add {own.name_of(my_loss)!r} to despite_failing."
    )

# %% [markdown]
# Then `own.compare` adds your loss to a study as one more method. It gets as many tuning trials as the
# others, and the same seeds. Where the repository holds the study's records, as it does the toy's, the
# baselines come from those, and only your loss is trained.

# %% tags=["nbval-ignore-output"]
comparison_options = replace(run_options, profile="full") if study == "toy" else run_options
base_study = transfer_study.on_images(weights=weights) if study == "office31" else study
comparison = own.compare(my_loss, base_study, comparison_options, options=search_space)
*other_methods, my_method = comparison.arms

# %% tags=["hide-input", "nbval-ignore-output"]
failed_methods = [] if gate_result.passed else [my_method]
my_label = plots.label(my_method, failed_methods)
effects = {method: comparison.effect(method) for method in comparison.arms}
show.figure(
    plots.forest(
        {comparison.study.name.removeprefix("own-"): effects},
        "accuracy gain over the baseline without alignment (points)",
        failed_methods,
    ),
    f"Each method with its tuned hyperparameters, over {len(comparison.scores(my_method))} paired seeds. "
    f"Against the baseline without alignment, {my_label} is {effects[my_method]}. The gray band is ±0.5 points.",
    "your-loss",
    alt="The accuracy gain of your loss and of each other method over the baseline without alignment.",
)
differences = {
    plots.label(method): comparison.effect(my_method, method) for method in ["none", *other_methods]
}
show.table(
    pd.DataFrame({my_label: differences}),
    "your-loss",
    "Your loss minus each other method, in points, with 95% intervals, uncorrected for multiple comparisons.",
)

# %% [markdown]
# **On a cluster.** Pass `scheduler=` and the same call runs on
# [Dask](../reports/manual/studies.md#on-a-dask-cluster). Your loss is serialized with each run, so the
# workers need no copy of it.
#
# **After an edit.** Records identify your loss by a hash of its code, of any code or values of yours that it
# uses, and of its value and gradient on fixed batches. Change any of them and its runs are trained again, while
# the baselines' are kept.
#
# ## 3. A classifier for your own shifted data
#
# If you have features and not a training loop, you need no loss at all.
# [`ShiftClassifier`](09_classifier.ipynb) is a scikit-learn estimator that takes the unlabeled
# target as one more argument. You set no hyperparameters. Here the target's mean is shifted by a constant offset.

# %% tags=["nbval-ignore-output"]
source_features, source_labels = sample_batch(1000)
target_features, target_labels = sample_batch(1000)
target_features += 2 * torch.randn(32)
source_only = ShiftClassifier().fit(source_features, source_labels)
adapted = ShiftClassifier().fit(source_features, source_labels, target=target_features)
print(
    f"{source_only.score(target_features, target_labels):.0%} source only, "
    f"{adapted.score(target_features, target_labels):.0%} adapted"
)

# %% [markdown]
# For directories of images, with one subdirectory per class in the source, two commands do the same and save
# the model. They need `pip install '.[lab]'`, and [the manual](../reports/manual/classifier.md) has
# their options.
#
# ```bash
# covlib fit --source ~/studio --target ~/field --out shop.model
# covlib predict shop.model ~/more --out predictions.csv
# ```
#
# ## 4. Every loss on your own images
#
# To compare the losses themselves, give the [Office-31 study](07_office31.ipynb) your directories.
#
# ```bash
# papermill notebooks/10_your_own.ipynb out.ipynb -p source ~/studio -p target ~/field
# covlib run office31 --source ~/studio --target ~/field    # without Jupyter
# ```
#
# If the target has the source's subdirectories, 30% of its images are the validation set for each method's
# hyperparameters, and the rest are the test set. If it has none, nothing can be tuned or scored. Each method then
# takes its Office-31 hyperparameters, and you get its predicted class for every image in a CSV file.
# [The manual](../reports/manual/images.md) has the details. With a labeled target, try your loss there too:
# `own.compare(my_loss, image_study, run_options, options=search_space)`.

# %%
if image_study:
    image_results = results.load(image_study, run_options)
    caption = "Every method on your images." if image_study.labelled else own.CLASS_MIX
    show.table(own.summary(image_results), "your-images", caption)
    if not image_study.labelled:
        print("Predictions:", own.save_predictions(image_results))
else:
    print("source and target are not set, so this step did not run.")

# %% [markdown]
# ## Limitations
#
# The toy's domains differ only in covariance, so a gain there shows that a loss works, and not that
# it is useful. Run `-p study office31`, with [its images](../reports/manual/studies.md#one-study),
# before you rely on it. And if you edit a loss until its test score rises, you overfit the test
# set: develop on `comparison.best_trials()`, which holds the validation scores.
