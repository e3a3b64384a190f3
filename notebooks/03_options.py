# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Real batches
#
# **What must change when a batch has padding, class labels or only a few dozen samples?**
#
# Padding, feature maps and stored statistics change only how a covariance is estimated, so every
# covariance loss handles them in the same way. Three options change what is compared. The losses
# ignore the means, and `means=True` adds them. On a small batch, finite-sample bias makes most losses
# shrink features that are already aligned, and `debias=True` removes it. Matching the marginal
# distributions cannot detect two classes that are swapped between the domains, and `with_classes` makes
# the alignment class-conditional. This chapter derives each option, and the
# [manual](../reports/manual/api.md) lists which loss has which.

# %% tags=["hide-input"]
import matplotlib.pyplot as plt
import torch
from torch.linalg import eigvals, inv, solve
from torch.nn.functional import one_hot

import covlib
from covlib.lab import plots, show

show.begin(3)
torch.set_default_dtype(torch.float64)

# %% [markdown]
# ## Sample weights and masks
#
# Let $q_i$ be the normalized weight of sample $i$. The weighted mean is $\mu = \sum q_i x_i$. The
# scatter matrix about it underestimates the true covariance by the variance of $\mu$ itself, which is
# $\sum q_i^2$ times that covariance. So the unbiased estimate is
#
# $$S = \frac{\sum_i q_i\,(x_i - \mu)(x_i - \mu)^\top}{1 - \sum_i q_i^2}.$$
#
# Equal weights give Bessel's divisor $n - 1$. A *mask* has weights of 0 and 1, and so drops samples.


# %%
def compute_weighted_covariance(x, weights):
    """Return the unbiased covariance S of weighted samples."""
    q = weights / weights.sum()
    centered = x - q @ x
    return centered.T * q @ centered / (1 - q @ q)


p = 6
x, y, weights = torch.randn(20, p), torch.randn(16, p) * 2 + 1, torch.rand(20)
expected = (compute_weighted_covariance(x, weights) - y.T.cov()).square().sum()
show.check("sample weights", covlib.frobenius_loss(x, y, x_weights=weights), expected)

mask = torch.arange(20) < 13
padded = x.where(mask[:, None], torch.nan)
masked_loss = covlib.bures_loss(padded, y, x_weights=mask)
show.check("a mask drops samples, even NaN", masked_loss, covlib.bures_loss(x[:13], y))

# %% [markdown]
# A feature map has a sample at every spatial position, and `channel_dim` names the feature dimension.
# For one value per image instead of one per batch, map the loss over the images with `torch.vmap`.

# %%
x_maps, y_maps = torch.randn(2, 3, p, 4, 4)
x_samples, y_samples = (batch.movedim(1, -1).reshape(3, 16, p) for batch in (x_maps, y_maps))
pooled_loss = covlib.bures_loss(x_samples.flatten(0, 1), y_samples.flatten(0, 1))
show.check(
    "all positions as samples", covlib.bures_loss(x_maps, y_maps, channel_dim=1), pooled_loss
)

image_losses = torch.vmap(covlib.BuresLoss(channel_dim=0))(x_maps, y_maps)
show.check("one value per image", image_losses[2], covlib.bures_loss(x_samples[2], y_samples[2]))

# %% [markdown]
# ## Stored moments
#
# In source-free domain adaptation the source samples are unavailable, but their mean and covariance
# can replace them, as `Moments` that are accumulated one batch at a time. Let $C$ be the scatter matrix
# above, before its division. If the earlier samples have the fraction $s$ of the total weight, the new
# batch has $t = 1 - s$, and their means differ by $d$, then
#
# $$C = s\,C_\text{old} + t\,C_\text{new} + s\,t\,d d^\top.$$
#
# The last term is the between-batch scatter, which an average of the batches' covariances would omit.

# %%
running_moments = covlib.RunningMoments(p)
for batch in y[y[:, 0].argsort()].split(5):  # Sorted, so that the batches' means differ.
    running_moments.update(batch)
show.check("the running covariance is that of all samples", running_moments.covariance, y.T.cov())
show.check(
    "the moments give the same loss",
    covlib.ridge_ot_loss(x, running_moments),
    covlib.ridge_ot_loss(x, y),
)

# %% [markdown]
# ## The means
#
# Write $\delta = \mu_x - \mu_y$, and let $A$ and $B$ be the ridged covariances. Transporting one Gaussian
# onto another costs $\lVert\delta\rVert^2$ on top of the Bures distance, since the squared
# 2-Wasserstein distance separates into a mean term and a covariance term.
#
# [Unbalanced transport](01_ridge_ot.ipynb#the-exact-transport-problem) may first shift the two
# Gaussians by $u$ and $v$. With $\lambda = \tau/2$, the mean term of its cost is
#
# $$\min_{u, v}\; \lVert \delta + u - v \rVert^2 + \lambda\, u^\top A^{-1} u + \lambda\, v^\top B^{-1} v.$$
#
# If $r = \delta + u - v$ is the residual shift, a zero gradient needs $u = -Ar/\lambda$ and
# $v = Br/\lambda$. So $r = [I + (A + B)/\lambda]^{-1}\delta$, and the minimum is $\delta^\top r$.
# Ridge-OT was proposed for centered Gaussians only, so we give it the same term. Both losses divide
# it by $\tau p$.


# %%
def compute_ridged_covariance(x, eps):
    covariance = x.T.cov()
    return covariance + eps * covariance.trace() / p * torch.eye(p)


def compute_mean_term(loss, **options):
    """Return what means=True adds to the loss between x and y."""
    return loss(x, y, means=True, **options) - loss(x, y, **options)


delta, tau = x.mean(0) - y.mean(0), 2.0
A, B = compute_ridged_covariance(x, 1e-4), compute_ridged_covariance(y, 1e-4)
show.check("Bures", compute_mean_term(covlib.bures_loss), delta @ delta)

r = solve(torch.eye(p) + (A + B) / (tau / 2), delta)
u, v = -A @ r / (tau / 2), B @ r / (tau / 2)
cost = (delta + u - v).square().sum() + tau / 2 * (u @ inv(A) @ u + v @ inv(B) @ v)
show.check("KL-UOT", compute_mean_term(covlib.kl_uot_loss, tau=tau), cost / (tau * p))
show.check("ridge-OT", compute_mean_term(covlib.ridge_ot_loss, tau=tau), delta @ r / (tau * p))

# %% [markdown]
# The affine-invariant distance takes the means through Calvo and Oller's embedding, which replaces
# $A$ by the second moments of the augmented sample $(x, 1)$:
#
# $$\begin{bmatrix} A + \mu_x\mu_x^\top & \mu_x \\ \mu_x^\top & 1 \end{bmatrix}.$$
#
# A common shift of both batches is a linear map of $(x, 1)$, so the distance is invariant to it.
# CORAL adds $\lVert\delta\rVert^2/(4p)$, in the Transfer Learning Library's proportion. The losses on
# correlations have no scale on which to measure $\delta$, and MMD compares the means already.


# %%
def embed_moments(x):
    """Return the Calvo-Oller embedding of a batch, with the default ridge."""
    mean = torch.cat([x.mean(0), torch.ones(1)])
    return torch.block_diag(compute_ridged_covariance(x, 1.0), torch.zeros(1, 1)) + mean.outer(mean)


distance = eigvals(solve(embed_moments(x), embed_moments(y))).real.log().square().sum()
show.check("affine-invariant, shifted by 7", covlib.airm_loss(x + 7, y + 7, means=True), distance)
show.check("CORAL", compute_mean_term(covlib.coral_loss), delta @ delta / (4 * p))

# %% [markdown]
# ## Finite-sample bias
#
# Two batches from one distribution are not at distance zero. Unless the loss is scale-invariant,
# gradient descent lowers that bias by shrinking features that are already aligned. To subtract it, split
# each batch into halves, $x_1, x_2$ and $y_1, y_2$:
#
# $$\tfrac12\big[L(x_1, y_2) + L(x_2, y_1) - L(x_1, x_2) - L(y_1, y_2)\big].$$
#
# If the two distributions are equal and the four halves have the same size, each term compares two
# independent samples of that size. The terms then have equal expectations, whatever the network's
# weights, so the result and its gradient are zero in expectation.
#
# We pair $x_1$ with $y_2$ on purpose. When $y$ is a second view of the samples in $x$, the halves $x_1$ and $y_1$
# share their sampling error. Their loss would be smaller than the bias, and reward larger features.


# %%
def compute_debiased_loss(loss, x, y):
    """Return the debiased loss. The halves are interleaved, because a batch may be sorted."""
    x1, x2, y1, y2 = x[0::2], x[1::2], y[0::2], y[1::2]
    return (loss(x1, y2) + loss(x2, y1) - loss(x1, x2) - loss(y1, y2)) / 2


expected = compute_debiased_loss(covlib.ridge_ot_loss, x[:16], y)
show.check("debias=True", covlib.ridge_ot_loss(x[:16], y, debias=True), expected)

# %% [markdown]
# For the Frobenius distance, of which CORAL is a multiple, the four terms simplify to
# $\langle S_{x_1} - S_{y_1},\, S_{x_2} - S_{y_2}\rangle$. Its two factors are independent, so it
# estimates the true squared distance without bias even when the distributions differ. MMD needs no
# halves: its unbiased estimator, a U-statistic, omits each sample's kernel with itself.

# %%
differences = [x[start:16:2].T.cov() - y[start::2].T.cov() for start in (0, 1)]
product = (differences[0] * differences[1]).sum()
show.check("the Frobenius form", covlib.frobenius_loss(x[:16], y, debias=True), product)

# %% [markdown]
# Now multiply two batches of white noise by one scale per feature, as BatchNorm does, and train the
# scales on the loss alone. There is no distribution shift, so the variance should stay at 1. The learning
# rates are set so that, without debiasing, all losses initially shrink the scales at the same rate.


# %%
def train_scales(loss, debias, sample_count=32, feature_count=64, steps=100):
    """Return the variance of the features after each step of gradient descent."""
    noise = torch.randn(
        steps, 2, sample_count, feature_count, generator=torch.Generator().manual_seed(0)
    )
    scales, history = torch.ones(feature_count, requires_grad=True), []
    (gradient,) = torch.autograd.grad(loss(*noise[0] * scales), scales)
    learning_rate = 0.5 / steps / gradient.mean()
    for batches in noise:
        (gradient,) = torch.autograd.grad(loss(*batches * scales, debias=debias), scales)
        scales.data -= learning_rate * gradient
        history.append(scales.detach().square().mean())
    return torch.stack(history)


losses = {"ridge_ot": covlib.ridge_ot_loss, "coral": covlib.coral_loss, "mmd": covlib.mmd_loss}
curves = {
    name: (train_scales(loss, debias=False), train_scales(loss, debias=True))
    for name, loss in losses.items()
}
for name, (biased, debiased) in curves.items():
    claim = f"{name}: the variance ends at {biased[-1]:.2f}, and debiased at {debiased[-1]:.2f}"
    show.confirm(claim, biased[-1] < 0.6 and (debiased - 1).abs().max() < 0.1)

# %% tags=["hide-input"]
figure, axes = plt.subplots(figsize=(5, 3))
for name, (biased, debiased) in curves.items():
    axes.plot(debiased, **plots.get_style(name))
    axes.plot(biased, "--", color=plots.get_style(name)["color"])
axes.text(99, 1.1, "debias=True", ha="right")
axes.text(99, 0.68, "debias=False", ha="right")
axes.set(xlabel="step", ylabel="variance of the features", ylim=(0, 1.25))
axes.legend(loc="lower left")
show.figure(
    figure,
    "With no distribution shift, each loss shrinks the features. Debiased, it keeps their "
    "variance within 10%.",
    "shrinking",
    alt="Variance against training step. Three dashed curves fall from 1 to about a half or less, and "
    "three solid ones stay near 1.",
)

# %% [markdown]
# ## Class-conditional alignment
#
# A target domain whose classes are permuted can have exactly the source's marginal moments. To make a loss
# class-conditional, append to each sample its class probabilities $\pi$: one-hot labels on the source, and the
# network's predictions, as soft pseudo-labels, on the target. If class $k$ has the frequency $f_k$ and the mean
# $\mu_k$, its new column has the covariance
#
# $$\operatorname{cov}(x, \pi_k) = \tfrac{n}{n - 1}\, f_k\,(\mu_k - \mu)$$
#
# with the features. Any loss on the augmented samples therefore aligns the class means, and no class is
# too small, because none needs a covariance of its own. `with_classes` scales the new columns to the
# root of the features' total variance, $\sqrt{(\operatorname{tr} S_x + \operatorname{tr} S_y)/2}$.

# %%
labels = torch.arange(20) % 2
one_hot_labels = one_hot(labels).double()
cross_covariance = torch.cat([x, one_hot_labels], 1).T.cov()[:p, p]
show.check(
    "the cross-covariance contains the class mean",
    cross_covariance,
    20 / 19 / 2 * (x[::2].mean(0) - x.mean(0)),
)

feature_scale = x.var(0).sum().sqrt()
expected = covlib.airm_loss(
    *(torch.cat([x, feature_scale * pi], 1) for pi in (one_hot_labels, 1 - one_hot_labels))
)
conditional_loss = covlib.with_classes(covlib.airm_loss, x, x, labels, 1 - one_hot_labels)
show.check("with_classes", conditional_loss, expected)
marginal_loss = covlib.airm_loss(x, x)
show.confirm(
    f"swapped classes cost {conditional_loss:.2f}, and nothing without labels",
    marginal_loss < 1e-12 < 0.1 < conditional_loss,
)

# %% [markdown]
# ## Limitations
#
# This chapter does not show that an option improves a network; [the experiments](00_findings.ipynb) test
# that. Debiasing removes the shrinkage, but not the variance of the gradient. Where the
# distributions differ, the debiased loss is unbiased only for the Frobenius distance, CORAL and MMD. It
# also assumes independent samples. Neighboring positions of a feature map are correlated, so there it
# removes only part of the bias.
#
# The new columns of `with_classes` also compare the class priors $f_k$. They move the target's
# predictions toward the source's class prior, which is wrong under label shift.
