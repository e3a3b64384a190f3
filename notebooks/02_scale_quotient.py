# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The scale quotient
#
# **Can a loss align two covariances and ignore the scale of every channel?**
#
# Yes: solve for the scales that bring them closest, and measure the remaining distance. As proposed, this loss
# still changes when channels are rescaled. Starting from correlation matrices makes it invariant, and Newton's
# method then takes a few steps. A small [ridge](01_ridge_ot.ipynb#the-problem) has two risks: the inner
# problem can have several local minima, and the loss can reward feature collapse.

# %% tags=["hide-input"]
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import torch
from torch.autograd.functional import jacobian
from torch.linalg import cholesky, eigh, eigvalsh, inv

import covlib
from covlib.lab import plots, show
from covlib.lab.benchmarks import reference
from covlib.losses._kernels.newton_solver import minimize
from covlib.losses._kernels.newton_start import start_at_origin
from covlib.losses._kernels.quotient_objective import QuotientObjective

show.begin(2)
torch.set_default_dtype(torch.float64)

# %% [markdown]
# ## The problem
#
# A channel's scale is often arbitrary: the next layer can undo it by dividing its weights. We want a
# loss that is invariant to replacing a covariance $S$ by $DSD$, for any positive diagonal $D$. Our running
# pair of batches has 32 samples, 48 channels and decaying spectra.


# %%
def make_mixing_matrix(p):
    return torch.randn(p, p) * torch.arange(1, p + 1)[:, None] ** -0.5


p, eps = 48, 0.1
x, y = torch.randn(32, p) @ make_mixing_matrix(p), torch.randn(32, p) @ make_mixing_matrix(p)
scales = torch.randn(p).exp()

# %% [markdown]
# ## The definition
#
# Begin with the affine-invariant Riemannian metric (AIRM) on positive-definite matrices. If $s_i$ are the
# eigenvalues of $P^{-1}Q$, the ratios of the two variances along the axes that they share, then
#
# $$d^2(P, Q) = \sum_i \log^2 s_i. \qquad (1)$$
#
# Replacing $P$ and $Q$ by $MPM^\top$ and $MQM^\top$ turns $P^{-1}Q$ into a similar matrix, so $d$
# is invariant to any invertible linear map that is applied to both.


# %%
def compute_squared_distance(P, Q):
    whitener = inv(cholesky(P))
    return eigvalsh(whitener @ Q @ whitener.T).log().square().sum()


def compute_ridged_correlation(x, eps):
    return x.T.corrcoef() + eps * torch.eye(x.shape[1])


P, Q = compute_ridged_correlation(x, eps), compute_ridged_correlation(y, eps)
M = torch.randn(p, p) + 10 * torch.eye(p)
distance = compute_squared_distance(P, Q)
mapped_distance = compute_squared_distance(M @ P @ M.T, M @ Q @ M.T)
show.check("d² is invariant to a common linear map", mapped_distance, distance)
show.check("d² equals covlib's", distance, covlib.correlation_airm_loss(x, y, eps=eps))

# %% [markdown]
# To ignore scales on *one* side, take its nearest rescaling. With $P = R_x +
# \varepsilon I$ and $Q = R_y + \varepsilon I$, where $R$ is a correlation matrix, the loss is the minimum of
#
# $$\begin{gathered} f(u) = d^2(P,\, DQD), \\ D = \operatorname{diag} e^u. \qquad (2) \end{gathered}$$
#
# Without the ridge $\varepsilon$, this is Thanwerdas and Pennec's quotient-affine metric (see the
# [references](../reports/manual/references.md)). The value $f(0)$ is the *correlation approximation*.


# %%
def rescale(Q, u):
    return Q * u.exp() * u.exp()[:, None]


def f(u):
    return compute_squared_distance(P, rescale(Q, u))


minimum = reference.scale_quotient_loss(x, y, eps)  # L-BFGS on f.
solution = covlib.solve_scale_quotient(x, y, eps=eps, steps=50)
show.check("covlib's scales attain the minimum", f(solution.scales.log()), minimum)

# %% tags=["hide-input"]
first_covariance = torch.tensor([[1.0, 0.8], [0.8, 1.0]])
log_scales = torch.tensor([1.7, 0.5]).log()
second_covariances = {
    "same correlation": rescale(first_covariance, log_scales),
    "other correlation": rescale(torch.tensor([[1.0, -0.3], [-0.3, 1.0]]), log_scales),
}
angles = torch.linspace(0, 2 * torch.pi, 200)
circle = torch.stack([angles.cos(), angles.sin()])
white_batch = torch.cat([torch.eye(2), -torch.eye(2)])
quotient_color = plots.get_style("scale_quotient")["color"]
figure, panels = plt.subplots(1, 2, sharey=True, figsize=(4.8, 2.8))
for axes, (title, second_covariance) in zip(panels, second_covariances.items(), strict=True):
    first_factor, second_factor = cholesky(first_covariance), cholesky(second_covariance)
    pair = white_batch @ first_factor.T, white_batch @ second_factor.T
    solution = covlib.solve_scale_quotient(*pair, eps=1e-9, steps=50)
    log_stds = second_covariance.diagonal().log() / 2
    nearest = rescale(second_covariance, solution.scales.log() - log_stds)
    axes.plot(*first_factor @ circle, color="black", lw=3, label="first batch")
    axes.plot(*second_factor @ circle, color="0.6", label="second batch")
    axes.plot(*cholesky(nearest) @ circle, "--", color=quotient_color, label="rescaled")
    axes.set(title=f"{title}\nquotient = {solution.values[-1]:.2f}")
    axes.set(aspect="equal", xlabel="channel 1")
panels[0].set(ylabel="channel 2")
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
caption = "A covariance is an ellipse. The quotient measures what no rescaling of the axes removes."
show.figure(figure, caption, "ellipses")

# %% [markdown]
# ## Its properties
#
# - **It is scale-invariant at any number of steps**, as the features enter only through $R_x$ and $R_y$.
# - **It is symmetric**, as $d(P, DQD) = d(D^{-1}PD^{-1}, Q)$.
# - **It is zero exactly when $R_x = R_y$.** It is a sum of squares, which vanishes only if
#   $P = DQD$. Both have the diagonal $1 + \varepsilon$, so then $D = I$.
# - **The approximation is an upper bound**, since $u = 0$ is one of the candidates.


# %%
def compute_quotient(x, y, steps=50):
    return covlib.scale_quotient_loss(x, y, eps=eps, steps=steps)


rescaled_y = y * torch.linspace(-6, 6, p).exp()
show.check("scales of e^±6 change nothing", compute_quotient(x, rescaled_y), minimum)
one_step_value = compute_quotient(x, y, steps=1)
show.check("even after one step", compute_quotient(x, rescaled_y, steps=1), one_step_value, 1e-6)
show.check("it is symmetric", compute_quotient(y, x), minimum)
show.confirm("it is below 1e-12 for a rescaled copy", compute_quotient(x, x * scales) < 1e-12)
upper_bound = f(torch.zeros(p))
show.confirm(
    f"the approximation, {upper_bound:.1f}, is above the loss, {minimum:.1f}", upper_bound > minimum
)

# %% [markdown]
# ## Why the loss as proposed is not invariant
#
# The proposal works on covariances, as $S + \varepsilon I$, and takes a few steps on $u$ from zero. It
# allows gradient or Newton steps and names no $\varepsilon$. We take gradient steps, and
# borrow $\varepsilon = 10^{-4}$ from ridge-OT. Rescaling the channels by $G$ changes its value in two ways.
#
# 1. **The ridge does not scale.** $GSG + \varepsilon I$ is not a rescaling of $S + \varepsilon I$. With
#    $n < p$ many eigenvalues *are* the ridge, so even the exact minimum moves, whatever steps find it.
# 2. **The initialization is fixed.** The minimizer shifts by $-\log G$, and a few small steps do not follow.


# %%
def minimize_with_absolute_ridge(x, y):
    A, B = (batch.T.cov() + 1e-4 * torch.eye(p) for batch in (x, y))
    return reference.minimize_over_scales(A, B, start=(A.diagonal() / B.diagonal()).log() / 2)


change = minimize_with_absolute_ridge(x, y * scales) / minimize_with_absolute_ridge(x, y) - 1
show.confirm(f"the ridge alone: scales change the minimum by {change:+.0%}", abs(change) > 0.01)

# These covariances have full rank, so the ridge has no effect.
tall_x, tall_y = torch.randn(2, 2000, p) @ (torch.eye(p) + make_mixing_matrix(p) / 10)
before = covlib.plain.scale_quotient_loss(tall_x, tall_y)
after = covlib.plain.scale_quotient_loss(tall_x, tall_y * scales)
show.confirm(
    f"the initialization alone: the value goes from {before:.1f} to {after:.0f}", after > 2 * before
)

# %% [markdown]
# Normalizing first, and adding the ridge afterwards, removes both causes. It also changes the loss, so
# the report evaluates both versions, *as proposed* and *repaired*.
#
# ## From the definition to the implementation
#
# ### The gradient
#
# Let $DQD\,V = PV \operatorname{diag}(s)$ with $V^\top PV = I$, and put $W = PV$. In the basis $V$, a
# further change $h$ in $u$ turns $\operatorname{diag}(s)$ into
#
# $$\begin{gathered} e^{E^\top} \operatorname{diag}(s)\, e^{E}, \\
# E = W^\top \operatorname{diag}(h)\, V. \end{gathered}$$
#
# To first order, $\log s_i$ grows by $2E_{ii}$. So, with $\circ$ for the entrywise product,
#
# $$\nabla f = 4\,(V \circ W) \log s. \qquad (3)$$


# %%
def decompose(u):
    """Return log s, V and W at the log-scales u."""
    whitener = inv(cholesky(P))
    s, U = eigh(whitener @ rescale(Q, u) @ whitener.T)
    V = whitener.T @ U
    return s.log(), V, P @ V


def compute_gradient(u):
    log_s, V, W = decompose(u)
    return 4 * (V * W) @ log_s


u = 0.1 * torch.randn(p)
show.check("the gradient matches autograd's", compute_gradient(u), jacobian(f, u))

# %% [markdown]
# ### The Hessian
#
# Write $\delta_{ij} = \log s_i - \log s_j$. Expanding to second order shows that
# the Hessian-vector product with $h$ is $2 \operatorname{diag}(W N V^\top)$, where
#
# $$\begin{aligned} N = {} & \delta \coth\tfrac{\delta}{2} \circ (E + E^\top) \\
# & + \delta \circ E. \qquad (4) \end{aligned}$$
#
# Repeated eigenvalues cause no singularity, because $\delta \coth\frac\delta2 \to 2$.


# %%
def compute_hvp(h, log_s, V, W):
    delta = log_s[:, None] - log_s
    delta_coth = (delta / (delta / 2).tanh()).nan_to_num(2)
    E = W.T @ (h[:, None] * V)
    N = delta_coth * (E + E.T) + delta * E
    return 2 * (W @ N * V).sum(1)


h = torch.randn(p)
finite_difference = (compute_gradient(u + 1e-5 * h) - compute_gradient(u - 1e-5 * h)) / 2e-5
hvp = compute_hvp(h, *decompose(u))
show.check("the Hessian-vector product matches finite differences", hvp, finite_difference, 1e-6)

u = torch.zeros(p)
for _ in range(4):
    decomposition = decompose(u)
    hessian = torch.stack([compute_hvp(column, *decomposition) for column in torch.eye(p)])
    u = u - torch.linalg.solve(hessian, compute_gradient(u))
show.check("four Newton steps reach covlib's value", f(u), compute_quotient(x, y))

# %% [markdown]
# ### The solver
#
# `covlib` never builds the Hessian. It finds each step by conjugate gradients, preconditioned by the
# Hessian at $P = DQD$, where $\delta = 0$ in (4):
#
# $$\nabla^2 f \approx 4\,(I + P \circ P^{-1}). \qquad (5)$$
#
# A backtracking line search halves each step until the value decreases. By default the solver stops within
# about $10^{-4}$ (relative) of a minimum. For $\varepsilon < 0.05$, its first step goes to the minimum of a
# surrogate, which is nearby and needs no eigenvalues:
#
# $$\begin{aligned} \sum_i (s_i + 1/s_i) = {} & \operatorname{tr} P^{-1} DQD \\
# & + \operatorname{tr} (DQD)^{-1} P. \quad (6) \end{aligned}$$

# %% tags=["hide-input"]
figure, axes = plt.subplots(figsize=(4.6, 3.3))
for ridge, linestyle in {1.0: "-", 0.1: "--", 0.01: ":"}.items():
    values = torch.tensor(covlib.solve_scale_quotient(x, y, eps=ridge, steps=50).values)
    newton_gaps = (values[:-1] / values[-1] - 1).clamp_min(1e-15)
    assert newton_gaps[:3].min() < 1e-4
    label = f"Newton, ε = {ridge:g}"
    axes.semilogy(newton_gaps, "o", linestyle=linestyle, color=quotient_color, label=label)
log_scales, descent_gaps = torch.zeros(p), []
for _ in range(6):
    descent_gaps.append(f(log_scales) / minimum - 1)
    log_scales = log_scales - 0.01 * compute_gradient(log_scales)
assert min(descent_gaps) > 1e-4
axes.semilogy(descent_gaps, "s-", color="0.5", label="steps of 0.01, ε = 0.1")
axes.axhline(1e-4, color="0.8", zorder=0)
axes.set(xlabel="steps", ylabel="relative gap to the minimum")
plots.add_legend_below(figure, ncols=2)
caption = "Newton's method passes the default tolerance, the line, within two steps. Small gradient steps do not."
show.figure(figure, caption, "newton")

# %% [markdown]
# ### The gradient of the features
#
# Perturbing $P$ and $Q$ changes each eigenvalue of $P^{-1}Q$ by $ds_i = v_i^\top (dQ - s_i\, dP)\, v_i$. So
#
# $$\begin{aligned} \frac{\partial d^2}{\partial P} &= -2\,V \operatorname{diag}(\log s)\, V^\top, \\
# \frac{\partial d^2}{\partial Q} &= 2\,V \operatorname{diag}\Big(\frac{\log s}{s}\Big) V^\top.
# \quad (7) \end{aligned}$$
#
# For the quotient, $DQD$ takes the place of $Q$. At a minimum $\nabla f = 0$, so the gradient of the features
# needs no derivative of $u$ (the envelope theorem).

# %%
log_s, V, _ = decompose(u)
grad_P, grad_Q = jacobian(compute_squared_distance, (P, rescale(Q, u)))
show.check("(7) matches autograd for P", -2 * V * log_s @ V.T, grad_P)
show.check("(7) matches autograd for Q", 2 * V * (log_s / log_s.exp()) @ V.T, grad_Q)

_, converged_gradient = reference.compute_value_and_gradient(compute_quotient, x, y)
direction = torch.randn_like(x)
finite_difference = (
    compute_quotient(x + 1e-5 * direction, y) - compute_quotient(x - 1e-5 * direction, y)
) / 2e-5
derivative = (converged_gradient[: len(x)] * direction).sum()
show.check("holding u fixed gives the derivative", derivative, finite_difference, 1e-5)
_, default_gradient = reference.compute_value_and_gradient(
    partial(compute_quotient, steps=None), x, y
)
show.check("early stopping changes it by under 2%", default_gradient, converged_gradient, 0.02)

# %% [markdown]
# ### The matmul backend
#
# [Newton–Schulz steps](01_ridge_ot.ipynb#the-matmul-backend) give the square root $H$ of $DQD$ whitened by $P$.
# A further root narrows its spectrum, and a Chebyshev series then gives $L = \log H^2$. The value and the gradient
# need only $L$. So does the Hessian: $\delta \circ E$ is $LE - EL$, and a polynomial in that commutator
# approximates $\delta \coth\frac\delta2$. With `steps` given, nothing synchronizes with the host.
#
# ## Can there be several minima?
#
# Not with a large ridge and ordinary scales. Split $E$ into its symmetric part $E_+$ and the rest, $E_-$.
# Let $\Delta$ be the largest $\delta_{ij}$. The curvature along $h$ is
#
# $$\begin{gathered} 4 \sum \big(\delta \coth\tfrac\delta2 \circ E_+ + \delta \circ E_-\big) \circ E_+ \\
# \ge 8\lVert E_+ \rVert^2 - (\Delta + 6) \lVert E_- \rVert^2, \end{gathered}$$
#
# by completing the square in each entry. Now $\lVert E_+ \rVert^2 - \lVert E_- \rVert^2 = \lVert h \rVert^2$, and
# Schur's bound on $P \circ P^{-1}$ gives $\lVert E_- \rVert^2 \le \lVert h \rVert^2/(2\varepsilon)$. So $f$ is convex
# wherever $\Delta < 2 + 16\varepsilon$. As $\Delta$ is at most $2\log(1 + p/\varepsilon)$ plus twice the range
# of $u$, at $\varepsilon = 1$ and $p = 512$ there is at most one minimum among all scales within a
# factor of 15 of each other. A small ridge has no such guarantee.

# %%
log_s, V, W = decomposition
E = W.T @ (h[:, None] * V)
max_delta = log_s[-1] - log_s[0]
lower_bound = 2 * (E + E.T).square().sum() - (max_delta + 6) / 4 * (E - E.T).square().sum()
show.confirm("the curvature satisfies that bound", h @ hessian @ h >= lower_bound)

X = torch.tensor([[0.798, -0.9907, -0.5086, 0.665], [-0.6027, -0.1359, 0.861, 0.7468]])
Y = torch.tensor([[-0.6316, 0.5198, -0.9989, -1.0], [-0.7753, 0.8543, -0.0459, 0.0045]])
pair = torch.cat([X, -X]), torch.cat([Y, -Y])
newton_minimum = covlib.scale_quotient_loss(*pair, eps=0.003, steps=50)
lbfgs_minimum = reference.scale_quotient_loss(*pair, eps=0.003)  # From u = 0.
show.confirm(
    f"at ε = 0.003, two initializations converge to {newton_minimum:.1f} and {lbfgs_minimum:.1f}",
    lbfgs_minimum > 1.01 * newton_minimum,
)

# %% tags=["hide-input"]
factors = torch.randn(2, 400, 1, 2, 4)
factors = factors / factors.norm(dim=-2, keepdim=True)
initial_scales = torch.randn(400, 5, 4, 1).exp()
multiple_minima_counts = {}
for ridge in 0.001, 0.003, 0.01, 0.03, 0.1:
    stack_p, stack_q = (factors.mT @ factors + ridge * torch.eye(4)).expand(2, 400, 5, 4, 4)
    objective = QuotientObjective(stack_p, stack_q * initial_scales * initial_scales.mT, ridge)
    result = minimize(objective, steps=12, start=start_at_origin(objective))
    minima = result.iterate.value.masked_fill(~result.converged, torch.nan).flatten(1)
    lowest = minima.nan_to_num(1e9).amin(1, keepdim=True)
    multiple_minima_counts[ridge] = int((minima > 1.0001 * lowest).any(1).sum())
ridge_list = show.join_items(f"{ridge:g}" for ridge in multiple_minima_counts)
count_list = show.join_items(map(str, multiple_minima_counts.values()))
show.claim(
    "We solved 400 random pairs of rank 2 in four channels, each from five initializations. At "
    f"ε = {ridge_list}, they reached different minima in {count_list} pairs. "
    "So below 0.03, `covlib` guarantees only a local minimum.",
    multiple_minima_counts[0.003] > 0
    and multiple_minima_counts[0.03] == multiple_minima_counts[0.1] == 0,
)

# %% [markdown]
# ## The error of the approximation
#
# The approximation skips the inner solver and is equally scale-invariant. It also has a dimension reduction that
# the quotient lacks: at $u = 0$, both matrices are $\varepsilon I$ outside the span of the batches'
# samples, so the problem shrinks to $n + m$ dimensions.


# %% tags=["hide-input"]
def measure_approximation_error(x, y, eps):
    exact_loss = partial(covlib.scale_quotient_loss, eps=eps)
    approximate_loss = partial(covlib.correlation_airm_loss, eps=eps)
    exact_value, exact_gradient = reference.compute_value_and_gradient(exact_loss, x, y)
    value, gradient = reference.compute_value_and_gradient(approximate_loss, x, y)
    cosine = torch.cosine_similarity(exact_gradient.flatten(), gradient.flatten(), 0)
    return {
        "excess (%)": float(100 * (value / exact_value - 1)),
        "angle (°)": float(cosine.acos().rad2deg()),
    }


noise = torch.randn(2, 64, 128)
pairs = {
    "white noise": noise,
    "decaying spectra": noise @ torch.stack([make_mixing_matrix(128), make_mixing_matrix(128)]),
    "one dominant direction": (noise[0], noise[1] + 3 * torch.randn(64, 1)),
}
errors = {
    f"{name}, ε = {ridge:g}": measure_approximation_error(*pair, ridge)
    for name, pair in pairs.items()
    for ridge in (0.01, 1)
}
table = pd.DataFrame(errors).T
assert table.iloc[:4, 0].max() < 3
assert table.iloc[4:, 0].min() > 5
caption = (
    "The solver matters when the two spectra differ in shape, as when one batch has a dominant direction. Shown "
    "are the approximation's excess over the quotient and their gradients' angle, at 64 samples and 128 channels."
)
show.table(table, "approximation", caption, ".1f")

# %% [markdown]
# ## A bias towards collapse
#
# Suppose that the batches have ranks $r_x$ and $r_y$, both well below $p$, so that their row spaces
# are nearly orthogonal. A correlation matrix has trace $p$, so each of its $r$ directions holds a
# variance of about $p/r$, and there the other matrix has only its ridge. Adding up,
#
# $$\begin{gathered} f(0) \approx g(r_x) + g(r_y), \\
# g(r) = r \log^2\Big(1 + \frac{p}{r\varepsilon}\Big). \end{gathered}$$
#
# This counts mismatched null spaces, whether or not the distributions agree. Worse,
# $g$ *rises* with $r$ until $r \approx p/(4\varepsilon)$. Below that rank, a network can lower the
# loss by collapsing its features. So keeping rank $r$ needs $\varepsilon \gtrsim p/(4r)$.


# %%
def make_batch_of_rank(rank, n, p):
    return torch.randn(n, rank) @ torch.randn(rank, p) if rank < n - 1 else torch.randn(n, p)


def g(rank, p, eps):
    return rank * torch.tensor(p / (rank * eps)).log1p() ** 2


pair = make_batch_of_rank(31, 32, 2048), make_batch_of_rank(4, 32, 2048)
actual = covlib.correlation_airm_loss(*pair, eps=0.1)
show.check("the ranks predict the loss", g(31, 2048, 0.1) + g(4, 2048, 0.1), actual, 0.02)

# %% tags=["hide-input"]
ranks = [2, 8, 24, 63]
colors_by_ridge = {0.01: "0.8", 0.1: "0.6", 1: "0.3", 3: "0.0"}
figure, panels = plt.subplots(1, 2, sharey=True, figsize=(4.8, 2.9))
rewards_collapse = {}
for axes, width in zip(panels, (128, 384), strict=True):
    target = torch.randn(64, width)
    batches = [make_batch_of_rank(rank, 64, width) for rank in ranks]
    for ridge, color in colors_by_ridge.items():
        loss = partial(covlib.scale_quotient_loss, eps=ridge)
        values = torch.stack([loss(target, batch) for batch in batches])
        axes.semilogx(ranks, values / values[-1], "o-", color=color, label=f"ε = {ridge:g}")
        rewards_collapse[width, ridge] = values[1] < values[-1]
    axes.axhline(1, color=quotient_color, lw=0.8)
    axes.set(title=f"n = 64, p = {width}", xlabel="rank of one batch")
    axes.set_xticks(ranks, map(str, ranks))
    axes.minorticks_off()
panels[0].set(ylabel="quotient, relative to rank 63")
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
assert rewards_collapse[128, 0.01]
assert rewards_collapse[384, 1]
assert not rewards_collapse[128, 1]
caption = (
    "Below the line, white noise is nearer to a collapsed batch than to more white noise. "
    "At ε = 1, rank 8 is penalized at p = 128 and rewarded at p = 384."
)
show.figure(figure, caption, "collapse")

# %% [markdown]
# `airm_loss`, which is $d^2$ on covariances, has this bias too. Monitor your features' rank if $p$
# is much larger than the batch size.
#
# ## What this does not show
#
# A scale-invariant *loss* does not make a *network* robust to rescaling, because the classifier
# still depends on the scales. We showed the collapse bias on white noise alone, and in
# [training](07_office31.ipynb) a lower rank need not reduce accuracy. That a ridge of 0.03 leaves one
# minimum comes from a search, and is not proved.
