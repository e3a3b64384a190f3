# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Appendix: numerical accuracy and speed
#
# **Are `covlib`'s gradients accurate, and how fast are they beside other implementations?**

# %% tags=["parameters", "remove-cell"]
profile = "committed"  # "full" measures the missing runs; "quick" and "smoke" measure nothing here
runs_dir = None  # with "full", an empty directory measures your machine
data_dir = None  # default: $COVLIB_DATA, else ~/.cache/covlib
device = "cpu"

# %% tags=["hide-input"]
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import torch

import covlib
from covlib.lab import plots, results, show
from covlib.lab.benchmarks import tables
from covlib.lab.benchmarks.backend_comparison import PLAIN_LOSSES
from covlib.lab.benchmarks.harness import COVLIB_LOSSES, make_forward_backward
from covlib.lab.benchmarks.peer_comparison import MAX_REFERENCE_WIDTH
from covlib.lab.benchmarks.peers import unridged_bures_loss
from covlib.lab.benchmarks.reference import compute_relative_error, compute_value_and_gradient
from covlib.lab.options import RunOptions
from covlib.lab.reporting.listings import show_source
from covlib.lab.studies.speed import SPEED, TRAINING_SHAPES
from covlib.lab.training.speedups import QUOTIENT_STEPS
from covlib.lab.training.timing import count_flops

if profile in ("smoke", "quick"):
    profile, runs_dir = "committed", None
show.begin(11, strict=profile == "committed" and not runs_dir)
if profile == "full":
    results.load(SPEED, profile, runs_dir, data_dir=data_dir, device=device)
cpu_path = SPEED.get_records_path(RunOptions.parse(runs_dir=runs_dir))
gpu_path = SPEED.get_records_path(RunOptions.parse(runs_dir=runs_dir, device="cuda"))
runs = results.Results(cpu_path if cpu_path.exists() else SPEED.get_records_path(RunOptions())).runs

LABELS = {name: plots.label(name) for name in COVLIB_LOSSES} | {
    "ridge_ot": "ridge-OT",
    "scale_quotient": "quotient",
    "coral": "CORAL",
    "frobenius": "Frobenius",
}
SPECTRAL_LOSSES = ["ridge_ot", "bures", "airm", "correlation_airm"]  # Those that have peers.
TOLERANCE = 1e-5

cases = tables.tabulate_cases(runs, "losses")
runtimes, speedups = tables.tabulate_runtimes(cases), tables.tabulate_speedups(cases)
checked_cases = cases[cases["width"] <= MAX_REFERENCE_WIDTH]
default_quotient_cases = checked_cases.query(
    "loss == 'scale_quotient' and implementation == 'covlib'"
)
covlib_cases = checked_cases.query("implementation in ('covlib', 'covlib converged')").drop(
    default_quotient_cases.index
)
peer_cases = checked_cases.query(
    "batch <= width and loss in @SPECTRAL_LOSSES and implementation != 'covlib'"
)

max_error = covlib_cases["gradient_error"].max(skipna=False)
peer_errors = peer_cases.query("dtype == 'float32'")["gradient_error"]
peer_failures = (peer_errors >= TOLERANCE) | peer_errors.isna()
show.claim(
    f"From float32 features, the largest relative error in {len(covlib_cases)} gradients is {max_error:.0e}, with the "
    "quotient's inner solver run to convergence. On singular covariances, the other implementations' float32 "
    f"gradients are NaN or have an error above {TOLERANCE:.0e} in {peer_failures.sum()} of {len(peer_failures)} cases.",
    max_error < TOLERANCE and peer_failures.mean() > 0.5,
)
ridge_ot_speedups = speedups.loc[TRAINING_SHAPES, "ridge_ot"]
bures_libraries = sorted(set(peer_cases.query("loss == 'bures'")["implementation"]), key=str.lower)
show.claim(
    "At 64 or 128 samples by 128 to 512 features, "
    f"ridge-OT is {ridge_ot_speedups.min():.1f} to {ridge_ot_speedups.max():.0f} times as fast "
    f"as the ridged Bures distance in the fastest of {show.join_items(bures_libraries)}, in float64. "
    "[Without a ridge](#without-a-ridge), two lines of torch are a much faster baseline.",
    ridge_ot_speedups.min() > 1,
)

# %% [markdown]
# ## Accuracy
#
# The inputs are a briefly trained ConvNet's features of CIFAR-10, clean in one batch and corrupted in the other.
# Errors are against dense float64 definitions, which the tests check against 80-digit arithmetic. The options are
# $\kappa = 0.01$, with $\varepsilon = 10^{-4}$ for the transport losses and $0.1$ for the rest. A *plain recipe* is
# the proposal's own algorithm, in `covlib.plain`.

# %% tags=["hide-input"]
NAN_POSITION = 1e3
plotted_cases = pd.concat([covlib_cases, default_quotient_cases, peer_cases])
plotted_cases = plotted_cases.query("loss not in ('coral', 'frobenius', 'correlation')")
figure, axes = plt.subplots(figsize=(4.8, 4.2))
row_labels = []
for (loss_name, implementation), row_cases in plotted_cases.groupby(["loss", "implementation"]):
    color = "C0" if implementation.startswith("covlib") else "0.5"
    for dtype, marker, offset in ("float32", "o", -0.15), ("float64", "x", 0.15):
        errors = row_cases.loc[row_cases["dtype"] == dtype, "gradient_error"]
        positions = errors.fillna(NAN_POSITION).clip(1e-15, NAN_POSITION)
        axes.semilogx(
            positions, [len(row_labels) + offset] * len(errors), marker, color=color, ms=3
        )
    row_labels.append(f"{LABELS[loss_name]}: {implementation}")
axes.axvline(TOLERANCE, color="0.7", zorder=0)
axes.set_yticks(range(len(row_labels)), row_labels)
axes.set_xticks([1e-15, 1e-10, TOLERANCE, NAN_POSITION], ["1e-15", "1e-10", "1e-5", "NaN"])
axes.set(xlabel="relative error of the gradient", ylim=(len(row_labels) - 0.5, -0.5))
quotient_errors = default_quotient_cases["gradient_error"]
caption = (
    f"With its default solver, the quotient's gradient has an error of {quotient_errors.min():.0e} to "
    f"{quotient_errors.max():.0e}. covlib's other errors are at most {max_error:.0e}. "
    "Each mark is one shape, from float32 (dots) or float64 (crosses) features."
)
show.figure(figure, caption, "accuracy")
max_value_error = default_quotient_cases["value_error"].max()
show.claim(
    "The quotient's default solver stops early to save time, with a value whose relative error is at most "
    f"{max_value_error:.0e}. For an accurate gradient, pass a large `steps`.",
    max_value_error < 1e-4 and max_error < TOLERANCE < quotient_errors.min(),
)

# %% [markdown]
# ## Speed
#
# A time is the median of the forward and backward pass, on one thread, with the implementations interleaved.
# The other implementations run in float64. No library has ridge-OT or exact KL-UOT, so their baseline is the
# libraries' Bures distance. The quotient's is its plain recipe, whose three inner steps do not reach the minimum, and
# an entrywise loss's is its $p \times p$ formula. To measure your own machine, install the `peers` extra and run
# `covlib run speed --runs-dir my-runs`.


# %% tags=["hide-input"]
def label_shapes_and_losses(table):
    shapes = [f"{batch:,}×{width}" for batch, width in table.index]
    return table.set_axis(shapes)[[name for name in LABELS if name in table]].rename(columns=LABELS)


speedups_by_width = speedups.loc[128]
figure, axes = plt.subplots(figsize=(4.6, 3.2))
for loss_name in "ridge_ot", "bures", "airm", "scale_quotient", "coral":
    axes.loglog(speedups_by_width[loss_name].dropna(), "o-", **plots.get_style(loss_name))
axes.axhline(1, color="0.4", lw=0.8)
axes.set(xlabel="features p, at 128 samples", ylabel="speedup over the fastest baseline")
axes.set_xticks(speedups_by_width.index, map(str, speedups_by_width.index))
axes.minorticks_off()
axes.yaxis.set_major_formatter("{x:g}")
axes.legend()
narrow, wide = speedups_by_width.loc[128], speedups_by_width.loc[512]
caption = (
    f"From 128 to 512 features, ridge-OT's speedup goes from {narrow['ridge_ot']:.1f} to {wide['ridge_ot']:.1f}. "
    f"The quotient's matrices stay p × p, and its speedup goes from {narrow['scale_quotient']:.1f} to "
    f"{wide['scale_quotient']:.1f}."
)
show.figure(figure, caption, "speed-up")

last_run = tables.select_latest_runs(runs, "losses").iloc[-1]
milliseconds = 1e3 * runtimes
caption = (
    f"covlib's milliseconds, by samples × features, on {last_run.provenance['device']} with torch "
    f"{last_run.provenance['torch']}. At 128×512, ridge-OT takes {milliseconds['ridge_ot'][128, 512]:.0f} ms "
    f"and the quotient {milliseconds['scale_quotient'][128, 512]:.0f} ms."
)
show.table(label_shapes_and_losses(milliseconds), "times", caption, folded=True)
versions = show.join_items(f"{library} {version}" for library, version in last_run.versions.items())
caption = (
    f"Speedups over the fastest baseline, with {versions}. covlib is slower in "
    f"{(speedups < 1).sum().sum()} of {speedups.count().sum()} cases."
)
show.table(label_shapes_and_losses(speedups), "speed-ups", caption, ".1f", folded=True)

wide_runs = tables.select_latest_runs(runs, "wide").sort_values("width")
narrowest, widest = wide_runs.iloc[0], wide_runs.iloc[-1]
width_ratio = widest["width"] / narrowest["width"]
time_ratio = widest["seconds"]["ridge_ot"] / narrowest["seconds"]["ridge_ot"]
covariance_megabytes = 8 * widest["width"] ** 2 / 1e6
show.claim(
    f"With far fewer samples than features, the cost is about linear in $p$: {width_ratio:.0f} times the features "
    f"take ridge-OT {time_ratio:.1f} times as long. At {widest['batch']:.0f} × {widest['width']:,.0f}, the losses "
    f"other than the quotient peak at {widest['megabytes']:.0f} MB, where one float64 covariance matrix would take "
    f"{covariance_megabytes:,.0f} MB.",
    time_ratio < 2 * width_ratio and widest["megabytes"] < covariance_megabytes,
)

# %% [markdown]
# ## Without a ridge
#
# For centered batches scaled so that $X^\top X$ and $Y^\top Y$ are their covariances, the squared Bures distance
# is $\lVert X \rVert_F^2 + \lVert Y \rVert_F^2 - 2 \lVert X Y^\top \rVert_*$, as in FastFID (Mathiasen and
# Hvilshøj, 2020). The nuclear norm needs an $n \times n$ decomposition, where a ridge needs one of size
# $\min(2n, p)$. `covlib` uses [the same reduction](01_ridge_ot.ipynb#without-a-ridge) for all three transport losses
# at `eps=0`. No record has either form, so their accuracy is compared live, on rectified Gaussian noise.

# %% tags=["hide-input"]
show_source(unridged_bures_loss)

batches = [torch.randn(2, *shape).relu() for shape in TRAINING_SHAPES]
covlib_unridged_loss = partial(covlib.bures_loss, eps=0)


def measure_gradient_error(loss, pairs):
    """Return the largest error of a gradient from float32, against the two lines in float64."""
    return max(
        compute_relative_error(
            compute_value_and_gradient(loss, x, y)[1],
            compute_value_and_gradient(unridged_bures_loss, x.double(), y.double())[1],
        )
        for x, y in pairs
    )


# Two views, whose channels' standard deviations decay as 1/k.
views = [
    torch.stack([x, x + 0.01 * y]) / torch.arange(1, x.shape[1] + 1).float() for x, y in batches
]
show.confirm(
    "on independent batches, the two lines' float32 gradient is within 1e-4 of float64's",
    measure_gradient_error(unridged_bures_loss, batches) < 1e-4,
)
show.confirm(
    "on two views with a decaying spectrum, its error exceeds 1e-3",
    measure_gradient_error(unridged_bures_loss, views) > 1e-3,
)
show.confirm(
    "at eps=0, covlib's gradient from float32 is within 1e-5 on both",
    measure_gradient_error(covlib_unridged_loss, batches + views) < TOLERANCE,
)


def count_pass_flops(loss):
    return pd.Series([count_flops(make_forward_backward(loss, *pair)) for pair in batches])


flop_ratio = (count_pass_flops(covlib.bures_loss) / count_pass_flops(covlib_unridged_loss)).median()
show.claim(
    "**In float32 the two lines are less accurate than `covlib` at `eps=0`.** "
    f"At the median shape, `covlib`'s default ridge takes {flop_ratio:.1f} times the floating-point operations of "
    "`eps=0`. `make benchmark ONLY=zero_ridge` times these forms on your machine.",
    flop_ratio > 1,
)

# %% [markdown]
# ## On a GPU
#
# [`covlib.use_backend`](../reports/manual/api.md#backends) selects how a loss decomposes its matrix. The `eigh`
# backend synchronizes with the host, so it runs eagerly only. The
# [`matmul` backend](01_ridge_ot.ipynb#the-matmul-backend) runs eagerly or in a CUDA graph. *Plain torch* is the
# shortest autograd form of the same loss, from a Cholesky factorization and `eigvalsh`.

# %% tags=["hide-input"]
GPU_COLUMNS = {
    ("eigh", "float32"): "eigh",
    ("matmul", "float32"): "matmul",
    ("matmul graph", "float32"): "matmul, graph",
    ("plain", "float64"): "plain torch",
    ("plain graph", "float64"): "plain torch, graph",
    ("unridged", "float32"): "no ridge, float32",
}
gpu_runs = results.Results(gpu_path).runs if gpu_path.exists() else runs[:0]
gpu_cases = tables.tabulate_cases(gpu_runs, "backends")
if gpu_cases.empty:
    show.say("No GPU has been timed. `covlib gpu` fills this section.")
else:
    gpu_seconds = gpu_cases.pivot(
        index=["loss", "batch", "width"], columns=["implementation", "dtype"], values="seconds"
    )
    gpu_seconds = gpu_seconds.reindex(list(PLAIN_LOSSES), level="loss")
    gpu_seconds = gpu_seconds.reindex(columns=list(GPU_COLUMNS))
    gpu_seconds.columns = list(GPU_COLUMNS.values())
    gpu_seconds.index = [f"{LABELS[name]}, {n}×{p}" for name, n, p in gpu_seconds.index]
    caption = (
        f"Milliseconds for the value and gradient on {gpu_runs['provenance'].iloc[-1]['device']}. Plain "
        f"torch runs in float64. In a graph the quotient takes {QUOTIENT_STEPS} Newton steps."
    )
    show.table(1e3 * gpu_seconds, "gpu", caption, ".2f")

# %% [markdown]
# ## Limitations
#
# The CPU times are for one core of one processor. On better conditioned features, the libraries' float32 gradients
# would be more accurate. The recorded times omit the unridged forms.
