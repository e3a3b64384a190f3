"""The losses under `torch.vmap`, the other `torch.func` transforms, and `torch.compile`."""

import pytest
import torch
from cases import compute_value_and_gradient, for_all_losses, get_loss, make_batches
from torch._dynamo.testing import CompileCounterWithBackend

import covlib
from covlib.losses._kernels import transport
from covlib.losses._kernels.registry import KERNELS


def compile_fullgraph(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


@for_all_losses
def test_nested_vmap_over_classes_and_domains(name, device):
    """`x` is shared by all items. Class 2 has one sample and class 3 has none, so both give 0."""
    x, y = make_batches(12, 24, 4, dtype=torch.float64, device=device)
    domains, labels = y.view(2, 12, 4).movedim(0, -1), torch.tensor([0] * 6 + [1] * 5 + [2])
    masks = (labels == torch.arange(4)[:, None]).to(device)
    loss, coefficients = get_loss(name), torch.arange(1.0, 9, device=device).view(2, 4)

    def sum_with_vmap(x, domains):
        def compute_class_losses(y):
            return torch.vmap(lambda mask: loss(x, y, x_weights=mask))(masks)

        return (coefficients * torch.vmap(compute_class_losses, -1)(domains.view(12, 4, 2))).sum()

    def sum_with_loop(x, domains):
        domain_batches = domains.view(12, 4, 2).unbind(-1)
        return sum(
            coefficients[i, k] * loss(x[labels == k], domain_batches[i])
            for i in (0, 1)
            for k in (0, 1)
        )

    batches = x, domains.reshape(24, 4)
    torch.testing.assert_close(
        compute_value_and_gradient(sum_with_vmap, *batches),
        compute_value_and_gradient(sum_with_loop, *batches),
    )


@for_all_losses
def test_nan_under_vmap_affects_only_its_item(name):
    x, y = (batch.view(3, 6, 4).clone().requires_grad_() for batch in make_batches(18, 18, 4))
    with torch.no_grad():
        x[1, 2, 0], x[2], y[2] = torch.nan, 1, 1
    values = torch.vmap(get_loss(name))(x, y)
    (gradient,) = torch.autograd.grad(values.sum(), x)
    assert values[1].isnan()
    assert gradient[1].isnan().all()
    assert values[2] < 1e-12
    assert not gradient[2].any()
    expected = compute_value_and_gradient(get_loss(name), x[0], y[0])
    torch.testing.assert_close(
        (values[0], gradient[0]), (expected[0].float(), expected[1][:6].float())
    )


def test_eager_call_does_not_look_up_kernels_by_name(monkeypatch):
    x, y = make_batches(5, 7, 9)
    expected = covlib.bures_loss(x, y)
    monkeypatch.delitem(KERNELS, transport.bures.__name__)
    assert covlib.bures_loss(x, y) == expected


def test_torch_func_grad_matches_autograd():
    x, y = (batch.view(2, 5, 4) for batch in make_batches(10, 10, 4, dtype=torch.float64))
    loss, grad = covlib.bures_loss, torch.func.grad
    expected = torch.stack(
        [compute_value_and_gradient(loss, *batches)[1][:5] for batches in zip(x, y, strict=True)]
    )
    torch.testing.assert_close(torch.vmap(grad(loss))(x, y), expected)
    torch.testing.assert_close(grad(lambda x: torch.vmap(loss)(x, y).sum())(x), expected)
    # Only the outer transform needs the loss's gradient, so the forward pass does not compute it.
    nested_gradient = grad(lambda x: grad(lambda weight: weight * loss(x, y[0]))(x.new_ones(())))
    torch.testing.assert_close(nested_gradient(x[0]), expected[0])
    for second_derivative in (
        grad(lambda x: grad(loss)(x, y[0]).square().sum()),
        torch.func.hessian(lambda x: loss(x, y[0])),
    ):
        with pytest.raises(RuntimeError, match="no second derivative"):
            second_derivative(x[0])


@pytest.mark.parametrize(
    ("loss", "option", "values"),
    [
        (covlib.ridge_ot_loss, "kappa", [0.01 * 1.5**step for step in range(12)]),
        (covlib.mmd_loss, "bandwidth", [0.5, 0.7, 2.0, 3.0]),
        (covlib.scale_quotient_loss, "steps", [2, 3, 4, 5]),
    ],
)
@pytest.mark.slow
def test_changing_option_recompiles_once(loss, option, values):
    counter, batches = CompileCounterWithBackend("aot_eager"), make_batches(5, 7, 9)
    step = compile_fullgraph(lambda x, y, value: loss(x, y, **{option: value}), counter)
    for value in values:
        actual = compute_value_and_gradient(lambda x, y, value=value: step(x, y, value), *batches)
        expected = compute_value_and_gradient(
            lambda x, y, value=value: loss(x, y, **{option: value}), *batches
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert counter.frame_count == 2
    with pytest.raises(RuntimeError):  # An invalid value recompiles, and raising breaks the graph.
        step(*batches, -values[0])


@pytest.mark.slow
def test_compiled_module_reads_updated_option():
    module, batches = covlib.RidgeOTLoss(), make_batches(5, 7, 9)
    step = compile_fullgraph(module)
    for module.kappa in [0.01 * 1.5**step for step in range(12)]:
        assert step(*batches) == covlib.ridge_ot_loss(*batches, kappa=module.kappa)


@pytest.mark.parametrize("loss", [covlib.bures_loss, covlib.mmd_loss])
@pytest.mark.slow
def test_compile_with_same_tensor_as_x_and_y(loss):
    x, mask = make_batches(8, 7, 9)[0], torch.arange(8) < 5

    def compare_with_itself(x, y):
        return loss(x, x, x_weights=mask, gather=True) + loss(y, y)

    actual = compute_value_and_gradient(compile_fullgraph(compare_with_itself), x, 2 * x)
    torch.testing.assert_close(actual, compute_value_and_gradient(compare_with_itself, x, 2 * x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torch_func_under_compile():
    def compute_gradient_and_jvp(x, y):
        gradient = torch.func.grad(covlib.bures_loss)(x, y)
        return gradient, torch.func.jvp(covlib.mmd_loss, (x, y), (y, x))

    batches = make_batches(5, 5, 3)
    torch.testing.assert_close(
        compile_fullgraph(compute_gradient_and_jvp)(*batches), compute_gradient_and_jvp(*batches)
    )
