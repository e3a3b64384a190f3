"""`with_classes`: the appended columns, their gradients, and invalid classes."""

from functools import partial

import pytest
import torch
from cases import make_batches, use_matmul_backend
from torch.nn.functional import one_hot

import covlib
from covlib import coral_loss, with_classes

X, Y = make_batches(12, 12, 5)
LABELS = torch.arange(12) % 3
ONE_HOT = one_hot(LABELS).float()


def test_detects_permuted_classes():
    permuted_labels = (LABELS + 1) % 3
    assert coral_loss(X, X) < 1e-12
    assert with_classes(coral_loss, X, X, LABELS, ONE_HOT) < 1e-12
    assert with_classes(coral_loss, X, X, LABELS, permuted_labels, num_classes=3) > 1e-3


def test_any_callable_receives_appended_columns():
    x, y = with_classes(lambda x, y: (x, y), X, Y, LABELS, ONE_HOT.flip(1), strength=2)
    feature_scale = ((X.var(0).sum() + Y.var(0).sum()) / 2).sqrt()
    torch.testing.assert_close(x, torch.cat([X, 2 * feature_scale * ONE_HOT], 1))
    torch.testing.assert_close(y, torch.cat([Y, 2 * feature_scale * ONE_HOT.flip(1)], 1))


def test_channel_dim_is_read_from_the_loss():
    expected = with_classes(coral_loss, X, Y, torch.zeros(12).long(), ONE_HOT)
    tokens = X.view(2, 6, 5), Y.view(2, 6, 5), torch.zeros(2, 1).long(), ONE_HOT.view(2, 6, 3)
    for loss in covlib.CORALLoss(channel_dim=-1), partial(coral_loss, channel_dim=-1):
        torch.testing.assert_close(with_classes(loss, *tokens), expected)


def test_masked_samples_need_no_valid_class():
    mask = torch.arange(12) < 9
    padded_classes = LABELS.where(mask, -100), ONE_HOT.where(mask[:, None], torch.nan)
    actual = with_classes(coral_loss, X, Y, *padded_classes, x_weights=mask, y_weights=mask)
    torch.testing.assert_close(
        actual, with_classes(coral_loss, X[:9], Y[:9], LABELS[:9], ONE_HOT[:9])
    )


def test_class_columns_do_not_overflow_half_precision():
    x, y = ((batch * (6e4 / batch.abs().max())).half() for batch in (X, Y))
    with torch.autocast("cpu", torch.bfloat16):
        actual = with_classes(covlib.airm_loss, x, y, LABELS, ONE_HOT.half(), strength=4)
    assert actual == with_classes(
        covlib.airm_loss, x.float(), y.float(), LABELS, ONE_HOT, strength=4
    )


def test_invalid_class_gives_nan_on_matmul_backend():
    with use_matmul_backend():
        assert with_classes(coral_loss, X, Y, LABELS + 1, ONE_HOT).isnan()
    assert with_classes(coral_loss, X, Y, LABELS, ONE_HOT / 0 * 0).isnan()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y, LABELS, LABELS), "num_classes is required"),
        ((X, Y, LABELS + 1, ONE_HOT), "x_classes must contain labels from 0 to 2"),
        ((X, Y, LABELS, Y[:, :3]), "y_classes must contain probabilities from 0 to 1.*softmax"),
        ((X, Y, LABELS.float(), ONE_HOT), "x_classes must be integer labels"),
        ((X, Y, one_hot(LABELS), ONE_HOT), r"x_classes.float\(\)"),
        ((X, Y, ONE_HOT[:, :2], ONE_HOT), r"number of classes; got \[2, 3\]"),
        ((X, Y, LABELS[:5], ONE_HOT), r"x_classes must have shape .* got \(5,\)"),
        ((X, Y, LABELS, ONE_HOT[:5]), r"y_classes must have the shape .* got \(5, 3\)"),
        ((X, Y, LABELS.tolist(), ONE_HOT), "x_classes must be a tensor; got list"),
        ((X, covlib.Moments.of(Y), LABELS, ONE_HOT), "must be tensors.*got a Moments"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        with_classes(coral_loss, *arguments)


CORRELATION_LOSSES = [
    covlib.correlation_loss,
    covlib.correlation_airm_loss,
    covlib.scale_quotient_loss,
]


@pytest.mark.parametrize("loss", CORRELATION_LOSSES)
@pytest.mark.parametrize(
    ("dtype", "logit_offsets"),
    [
        (torch.float16, [7, 9, 11, 14, 17]),
        (torch.bfloat16, [40, 88, 92]),
        (torch.float32, [40, 88, 95, 103]),
        (torch.float64, [40, 95, 360]),
    ],
)
def test_negligible_class_has_finite_gradients(loss, dtype, logit_offsets):
    for logit_offset in logit_offsets:
        logits = (Y[:, :3] - torch.tensor([0, 0, logit_offset])).to(dtype).requires_grad_()
        x = X.to(dtype, copy=True).requires_grad_()
        value = with_classes(lambda x, y: loss(x, y), x, Y.to(dtype), LABELS, logits.softmax(1))
        for gradient in torch.autograd.grad(value, [x, logits]):
            assert gradient.isfinite().all(), logit_offset
            assert gradient.any(), logit_offset


@pytest.mark.parametrize(
    "loss",
    [
        *CORRELATION_LOSSES,
        covlib.CorrelationLoss(),
        partial(covlib.ScaleQuotientLoss(), debias=True),
        partial(covlib.correlation_airm_loss, eps=0.1),
        torch.no_grad()(covlib.correlation_loss),
    ],
)
def test_strength_with_correlation_loss_raises(loss):
    assert with_classes(loss, X, Y, LABELS, ONE_HOT, strength=1) > 0
    with pytest.raises(ValueError, match="strength must be 1 with a correlation loss"):
        with_classes(loss, X, Y, LABELS, ONE_HOT, strength=10)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [coral_loss, covlib.CORALLoss(), partial(coral_loss, means=True)])
def test_strength_compiles_without_graph_break(loss):
    def compute_loss(x, y):
        return with_classes(loss, x, y, LABELS, ONE_HOT, strength=2)

    torch.compiler.reset()
    compiled = torch.compile(compute_loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(X, Y), compute_loss(X, Y))


@pytest.mark.parametrize("num_classes", [None, 2])
@pytest.mark.parametrize("labels", [LABELS % 2, LABELS > 0, (LABELS % 2)[:, None]])
def test_single_sigmoid_column_with_labels_raises(labels, num_classes):
    probabilities = Y[:, :1].sigmoid()
    compute_loss = partial(with_classes, coral_loss, X, Y, labels, num_classes=num_classes)
    with pytest.raises(
        ValueError, match=r"y_classes must have one column per class.*cat\(\[1 - p, p\], 1\)"
    ):
        compute_loss(probabilities)
    assert compute_loss(torch.cat([1 - probabilities, probabilities], 1)) > 0


def test_single_sigmoid_columns_in_both_batches_are_appended():
    x, _ = with_classes(lambda x, y: (x, y), X, Y, X[:, :1].sigmoid(), Y[:, :1].sigmoid())
    assert x.shape == (12, 6)
