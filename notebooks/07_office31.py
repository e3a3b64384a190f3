# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Transfer on Office-31
#
# **Between real domains, does either loss add anything to what people already use?** And does each do
# what its proposal predicts, across widths and under rescaled channels?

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
weights = None  # a file of ResNet-18 weights; default: timm/resnet18.a1_in1k from Hugging Face
loss = "ridge_ot"  # the first live run's loss: a method's name, such as "scale_quotient" or "mmd"
rescaled_loss = "scale_quotient"  # the loss of the second live run, which rescales the channels
kappa = 0.01  # κ, for a loss that has one
eps = 0.3  # ε, for a quotient or the affine-invariant loss
rho = 1.0  # the loss's gradient, as a multiple of the task's
sigma = 1.0  # the standard deviation of the logarithms of the second run's channel scales
seed = 0  # the first of three seeds

# %% tags=["hide-input"]
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from scipy import stats

from covlib.lab import plots, results, show
from covlib.lab.comparison import compare_runs
from covlib.lab.config import make_config
from covlib.lab.datasets import office31_images
from covlib.lab.reporting import contrasts
from covlib.lab.reporting.chapter import Chapter, select_hyperparameters
from covlib.lab.reporting.listings import show_assignments, show_source
from covlib.lab.reporting.tables import build_overview, show_effects
from covlib.lab.stats import format_effect
from covlib.lab.studies import channel_scales, office31, office31_strong, width_scaling
from covlib.lab.studies.office31_strong import CONTRASTS, LABEL_SHIFTS, MAIN_METHODS, OTHER_METHODS
from covlib.lab.studies.tuned_hyperparameters import TUNED_HYPERPARAMETERS
from covlib.lab.studies.width_scaling import BASE_WIDTH, TAU_EXPONENTS
from covlib.lab.training import head_training, models
from covlib.lab.training.methods import METHODS, PROPOSED_METHODS
from covlib.lab.transfer_study import on_images
from covlib.losses import defaults

chapter = Chapter(7, globals())
get_label = chapter.get_label
unregularized, regularized, resnet50, widths, scales = chapter.load_results(
    on_images(weights=weights),
    office31_strong.STRONG,
    office31_strong.ON_RESNET50,
    width_scaling.WIDTH_SCALING,
    channel_scales.CHANNEL_SCALES,
)
primary_effects = regularized.compare_pairs(CONTRASTS)
quotient_on_mcc = primary_effects["scale_quotient+mcc", "mcc"]
show.claim(
    f"**Very little.** Both beat no alignment, ridge-OT by {primary_effects['ridge_ot', 'none'].mean:.1f} points "
    f"and the quotient by {primary_effects['scale_quotient', 'none'].mean:.1f}. Ridge-OT also beats CORAL, by "
    f"{regularized.effect('ridge_ot', 'coral').mean:.1f}. But neither beats MMD, and MCC, a standard loss on the "
    f"predictions, wins {regularized.effect('mcc').mean:.1f}. On top of MCC the quotient adds "
    f"{quotient_on_mcc.mean:.1f}, about as much as LMMD, an older loss, adds. `ShiftClassifier`, which trains "
    f"no network, wins {regularized.effect('shift_classifier').mean:.1f}. These figures are for the "
    "*regularised head*, below.",
    all(primary_effects[proposed, "none"].verdict == "better" for proposed in PROPOSED_METHODS)
    and regularized.effect("ridge_ot", "coral").verdict == "better"
    and all(
        regularized.effect(proposed, "mmd").verdict != "better" for proposed in PROPOSED_METHODS
    )
    and all(regularized.effect(proposed, "mcc").verdict == "worse" for proposed in PROPOSED_METHODS)
    and quotient_on_mcc.verdict == "better"
    and regularized.effect("scale_quotient+mcc", "lmmd+mcc").verdict
    in ("equivalent", "inconclusive"),
)
by_width = contrasts.compute_width_contrasts(widths)
by_scale = contrasts.compute_scale_contrasts(scales)
rescaled = {
    method: unregularized.effect(method, metric="rescaled_1")
    for method in ("scale_quotient", "coral")
}
show.claim(
    "**τ = κp steadies the loss across widths, but does not improve accuracy.** At eight times the width it "
    f"scores {format_effect(by_width['fixed τ'])} against a fixed τ.",
    all(effect.verdict != "better" for effect in by_width.values()),
)
show.claim(
    "**The repaired quotient is not robust to rescaled channels.** If they are rescaled after training, "
    f"it is {-rescaled['scale_quotient'].mean:.1f} points below no alignment, and CORAL is "
    f"{rescaled['coral'].mean:.1f} above. It wins if it trains on rescaled channels and they are renormalised "
    "before scoring, a step that its proposal does not mention. It then leads CORAL on every seed, and the "
    f"correlation loss by {format_effect(by_scale['scale_quotient', 'correlation'])}.",
    rescaled["scale_quotient"].verdict == "worse"
    and rescaled["coral"].verdict == "better"
    and by_scale["scale_quotient", "correlation"].verdict == "better"
    and (by_scale["scale_quotient", "coral"].differences > 0).all(),
)

# %% [markdown]
# ## The data
#
# Office-31 (Saenko and others, 2010) shows 31 kinds of office object in three domains: product
# photographs from Amazon (A), and pictures from a DSLR camera (D) and a webcam (W). A *task* trains on
# one domain's labels, sees another's images without theirs, and is scored on those. A hash of each
# file assigns it to validation (30%) or test (70%).

# %% tags=["hide-input", "nbval-ignore-output"]
if chapter.has_data(office31.OFFICE31):
    figure, column = plt.subplots(3, figsize=(4.4, 2.2))
    for axes, (name, domain) in zip(
        column,
        office31_images.read_office31(chapter.run_options.data_directory).items(),
        strict=True,
    ):
        examples = {record.label: record.path for record in domain}
        strip = [
            ImageOps.fit(Image.open(examples[class_name]), (96, 96))
            for class_name in sorted(examples)[:6]
        ]
        axes.imshow(np.hstack(strip))
        axes.set(ylabel=name, xticks=[], yticks=[], frame_on=False)
    show.figure(
        figure,
        "The DSLR and the webcam show the same objects, so the hard tasks are the four with Amazon.",
        "images",
        alt="Six kinds of object, as product photographs and as seen by two cameras in an office.",
    )

# %% [markdown]
# ## The network
#
# An ImageNet ResNet-18 stays frozen. On its 512 features we train a *head*: one layer of 128 units,
# which the loss sees, and a classifier. It trains for 300 steps
# [as on CIFAR-10](05_cifar10_small.ipynb#the-network-and-its-training-step),
# with batches of 64 images from each domain. The **unregularised head** is just that. The **regularised head**
# normalises and centres each domain's inputs, has dropout of 0.5 on them, draws every class equally
# often and smooths its labels by 0.1.

# %% tags=["remove-input"]
show_source(models.build_dense_block, head_training.normalize_features)

# %% [markdown]
# ## One comparison, live
#
# This trains the unregularised head on a sample of Amazon → webcam, and scores validation images. The
# parameters `loss`, `kappa`, `eps`, `rho` and `seed` alter it.


# %% tags=["nbval-ignore-output"]
def compare_live(study, method, metric, **fields):
    """Train three seeds with `method` and without alignment, and print the paired difference."""
    study = chapter.make_live_study(study, pairs=[["amazon", "webcam"]], held_out=400, **fields)
    values = {"none": {}, method: select_hyperparameters(method, rho=rho, kappa=kappa, eps=eps)}

    def train_and_score(name, seed):
        hyperparameters = TUNED_HYPERPARAMETERS["transfer"]["none"] | values[name]
        config = make_config("main", name, seed, hyperparameters, **study.fields)
        return study.execute(config, chapter.run_options)["metrics"][metric]

    scores = pd.DataFrame(
        {name: [train_and_score(name, seed + offset) for offset in range(3)] for name in values}
    )
    differences = scores[method] - scores["none"]
    half_width = stats.t.ppf(0.975, df=2) * differences.std() / 3**0.5
    print(
        scores.round(1),
        f"{method} gains {differences.mean():.1f} ± {half_width:.1f} points",
        sep="\n",
    )


compare_live(on_images(weights=weights), loss, "accuracy", steps=100)

# %% [markdown]
# That interval covers the seeds alone. The test sets are small, so those below also cover the draw of
# the test images: we add the variance that resampling each target's images would give.
#
# ## The studies

# %% tags=["remove-input"]
show_assignments(office31, "OFFICE31")
show_assignments(office31_strong, "STRONG", "CONTRASTS")

# %% [markdown]
# Each arm gets one setting for all six tasks, and **that tuning uses the target's validation labels**.
# On the unregularised head every arm has 12 trials. On the regularised head each has three, for its weight, and no
# alignment has 12. The regularised head also meets three standard methods:
#
# - **MCC** (minimum class confusion; Jin and others, 2020) penalises target predictions that waver between classes.
# - **LMMD** (Zhu and others, 2020) is MMD within each class, by the network's own guesses.
# - **DANN** (Ganin and Lempitsky, 2015) trains the features to fool a critic of the domain.
#
# ## On the unregularised head, every loss helps a little

# %% tags=["hide-input"]
shown_methods = [
    method for method in unregularized.arms if method not in ("ridge_ot_fixed", "kl_uot")
]
show_effects(
    {
        "tuned": {get_label(method): unregularized.effect(method) for method in shown_methods},
        "CIFAR-10's settings": {
            get_label(method): unregularized.effect(method, stage="carried")
            for method in shown_methods
        },
        "default options": {
            get_label(method): unregularized.effect(method, stage="defaults")
            for method in shown_methods
        },
    },
    "plain",
    "Aligning helps, and shrinking the features does not. Points over no alignment, which scores "
    f"{unregularized.scores('none').mean():.1f}% when tuned. The last two columns use no target labels.",
)
primary, best_baseline = unregularized.primary(), unregularized.find_best_baseline()
untuned = {
    stage: unregularized.effect("ridge_ot", "mmd", stage=stage) for stage in ("carried", "defaults")
}
show.claim(
    f"Tuned, both new losses trail MMD, the best baseline on validation: ridge-OT scores "
    f"{primary['ridge_ot', best_baseline].formatted} against it, and the quotient "
    f"{primary['scale_quotient', best_baseline].formatted}, both Bonferroni-corrected. "
    "At the default options ridge-OT ties with MMD, "
    f"{untuned['defaults'].formatted}. It leads by {untuned['carried'].mean:.1f} at CIFAR-10's settings, "
    f"which give MMD a wide bandwidth of {TUNED_HYPERPARAMETERS['shift']['mmd']['bandwidth']:g}.",
    best_baseline == "mmd"
    and all(primary[proposed, best_baseline].verdict == "worse" for proposed in PROPOSED_METHODS)
    and untuned["defaults"].verdict == "equivalent",
)
relatives = {
    "ridge-OT minus Bures": ("ridge_ot", "bures"),
    "ridge-OT at τ = 1 minus Bures": ("ridge_ot_fixed", "bures"),
    "ridge-OT minus exact KL-UOT": ("ridge_ot", "kl_uot"),
    "quotient minus its approximation": ("scale_quotient", "correlation_airm"),
    "quotient minus the quotient as proposed": ("scale_quotient", "plain_quotient"),
}
relative_effects = {name: unregularized.effect(*pair) for name, pair in relatives.items()}
over_bures_regularized = regularized.effect("ridge_ot", "bures")
cost_ratio = unregularized.get_step_cost("scale_quotient") / unregularized.get_step_cost(
    "correlation_airm"
)
show_effects(
    {
        "points": relative_effects
        | {"ridge-OT minus Bures, regularised head": over_bures_regularized}
    },
    "relatives",
    "Neither new loss has a steady lead over its relatives. Tuned, on the unregularised head but for the last row.",
)
show.claim(
    f"Tuned ridge-OT is {-relative_effects['ridge-OT minus Bures'].mean:.1f} points *behind* Bures here, and "
    f"{over_bures_regularized.mean:.1f} ahead on the regularised head. The same loss "
    "at τ = 1, which spent all its trials on the weight, ties with Bures. So a gap of half a point can "
    "be luck in tuning, which no interval here covers. The quotient's inner solve makes a step "
    f"{cost_ratio['seconds']:.0f} times as slow as its approximation's, for no clear gain. And our repair "
    f"costs it {-relative_effects['quotient minus the quotient as proposed'].mean:.1f} points here. The proposed "
    "recipe was tuned to inner steps so small that it is nearly the affine-invariant loss, which sees scales.",
    relative_effects["ridge-OT minus Bures"].verdict == "worse"
    and over_bures_regularized.verdict == "better"
    and relative_effects["ridge-OT at τ = 1 minus Bures"].verdict in ("equivalent", "inconclusive")
    and relative_effects["quotient minus its approximation"].verdict != "better"
    and relative_effects["quotient minus the quotient as proposed"].verdict == "worse"
    and unregularized.best_trials().loc["plain_quotient", "step_size"] <= 1e-4,
)

# %% [markdown]
# ## On the regularised head, classes matter more than the distance
#
# We tried each loss with each of its [options](03_options.ipynb), alone and on top of MCC. A loss
# can also match the *means*, be *debiased* for small batches, or be *class-aware*: each image's class,
# predicted on the target, then joins its features.

# %% tags=["hide-input"]
validation_accuracy = regularized.best_trials()["accuracy"]
variants = {
    "no option": "",
    "with means": "+means",
    "debiased": "+debias",
    "class-aware": "+classes",
}
base_methods = "ridge_ot", "scale_quotient", "coral", "airm", "mmd"
show_effects(
    {
        title: {
            (group, get_label(method)): validation_accuracy.get(method + variant + suffix, np.nan)
            for group, suffix in {"alone": "", "on MCC": "+mcc"}.items()
            for method in base_methods
        }
        for title, variant in variants.items()
    },
    "screen",
    "Of the options only class-awareness pays, and not on MCC. Validation accuracy (%) on the "
    f"four hard tasks, where no alignment scores {validation_accuracy['none']:.1f} and MCC "
    f"{validation_accuracy['mcc']:.1f}.",
)

# %% [markdown]
# Of these variants, the best new loss and the best baseline, alone and on MCC, went on to the test
# images. `ShiftClassifier` is [chapter 9's](09_classifier.ipynb) method, and *closed form,
# source only* is the same without the target.

# %% tags=["hide-input"]
tested_methods = sorted(
    [*MAIN_METHODS[1:], *OTHER_METHODS], key=lambda method: -regularized.effect(method).mean
)
show_effects(
    {
        "ResNet-18 (%)": {
            get_label(method): regularized.scores(method).mean()
            for method in [*tested_methods, "none"]
        },
        "over no alignment": {
            get_label(method): regularized.effect(method) for method in tested_methods
        },
        "ResNet-50 (%)": {
            get_label(method): resnet50.scores(method).mean()
            for method in [*tested_methods, "none"]
        },
        "over no alignment, ResNet-50": {
            get_label(method): resnet50.effect(method) for method in tested_methods
        },
    },
    "strong",
    "Methods that use the predicted classes lead. Test accuracy over the six tasks, on the regularised head. "
    "ResNet-50 takes ResNet-18's settings. The intervals are uncorrected.",
)
show_effects(
    {
        "points": {
            f"{get_label(method)} minus {get_label(baseline)}": effect
            for (method, baseline), effect in primary_effects.items()
        }
    },
    "primary",
    "The contrasts fixed before this study scored a test image. Their intervals are Bonferroni-corrected, "
    "and so wider than those of the same gains in the previous table.",
)
show.claim(
    "*Ridge-OT within domains* compares two halves of one domain's batch, and gains "
    f"{regularized.effect('halves').formatted}. So ridge-OT's gain comes from aligning the domains, and not "
    "from shrinking the features.",
    regularized.effect("ridge_ot", "halves").verdict == "better",
)

# %% [markdown]
# CORAL is the baseline that ridge-OT's proposal names, and MMD is a stronger one. The next table compares the new
# losses with both, here and in the two CIFAR-10 studies with a shift.

# %% tags=["hide-input"]
shift, fine_tuned = map(results.load, ("cifar10-shift", "cifar10-finetune-shift"))
shifted_studies = {
    "Office-31, regularised head": regularized,
    "Office-31, unregularised head": unregularized,
    "CIFAR-10, fine-tuned ResNet-18": fine_tuned,
    "CIFAR-10, small ConvNet": shift,
}
show_effects(
    {
        title: {
            f"{get_label(proposed)} minus {get_label(baseline)}": study.effect(proposed, baseline)
            for baseline in ("coral", "mmd")
            for proposed in PROPOSED_METHODS
        }
        for title, study in shifted_studies.items()
    },
    "baselines",
    "The new losses beat CORAL in one study, and MMD in none. Points, with uncorrected intervals.",
)
over_coral = {proposed: regularized.effect(proposed, "coral") for proposed in PROPOSED_METHODS}
show.claim(
    f"On the regularised head, ridge-OT beats CORAL by {over_coral['ridge_ot'].formatted} and the quotient beats it by "
    f"{over_coral['scale_quotient'].formatted}. Neither contrast was fixed beforehand, and neither gain recurs in "
    "the other three studies.",
    all(
        (study.effect(proposed, "coral").verdict == "better") == (study is regularized)
        and study.effect(proposed, "mmd").verdict != "better"
        for study in shifted_studies.values()
        for proposed in PROPOSED_METHODS
    ),
)
over_mcc = [study.effect("shift_classifier", "mcc") for study in (regularized, resnet50)]
show.claim(
    f"`ShiftClassifier`'s lead over MCC is inconclusive with ResNet-18, {over_mcc[0].formatted}. It is "
    f"{over_mcc[1].formatted} with ResNet-50, on which MCC was not tuned. The tuning was unequal: MCC had "
    f"{len(regularized.where('tune', method='mcc'))} trials, and the classifier's constants had "
    "[far more](09_classifier.ipynb#the-study).",
    [effect.verdict for effect in over_mcc] == ["inconclusive", "better"],
)

# %% [markdown]
# For scale, here are published means with a *fine-tuned* ResNet-50, from
# [DeepDA](https://github.com/jindongwang/transferlearning/tree/master/code/DeepDA) and the
# [Transfer Learning Library](https://github.com/thuml/Transfer-Learning-Library). They score all the
# target's images, and DeepDA reports the best epoch.
#
# | | Source only | Deep CORAL | DAN (MMD) | DANN | DSAN (LMMD) | MCC | MDD |
# |---|---|---|---|---|---|---|---|
# | DeepDA | 82.0 | 81.9 | 83.7 | 83.9 | 88.6 | | |
# | Transfer Learning Library | 79.5 | | 83.7 | 86.1 | | 89.6 | 89.6 |

# %% tags=["hide-input"]
tasks = {
    "→".join(domain[0].upper() for domain in task.split("→")): f"accuracy {task}"
    for task in regularized.where()["tasks"].iloc[0]
}
pairs = [
    *((proposed, "none") for proposed in PROPOSED_METHODS),
    *((proposed, "coral") for proposed in PROPOSED_METHODS),
    ("mcc", "none"),
]
show_effects(
    {
        abbreviation: {
            f"{get_label(method)} minus {get_label(baseline)}": regularized.effect(
                method, baseline, metric
            )
            for method, baseline in pairs
        }
        for abbreviation, metric in tasks.items()
    },
    "tasks",
    "The gains come from the tasks with Amazon. Points by task, on the regularised head.",
)

# %% [markdown]
# ## Under label shift, alignment does harm
#
# So far the target has had about the source's class prior. To test label shift, each seed keeps 10 of the
# target's 31 classes, or thins them to a long tail in which the rarest keeps 5% of its images.

# %% tags=["hide-input"]
columns = {}
for title, class_prior in LABEL_SHIFTS.items():
    columns[f"{title} (%)"] = {
        get_label(method): regularized.scores(method, stage="remixed", **class_prior).mean()
        for method in MAIN_METHODS
    }
    columns[f"{title}, over no alignment"] = {
        get_label(method): regularized.effect(method, stage="remixed", **class_prior)
        for method in MAIN_METHODS[1:]
    }
show_effects(
    columns,
    "class-mix",
    "With a third of the classes, every loss lowers mean accuracy, the class-aware ones most. The "
    "regularised head on the four hard tasks, with intervals that cover the draw of classes.",
)
label_shift = {"stage": "remixed"} | LABEL_SHIFTS["a third of the classes"]
label_shift_effects = {
    method: regularized.effect(method, **label_shift)
    for method in ("ridge_ot", "mmd", "ridge_ot+classes")
}
discrepancy_ratio = regularized.effect("ridge_ot", metric="discrepancy", **label_shift)
show.claim(
    f"With a third of the classes, ridge-OT costs {-label_shift_effects['ridge_ot'].mean:.0f} points and MMD "
    f"{-label_shift_effects['mmd'].mean:.0f}. Class-aware ridge-OT costs "
    f"{-label_shift_effects['ridge_ot+classes'].mean:.0f}, since it "
    "pulls the predictions towards the source's mix. Even no alignment, whose head centres the target, is "
    f"{regularized.effect('source_classifier', **label_shift).mean:.0f} points behind the source-only closed "
    f"form. Meanwhile ridge-OT cuts the discrepancy between the covariances to {discrepancy_ratio.mean:.2f} of "
    "no alignment's. **A low discrepancy is no sign of success.**",
    all(effect.verdict == "worse" for effect in label_shift_effects.values())
    and all(regularized.effect(method, **label_shift).mean < 0 for method in MAIN_METHODS[1:-2])
    and discrepancy_ratio.verdict
    == regularized.effect("source_classifier", **label_shift).verdict
    == "better",
)
hard_tasks = list(regularized.where("remixed")["tasks"].iloc[0])
classifier_gain, source_only_gain, adaptation_gain = (
    {
        "all classes": regularized.compare_on_tasks(method, baseline, hard_tasks),
        "label shift": regularized.effect(method, baseline, **label_shift),
    }
    for method, baseline in [
        ("shift_classifier", "none"),
        ("source_classifier", "none"),
        ("shift_classifier", "source_classifier"),
    ]
)
show.claim(
    "**`ShiftClassifier` does not adapt better under label shift.** Its gain of "
    f"{classifier_gain['label shift'].mean:.1f} points is for the four hard tasks, where with all classes it "
    f"gains {classifier_gain['all classes'].mean:.1f}. And {source_only_gain['label shift'].mean:.1f} of "
    "those points need no target data, since its source-only model gains them too. Over that model it gains "
    f"{adaptation_gain['all classes'].formatted} with all classes, and {adaptation_gain['label shift'].formatted} with "
    "a third of them.",
    source_only_gain["label shift"].verdict == "better"
    and adaptation_gain["label shift"].mean < adaptation_gain["all classes"].mean,
)

# %% [markdown]
# ## Does τ ∝ p carry a weight across widths?
#
# This section and the next give each proposal a favourable setting, with contrasts that were fixed
# before any run. Both studies train [the unregularised head](#the-network).
#
# The first proposal holds that τ should grow in proportion to the width $p$. Sampling noise adds to
# the transport cost in every dimension, and [only that rule](01_ridge_ot.ipynb) keeps $p \cdot L$
# steady when the batch grows with the width. With $\tau \propto p^\alpha$, it predicts
# $p \cdot L \propto p^{1 - \alpha}$.
#
# We set the weight λ at $p = 128$, with τ near the features' top eigenvalue so that it matters. Then we
# hold λ, and take $p$ from 64 to 1,024 with $p/4$ rows a batch, on the two tasks between Amazon and
# the webcam.

# %% tags=["remove-input"]
show_assignments(width_scaling, "WIDTH_SCALING")

# %% tags=["hide-input"]
all_widths = sorted({BASE_WIDTH, *widths.where("held")["width"]})
variants = {f"α = {alpha:g}": ("ridge_ot", alpha) for alpha in TAU_EXPONENTS} | {
    "Bures": ("bures", None)
}
colors = dict(zip(variants, ("#56B4E9", "#332288", "#0072B2", "#44AA99"), strict=True))
select_runs = partial(contrasts.select_width_runs, widths)
gains = {
    name: {p: compare_runs(select_runs(p, *variant), select_runs(p, "none")) for p in all_widths}
    for name, variant in variants.items()
}
figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(4.4, 4.8))
slopes = {}
for name, (method, alpha) in variants.items():
    bottom.semilogx(
        all_widths,
        [effect.mean for effect in gains[name].values()],
        "o-",
        color=colors[name],
        label=name,
    )
    if alpha is not None:
        scaled_losses = pd.Series(
            {
                p: p * contrasts.average_curve(select_runs(p, method, alpha), "loss")
                for p in all_widths
            }
        )
        top.loglog(scaled_losses / scaled_losses[BASE_WIDTH], "o", color=colors[name])
        top.loglog(
            all_widths,
            (np.array(all_widths) / BASE_WIDTH) ** (1 - alpha),
            "--",
            color=colors[name],
            lw=1,
        )
        slopes[name] = np.polyfit(np.log(all_widths), np.log(scaled_losses), 1)[0]
top.set(ylabel="p·L, over that at p = 128")
top.set_yticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
top.set_yticks([], minor=True)
bottom.axhline(0, color="0.4", lw=0.8)
bottom.set(xlabel="width p", ylabel="points over no alignment")
bottom.set_xticks(all_widths, map(str, all_widths))
bottom.set_xticks([], minor=True)
plots.add_legend_below(figure, ncols=4)
show.figure(
    figure,
    "Above, the loss in training (dots) beside the theory (dashes). Its measured powers of p are "
    + show.join_items(f"{slope:.2f} at {name}" for name, slope in slopes.items())
    + ". Below, what each rule gains.",
    "widths",
    alt="The loss's size and the gain in accuracy against width, for three rules for tau and for Bures.",
)
show_effects(
    {
        f"p = {p}": {name: gains[name][p] for name in variants}
        for p in (all_widths[0], BASE_WIDTH, all_widths[-1])
    }
    | {
        f"α = 1 minus this, at {all_widths[-1]}": {
            "α = 0": by_width["fixed τ"],
            "Bures": by_width["Bures"],
        }
    },
    "widths",
    "Points over no alignment, with λ held. The last column has the two primary contrasts, "
    "and only its intervals are Bonferroni-corrected.",
)
drift = {
    name: contrasts.compute_gradient_drift(widths, *variant) for name, variant in variants.items()
}
show.claim(
    "The effect is there, but weaker than the theory predicts. "
    "From p = 128 to 1,024, the loss's gradient grows "
    f"{drift['α = 1']:.1f}-fold against the task's at α = 1, {drift['α = 0']:.1f}-fold with a fixed τ, and "
    f"{drift['Bures']:.1f}-fold for Bures. But accuracy is too tolerant of the weight for so small a "
    "drift to matter.",
    1 < drift["α = 1"] < drift["α = 0"] < drift["Bures"]
    and slopes["α = 1"] < slopes["α = 0.5"] < slopes["α = 0"]
    and all(effect.verdict != "better" for effect in by_width.values()),
)
accuracy_by_eps = widths.where("sweep", method="ridge_ot").groupby("eps")["accuracy"].mean()
show.claim(
    "Ridge-OT's own ε matters little while it is small. "
    f"From {accuracy_by_eps.index[0]:g} to 0.01 it moves validation accuracy by "
    f"{np.ptp(accuracy_by_eps.loc[:0.01]):.1f} points, and ε = 1 costs "
    f"{accuracy_by_eps.max() - accuracy_by_eps.iloc[-1]:.1f}.",
    np.ptp(accuracy_by_eps.loc[:0.01]) < 0.5,
)

# %% [markdown]
# ## Does the quotient survive rescaled channels?
#
# The second proposal holds that a loss which ignores each channel's scale should beat CORAL when the
# target's channels are rescaled.
#
# ### Rescaled after training
#
# The runs of the four studies with a shift hold the direct test. After training, each multiplies the target's
# channels by random scales of $\exp \mathcal N(0, 1)$, and scores the classifier again.

# %% tags=["hide-input"]
method_pairs = [
    *((method, "none") for method in ("scale_quotient", "plain_quotient", "ridge_ot", "coral")),
    *((method, "coral") for method in ("scale_quotient", "ridge_ot")),
]
show_effects(
    {
        title: {
            f"{get_label(method)} minus {get_label(baseline)}": study.effect(
                method, baseline, "rescaled_1"
            )
            for method, baseline in method_pairs
        }
        for title, study in shifted_studies.items()
    },
    "rescaled",
    "With channels rescaled after training, the repaired quotient trails CORAL in three studies of four. "
    "Points, with uncorrected intervals; a dash means not run.",
)
fine_tuned_effects = {
    method: fine_tuned.effect(method, "coral", "rescaled_1")
    for method in ("scale_quotient", "ridge_ot")
}
show.claim(
    "A scale-invariant loss does not make the classifier scale-invariant. The repaired quotient beats CORAL only "
    f"with the fine-tuned ResNet-18, by {fine_tuned_effects['scale_quotient'].formatted}. Ridge-OT, which is not "
    f"scale-invariant, does so too, by {fine_tuned_effects['ridge_ot'].formatted}. On Office-31 "
    f"the quotient as proposed only ties CORAL, "
    f"{unregularized.effect('plain_quotient', 'coral', 'rescaled_1').formatted}.",
    all(
        study.effect("scale_quotient", "coral", "rescaled_1").verdict == "worse"
        for study in (unregularized, regularized, shift)
    )
    and all(effect.verdict == "better" for effect in fine_tuned_effects.values())
    and unregularized.effect("plain_quotient", "coral", "rescaled_1").verdict == "equivalent",
)

# %% [markdown]
# ### Rescaled in training, then renormalised
#
# This study is more favourable to the quotient. We put fixed scales of $\exp \mathcal N(0, 1)$ on the target's
# channels throughout training, and tune every method under those. Before scoring we renormalise each channel.
# **That step is ours, and the proposal does not mention it.** The seeds are fresh, and the tasks are the
# four hard ones.

# %% tags=["remove-input"]
show_source(models.sample_channel_scales, models.Network.encode_branches)

# %% [markdown]
# Here is one comparison, live, on a sample of Amazon → webcam and its validation images. The parameters
# `rescaled_loss`, `kappa`, `eps`, `rho`, `sigma` and `seed` alter it.

# %% tags=["nbval-ignore-output"]
compare_live(scales.study, rescaled_loss, "renormalised", steps=60, gain=sigma)

# %% [markdown]
# The study repeats that for every arm. As proposed, the quotient's three small inner steps stop far
# short of the minimum. Its *solved* version here takes five steps of 0.05.

# %% tags=["remove-input"]
show_assignments(channel_scales, "CHANNEL_SCALES", "CONTRASTS")

# %% tags=["hide-input"]
show_effects(
    {
        "as trained (%)": {
            get_label(method): scales.scores(method).mean() for method in ["none", *scales.arms]
        },
        "renormalised (%)": {
            get_label(method): scales.scores(method, "renormalised").mean()
            for method in ["none", *scales.arms]
        },
        "over no alignment": {
            get_label(method): scales.effect(method, metric="renormalised")
            for method in scales.arms
        },
    },
    "scales",
    "Target accuracy under channel scales. The intervals cover seeds, and so the draw of the scales.",
)
show_effects(
    {
        "points": {
            f"{get_label(method)} minus {get_label(baseline)}": effect
            for (method, baseline), effect in by_scale.items()
        }
    },
    "scale-contrasts",
    "The primary contrasts, renormalised, with Bonferroni-corrected intervals.",
)
finite = scales.where(diverged=False)
without_diverged = compare_runs(
    *(finite[finite["method"] == method] for method in ("scale_quotient", "coral")), "renormalised"
)
tuned_eps = scales.where().groupby("method")["eps"].first()
show.claim(
    "The repaired quotient beats both of its cheaper relatives. That does not isolate its inner solve, since "
    f"tuning gave it ε = {tuned_eps['scale_quotient']:g} and its approximation "
    f"ε = {tuned_eps['correlation_airm']:g}. It is "
    "also ahead of CORAL on every seed. Yet that contrast is inconclusive, because one CORAL run diverged "
    f"on a task and so scores at chance there. Without that seed the gap is {without_diverged.formatted}, a figure "
    "that we chose after the fact. **All this needs the renormalising.** As trained, CORAL leads, since "
    "it undoes the scales itself.",
    all(
        by_scale["scale_quotient", method].verdict == "better"
        for method in ("correlation", "correlation_airm")
    )
    and (by_scale["scale_quotient", "coral"].differences > 0).all()
    and by_scale["scale_quotient", "coral"].verdict == "inconclusive"
    and scales.where(method="coral")["diverged"].sum() == 1
    and tuned_eps["scale_quotient"] != tuned_eps["correlation_airm"]
    and max(scales.arms, key=lambda method: scales.scores(method).mean()) == "coral",
)

# %% [markdown]
# ## The library's defaults
#
# A default has to serve without tuning. So we sweep each option on the unregularised head, and ask how far each
# value falls short of the best, here and [on corrupted CIFAR-10](05_cifar10_small.ipynb#figure-sweeps).
# The rule, which we chose after seeing the sweeps: keep a default that is within a point on both, and
# otherwise take the value that falls least short.

# %% tags=["hide-input"]
options = {"kappa": ("κ", defaults.KAPPA), "eps": ("ε", defaults.AFFINE_EPS)}
figure, axes_row = plt.subplots(1, 2, sharey=True, figsize=(4.6, 2.7))
shortfalls_by_option = {}
for axes, method, (option, (symbol, default)) in zip(
    axes_row, PROPOSED_METHODS, options.items(), strict=True
):
    sweeps = {
        "Office-31": unregularized.where("sweep", method=method, swept=option),
        "corrupted CIFAR-10": shift.where("sweep", method=method, rho=0.3),
    }
    curves = pd.DataFrame(
        {name: runs.groupby(option)["accuracy"].mean() for name, runs in sweeps.items()}
    )
    shortfalls = curves.max() - curves
    shortfalls_by_option[option] = shortfalls
    for name, line_style, color in zip(curves, ("s-", "^--"), ("black", "0.55"), strict=True):
        axes.semilogx(shortfalls[name].dropna(), line_style, color=color, label=name)
    axes.axvline(default, color="#56B4E9", lw=6, alpha=0.4, label="the default")
    axes.set(xlabel=f"{symbol} of {get_label(method)}")
axes_row[0].set(ylabel="shortfall (points)")
plots.add_legend_below(figure, ncols=3)
show.figure(
    figure,
    "The two data sets pull ε in opposite directions. Lower is better; validation images.",
    "defaults",
    alt="Points lost against the best value of each option, on both data sets, with the default marked.",
)
# A value that only one data set swept has no known worst case, which is NaN here.
worst_case = {
    option: shortfalls.max(axis=1, skipna=False)
    for option, shortfalls in shortfalls_by_option.items()
}
at_default = {
    option: worst_case[option].get(default, np.nan) for option, (_, default) in options.items()
}
runner_up = worst_case["eps"].drop(defaults.AFFINE_EPS, errors="ignore").idxmin()
show.claim(
    f"On its worse data set, κ = {defaults.KAPPA:g} falls {at_default['kappa']:.1f} points short, and "
    f"ε = {defaults.AFFINE_EPS:g} falls {at_default['eps']:.1f}. That is the least among the values of ε that both "
    f"data sets swept, but barely: ε = {runner_up:g} falls {worst_case['eps'][runner_up]:.1f}. The default ρ "
    "is [a cautious one](../reports/manual/weight.md): this small head does best with a larger one.",
    at_default["kappa"] <= 1
    and at_default["eps"] < worst_case["eps"][runner_up] < at_default["eps"] + 0.5,
)
intermediate = shortfalls_by_option["eps"].reindex([0.3]).iloc[0]
show.claim(
    f"**ε = {intermediate.name:g} may be a better default.** It falls only {intermediate['Office-31']:.1f} "
    "points short on Office-31, and was not run on CIFAR-10.",
    intermediate["Office-31"] < at_default["eps"] and np.isnan(intermediate["corrupted CIFAR-10"]),
)

# %% [markdown]
# ## Every arm of the unregularised head

# %% tags=["hide-input"]
table, best_trials = build_overview(unregularized), unregularized.best_trials()
table["setting"] = [
    ", ".join(f"{name} {best_trials.loc[method, name]:g}" for name in METHODS[method].search_ranges)
    for method in table.index
]
table["channels rescaled after training (%)"] = [
    unregularized.scores(method, "rescaled_1").mean() for method in table.index
]
table["rescaled in training, renormalised (%)"] = [
    unregularized.scores(method, "renormalised", "gain").mean() for method in table.index
]
table["at equal compute"] = [
    unregularized.compare_at_equal_compute(
        method, unregularized.get_step_cost(method)["seconds"]
    ).formatted
    for method in table.index
]
caption = (
    "The head is tiny, so the new losses dominate its step. Costs are for one CPU core. With no target "
    f"row in its batches, no alignment scores {unregularized.scores('none', stage='source_only').mean():.1f}%."
)
show.table(table.rename(index=get_label), "overview", caption, folded=True)

# %% [markdown]
# ## What this does not show
#
# - The backbone is frozen, there is no augmentation, and training is short. Fine-tuning may rank the
#   methods differently.
# - The DSLR and webcam photograph the same few objects many times, so the intervals are too narrow as
#   statements about new objects.
# - Training sees the test images without their labels, as is usual on this benchmark.
# - Three trials tune a weight coarsely. DANN's weight is constant after the warm-up, and the
#   regularised head's quotient runs at ε = 0.03, since its tuned 0.003 is several times as slow.
# - The studies of widths and of channel scales train one small layer, on this data set alone.
# - The channel scales are synthetic, and sit exactly where the quotient ignores them. No real shift that
#   we know of acts in that way alone.

# %% tags=["hide-input"]
all_records = results.Results(results.load("office31").path)  # Includes stages outside the plan.
improved = all_records.where("improved")
changes = {
    "Losses with additions, such as a queue of past batches or an MMD term, were scored in "
    f"{len(improved)} test runs on the unregularised head (the stage “improved”)": (
        "Chosen on validation images, and later dropped from the study's plan"
    ),
    "The unregularised head's runs at the default options were added": "After its other test scores were known",
    "The regularised head, which gives the headline results, was designed": (
        "After the unregularised head's test scores were known, those with additions included"
    ),
    "`ShiftClassifier` was redesigned for other data sets, and scored here again": (
        "After its first version's test scores were known"
    ),
    "The regularised head's dropout is no alignment's best of four rates": (
        "In some 15 pilot runs on validation images"
    ),
}
show.table(
    pd.DataFrame({"When": changes}).rename_axis("Change of protocol"),
    "protocol",
    "The test images had been scored before the headline study was designed.",
    markdown=True,
)
improved_means = improved.groupby("method")["accuracy"].mean()
improved_gap = compare_runs(
    *(improved[improved["method"] == method] for method in ("ridge_ot", "mmd"))
)
show.claim(
    f"In the dropped stage, ridge-OT with a queue and an MMD term scored highest, {improved_means['ridge_ot']:.1f}%. "
    f"Its lead over MMD with a queue was {improved_gap.formatted}, which is inconclusive.",
    improved_means.idxmax() == "ridge_ot" and improved_gap.verdict == "inconclusive",
)
