"""cross_entropy and linear_cross_entropy: values, hazards, work and memory."""

import math

import pytest
import torch
import torch.nn.functional as F
from bounds import check_cross_entropy
from helpers import (
    HALVES,
    CalledOperators,
    assert_same,
    captured,
    over_dtypes,
    result_and_grads,
    scripted,
)
from loss_helpers import assert_held_to_eager, eager, head, outcome, targets
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fused_ops import cross_entropy, linear_cross_entropy, nn, reference

OPTIONS = [
    {},
    {"reduction": "sum", "ignore_index": 0},
    {"reduction": "none", "z_loss": 1e-2},
    {"label_smoothing": 0.1},
    {"softcap": 2.0, "z_loss": 1e-4},
]
over_options = pytest.mark.parametrize("options", OPTIONS, ids=lambda each: "-".join(each))
FUSED_CLASSES = 8200  # Enough for Hopper's own path.


def through_identity(logits, target, *options, **named):
    identity = torch.eye(logits.shape[-1], dtype=logits.dtype, device=logits.device)
    return linear_cross_entropy(logits, identity, target, None, *options, **named)


over_losses = pytest.mark.parametrize(
    "loss", [cross_entropy, reference.cross_entropy, through_identity]
)


@over_losses
@over_options
def test_is_pytorchs(device, loss, options):
    logits, identity = torch.randn(20, 9, device=device), torch.eye(9, device=device)
    target = targets(device, 20, 9).clamp(min=options.get("ignore_index", -100))
    assert_close(
        result_and_grads(lambda z: loss(z, target, **options), [logits]),
        result_and_grads(lambda z: eager(z, identity, target, **options), [logits]),
    )


@over_dtypes()
@pytest.mark.parametrize(("spread", "offset"), [(1e-3, 0), (30, 0), (1, -3000), (3000, 0)])
def test_bound_far_out(device, dtype, spread, offset):
    logits = (spread * torch.randn(40, 1000, device=device) + offset).to(dtype)
    target = targets(device, 40, 1000)
    target[3:20] = logits[3:20].argmax(-1)
    for options in [(), (0.2,), (1.0, None, 1e-4), (0.0, 30.0), (0.1, 1e4, 1.0)]:
        check_cross_entropy(logits, target, -100, "none", *options)


@over_losses
def test_ignored_row_without_reduction(device, loss):
    target = torch.tensor([-100, 2], device=device)
    losses, grad = result_and_grads(
        lambda z: loss(z, target, reduction="none"),
        [torch.zeros(2, 4, device=device)],
        torch.ones(2, device=device),
    )
    assert_close(losses.tolist(), [0.0, math.log(4)], rtol=0, atol=1e-6)
    assert_close(grad.tolist(), [[0.0] * 4, [0.25, 0.25, -0.75, 0.25]], rtol=0, atol=1e-6)


@over_dtypes([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_everything_ignored(device, dtype, reduction):
    tensors = head(device, dtype, 6, 8, FUSED_CLASSES, bias=True)
    target = torch.full((6,), -100, device=device)

    def unfused(x, weight, target, bias, **options):
        return cross_entropy(F.linear(x, weight, bias), target, **options)

    for function in (linear_cross_entropy, reference.linear_cross_entropy, unfused):
        loss, *grads = outcome(function, tensors, target, reduction=reduction)
        assert loss.isnan() if reduction == "mean" else loss == 0
        assert_same(grads, [torch.zeros_like(tensor) for tensor in tensors])


def test_ignored_row_may_hold_anything(device):
    logits = torch.tensor([[math.nan, math.inf], [0, 0]], device=device)
    loss, grad = check_cross_entropy(logits, torch.tensor([-100, 1], device=device))
    assert_close(loss.item(), math.log(2), rtol=0, atol=1e-6)
    assert not grad[0].any()


@over_losses
def test_padding_is_no_class(device, loss):
    result = loss(torch.zeros(3, device=device), torch.tensor(1, device=device), softcap=1.0)
    assert_close(result.item(), math.log(3), rtol=0, atol=1e-6)


@over_dtypes()
@pytest.mark.parametrize("classes", [16, 40000])
def test_logits_that_are_not_finite(device, dtype, classes):
    logits = torch.randn(6, classes, dtype=dtype, device=device)
    logits[0, : classes - 2] = logits[1, -1] = logits[2] = -math.inf
    logits[3, 5], logits[4, 5], logits[5, :-1] = math.inf, math.nan, torch.finfo(dtype).min
    target = torch.full((6,), classes - 1, device=device)
    wide = logits.to(torch.promote_types(dtype, torch.float32))
    expected = result_and_grads(lambda z: F.cross_entropy(z, target, reduction="none"), [wide])
    for function in (cross_entropy, reference.cross_entropy):
        losses, grad = result_and_grads(lambda z: function(z, target, reduction="none"), [logits])  # noqa: B023
        assert_close(losses, expected[0], equal_nan=True)
        assert_close(grad[[0, 1, 5]], expected[1][[0, 1, 5]].to(dtype))
        assert all(row.isnan().any() for row in grad[2:5])
    check_cross_entropy(logits[[0, 1, 2, 3, 5]], target[:5], -100, "none", 0.1, 30.0)


def test_classes_masked_by_the_bias(device):
    x, weight, bias = head(device, torch.bfloat16, 300, 64, FUSED_CLASSES, bias=True)
    bias[1000:] = -math.inf
    assert_held_to_eager([x, weight, bias], targets(device, 300, 1000))


def test_nan_reaches_the_loss_and_the_gradients(device):
    x, weight = head(device, torch.bfloat16, 4, 8, FUSED_CLASSES)
    x[2, 3] = math.nan
    losses, x_grad, weight_grad = outcome(
        linear_cross_entropy, [x, weight], targets(device, 4, 9), reduction="none"
    )
    assert losses.isnan().tolist() == x_grad.isnan().any(1).tolist() == [False, False, True, False]
    assert weight_grad.isnan().any()


@pytest.mark.parametrize("wrong", [-1, FUSED_CLASSES, 2**32 + 1, -(2**62)])
@pytest.mark.parametrize("trains", [False, True])
def test_target_out_of_range(device, wrong, trains):
    x, weight = head(device, torch.bfloat16, 3, 8, FUSED_CLASSES)
    x.requires_grad_(trains)
    target = torch.tensor([0, wrong, -100], device=device)
    for call in (
        lambda **options: cross_entropy(F.linear(x, weight), target, **options),
        lambda **options: linear_cross_entropy(x, weight, target, **options),
    ):
        if device == "cpu":
            message = rf"cross_entropy: target must be in \[0, 8199\] or be -100, but got {wrong}"
            with pytest.raises(IndexError, match=message):
                call()
            continue
        assert call(reduction="none").isnan().tolist() == [False, True, False]
        assert call().isnan()
        if trains:
            (grad,) = torch.autograd.grad(call(), x)
            assert grad.isnan().any(1).tolist() == [False, True, False]


@over_dtypes(HALVES)
@over_options
@pytest.mark.parametrize("spread", [0.01, 4.0])
def test_linear_is_held_to_eager(device, dtype, options, spread):
    """With flat logits and 256 rows, eager's gradients have a single rounding."""
    tensors = head(device, dtype, 256, 64, FUSED_CLASSES, spread, bias=spread > 1)
    target = torch.randint(FUSED_CLASSES, (256,), device=device)
    target[::2] %= 3  # Some classes are frequent.
    assert_held_to_eager(tensors, target, **options)


def test_confident_rows_keep_their_gradient(device):
    _, weight = head(device, torch.bfloat16, 1, 64, FUSED_CLASSES)
    target = torch.randint(FUSED_CLASSES, (256,), device=device)
    loss, *_ = assert_held_to_eager([16 * weight[target], weight], target, reduction="none")
    assert (loss >= 0).all()


def test_float16_gradients_wait_for_the_loss_scale(device):
    tensors = head(device, torch.float16, 4096, 16, 4096, spread=0.05)
    scale = torch.tensor(65536.0, device=device)
    assert_held_to_eager(tensors, targets(device, 4096, 4096), scale)
    grads = outcome(linear_cross_entropy, tensors, targets(device, 4096, 4096), scale * 2**40)[1:]
    assert not any(grad.isfinite().all() for grad in grads)  # GradScaler must see that.


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_chunks_are_summed_in_float32(device, reduction):
    """Equal rows, in three chunks on the CPU and 25 on a GPU."""
    rows, classes = (300, 2**20) if device == "cpu" else (100_000, 2**17)
    x, weight, bias = head(device, torch.bfloat16, 1, 8, classes, bias=True)
    target, one = torch.full((rows,), 5, device=device), torch.ones((), device=device)
    grad = one if reduction == "sum" else one.expand(rows)
    loss, x_grad, *grads = outcome(
        linear_cross_entropy, [x.repeat(rows, 1), weight, bias], target, grad, reduction=reduction
    )
    single = outcome(eager, [t.double() for t in (x, weight, bias)], target[:1], one.double())
    assert_close(loss.sum().double(), rows * single[0], rtol=1e-3, atol=0)
    assert_close(x_grad.double(), single[1].expand(rows, 8), rtol=2**-7, atol=1e-3)
    for got, want in zip(grads, single[2:], strict=True):
        assert_close(got[5].double(), rows * want[5], rtol=2**-8, atol=0)
        assert_close(got.double(), rows * want, rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("trained", "reduction", "products"),
    [
        ("xw", "mean", 3),
        ("xw", "sum", 3),
        ("x", "mean", 2),
        ("w", "mean", 2),
        ("xw", "none", 4),
        ("", "mean", 1),
    ],
)
def test_products_that_it_takes(device, trained, reduction, products):
    x, weight = head(device, torch.float32, 6, 8, 10)
    leaves = [
        t.requires_grad_() for t, name in zip((x, weight), "xw", strict=True) if name in trained
    ]
    target = targets(device, 6, 10)

    def step():
        loss = linear_cross_entropy(x, weight, target, reduction=reduction).sum()
        return leaves and torch.autograd.grad(loss, leaves)

    with FlopCounterMode(display=False) as counter:
        step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    assert counter.get_total_flops() == products * 2 * 6 * 8 * 10
    assert sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events()) == products


def peak_bytes(device, function):
    with CalledOperators() as observer:
        function()
    return observer.peak_bytes(device)


def test_no_widened_copy(device):
    logits = torch.randn(256, 4096, dtype=torch.bfloat16, device=device, requires_grad=True)
    target, before = targets(device, 256, 4096), logits.detach().clone()
    peak = peak_bytes(device, lambda: cross_entropy(logits, target).backward())
    assert logits.nbytes <= peak < 1.05 * logits.nbytes
    assert_same(logits.detach(), before)


@over_dtypes(HALVES)
def test_memory_grows_only_with_x(gpu, dtype):
    def peak(rows):
        x, weight = (t.requires_grad_() for t in head(gpu, dtype, rows, 512, 128256))
        target = targets(gpu, rows, 128256)
        return peak_bytes(gpu, lambda: linear_cross_entropy(x, weight, target).backward())

    peak(8)  # cuBLAS takes its workspace.
    usual, tenfold = peak(8192), peak(81920)
    assert usual < 2**30 + 4 * 512 * (8192 + 128256) + 2**26
    assert tenfold - usual < 1.02 * 4 * 512 * (81920 - 8192)  # Its gradient, in float32.


def test_fused_path_replays_on_new_data(gpu):
    tensors = head(gpu, torch.bfloat16, 700, 128, FUSED_CLASSES, bias=True)
    target = targets(gpu, 700, FUSED_CLASSES)
    graph, results = captured(lambda: outcome(linear_cross_entropy, tensors, target))
    for spread in (1, 100):
        tensors[0].normal_(std=spread)
        target.copy_(targets(gpu, 700, 50))
        graph.replay()
        assert_same(results, outcome(linear_cross_entropy, tensors, target))


def test_autocast(device):
    tensors, target = (
        head(device, torch.float32, 300, 64, 100, bias=True),
        targets(device, 300, 100),
    )
    narrow = outcome(linear_cross_entropy, [t.bfloat16() for t in tensors], target)
    with torch.autocast(device, torch.bfloat16):
        assert_same(outcome(linear_cross_entropy, tensors, target), [t.float() for t in narrow])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_vmap_over_each_argument(device, reduction):
    examples = [
        (*head(device, torch.float64, 6, 4, 5, bias=True), targets(device, 6, 5)) for _ in "abc"
    ]
    stacks = [torch.stack(each, -1) for each in zip(*examples, strict=True)]
    for loss in (
        lambda x, w, b, t: linear_cross_entropy(x, w, t, b, reduction=reduction),
        lambda x, w, b, t: cross_entropy(F.linear(x, w, b), t, reduction=reduction),
    ):
        for batched in range(4):

            def of(tensor, batched=batched, loss=loss):
                return loss(*examples[0][:batched], tensor, *examples[0][batched + 1 :])

            expected = torch.stack([of(example[batched]) for example in examples])
            assert_close(torch.vmap(of, -1)(stacks[batched]), expected)


@over_options
def test_modules(device, options):
    x, weight, bias = head(device, torch.float32, 10, 8, 9, bias=True)
    target = targets(device, 10, 9).clamp(min=options.get("ignore_index", -100))
    for module, function, arguments in [
        (nn.CrossEntropyLoss(**options), cross_entropy, (F.linear(x, weight), target)),
        (nn.LinearCrossEntropyLoss(**options), linear_cross_entropy, (x, weight, target, bias)),
    ]:
        for form in (module, *scripted(module)):
            assert_same(form(*arguments), function(*arguments, **options))
        assert not module.state_dict()


def test_modules_check_their_options():
    assert "reduction='sum'" in repr(nn.CrossEntropyLoss(reduction="sum"))
    with pytest.raises(ValueError, match=r"nn.LinearCrossEntropyLoss: label_smoothing must be in"):
        nn.LinearCrossEntropyLoss(label_smoothing=2)
