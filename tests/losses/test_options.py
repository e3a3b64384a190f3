"""Each shared option, and each pair of options, against the reference definitions."""

from functools import partial
from itertools import combinations, cycle

import pytest
import torch
from cases import (
    ALL_LOSSES,
    LOSSES_WITH_MEANS,
    TRANSPORT_LOSSES,
    compute_relative_error,
    compute_value_and_gradient,
    for_all_losses,
    get_loss,
    make_batches,
    use_matmul_backend,
)
from definitions import append_class_columns, compute_expected_loss

import covlib

OPTION_NAMES = "weights", "mask", "channel_dim", "moments", "vmap", "means", "debias", "classes"
OPTION_PAIRS = [*combinations(OPTION_NAMES, 1), *combinations(OPTION_NAMES, 2)]
# Together these contain every supported pair. A mask is boolean unless "weights" is also given.
OPTION_COMBINATIONS = [
    (*weighting, "channel_dim", "means", *other_options)
    for weighting in [("weights", "mask", "vmap"), ("mask",)]
    for other_options in [("moments",), ("debias", "classes")]
]
WIDE, TALL = (8, 10, 24), (18, 14, 5)


def is_supported(name, option_names):
    """Return True if the loss `name` supports this combination of options."""
    if "moments" in option_names and (name == "mmd" or {"debias", "classes"} & set(option_names)):
        return False
    return "means" not in option_names or name in LOSSES_WITH_MEANS


def filter_supported(name, option_names):
    """Return the options in `option_names` that the loss `name` supports."""
    return [option_name for option_name in option_names if is_supported(name, [option_name])]


def make_inputs(option_names, shape, seed):
    """Return a loss's tensor arguments by name. Masked samples contain NaN."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for batch_name, batch in zip("xy", make_batches(*shape, seed), strict=True):
        n = len(batch)
        tensors[batch_name] = batch + torch.randn(shape[2], generator=generator) / 3
        if "classes" in option_names:
            tensors[f"{batch_name}_classes"] = torch.randn(n, 3, generator=generator).softmax(1)
        if "weights" in option_names:
            tensors[f"{batch_name}_weights"] = torch.rand(n, generator=generator) + 0.05
        if "mask" in option_names:
            mask = torch.randperm(n, generator=generator) > (seed + (batch_name == "y")) % 2
            tensors[batch_name][~mask] = torch.nan
            tensors[f"{batch_name}_weights"] = mask * tensors.get(f"{batch_name}_weights", True)
    if "channel_dim" in option_names:
        feature_maps = {key: tensor.unflatten(0, (2, -1)) for key, tensor in tensors.items()}
        return {
            key: tensor.mT if tensor.ndim == 3 else tensor for key, tensor in feature_maps.items()
        }
    return tensors


def get_flags(option_names):
    """Return the keyword arguments for the options that need no tensor."""
    flags = {"channel_dim": 1, "means": True, "debias": True, "eps": 0}
    return {key: value for key, value in flags.items() if key in option_names}


def compute_covlib_loss(name, option_names, tensors):
    tensors, options = dict(tensors), get_flags(option_names)
    if "moments" in option_names:
        weights, channel_dim = tensors.pop("y_weights", None), options.get("channel_dim")
        tensors["y"] = covlib.Moments.of(tensors["y"], weights, channel_dim=channel_dim)
    loss = (
        partial(covlib.with_classes, get_loss(name))
        if "classes" in option_names
        else get_loss(name)
    )
    return loss(**tensors, **options)


def compute_reference(name, option_names, tensors):
    tensors, options = dict(tensors), get_flags(option_names)
    tensors["x"], tensors["y"] = tensors["x"].double(), tensors["y"].double()
    if "moments" in option_names:
        tensors["y"] = tensors["y"].detach()
    if "classes" in option_names:
        tensors["x"], tensors["y"] = append_class_columns(
            **tensors, channel_dim=options.get("channel_dim")
        )
        del tensors["x_classes"], tensors["y_classes"]
    return compute_expected_loss(name, **tensors, **options)


def compute_values_and_gradient(loss, tensors):
    """Return each item's value, and the gradient of their weighted sum on all inputs but weights."""
    tensors = {
        key: tensor.clone().requires_grad_("weights" not in key) for key, tensor in tensors.items()
    }
    values = torch.atleast_1d(loss(tensors)).double()
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    total = values @ torch.arange(1.0, len(values) + 1).double()
    gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    return values.detach(), torch.cat([gradient.double().flatten() for gradient in gradients])


def build_case(name, option_names, shape):
    """Return covlib's loss, the reference, and the tensors that both take."""
    loss = partial(compute_covlib_loss, name, option_names)
    reference = partial(compute_reference, name, option_names)
    if "vmap" not in option_names:
        return loss, reference, make_inputs(option_names, shape, 0)
    items = [make_inputs(option_names, shape, seed) for seed in (0, 1)]

    def loop_reference(tensors):
        return torch.stack(
            [reference({key: tensor[i] for key, tensor in tensors.items()}) for i in (0, 1)]
        )

    stacked = {key: torch.stack([item[key] for item in items]) for key in items[0]}
    return torch.vmap(loss), loop_reference, stacked


def assert_close(actual, expected, label):
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert (actual_part - expected_part).norm() <= 1e-5 * expected_part.norm(), (
            label,
            compute_relative_error(actual_part, expected_part),
        )


def assert_matches_definition(name, option_names, shape):
    loss, definition, tensors = build_case(name, option_names, shape)
    expected = compute_values_and_gradient(definition, tensors)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compute_values_and_gradient(loss, tensors), expected, option_names)
    if name != "scale_quotient":  # The matmul backend would run all of its 50 steps.
        with use_matmul_backend():
            assert_close(compute_values_and_gradient(loss, tensors), expected, option_names)


@for_all_losses
def test_option_combinations_match_definition(name):
    for option_names, shape in zip(OPTION_COMBINATIONS, [WIDE, TALL, TALL, WIDE], strict=True):
        assert_matches_definition(name, filter_supported(name, option_names), shape)


@pytest.mark.parametrize("name", TRANSPORT_LOSSES)
@pytest.mark.parametrize("shape", [WIDE, TALL], ids=["wide", "tall"])
def test_zero_ridge_matches_definition_under_every_option(name, shape):
    for option_names in OPTION_COMBINATIONS:
        assert_matches_definition(name, ["eps", *option_names], shape)


@pytest.mark.slow
@for_all_losses
def test_option_pairs_match_definition(name):
    shapes = cycle([WIDE, TALL] if ALL_LOSSES.index(name) % 2 else [TALL, WIDE])
    for option_names, shape in zip(
        filter(partial(is_supported, name), OPTION_PAIRS), shapes, strict=False
    ):
        assert_matches_definition(name, option_names, shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "option_names"),
    list(zip(["ridge_ot", "mmd", "airm", "bures"], OPTION_COMBINATIONS, strict=True)),
)
def test_options_compile_without_graph_break(name, option_names):
    torch.compiler.reset()
    loss, _, tensors = build_case(name, filter_supported(name, option_names), WIDE)
    compiled = torch.compile(lambda tensors: loss(tensors), backend="aot_eager", fullgraph=True)
    assert_close(
        compute_values_and_gradient(compiled, tensors),
        compute_values_and_gradient(loss, tensors),
        option_names,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["airm", "mmd"])
def test_options_do_not_synchronize_with_host(name):
    """On the meta device, reading any value is an error."""
    for option_names in OPTION_COMBINATIONS:
        loss, _, tensors = build_case(name, filter_supported(name, option_names), WIDE)
        tensors = {key: tensor.to("meta") for key, tensor in tensors.items()}
        x = tensors["x"].requires_grad_()
        (gradient,) = torch.autograd.grad(loss(tensors).sum(), x)
        assert gradient.is_meta
        assert gradient.shape == x.shape


@pytest.mark.parametrize("name", ["bures", "mmd"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_options_in_half_precision(name, dtype):
    for option_names in OPTION_COMBINATIONS:
        loss, _, tensors = build_case(name, filter_supported(name, option_names), TALL)
        tensors = {
            key: tensor.to(dtype) if tensor.is_floating_point() else tensor
            for key, tensor in tensors.items()
        }
        upcast = {
            key: tensor.float() if tensor.is_floating_point() else tensor
            for key, tensor in tensors.items()
        }
        with torch.autocast("cpu", torch.bfloat16):
            value, gradient = compute_values_and_gradient(loss, tensors)
        expected, expected_gradient = compute_values_and_gradient(loss, upcast)
        assert torch.equal(value, expected)
        assert compute_relative_error(gradient, expected_gradient) < torch.finfo(dtype).eps


def make_features_constant(x, y):
    x[:, 0], x[:, 1], y[:, 1], y[:, 2] = 0, 0.1, 0, -7.3


def repeat_samples(x, y):
    x[2:4], y[1] = x[0].nan_to_num(), x[1].nan_to_num()


def add_large_mean(x, y):
    x += 1e4
    y += 1e4


def scale_down(x, y):
    x *= 1e-4
    y *= 1e-4


def make_batch_constant(x, y):
    x[:] = 0.1


BATCH_MODIFIERS = [
    make_features_constant,
    repeat_samples,
    add_large_mean,
    scale_down,
    make_batch_constant,
]


@for_all_losses
@pytest.mark.parametrize("modify_batches", BATCH_MODIFIERS)
def test_options_on_edge_case_inputs(name, modify_batches):
    for shape, option_names in [
        (WIDE, ("weights", "mask", "means")),
        (TALL, ("weights", "moments", "means")),
        (TALL, ("mask", "debias", "means")),
    ]:
        option_names = filter_supported(name, option_names)
        tensors = make_inputs(option_names, shape, 0)
        modify_batches(tensors["x"], tensors["y"])
        actual, expected = (
            compute_values_and_gradient(partial(function, name, option_names), tensors)
            for function in (compute_covlib_loss, compute_reference)
        )
        assert_close(actual, expected, option_names)


for_both_backends = pytest.mark.parametrize("backend", ["eigh", "matmul"])


@pytest.mark.parametrize("name", ["bures", "airm", "mmd"])
@for_both_backends
def test_non_finite_unmasked_sample_gives_nan(name, backend):
    for option_names in filter(partial(is_supported, name), combinations(OPTION_NAMES[:-1], 1)):
        loss, _, tensors = build_case(name, option_names, WIDE)
        tensors["x"].nan_to_num_()[..., -1] = torch.inf
        with covlib.use_backend(backend):
            value, gradient = compute_values_and_gradient(loss, tensors)
        assert value.isnan().all(), option_names
        assert gradient.isnan().any(), option_names


def test_debias_propagates_nan_from_sample_in_neither_half():
    x, y = make_batches(5, 4, 3)
    assert covlib.bures_loss(
        x, y, debias=True, x_weights=torch.tensor([1, 1, 1, 1, torch.nan])
    ).isnan()
    x[-1, 0] = torch.nan
    value, gradient = compute_value_and_gradient(get_loss("bures", debias=True), x, y)
    assert value.isnan()
    assert gradient.isnan().all()


@for_all_losses
@for_both_backends
def test_too_few_unmasked_samples_give_zero(name, backend):
    x, y = make_batches(6, 7, 4)
    cases = [(x, 0, False), (x, 1, False), (x[:1], 1, False), (x[:0], 0, False)]
    for samples, kept_count, debias in [*cases, (x, 1 if name == "mmd" else 3, True)]:
        mask = torch.arange(len(samples)) < kept_count
        loss = get_loss(name, x_weights=mask, debias=debias)
        loss = partial(loss, steps=1) if name == "scale_quotient" else loss
        with covlib.use_backend(backend):
            value, gradient = compute_value_and_gradient(
                loss, samples.where(mask[:, None], torch.nan), y
            )
        assert value == 0
        assert not gradient.any()


@for_all_losses
@pytest.mark.parametrize("invalid_weight", [-1e4, -torch.inf, torch.inf, torch.nan])
def test_invalid_weight_gives_nan_even_with_too_few_samples(name, invalid_weight):
    x, y = make_batches(6, 7, 4)
    loss = get_loss(name, steps=1) if name == "scale_quotient" else get_loss(name)
    weights = torch.tensor([0, 0, 0, 0, 0, invalid_weight])
    cases = [
        {"x_weights": weights},
        {"x_weights": weights.roll(1) + weights, "debias": True},
        {"x_weights": weights + 1, "y_weights": torch.zeros(7)},
    ]
    for backend in ["matmul"] if invalid_weight < 0 else ["matmul", "eigh"]:
        for options in cases:
            with covlib.use_backend(backend):
                value, gradient = compute_value_and_gradient(partial(loss, **options), x, y)
            assert value.isnan(), (backend, options)
            assert gradient.isnan().any(), (backend, options)


@pytest.mark.parametrize("weights", [[0, 0, -1e4], [1.0, -1, 0], [-1.0]])
def test_moments_of_negative_weights_give_nan_on_matmul_backend(weights):
    x, y = make_batches(6, len(weights), 4)
    with use_matmul_backend():
        running = covlib.RunningMoments(4).update(y, torch.tensor(weights))
        for moments in running, covlib.Moments.of(y, torch.tensor(weights)):
            assert covlib.coral_loss(x, moments).isnan()


def test_invalid_weight_under_vmap_affects_only_its_item():
    x, y = make_batches(3, 7, 4)
    weights = torch.tensor([[0, 0, torch.nan], [0, 0, 1], [1, 1, 1]])
    actual = torch.vmap(lambda weights: covlib.coral_loss(x, y, x_weights=weights))(weights)
    expected = torch.tensor([torch.nan, 0, covlib.coral_loss(x, y)])
    torch.testing.assert_close(actual, expected, equal_nan=True)


@for_all_losses
@pytest.mark.parametrize("use_vmap", [False, True])
@pytest.mark.parametrize("case", ["inference tensors", "modified after the call"])
def test_backward_does_not_need_the_original_inputs(name, use_vmap, case):
    def compute_loss(x, y, weights):
        return get_loss(name)(x, y, y_weights=weights)

    x, y = make_batches(6, 7, 4)
    inputs = [x.requires_grad_(), y, torch.arange(7.0)]
    (expected,) = torch.autograd.grad(compute_loss(*inputs), x)
    inputs = [tensor[None].clone() if use_vmap else tensor.clone() for tensor in inputs]
    if case == "inference tensors":
        with torch.inference_mode():
            inputs[1:] = [tensor.clone() for tensor in inputs[1:]]
    value = (torch.vmap(compute_loss) if use_vmap else compute_loss)(*inputs)
    if case == "modified after the call":
        for tensor in inputs:
            tensor.zero_()
    torch.testing.assert_close(torch.autograd.grad(value, x)[0], expected)


def test_weights_of_any_dtype_and_magnitude():
    x, y = make_batches(6, 7, 4)
    counts = torch.tensor([3, 0, 1, 2, 1, 4])
    expected = compute_expected_loss("bures", x, y, counts).float()
    for weights in (
        counts,
        counts.byte(),
        counts.half(),
        counts.double() * 1e-300,
        counts[:, None] * 1e37,
    ):
        torch.testing.assert_close(covlib.bures_loss(x, y, x_weights=weights), expected)
    trainable_weights = counts.float().requires_grad_()
    assert not covlib.bures_loss(x, y, x_weights=trainable_weights).requires_grad
    assert covlib.bures_loss(x, y, x_weights=counts / counts).isnan()


def test_one_sample_with_nearly_all_the_weight():
    """In the limit, the covariance is half the mean outer product of the deviations from it."""
    x, y = make_batches(6, 7, 4, dtype=torch.float64)
    weights = torch.full((6,), 1e-30).index_fill(0, torch.tensor(3), 1)
    expected = ((x - x[3]).T @ (x - x[3]) / 10 - y.T.cov()).square().sum()
    torch.testing.assert_close(covlib.frobenius_loss(x, y, x_weights=weights), expected)


def test_mask_per_image_or_per_position():
    x, y = make_batches(24, 10, 3)[0].view(2, 3, 4, 3), make_batches(24, 10, 3)[1]
    image_mask, position_mask = torch.tensor([False, True]).view(2, 1, 1), x[:, :1] > 0
    for mask in image_mask, position_mask:
        samples = x.movedim(1, -1)[mask.view(2, *mask.shape[-2:]).expand(2, 4, 3)]
        assert covlib.bures_loss(x, y, x_weights=mask, channel_dim=1) == covlib.bures_loss(
            samples, y
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x_weights": torch.ones(5)}, r"x_weights must have shape \(6,\).*got \(5,\)"),
        ({"y_weights": torch.ones(3, 4)}, r"y_weights must have shape .*got \(3, 4\)"),
        ({"x_weights": torch.arange(6) - 1}, "x_weights must be non-negative; got -1"),
        ({"x_weights": [1] * 6}, "x_weights must be a tensor; got list"),
        ({"x_weights": torch.ones(6).cfloat()}, "x_weights must have a real or boolean dtype"),
        ({"x_weights": torch.ones(6, device="meta")}, "same device"),
        ({"channel_dim": 2}, r"channel_dim .* x, which has shape \(6, 4\); got 2"),
        ({"channel_dim": 1.0}, "channel_dim must be an integer; got 1.0"),
        ({"debias": True}, r"y must have at least 4 samples for debias=True.*\(3, 4\)"),
        ({"debias": "no"}, "debias must be True or False; got 'no'"),
        ({"means": torch.ones(4)}, "means must be True or False; got tensor"),
    ],
)
def test_invalid_shared_option_raises(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        covlib.bures_loss(*make_batches(6, 3, 4), **options)


@pytest.mark.parametrize("shape", [WIDE, TALL], ids=["wide", "tall"])
def test_airm_with_means_near_and_beyond_its_limit(shape):
    x, y = make_batches(*shape, dtype=torch.float64)
    centered_x, centered_y = x - x.mean(0), y - y.mean(0)
    cases = {
        "distant means": {"x": x + 1e2, "y": y},
        "large y": {"x": centered_x, "y": centered_y * 1e4},
        "small y": {"x": centered_x, "y": centered_y * 1e-4},
    }
    for label, tensors in cases.items():
        expected = compute_values_and_gradient(
            partial(compute_reference, "airm", ["means"]), tensors
        )
        for backend in "eigh", "matmul":
            with covlib.use_backend(backend):
                assert_close(
                    compute_values_and_gradient(
                        partial(compute_covlib_loss, "airm", ["means"]), tensors
                    ),
                    expected,
                    label,
                )
    with pytest.raises(ValueError, match="collapsed"):
        covlib.airm_loss(x + 1e6, y, means=True)
    with use_matmul_backend():
        assert covlib.airm_loss(x + 1e6, y, means=True).isnan()


@pytest.mark.slow
def test_debias_preserves_variance_of_aligned_features_in_training():
    def train_and_get_variance(debias):
        layer, generator = torch.eye(128, requires_grad=True), torch.Generator().manual_seed(0)
        for _ in range(300):
            x, y = torch.randn(2, 64, 128, generator=generator) @ layer
            loss = covlib.ridge_ot_loss(x, y, debias=debias)
            layer.data -= 1.2 * torch.autograd.grad(loss, layer)[0]
        return layer.square().sum().item() / 128

    assert train_and_get_variance(debias=False) < 0.6
    assert abs(train_and_get_variance(debias=True) - 1) < 0.1


@pytest.mark.slow
@for_all_losses
def test_debiased_value_and_scale_gradient_have_zero_mean(name):
    """Checks independent batches of one distribution, and two views of the same samples."""
    x, noise = 0.3 * torch.randn(2, 200, 16, 12, generator=torch.Generator().manual_seed(0))
    loss, scales = getattr(covlib, f"{name}_loss"), torch.ones(200, 1, 1, requires_grad=True)

    def compute_values_and_scale_gradients(y, debias):
        values = torch.vmap(partial(loss, debias=debias))(scales * x, scales * y)
        return values, torch.autograd.grad(values.sum(), scales)[0]

    for y in noise, 0.8 * x + 0.6 * noise:
        biased_values, biased_gradients = compute_values_and_scale_gradients(y, debias=False)
        values, gradients = compute_values_and_scale_gradients(y, debias=True)
        assert values.mean().abs() < 0.1 * biased_values.mean()
        assert (values < 0).any()
        if name in ("ridge_ot", "kl_uot", "bures", "frobenius", "coral", "mmd"):  # Scale-dependent.
            assert gradients.mean().abs() < 0.1 * biased_gradients.mean().abs()
