# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Do covariance-alignment losses earn their place?

# %% tags=["parameters", "remove-cell"]
profile = "committed"  # reads the committed records; "smoke", "quick" and "full" train the rest
runs_dir = None  # default: reports/runs, or a subdirectory of it for a small profile
data_dir = None  # default: $COVLIB_DATA, else ~/.cache/covlib
weights = None  # a file of ResNet-18 weights; default: timm/resnet18.a1_in1k from Hugging Face
despite_failing = ["plain_quotient"]  # losses that enter although they fail the toy gate

# %% tags=["remove-input"]
import pandas as pd

from covlib.lab import gate, plots, results, show
from covlib.lab.reporting import contrasts
from covlib.lab.reporting.chapter import Chapter
from covlib.lab.reporting.classifier_results import (
    HARM_THRESHOLD,
    compare_classifiers,
    compare_over_groups,
    select_task_scores,
    summarize_methods,
)
from covlib.lab.stats import Effect, compare_paired, format_effect
from covlib.lab.studies import cifar10_finetune, cifar10_resnet18, office31_strong, shift_classifier
from covlib.lab.training.methods import PROPOSED_METHODS
from covlib.lab.transfer_study import on_images

chapter = Chapter(None, globals())
mlp, convnet, contrastive, shift, unregularized, regularized, widths, scales = chapter.load_results(
    "cifar10-mlp", "cifar10-convnet", "cifar10-ssl", "cifar10-shift", on_images(weights=weights),
    "office31-strong", "width-scaling", "channel-scales",
)  # fmt: skip
fine_tuned_views, fine_tuned = chapter.load_results(cifar10_finetune.VIEWS, cifar10_finetune.SHIFT)
RESNET = "06_cifar10_resnet18.ipynb"
CIFAR, OFFICE = "05_cifar10_small.ipynb", "07_office31.ipynb"
CLASSIFIER = "09_classifier.ipynb"
NOT_SIGNIFICANT = "equivalent", "inconclusive"
after_adabn = {proposed: fine_tuned.primary()[proposed, "none"] for proposed in PROPOSED_METHODS}
primary_effects = regularized.compare_pairs(office31_strong.CONTRASTS)

ridge_over_coral = regularized.effect("ridge_ot", "coral")
over_mmd = {proposed: regularized.effect(proposed, "mmd") for proposed in PROPOSED_METHODS}
renormalization_gain = compare_paired(shift.scores("none", "renormalised"), shift.scores("none"))
after_renormalization = {
    proposed: shift.effect(proposed, metric="renormalised") for proposed in PROPOSED_METHODS
}

show.claim(
    "Unsupervised domain adaptation trains a model on a labelled *source* domain, for use on an "
    "unlabelled *target* domain. We tested two new losses that align the two domains' feature "
    "covariances: **ridge-OT** and the **scale quotient**.\n\n"
    f"**On Office-31, ridge-OT improves accuracy by {regularized.effect('ridge_ot').mean:.1f} points and the "
    f"quotient by {regularized.effect('scale_quotient').mean:.1f}.** Ridge-OT beats CORAL, the usual "
    f"covariance loss, by {ridge_over_coral.mean:.1f}. Neither beats the maximum mean discrepancy "
    "(MMD), and minimum class confusion (MCC), a standard loss on the predictions, gains "
    f"{regularized.effect('mcc').mean:.1f}.",
    all(primary_effects[proposed, "none"].verdict == "better" for proposed in PROPOSED_METHODS)
    and ridge_over_coral.verdict == "better"
    and all(effect.verdict != "better" for effect in over_mmd.values())
    and all(
        regularized.effect(proposed, "mcc").verdict == "worse" for proposed in PROPOSED_METHODS
    ),
)
shown_methods = *PROPOSED_METHODS, "coral", "mmd", "mcc", "shift_classifier"
show.figure(
    plots.forest(
        {"Office-31": {method: regularized.effect(method) for method in shown_methods}},
        "points of accuracy gained",
    ),
    "The new losses, at the top, gain more than CORAL and far less than MCC. Lines are uncorrected 95% "
    "intervals, and the grey band is ±0.5 points.",
    "findings",
    alt="Gains on Office-31: small for four distances between features, and large for MCC and the classifier.",
)
show.claim(
    f"Their largest gains are with [a small ConvNet on corrupted CIFAR-10]({CIFAR}#figure-shift): "
    f"{shift.effect('ridge_ot').mean:.1f} points for ridge-OT and "
    f"{shift.effect('scale_quotient').mean:.1f} for the quotient. But renormalising each target channel "
    f"after training, with no loss, gains {renormalization_gain.mean:.1f} there. On top of that, ridge-OT "
    f"adds {after_renormalization['ridge_ot'].mean:.1f} and the quotient "
    f"{after_renormalization['scale_quotient'].mean:.1f}.",
    all(
        shift.effect(proposed).verdict == "better"
        and regularized.effect(proposed).mean
        < shift.effect(proposed).mean
        < renormalization_gain.mean
        and after_renormalization[proposed].mean < shift.effect(proposed).mean / 2
        for proposed in PROPOSED_METHODS
    ),
)

# %% [markdown]
# ## What to use
#
# Gains are in points of accuracy over *no alignment*, the same training with no extra loss, unless another
# baseline is named. Brackets hold 95% intervals. The headline Office-31 study trains a regularised MLP head on a
# frozen ResNet-18. We designed that head [after seeing earlier test scores](07_office31.ipynb#table-protocol).

# %% tags=["remove-input"]
label_shift = {"stage": "remixed", "target_classes": 10}
adabn = compare_paired(fine_tuned.scores("none"), fine_tuned.scores("none", "source_only_accuracy"))
label_shift_effects = {
    method: regularized.effect(method, **label_shift)
    for method in ("ridge_ot", "mmd", "mmd+classes")
}
office_gain = compare_classifiers(
    results.load(shift_classifier.SHIFT_CLASSIFIER).runs, shift_classifier.RESNET18
)
task_runs = results.load("classifier-shifts").runs
test_scores, shifted_scores = (
    select_task_scores(task_runs, "test", label_shift) for label_shift in (False, True)
)
test_gain, shifted_gain = compare_over_groups(test_scores), compare_over_groups(shifted_scores)
self_training_gain = compare_over_groups(test_scores, "self_training")
shifted_summary = summarize_methods(shifted_scores)
over_mcc = regularized.effect("shift_classifier", "mcc")
show.claim(
    f"**If you have a table, embeddings or directories of images,** try [`ShiftClassifier`]({CLASSIFIER}). On "
    f"{len(test_scores)} test tasks from sensors, images and text, it "
    f"[gains {test_gain.formatted}]({CLASSIFIER}#table-test) "
    f"over its own source-only model. On Office-31 it gains {office_gain.mean:.1f}, and its lead over MCC is an "
    f"inconclusive {over_mcc.formatted}. If you know that the class "
    "prior is unchanged, also try plain self-training on "
    f"standardized domains, which gains {self_training_gain.mean:.1f} on those tasks. The classifier needs no "
    f"hyperparameters from you, but [we tuned its constants]({CLASSIFIER}#the-study) "
    "with target labels, on Office-31 and "
    "on other tasks from the same data sets.",
    test_gain.verdict == office_gain.verdict == "better"
    and over_mcc.verdict == "inconclusive"
    and self_training_gain.mean > test_gain.mean,
)
show.claim(
    "**If you train a network,** first re-estimate BatchNorm's statistics on the target (AdaBN). With "
    f"a fine-tuned ResNet-18 on corrupted CIFAR-10, that alone [gains {adabn.formatted}]({RESNET}#table-levels); "
    f"single corruptions range from {min(adabn.per_seed):.0f} to {max(adabn.per_seed):.0f} points. "
    "Either new loss adds about one more, as CORAL and MMD do. Then try MCC, "
    f"which [gains {regularized.effect('mcc').mean:.1f}]({OFFICE}#table-strong) on Office-31. If you "
    "want a distance, make it [class-aware](03_options.ipynb): MMD then "
    f"[gains {regularized.effect('mmd+classes').mean:.1f}]({OFFICE}#table-strong).",
    adabn.verdict == regularized.effect("mmd+classes", "mmd").verdict == "better"
    and all(
        round(fine_tuned.effect(method).mean) == 1 for method in (*PROPOSED_METHODS, "coral", "mmd")
    ),
)
show.claim(
    "**If the target's class prior may differ (label shift), train with none of these losses.** With a "
    f"third of the classes, [ridge-OT degrades accuracy by {-label_shift_effects['ridge_ot'].mean:.1f} points]"
    f"({OFFICE}#table-class-mix), MMD by {-label_shift_effects['mmd'].mean:.1f} and class-aware MMD by "
    f"{-label_shift_effects['mmd+classes'].mean:.1f}. `ShiftClassifier` estimates the prior. Under label shift it "
    f"[gains {shifted_gain.formatted}]({CLASSIFIER}#table-test-label-shift) "
    f"on its test tasks, and loses over {HARM_THRESHOLD} points on "
    f"{shifted_summary['harmed_count']['shift_classifier']} of them, where plain self-training does on "
    f"{shifted_summary['harmed_count']['self_training']}.",
    all(effect.verdict == "worse" for effect in label_shift_effects.values())
    and shifted_gain.verdict == "better"
    and shifted_summary["accuracy"].idxmax() == "shift_classifier",
)
show.claim(
    f"**If there is no shift,** neither loss helps a supervised network, [small]({CIFAR}#table-primary) "
    f"or [deep]({RESNET}#table-primary).",
    all(
        study.effect(proposed).verdict != "better"
        for study in (mlp, convnet, fine_tuned_views)
        for proposed in PROPOSED_METHODS
    ),
)

# %% [markdown]
# [Chapter 10](10_your_own.ipynb) puts a loss in a training loop, and tests your own loss or data.
#
# ## What the proposals claim
#
# [Ridge-OT](01_ridge_ot.ipynb) is a transport distance between covariances, with a penalty τ that grows
# with the width $p$ as $\tau = \kappa p$. For large τ it is the well-known Bures distance.
# [The scale quotient](02_scale_quotient.ipynb) ignores each channel's scale. As proposed it fails our
# checks, so we test a repaired version too. CORAL is the plain entrywise distance, MMD a kernel distance,
# and LMMD an older loss that takes MMD within each class.

# %% tags=["remove-input"]
rows = {}


def add_verdict(claim, template, condition, **links):
    """Add a row. Each {name} in `template` becomes a link, from links[name] = (text or Effect, URL)."""
    if not condition:
        return show.claim(claim, condition)
    fields = {
        name: f"[{format_effect(value, '‡') if isinstance(value, Effect) else value}]({url})"
        for name, (value, url) in links.items()
    }
    rows[claim] = template.format(**fields)


passed = {name: all(criteria.values()) for name, criteria in gate.load_verdicts().items()}
add_verdict(
    "Both are sound on small batches",
    "**Ridge-OT is.** So is the quotient {once}, though on Office-31 "
    "that version scores {repair} against the proposed one.",
    passed["ridge_ot"] and passed["scale_quotient"] and not passed["plain_quotient"],
    repair=(unregularized.effect("scale_quotient", "plain_quotient"), f"{OFFICE}#table-relatives"),
    once=("once repaired", "04_toy_gate.ipynb#table-gate"),
)
add_verdict(
    "Both raise accuracy under a shift",
    "**On frozen features, yes.** On Office-31 ridge-OT gains {ridge} and the quotient {quotient}. With a "
    "fine-tuned ResNet-18 and AdaBN it is inconclusive: ridge-OT gains {deep_ridge} and the quotient "
    "{deep_quotient}.",
    all(
        primary_effects[proposed, "none"].verdict == "better"
        and after_adabn[proposed].verdict in NOT_SIGNIFICANT
        for proposed in PROPOSED_METHODS
    ),
    ridge=(primary_effects["ridge_ot", "none"], f"{OFFICE}#table-primary"),
    quotient=(primary_effects["scale_quotient", "none"], f"{OFFICE}#table-primary"),
    deep_ridge=(after_adabn["ridge_ot"], f"{RESNET}#table-primary"),
    deep_quotient=(after_adabn["scale_quotient"], f"{RESNET}#table-primary"),
)
coral_differences = {
    "plain": unregularized.effect("ridge_ot", "coral"),
    "deep": fine_tuned.effect("ridge_ot", "coral"),
    "small": shift.effect("ridge_ot", "coral"),
}
add_verdict(
    "Ridge-OT beats CORAL, its proposal's baseline",
    "**In one of four studies with a shift.** It leads by {strong} on Office-31. The difference is {plain} with an "
    "unregularised head, {deep} with a fine-tuned ResNet-18, and {small} with a small ConvNet.",
    ridge_over_coral.verdict == "better"
    and all(effect.verdict != "better" for effect in coral_differences.values()),
    strong=(ridge_over_coral, f"{OFFICE}#table-baselines"),
    **{name: (effect, f"{OFFICE}#table-baselines") for name, effect in coral_differences.items()},
)
against_best_baseline = {
    proposed: shift.primary()[proposed, shift.find_best_baseline()] for proposed in PROPOSED_METHODS
}
add_verdict(
    "Both beat the other baselines",
    "**No.** Against MMD on Office-31, ridge-OT scores {office_ridge} and the quotient {office_quotient}. "
    "With a small ConvNet, ridge-OT scores {ridge} and the quotient {quotient}, but there MMD also aligns "
    "the means and they do not. On top of MCC the quotient adds {top}, about as LMMD does.",
    shift.find_best_baseline() == "mmd"
    and all(effect.verdict != "better" for effect in over_mmd.values())
    and all(effect.verdict == "worse" for effect in against_best_baseline.values())
    and regularized.effect("scale_quotient+mcc", "lmmd+mcc").verdict in NOT_SIGNIFICANT,
    office_ridge=(over_mmd["ridge_ot"], f"{OFFICE}#table-baselines"),
    office_quotient=(over_mmd["scale_quotient"], f"{OFFICE}#table-baselines"),
    ridge=(against_best_baseline["ridge_ot"], f"{CIFAR}#table-primary"),
    quotient=(against_best_baseline["scale_quotient"], f"{CIFAR}#table-primary"),
    top=(primary_effects["scale_quotient+mcc", "mcc"], f"{OFFICE}#table-primary"),
)
contrastive_gain = contrastive.primary()["ridge_ot", "none"]
add_verdict(
    "Aligning two views of an image by ridge-OT helps",
    "**Only without labels,** by {gain}. There tuning made τ so large that it {into}.",
    contrastive_gain.verdict == "better"
    and contrastive.effect("ridge_ot", "bures").verdict != "better",
    gain=(contrastive_gain, f"{CIFAR}#table-primary"),
    into=("acts as Bures", f"{CIFAR}#table-bures"),
)
add_verdict(
    "Ridge-OT beats Bures",
    "**Not steadily.** On Office-31 it scores {office} against it with one network, and {again} with "
    "another. On corrupted CIFAR-10 it was tuned until it {into}.",
    all(study.effect("ridge_ot", "bures").verdict != "better" for study in (unregularized, shift)),
    again=(regularized.effect("ridge_ot", "bures"), f"{OFFICE}#table-relatives"),
    office=(unregularized.effect("ridge_ot", "bures"), f"{OFFICE}#table-relatives"),
    into=("acts as Bures", f"{CIFAR}#table-bures"),
)
by_width = contrasts.compute_width_contrasts(widths)
drift = {alpha: contrasts.compute_gradient_drift(widths, "ridge_ot", alpha) for alpha in (0, 1)}
add_verdict(
    "τ = κp carries a weight across widths",
    "**It steadies the gradient, and wins no accuracy.** At eight times the width it scores {gap} "
    "against a fixed τ.",
    all(effect.verdict != "better" for effect in by_width.values()) and drift[1] < drift[0],
    gap=(by_width["fixed τ"], f"{OFFICE}#table-widths"),
)
variance, rank = (
    shift.effect("ridge_ot", metric=name) for name in ("relative_variance", "effective_rank")
)
add_verdict(
    "Ridge-OT steadies covariances",
    "**Yes, by collapsing them.** Relative to no alignment, their variance is {variance} and their "
    "effective rank {rank}.",
    variance.verdict == "better" and rank.mean <= variance.mean,
    variance=(variance, f"{CIFAR}#table-steadiness"),
    rank=(rank, f"{CIFAR}#table-steadiness"),
)
spike_counts = {name: shift.count_spikes(name, "loss") for name in ("ridge_ot", "coral", "bures")}
add_verdict(
    "Ridge-OT spikes less than CORAL",
    "**With a small ConvNet, as Bures does.** Steps at which the loss spikes: {ridge_ot} for ridge-OT, "
    "{coral} for CORAL and {bures} for Bures. On Office-31 and with a fine-tuned ResNet-18, ridge-OT and "
    "CORAL almost never spike.",
    all(
        shift.effect(name, "coral", "loss_spike_rate").verdict == "better"
        for name in ("ridge_ot", "bures")
    )
    and all(
        study.count_spikes(name, "loss").rate < 0.005
        for study in (unregularized, regularized, fine_tuned)
        for name in ("ridge_ot", "coral")
    ),
    **{name: (count, f"{CIFAR}#table-spikes") for name, count in spike_counts.items()},
)
rescaled = {
    name: unregularized.effect(name, metric="rescaled_1") for name in ("scale_quotient", "coral")
}
fine_tuned_rescaled = {
    proposed: fine_tuned.effect(proposed, "coral", "rescaled_1") for proposed in PROPOSED_METHODS
}
add_verdict(
    "The quotient is robust to rescaled channels",
    "**Not on Office-31.** With an unregularised head and channels rescaled after training, the repaired "
    "quotient scores {quotient} against no alignment, and CORAL {coral}. With a fine-tuned ResNet-18 "
    "the quotient leads CORAL by {deep}, but so does ridge-OT, which is not scale-invariant.",
    rescaled["scale_quotient"].verdict == "worse"
    and rescaled["coral"].verdict == "better"
    and all(effect.verdict == "better" for effect in fine_tuned_rescaled.values()),
    quotient=(rescaled["scale_quotient"], f"{OFFICE}#table-rescaled"),
    coral=(rescaled["coral"], f"{OFFICE}#table-rescaled"),
    deep=(fine_tuned_rescaled["scale_quotient"], f"{OFFICE}#table-rescaled"),
)
by_scale = contrasts.compute_scale_contrasts(scales)
over_coral, over_correlation = (
    by_scale["scale_quotient", baseline] for baseline in ("coral", "correlation")
)
renormalized = scales.where().pivot(index="seed", columns="method", values="renormalised")
add_verdict(
    "The quotient wins when trained on rescaled channels",
    "**Only after a renormalisation that its proposal does not mention.** It then beats the correlation "
    "loss by {correlation}. It leads CORAL on every seed, though one diverged run leaves that gap {coral}. "
    "Without that step, CORAL has the higher mean.",
    over_correlation.verdict == "better"
    and (renormalized["scale_quotient"] > renormalized["coral"]).all()
    and scales.where(method="coral")["diverged"].sum() == 1
    and scales.effect("scale_quotient", "coral").mean < 0,
    correlation=(over_correlation, f"{OFFICE}#table-scale-contrasts"),
    coral=(over_coral, f"{OFFICE}#table-scale-contrasts"),
)
inner_solve_gain = unregularized.effect("scale_quotient", "correlation_airm")
tuned_eps = scales.where().groupby("method")["eps"].first()
add_verdict(
    "The quotient's inner solve improves accuracy",
    "**Not established.** It adds {scaled} to its cheap approximation under such scales, but the two were "
    "tuned to different ε. Without scales it adds {solve}.",
    inner_solve_gain.verdict == "inconclusive"
    and by_scale["scale_quotient", "correlation_airm"].verdict == "better"
    and tuned_eps["scale_quotient"] != tuned_eps["correlation_airm"],
    scaled=(by_scale["scale_quotient", "correlation_airm"], f"{OFFICE}#table-scale-contrasts"),
    solve=(inner_solve_gain, f"{OFFICE}#table-relatives"),
)
table = pd.DataFrame({"Verdict": rows}).rename_axis("Claim")
caption = (
    "Each number links to the table that holds it. ‡ marks a primary contrast, whose interval is "
    "Bonferroni-corrected within its study. That is why a gain's interval can be wider here than in the figure "
    "above. The other comparisons are exploratory, with uncorrected intervals."
)
show.table(table, "claims", caption, markdown=True)

# %% [markdown]
# ## What the evidence does not show

# %% tags=["remove-input"]
if not chapter.load_partial_results(*cifar10_resnet18.GPU_STUDIES):
    show.say("The study of ResNet-18 from scratch, which needs a GPU, has **not been run**.")

# %% [markdown]
# The figures above come from short training: the CIFAR-10 networks are small or briefly fine-tuned, and
# Office-31's backbone is frozen. The CIFAR-10 shifts are synthetic corruptions. The ranking may change
# with any of those. The losses were tuned with some target labels, which users often lack, and no
# interval covers luck in that tuning.
