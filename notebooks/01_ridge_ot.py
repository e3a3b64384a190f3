# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Ridge-OT
#
# **What does ridge-OT measure, and why would its penalty $\tau$ grow with the width $p$?**
#
# It is the Bures (2-Wasserstein) distance, whose square is the covariance term of the Fréchet distance,
# with a soft cutoff: a direction stops contributing once its variance is far above $\tau$ in both batches.
# It was proposed as a cheap surrogate for unbalanced optimal transport, which may discard mass at a
# penalty $\tau$. Sampling noise makes that problem discard almost all mass unless $\tau$ grows with $p$,
# so the proposal sets $\tau = \kappa p$ for a constant hyperparameter $\kappa$.
# [The experiments](00_findings.ipynb) test whether that helps a network.

# %% tags=["hide-input"]
import math
from functools import partial

import matplotlib.pyplot as plt
import torch
from torch.autograd.functional import jacobian
from torch.linalg import cholesky, eigh, eigvalsh, inv, svd, svdvals

import covlib
from covlib.lab import plots, results, show
from covlib.lab.benchmarks.reference import compute_relative_error, compute_value_and_gradient
from covlib.lab.comparison import compare_runs

show.begin(1)
torch.set_default_dtype(torch.float64)

# %% [markdown]
# ## The problem
#
# In unsupervised domain adaptation, a network maps a source batch and a target batch to features $x$ and $y$,
# with $n$ and $m$ samples and $p$ channels. We want a loss that aligns their covariances $S_x$ and $S_y$.
# In training usually $n < p$, so both are singular. A small *ridge*, proportional to the mean variance,
# makes them invertible:
#
# $$\begin{gathered} A = S_x + aI, \\ a = \varepsilon \operatorname{tr}(S_x)/p, \qquad (1) \end{gathered}$$
#
# and likewise $B = S_y + bI$. Our running example has 12 and 10 samples in 40 dimensions.


# %%
def eye_like(matrix):
    return torch.eye(len(matrix))


def compute_ridged_covariance(x, eps=1e-4):
    S = x.T.cov()
    return S + eps * S.trace() / len(S) * eye_like(S)


p, tau = 40, 2.0
x, y = torch.randn(12, p), torch.randn(10, p) * torch.linspace(0.2, 2, p)
A, B = compute_ridged_covariance(x), compute_ridged_covariance(y)

# %% [markdown]
# ## The definition
#
# The optimal transport cost from $\mathcal N(0, A)$ to $\mathcal N(0, B)$, for the squared Euclidean distance, is
#
# $$\begin{aligned} \operatorname{Bures}^2 = {} & \operatorname{tr} A + \operatorname{tr} B \\
# & - 2 \sum_i c_i, \qquad (2) \end{aligned}$$
#
# where the $c_i$ are the eigenvalues of $C = (A^{1/2} B A^{1/2})^{1/2}$. For scalars this is
# $(\sqrt A - \sqrt B)^2$, so a direction contributes in proportion to its variance. Ridge-OT passes
# every eigenvalue $t$ in this formula through $\log(1 + t/\tau)$:
#
# $$\begin{aligned} p\,L_\tau = {} & \log\det(I + A/\tau) \\ & + \log\det(I + B/\tau) \\
# & - 2 \sum_i \log(1 + c_i/\tau). \quad (3) \end{aligned}$$


# %%
def compute_sqrt(matrix):
    eigenvalues, eigenvectors = eigh(matrix)
    return eigenvectors * eigenvalues.sqrt() @ eigenvectors.T


def compute_c(A, B):
    """Return the eigenvalues of C, in descending order."""
    return svdvals(compute_sqrt(A) @ compute_sqrt(B))


def compute_bures(A, B):
    return A.trace() + B.trace() - 2 * compute_c(A, B).sum()


def sum_log1p(values, tau):
    return (values / tau).log1p().sum()


def compute_ridge_ot(A, B, tau):
    logdets = sum_log1p(eigvalsh(A), tau) + sum_log1p(eigvalsh(B), tau)
    return (logdets - 2 * sum_log1p(compute_c(A, B), tau)) / len(A)


bures, ridge_ot = compute_bures(A, B), compute_ridge_ot(A, B, tau)
show.check("Bures equals covlib's", bures, covlib.bures_loss(x, y))
show.check("ridge-OT equals covlib's", ridge_ot, covlib.ridge_ot_loss(x, y, tau=tau))

# %% [markdown]
# ## Its properties
#
# The $c_i$ are the singular values of $A^{1/2} B^{1/2}$. Swapping the batches transposes that matrix
# and rotating both rotates it, so the loss is symmetric and invariant to a common rotation.
#
# ### Never negative, and zero only when $A = B$
#
# Sort the eigenvalues $\alpha_i$ of $A$ and $\beta_i$ of $B$, and the $c_i$, in descending order.
# Write $g_i = \sqrt{\alpha_i \beta_i}$ and $\ell(t) = \log(1 + t/\tau)$.
#
# 1. By Horn's inequality, $\prod_{i \le k} c_i \le \prod_{i \le k} g_i$ for every $k$. So the
#    $\log c_i$ are majorized by the $\log g_i$.
# 2. As $\ell(e^t)$ is convex and increasing, $\sum \ell(c_i) \le \sum \ell(g_i)$.
# 3. As $2g \le \alpha + \beta$, each term obeys $2\ell(g) \le \ell(\alpha) + \ell(\beta)$.
#
# Together these say $L_\tau \ge 0$. Equality needs $\alpha_i = \beta_i$ in step 3 and, as the
# convexity is strict, $c_i = \alpha_i$ in step 2. Then the Bures distance is zero, so $A = B$.


# %%
def satisfies_inequalities(x, y, tau):
    A, B = compute_ridged_covariance(x), compute_ridged_covariance(y)
    alpha, beta, c = eigvalsh(A).flip(0), eigvalsh(B).flip(0), compute_c(A, B)
    g = (alpha * beta).sqrt()
    step_1 = (c.log().cumsum(0) <= g.log().cumsum(0) + 1e-7).all()
    step_2 = sum_log1p(c, tau) <= sum_log1p(g, tau)
    step_3 = 2 * sum_log1p(g, tau) <= sum_log1p(alpha, tau) + sum_log1p(beta, tau)
    return bool(step_1 and step_2 and step_3)


pass_count = 0
for penalty in torch.logspace(-3, 3, 300):
    batches = torch.randn(2, 6, 8) * torch.randn(2, 1, 8).exp()
    pass_count += satisfies_inequalities(*batches, penalty)
show.confirm(f"all three steps hold for {pass_count} of 300 random pairs", pass_count == 300)

# %% [markdown]
# ### The limits of large and small penalties
#
# For large $\tau$, $\tau\,\ell(t) \to t$, so $\tau p L_\tau \to \operatorname{Bures}^2$. For small
# $\tau$, split $\ell(t)$ into $\log(t/\tau)$ and $\log(1 + \tau/t)$. The first parts cancel exactly,
# because $\det A \det B = \det C^2$, and the second parts vanish with $\tau$.

# %%
show.check("τ·p·L at τ = 1e8 is Bures", 1e8 * p * compute_ridge_ot(A, B, 1e8), bures, 1e-6)
ratio = compute_ridge_ot(A, B, 1e-12) / ridge_ot
show.confirm(f"at τ = 1e-12 the loss is {ratio:.0e} of its value at τ = {tau:g}", ratio < 1e-6)

# %% [markdown]
# The first limit matters for a fair comparison. Features after BatchNorm have variances near 1, so at
# $\kappa = 1$ and $p = 128$ nearly every eigenvalue is far below $\tau$, and ridge-OT is a rescaled
# Bures distance. So Bures is one of our baselines, and we tune $\kappa$ down to $10^{-3}$.
#
# ## The exact transport problem
#
# *Unbalanced* transport may alter each Gaussian before moving it, at a penalty of $\tau$ times the
# Kullback–Leibler divergence. We call this problem exact KL-UOT, and its minimum the *action*:
#
# $$\begin{aligned} \text{action} = \min_{P, Q}\; & \operatorname{Bures}^2(P, Q) \\
# & + \tau \operatorname{KL}(P \Vert A) \\ & + \tau \operatorname{KL}(Q \Vert B). \end{aligned}$$
#
# Janati and colleagues, and Yang and Zhang, give its closed form (see the
# [references](../reports/manual/references.md)). Put $\lambda = \tau/2$.
#
# **Make the cost linear.** Over positive-definite $T$, the minimum of
# $\operatorname{tr}(TP + T^{-1}Q)$ is twice the sum of the $c_i$ of $P$ and $Q$. Hence
#
# $$\begin{aligned} \operatorname{Bures}^2 = \max_T\; & \operatorname{tr}\,(I - T)P \\
# & + \operatorname{tr}\,(I - T^{-1})Q. \end{aligned}$$
#
# The whole objective is convex in $(P, Q)$ and concave in $T$, so we may minimize first.
#
# **Minimize over $P$.** Up to a constant, $\tau \operatorname{KL}(P \Vert A)$ is
# $\lambda[\operatorname{tr} A^{-1}P - \log\det P]$. A zero gradient gives
# $P^{-1} = A^{-1} + (I - T)/\lambda$, and there the terms in $P$ come to
#
# $$\lambda \log\det\big[(I + A/\lambda)(I - \tilde A T)\big],$$
#
# with $\tilde A = A(A + \lambda I)^{-1}$. The same holds for $Q$, with $\tilde B$ and $T^{-1}$.
# These minima are finite for $\tilde B \prec T \prec \tilde A^{-1}$.
#
# **Maximize over $T$.** Neither determinant changes under $\tilde A \to M \tilde A M^\top$,
# $\tilde B \to M^{-\top} \tilde B M^{-1}$ and $T \to M^{-\top} T M^{-1}$. Some $M$ turns both
# $\tilde A$ and $\tilde B$ into $\operatorname{diag}(s)$, the singular values of
# $\tilde A^{1/2} \tilde B^{1/2}$. Then the gradient vanishes at $T = I$, which by concavity is the
# maximum. With $\Lambda(A) = \log\det(I + A/\lambda)$,
#
# $$\begin{aligned} \text{action}/\lambda = {} & \Lambda(A) + \Lambda(B) \\
# & + 2\sum_i \log(1 - s_i). \end{aligned}$$
#
# `covlib.kl_uot_loss` is the action over $\tau p$, which gives it ridge-OT's limit at large $\tau$.


# %%
def compute_action(A, B, tau):
    lam = tau / 2
    s = compute_c(A @ inv(A + lam * eye_like(A)), B @ inv(B + lam * eye_like(B)))
    logdets = sum_log1p(eigvalsh(A), lam) + sum_log1p(eigvalsh(B), lam)
    return lam * (logdets + 2 * (-s).log1p().sum())


def compute_kl(P, A):
    return ((inv(A) @ P).trace() - len(A) + A.logdet() - P.logdet()) / 2


def minimize_action(A, B, tau):
    """Minimize the definition over the factors of P and Q, with L-BFGS."""
    factors = torch.stack([cholesky(A), cholesky(B)]).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [factors], max_iter=300, tolerance_change=1e-15, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        P, Q = factors @ factors.mT
        cost = compute_bures(P, Q) + tau * compute_kl(P, A) + tau * compute_kl(Q, B)
        cost.backward()
        return cost.detach()

    optimizer.step(closure)
    return closure()


small_pair = compute_ridged_covariance(x[:, ::10]), compute_ridged_covariance(y[:, ::10])
show.check(
    "numerical minimization finds the same action",
    compute_action(*small_pair, tau),
    minimize_action(*small_pair, tau),
)
kl_uot = compute_action(A, B, tau) / (tau * p)
show.check("the closed form equals covlib's", kl_uot, covlib.kl_uot_loss(x, y, tau=tau))

# %% [markdown]
# For large features $s_i$ nears 1, and $1 - s_i$ loses precision to cancellation. But $\prod_i (1 - s_i^2)$ is
# $\det(I - \tilde A \tilde B)$, a ratio of determinants. So `covlib` computes
#
# $$\begin{aligned} \text{action}/\lambda = {} & 2\Lambda(A + B) \\ & - \Lambda(A) - \Lambda(B) \\
# & - 2\sum_i \log(1 + s_i). \quad (4) \end{aligned}$$
#
# As $\tau \to 0$, the action over $\tau$ therefore tends to the Stein divergence,
# $\log\det\frac{A + B}{2}$ minus $\frac12 \log\det AB$, which is invariant to a common scale.

# %%
stein = ((A + B) / 2).logdet() - (A.logdet() + B.logdet()) / 2
show.check("the small-τ limit", p * covlib.kl_uot_loss(x, y, tau=1e-12), stein, 1e-6)

# %% [markdown]
# ## Sensitivity to variance
#
# Give one direction the variance $v$ in one batch and $2v$ in the other. How large is each loss?

# %% tags=["hide-input"]
variances = torch.logspace(-3, 3, 61)
unit_batch = torch.tensor([[-1.0], [0.0], [1.0]])  # One channel, with variance 1.
losses = {name: partial(getattr(covlib, f"{name}_loss"), tau=1) for name in ("kl_uot", "ridge_ot")}
figure, axes = plt.subplots(figsize=(4.6, 2.9))
for method, loss in ({"bures": covlib.bures_loss} | losses).items():
    values = [loss(unit_batch * v.sqrt(), unit_batch * (2 * v).sqrt()) for v in variances]
    axes.loglog(variances, values, **plots.get_style(method))
axes.set(xlabel="variance of the direction, v / τ", ylabel="loss for doubling it", ylim=(1e-4, 3))
axes.legend()
show.figure(
    figure,
    "Well below τ the three losses agree. Above it Bures keeps growing and exact KL-UOT levels off, "
    "while ridge-OT falls back to zero: it is insensitive to a direction that is very large in both batches.",
    "ceiling",
)
scales = torch.logspace(-1, 4, 26)
values = torch.stack([covlib.ridge_ot_loss(scale * x, scale * y, tau=tau) for scale in scales])
peak_scale = scales[values.argmax()]
show.claim(
    "The decline starts later on singular batches, where a large direction mostly overlaps only the other "
    f"batch's ridge. Scale up our example, and ridge-OT rises until the variances are {peak_scale**2 / tau:.0f} τ.",
    peak_scale > 3,
)

# %% [markdown]
# ### Bounded influence
#
# Now let the variance grow in only *one* batch. For scalars, as $A \to \infty$, Bures grows like $A$ and CORAL like
# $A^2$, but ridge-OT tends to $\log(1 + \tau/B)$.
#
# Matrices obey a similar bound. Add a spike $t\,vv^\top$ to $A$, for a unit vector $v$ with $\beta = v^\top B v > 0$.
# The first term of (3) rises by at most $\log(1 + t/\tau)$. No $c_i$ falls, and the largest becomes at least
# $\sqrt{t\beta}$. So for every $t$, with $c_1$ the largest value before the spike, $p\,L_\tau$ rises by at most
#
# $$\log \max(1, \tau/\beta) + 2 \log(1 + c_1/\tau).$$
#
# The ridge (1) grows with the spike, so we test this bound [without a ridge](#without-a-ridge).

# %%
S_x, S_y = x.T.cov(), y.T.cov()
v = torch.ones(p) / p**0.5


def add_spike(t):
    return covlib.Moments(x.mean(0), S_x + t * v.outer(v))


scalar_loss = covlib.ridge_ot_loss(1e5 * unit_batch, unit_batch, tau=tau, eps=0)
show.check("the scalar limit is log(1 + τ/B)", scalar_loss, math.log1p(tau), 1e-4)

unridged_loss = partial(covlib.ridge_ot_loss, tau=tau, eps=0)
spiked_losses = torch.stack([unridged_loss(add_spike(t), y) for t in torch.logspace(-2, 8, 21)])
max_increase = p * (spiked_losses.max() - unridged_loss(x, y))
c_1 = torch.linalg.eigvals(S_x @ S_y).real.max().sqrt()
bound = (tau / (v @ S_y @ v)).clamp_min(1).log() + 2 * (c_1 / tau).log1p()
show.confirm(
    f"spikes up to t = 1e8 add at most {max_increase:.2f}, and the bound is {bound:.2f}",
    0 < max_increase <= bound,
)

# %% tags=["hide-input"]
spike_losses = partial(covlib.ridge_ot_loss, tau=tau), covlib.bures_loss, covlib.coral_loss
ridge_ot_ratio, bures_ratio, coral_ratio = (
    float(loss(add_spike(100**2), y) / loss(x, y)) for loss in spike_losses
)
show.claim(
    f"With the default ridge, a spike of standard deviation 100 multiplies our example's ridge-OT by "
    f"{ridge_ot_ratio:.2f}, its Bures distance by {bures_ratio:,.0f} and its CORAL by {coral_ratio:,.0f}. "
    "This bounds the loss's value. No study in this report tests whether it helps on contaminated data.",
    ridge_ot_ratio < 2 and 10 < bures_ratio < coral_ratio,
)

# %% [markdown]
# ## The argument for $\tau = \kappa p$
#
# ### The finite-sample bias
#
# Two batches from the *same* distribution have a positive expected loss: its *finite-sample bias*.
# Take white noise of unit variance, with $\gamma = p/n$ and no ridge. For
# large $p$ the $c_i^2$ follow the free product of two Marchenko–Pastur laws. By its S-transform, for $t > 0$
# the mean $z$ of $tc^2/(1 + tc^2)$ satisfies $z = t\,(1 - z)(1 - \gamma z)^2$. Integrating $z$
# against $t^{-3/2}/\pi$, by parts, gives the mean of $c$:
#
# $$\bar c = \frac2\pi \int (1 - \gamma z) \sqrt{\frac{1 - z}{z}}\, dz,$$
#
# from 0 to the smaller of 1 and $1/\gamma$. The bias per channel is $\operatorname{Bures}^2/p = 2 - 2\bar c$.
# For $\gamma \le 1$ it is exactly $\gamma/2$, and beyond that it climbs towards 2. At $\gamma = 1$ the
# law is Fuss–Catalan's, whose moment $\binom{3s}{s}/(2s + 1)$ at $s = \frac12$ also gives $\bar c = \frac34$.


# %%
def predict_bias(gamma):
    theta = math.asin(min(1, gamma**-0.5))  # z = sin²θ
    integral = theta + math.sin(2 * theta) / 2 - gamma * (theta - math.sin(4 * theta) / 4) / 4
    return 2 - 4 * integral / math.pi


for sample_count in 1024, 256, 64:
    gamma = 256 / sample_count
    bias = covlib.bures_loss(*torch.randn(2, sample_count, 256), eps=1e-10) / 256
    show.check(f"at p/n = {gamma:g} the bias is {bias:.2f}", bias, predict_bias(gamma), 0.03)

# %% [markdown]
# More samples reduce the bias, as when TTT++ queues past batches. It can also be
# [subtracted](03_options.ipynb#finite-sample-bias).
#
# ### The transported mass
#
# Unbalanced transport may also discard mass. Transporting a fraction $\mu$ of it costs $\mu \cdot \text{action}$
# plus $2\tau(\mu \log \mu - \mu + 1)$, which is minimal at $\mu = e^{-\text{action}/(2\tau)}$. For large
# $\tau$ the action is $\operatorname{Bures}^2$, which at $n = p$ is $p/2$ from noise alone. So
# $\mu \approx e^{-p/(4\tau)}$, and only $\tau = \kappa p$ keeps it constant as $p$ grows.


# %%
def compute_mass(x, y, tau):
    return (-x.shape[1] * covlib.kl_uot_loss(x, y, tau=tau) / 2).exp()


noise_by_width = {width: torch.randn(2, width, width) for width in (16, 64, 256)}
for kappa in 0.25, 1, 4:
    mass = compute_mass(*noise_by_width[256], kappa * 256)
    show.check(f"at κ = {kappa}, {mass:.0%} is transported", mass, math.exp(-1 / (4 * kappa)), 0.03)

# %% tags=["hide-input"]
exponents = torch.linspace(0.25, 1.75, 19).tolist()
figure, axes = plt.subplots(figsize=(4.6, 2.9))
for (width, pair), color in zip(noise_by_width.items(), ("0.75", "0.45", "0.0"), strict=True):
    masses = [compute_mass(*pair, width**alpha) for alpha in exponents]
    axes.plot(exponents, masses, color=color, label=f"p = {width}")
axes.plot(1, math.exp(-0.25), "o", color=plots.get_style("kl_uot")["color"], label="exp(−¼)")
axes.set(xlabel=r"$\alpha$, where $\tau = p^\alpha$", ylabel="transported mass")
axes.legend()
caption = "On white noise, the transported mass is the same at every width only if τ is proportional to p."
show.figure(figure, caption, "mass")

pairs = torch.randn(2, 100, 64, 128)
scaled_tau_losses = torch.vmap(partial(covlib.ridge_ot_loss, tau=128))(*pairs)
fixed_tau_losses = torch.vmap(partial(covlib.ridge_ot_loss, tau=1))(*pairs)
std_ratio = fixed_tau_losses.std() / scaled_tau_losses.std()
scaled_cv = float(scaled_tau_losses.std() / scaled_tau_losses.mean())
fixed_cv = float(fixed_tau_losses.std() / fixed_tau_losses.mean())
show.claim(
    f"At p = 128, τ = p also makes the loss vary {std_ratio:.0f} times less from batch to batch than τ = 1 "
    "does. But that is a change of units, which the loss's weight undoes: the coefficient of variation "
    f"is {scaled_cv:.1%} against {fixed_cv:.1%}.",
    std_ratio > 10 and scaled_cv > 0.8 * fixed_cv,
)
office_runs = results.Results("width-scaling").runs.query("method == 'none' and split == 'test'")
top_eigenvalues = office_runs.groupby("width")["top_eigenvalue"].mean()
eigenvalue_list = show.join_items(f"{eigenvalue:.0f}" for eigenvalue in top_eigenvalues)
width_list = show.join_items(f"{width:.0f}" for width in top_eigenvalues.index)
show.claim(
    "Real features give a second reason for the rule: their spectra can grow. For a head trained on "
    f"[Office-31](07_office31.ipynb), the top eigenvalue is {eigenvalue_list} at "
    f"p = {width_list}. A fixed τ would ignore more of the spectrum as p grows.",
    len(top_eigenvalues) > 2 and (top_eigenvalues.pct_change().dropna() > 0.25).all(),
)

# %% [markdown]
# ## From the definition to the implementation
#
# ### The original implementation fails in float32
#
# As proposed, and in `covlib.plain`, the loss takes both square roots by `eigh` and leaves the gradient to autograd.
# That gradient divides by differences of eigenvalues, and $p - n + 1$ eigenvalues of $A$ all equal the ridge.

# %%
wide_pair = torch.randn(2, 64, 256) / torch.arange(1, 257).sqrt()  # A decaying spectrum.
_, float64_gradient = compute_value_and_gradient(covlib.ridge_ot_loss, *wide_pair)
_, original_gradient = compute_value_and_gradient(covlib.plain.ridge_ot_loss, *wide_pair.float())
_, covlib_gradient = compute_value_and_gradient(covlib.ridge_ot_loss, *wide_pair.float())
is_accurate = compute_relative_error(original_gradient, float64_gradient) < 0.01
show.confirm("from float32, the original gradient has over 1% error, or is NaN", not is_accurate)
show.check("from the same float32, covlib's is accurate", covlib_gradient, float64_gradient, 1e-5)

# %% [markdown]
# ### A gradient with no division by eigengaps
#
# With the Cholesky factor $B = F_B F_B^\top$, the $c_i^2$ are the eigenvalues of $F_B^\top A F_B$, with
# eigenvectors $V$. So $dc_i^2 = v_i^\top F_B^\top\, dA\, F_B v_i$, which needs no derivative of $V$.
# Let $\Phi$ be any function of the $c_i$, and let the diagonal matrix $D$ hold $\partial \Phi / \partial \log c_i^2$.
# With $c$ also as a diagonal matrix,
#
# $$\begin{gathered} \partial \Phi / \partial A = W D W^\top, \\ W = F_B V c^{-1}. \qquad (5) \end{gathered}$$
#
# For $B$, $W$ is $F_A U c^{-1}$, where $F_A^\top F_B = U c V^\top$. The last term of (3) has
# $D = -c\,(c + \tau)^{-1}$, so
#
# $$\begin{aligned} p\,\frac{\partial L_\tau}{\partial A} = {} & (A + \tau I)^{-1} \\
# & + W D W^\top. \qquad (6) \end{aligned}$$
#
# As the ridge depends on $S_x$, it adds $\varepsilon/p$ times this matrix's trace to the diagonal.

# %%
F_B = cholesky(B)
eigenvalues, V = eigh(F_B.T @ A @ F_B)
c = eigenvalues.sqrt()
W, D = F_B @ V / c, -c / (c + tau)
grad_A = (inv(A + tau * eye_like(A)) + W * D @ W.T) / p
grad_S = grad_A + 1e-4 / p * grad_A.trace() * eye_like(A)
grad_x = 2 / (len(x) - 1) * (x - x.mean(0)) @ grad_S

_, gradient = compute_value_and_gradient(partial(covlib.ridge_ot_loss, tau=tau), x, y)
show.check("the closed-form gradient equals covlib's", grad_x, gradient[: len(x)], 1e-7)

# %% [markdown]
# ### No $p \times p$ matrix at all
#
# Let $X$ be the centered batch divided by $\sqrt{n - 1}$, so that $A = X^\top X + aI$, and $Y$ likewise.
# Then $C^2 = ab\,I + E^\top E$, where $E$ stacks $\sqrt b\, X$ on $Y A^{1/2}$.
#
# Suppose that $n + m \le p$. $E$ has only that many rows, and $E^\top E$ shares its nonzero
# eigenvalues with the small matrix $EE^\top$. Use $X A^{1/2} = (XX^\top + aI)^{1/2} X$ in its
# blocks, and replace each square root by a Cholesky factor, which only rotates a block. That turns
# $ab\,I + EE^\top$ into $Z^\top Z$, with
#
# $$Z = \begin{bmatrix} \sqrt b\, F_x & XY^\top \\ 0 & \sqrt a\, F_y^\top \end{bmatrix}, \quad (7)$$
#
# where $F_x F_x^\top = K_x = XX^\top + aI$, and $F_y$ likewise. So $n + m$ of the $c_i$ are the singular
# values of $Z$, and the other $k = p - n - m$ equal $\sqrt{ab}$. Nothing is approximated,
# and the cost is linear in $p$.


# %%
def assemble_z(F_x, F_y, XY, a, b):
    top = torch.cat([b.sqrt() * F_x, XY], 1)
    bottom = torch.cat([torch.zeros_like(XY.T), a.sqrt() * F_y.T], 1)
    return torch.cat([top, bottom])


def compute_wide_c(K_x, K_y, XY, a, b):
    """Return Z, and all p values of c."""
    Z = assemble_z(cholesky(K_x), cholesky(K_y), XY, a, b)
    return Z, torch.cat([svdvals(Z), (a * b).sqrt().expand(k)])


n, k = len(x), p - len(x) - len(y)
X, Y = ((batch - batch.mean(0)) / (len(batch) - 1) ** 0.5 for batch in (x, y))
a, b = 1e-4 * X.square().sum() / p, 1e-4 * Y.square().sum() / p
K_x, K_y = X @ X.T + a * eye_like(X), Y @ Y.T + b * eye_like(Y)
blocks = K_x, K_y, X @ Y.T, a, b
Z, spectrum = compute_wide_c(*blocks)
show.check(f"a {len(Z)} × {len(Z)} matrix gives the whole spectrum", spectrum, compute_c(A, B))

# %% [markdown]
# For the gradient, write $Z = U c V^\top$, so that $\partial \Phi / \partial Z = 2\,U D c^{-1} V^\top$. Let $U_x$ be
# the first $n$ rows of $U$, and $V_y$ the last $m$ rows of $V$. The first $n$ rows of $V$ are
# $\sqrt b\, F_x^\top U_x c^{-1}$, which eliminates the Cholesky factor from the chain rule:
#
# $$\begin{aligned} \partial \Phi / \partial K_x &= b\, U_x D c^{-2} U_x^\top, \\
# \partial \Phi / \partial K_y &= a\, V_y D c^{-2} V_y^\top, \\
# \partial \Phi / \partial (XY^\top) &= 2\, U_x D c^{-1} V_y^\top. \quad (8) \end{aligned}$$
#
# Outside $K_x$, the ridge $a$ scales the last $m$ rows of $Z$, and sets the other $k$ values, where $D$ is $D_0$. With
# $t_x = \operatorname{tr} U_x D U_x^\top$ and $t_y = \operatorname{tr} V_y D V_y^\top$,
#
# $$a\,\frac{\partial \Phi}{\partial a} = \operatorname{tr} D + k D_0 - t_x, \quad (9)$$
#
# and likewise for $b$, with $t_y$.


# %%
def compute_coupling(*blocks):
    return -2 * sum_log1p(compute_wide_c(*blocks)[1], tau)


U, c, V_transposed = svd(Z)
U_x, V_y = U[:n], V_transposed.T[n:]
D, D_0 = -c / (c + tau), -spectrum[-1] / (spectrum[-1] + tau)
t_x = (U_x * D * U_x).sum()

grad_K_x, grad_K_y, grad_XY, grad_a, _ = jacobian(compute_coupling, blocks)
show.check("(8) matches autograd for K_x", b * U_x * (D / c**2) @ U_x.T, grad_K_x)
show.check("(8) matches autograd for K_y", a * V_y * (D / c**2) @ V_y.T, grad_K_y)
show.check("(8) matches autograd for XYᵀ", 2 * U_x * (D / c) @ V_y.T, grad_XY)
show.check("(9) matches autograd", (D.sum() + k * D_0 - t_x) / a, grad_a)

# %% [markdown]
# ### The same reduction for KL-UOT
#
# Equation (4) needs the singular values $s_i$ of the *damped* covariances $\tilde A$ and $\tilde B$. Let
# $R_x R_x^\top = I + K_x/\lambda$. By Woodbury's identity, $\tilde A$ is again a ridge plus a matrix of rank $n$:
# the ridge is $a/(a + \lambda)$, and the factor is $R_x^{-1} X / \sqrt{a + \lambda}$. So (7) applies, with
#
# $$\begin{aligned} a &\to a' = a / \big(\lambda\,(a + \lambda)\big), \\ F_x &\to R_x^{-1} F_x, \\
# XY^\top &\to r\, R_x^{-1} XY^\top R_y^{-\top}, \quad (10) \end{aligned}$$
#
# and likewise for $b$ and $F_y$, where $r^{-2} = (a + \lambda)(b + \lambda)$. The other $k$ values equal
# $\lambda \sqrt{a'b'}$. Now $K_x$ also enters through $R_x$, and $a$ through $r$. With $\hat U = R_x^{-\top} U_x$ and
# $\hat V = R_y^{-\top} V_y$, the gradients become
#
# $$\begin{aligned} \partial \Phi / \partial K_x = {} & \hat U D\, (b' s^{-2} - I/\lambda)\, \hat U^\top, \\
# \partial \Phi / \partial (XY^\top) = {} & 2r\, \hat U D s^{-1} \hat V^\top, \\
# \partial \Phi / \partial a = {} & (\operatorname{tr} D + k D_0 - t_x)/a \\
# & - \frac{t_y + k D_0}{a + \lambda}. \quad (11) \end{aligned}$$

# %%
lam = tau / 2


def compute_wide_s(K_x, K_y, XY, a, b):
    """Return Z for the damped covariances, and all p values of s."""
    R_x, R_y = (cholesky(eye_like(K) + K / lam) for K in (K_x, K_y))
    damped_a, damped_b = a / (lam * (a + lam)), b / (lam * (b + lam))
    damped_XY = inv(R_x) @ XY @ inv(R_y).T / ((a + lam) * (b + lam)).sqrt()
    F_x, F_y = inv(R_x) @ cholesky(K_x), inv(R_y) @ cholesky(K_y)
    Z = assemble_z(F_x, F_y, damped_XY, damped_a, damped_b)
    return Z, torch.cat([svdvals(Z), lam * (damped_a * damped_b).sqrt().expand(k)])


def compute_damped_coupling(*blocks):
    return -2 * compute_wide_s(*blocks)[1].log1p().sum()


damped_Z, spectrum = compute_wide_s(*blocks)
damped_A, damped_B = (M @ inv(M + lam * eye_like(M)) for M in (A, B))
show.check("(10) gives the damped spectrum", spectrum, compute_c(damped_A, damped_B))

U, s, V_transposed = svd(damped_Z)
U_x, V_y = U[:n], V_transposed.T[n:]
D, D_0 = -s / (1 + s), -spectrum[-1] / (1 + spectrum[-1])
t_x, t_y = (U_x * D * U_x).sum(), (V_y * D * V_y).sum()
U_hat = inv(cholesky(eye_like(K_x) + K_x / lam)).T @ U_x
V_hat = inv(cholesky(eye_like(K_y) + K_y / lam)).T @ V_y
damped_b, r = b / (lam * (b + lam)), ((a + lam) * (b + lam)).rsqrt()

grad_K_x, _, grad_XY, grad_a, _ = jacobian(compute_damped_coupling, blocks)
closed_form_K_x = U_hat * D * (damped_b / s**2 - 1 / lam) @ U_hat.T
closed_form_a = (D.sum() + k * D_0 - t_x) / a - (t_y + k * D_0) / (a + lam)
show.check("(11) matches autograd for K_x", closed_form_K_x, grad_K_x)
show.check("(11) matches autograd for XYᵀ", 2 * r * U_hat * (D / s) @ V_hat.T, grad_XY)
show.check("(11) matches autograd for a", closed_form_a, grad_a)

# %% [markdown]
# ### The matmul backend
#
# On a GPU, `eigh` synchronizes with the host, so the `matmul` backend computes the polar decomposition $Z = UH$. $H$ is
# symmetric with eigenvalues $c_i$, so $\sum \ell(c_i)$ is $\log\det(I + H/\tau)$, and every function of
# $c$ above becomes that function of $H$. The ridge keeps the $c_i$ within a factor of $1 + p/\varepsilon$.
# Each Newton–Schulz step applies a cubic to the singular values, and suitable cubics map that whole
# range to 1, leaving $U$. Their number is known in advance, so no value is read on the host.

# %%
U = Z / Z.norm()
lower_bound = 1 / ((1 + p / 1e-4) * len(Z) ** 0.5)  # U's singular values lie in [lower_bound, 1].
step_count = 0
while lower_bound < 1 - 1e-15:
    scale = (3 / (1 + lower_bound + lower_bound**2)) ** 0.5  # Maps both ends to the same value.
    U = 1.5 * scale * U - 0.5 * scale**3 * U @ U.T @ U
    lower_bound = 1.5 * scale * lower_bound - 0.5 * (scale * lower_bound) ** 3
    step_count += 1
logdet = (eye_like(Z) + U.T @ Z / tau).logdet()
expected = sum_log1p(svdvals(Z), tau)
show.check(f"{step_count} steps give the sum with no eigenvalues", logdet, expected)

# %% [markdown]
# ### Numerical stability
#
# `covlib` works in float64, with three safeguards.
#
# - When $A/\tau$ is tiny, the squared Cholesky pivots of $I + A/\tau$ are $1 + t$, and it computes only $t$.
# - When every $c_i$ exceeds $\tau$, the three terms nearly cancel, so it sums $\log(1 + \tau/t)$.
# - `eigh` of $Z^\top Z$ is inaccurate for the smallest $c_i$. Where that would affect the loss, as it does when
#   the batches are nearly equal, it takes the $c_i$ from the column norms of $ZV$, and decomposes the smallest
#   columns again by themselves.

# %%
expected = 1e-18 * bures / (tau * p)
show.check("features scaled by 1e-9", covlib.ridge_ot_loss(1e-9 * x, 1e-9 * y, tau=tau), expected)

expected = 1e-18 * tau * (inv(A).trace() + inv(B).trace() - 2 * (1 / compute_c(A, B)).sum()) / p
actual = covlib.ridge_ot_loss(1e9 * x, 1e9 * y, tau=tau)
show.check("features scaled by 1e9", actual, expected, 1e-7)

perturbed_x = x + 1e-4 * torch.randn_like(x)
expected = compute_ridge_ot(A, compute_ridged_covariance(perturbed_x), tau)
show.check("batches 1e-4 apart", covlib.ridge_ot_loss(x, perturbed_x, tau=tau), expected, 1e-5)

# %% [markdown]
# ## Without a ridge
#
# Equations (2) to (4) are finite on singular covariances, so `eps=0` is valid. Then $A = X^\top X$ and $B = Y^\top Y$.
# The $c_i^2$ are the eigenvalues of $AB = X^\top (XY^\top Y)$. Swapping two factors keeps the nonzero eigenvalues,
# and gives $(XY^\top)(XY^\top)^\top$. So
#
# $$XY^\top = U c V^\top \qquad (12)$$
#
# holds every nonzero $c_i$: of (7), only the $n \times m$ block remains. For Bures this is FastFID, by
# [Mathiasen and Hvilshøj](../reports/manual/references.md). By the same swap, $\log\det(I + A/\tau)$ is
# $\log\det(I + XX^\top/\tau)$. Ridge-OT is then a few lines, and autograd can differentiate them,
# because the gradient of singular *values* divides by no eigengap.


# %%
def compute_unridged_ridge_ot(x, y, tau):
    X, Y = ((batch - batch.mean(0)) / (len(batch) - 1) ** 0.5 for batch in (x, y))
    logdets = sum((eye_like(F) + F @ F.T / tau).logdet() for F in (X, Y))
    return (logdets - 2 * sum_log1p(svdvals(X @ Y.T), tau)) / x.shape[1]


value, gradient = compute_value_and_gradient(unridged_loss, x, y)
expected = compute_value_and_gradient(partial(compute_unridged_ridge_ot, tau=tau), x, y)
show.check("the short form equals covlib's at eps=0", expected[0], value)
show.check("so does its gradient", expected[1], gradient)
tiny_ridge_pair = (compute_ridged_covariance(batch, eps=1e-12) for batch in (x, y))
show.check("it is the limit of (3)", compute_ridge_ot(*tiny_ridge_pair, tau), value, 1e-5)

# %% [markdown]
# The last term of (3) has the gradient $-2\,U (c + \tau)^{-1} V^\top$ with respect to $XY^\top$. Repeated samples add
# zeros to $c$, where the loss has a kink, like $\lvert t \rvert$ at 0. `covlib` drops their columns from $U$, which
# gives a finite subgradient that treats the copies of a sample alike. KL-UOT takes its $s_i$ from the last line of (10)
# at $a = b = 0$. A batch with more samples than features is first replaced by its covariance's Cholesky factor.

# %%
repeated_x = x[torch.arange(len(x)) % 4]
_, gradient = compute_value_and_gradient(unridged_loss, repeated_x, y)
show.check("the copies of a sample get equal gradients", gradient[:4], gradient[4:8])

# %% [markdown]
# ### Does the ridge change accuracy?
#
# We repeated ridge-OT's main runs on [Office-31](07_office31.ipynb) with `eps=0`, with the same seeds and
# the hyperparameters that were tuned at the default ridge.

# %% tags=["hide-input"]
office = results.Results("office31")
unridged_runs = office.where("unridged", method="ridge_ot")
ridge_effect = compare_runs(unridged_runs, office.where(method="ridge_ot"))
unridged_gain = compare_runs(unridged_runs, office.where(method="none"))
show.claim(
    f"**It does not.** Over {ridge_effect.seed_count} seeds, removing the ridge changes accuracy by "
    f"{ridge_effect.formatted} points, with its 95% interval. The gain over the baseline without alignment is "
    f"{unridged_gain.formatted} without the ridge, and {office.effect('ridge_ot').formatted} with it. So where "
    "$n + m < p$, pass `eps=0`, which [halves the size of the decomposition]"
    "(11_accuracy_and_speed.ipynb#without-a-ridge). Keep the default to reproduce the proposal and this report, "
    "or if you need a loss that is differentiable at repeated samples.",
    ridge_effect.verdict == "equivalent" and unridged_gain.verdict == "better",
)

# %% [markdown]
# ## What this does not show
#
# The ridge was compared for one loss on one study, and its two sets of runs come from different processors.
#
# The mass argument concerns white noise with $n$ growing alongside $p$, and the loss's *value*.
# In training the batch size stays fixed, the spectrum is far from flat, and only the gradient matters.
# Where the spectrum does stay bounded, $\tau = \kappa p$ simply turns the loss into a rescaled Bures
# distance as $p$ grows. The proposal credits arXiv 2608.26693 for this rule. We have not read
# it, and do not rely on it.
