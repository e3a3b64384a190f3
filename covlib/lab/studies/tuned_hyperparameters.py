"""The results of earlier tuning, for runs that do not tune.

They are literals so that a plan needs no other study's records. A test compares them with those.
"""

from ..config import Hyperparameters

# By source, then by method. The sources are the studies cifar10-convnet ("views"), cifar10-shift
# ("shift"), office31 ("transfer") and office31-strong ("strong").
TUNED_HYPERPARAMETERS: dict[str, dict[str, Hyperparameters]] = {
    "views": {
        "none": {"lr": 0.05, "weight_decay": 0.000125},
        "ridge_ot": {"rho": 0.003, "kappa": 0.001},
        "scale_quotient": {"rho": 0.03, "eps": 3.0},
        "coral": {"rho": 0.053},
        "correlation": {"rho": 0.095},
        "ridge_ot_fixed": {"rho": 0.053},
        "kl_uot": {"rho": 0.003, "kappa": 1000.0},
        "bures": {"rho": 0.053},
        "plain_quotient": {"rho": 0.01, "eps": 0.0001, "step_size": 0.01},
        "correlation_airm": {"rho": 0.003, "eps": 3.0},
        "airm": {"rho": 0.03, "eps": 0.03},
        "norm": {"rho": 0.095},
        "features": {"rho": 0.0095},
    },
    "shift": {
        "none": {"lr": 0.2, "weight_decay": 0.002},
        "ridge_ot": {"rho": 0.3, "kappa": 10.0},
        "scale_quotient": {"rho": 0.3, "eps": 300.0},
        "coral": {"rho": 1.3},
        "correlation": {"rho": 0.76},
        "ridge_ot_fixed": {"rho": 0.3},
        "kl_uot": {"rho": 0.3, "kappa": 0.1},
        "bures": {"rho": 0.23},
        "plain_quotient": {"rho": 1.0, "eps": 0.01, "step_size": 0.0001},
        "correlation_airm": {"rho": 0.3, "eps": 95.0},
        "airm": {"rho": 0.3, "eps": 0.95},
        "mmd": {"rho": 0.3, "bandwidth": 4.0},
        "norm": {"rho": 0.071},
        "means": {"rho": 1.1},
    },
    "transfer": {
        "none": {"lr": 0.1, "weight_decay": 0.0005},
        "ridge_ot": {"rho": 3.0, "kappa": 0.01},
        "scale_quotient": {"rho": 3.0, "eps": 0.003},
        "coral": {"rho": 3.0},
        "correlation": {"rho": 1.5},
        "ridge_ot_fixed": {"rho": 2.3},
        "kl_uot": {"rho": 3.0, "kappa": 0.001},
        "bures": {"rho": 1.1},
        "plain_quotient": {"rho": 1.0, "eps": 0.01, "step_size": 0.0001},
        "correlation_airm": {"rho": 3.0, "eps": 0.003},
        "airm": {"rho": 3.0, "eps": 0.03},
        "mmd": {"rho": 0.95, "bandwidth": 1.0},
        "norm": {"rho": 0.046},
        "means": {"rho": 2.3},
    },
    "strong": {
        "none": {"lr": 0.2, "weight_decay": 0.002},
        "ridge_ot": {"rho": 1.5, "kappa": 0.01},
        "mmd": {"rho": 0.5, "bandwidth": 1.0},
        "mcc": {"mcc": 6.0},
        "ridge_ot+classes": {"rho": 1.5, "kappa": 0.01},
        "mmd+classes": {"rho": 1.5, "bandwidth": 1.0},
        "scale_quotient+mcc": {"rho": 1.5, "eps": 0.03, "mcc": 6.0},
        "lmmd+mcc": {"rho": 0.17, "mcc": 6.0},
    },
}
