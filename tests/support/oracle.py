"""Closed forms in float64, and the bound of docs/accuracy.md. No code is the package's."""

import math
from typing import NamedTuple

import torch


class Exact(NamedTuple):
    value: torch.Tensor
    slack: torch.Tensor  # The error allowed before the result is rounded.


def half_ulp(exact, dtype):
    info = torch.finfo(dtype)
    _, exponent = torch.frexp(exact.abs().clamp(info.tiny, info.max))
    return torch.exp2(exponent.double() - 2) * info.eps


def assert_within_bound(actual, exact):
    value, dtype = exact.value, actual.dtype
    assert actual.shape == value.shape
    actual = actual.detach().double()
    rounding = half_ulp(value, dtype)
    error, allowed = (actual - value).abs(), rounding + exact.slack
    overflows = value.abs() + exact.slack >= torch.finfo(dtype).max + rounding
    fine = torch.where(
        actual.isinf(), overflows & (actual.sign() == value.sign()), error <= allowed
    )
    fine |= (actual == value) | (actual.isnan() & value.isnan())
    if not fine.all():
        worst = torch.where(fine, 0, (error / allowed).nan_to_num(math.inf)).argmax()
        got, want, bound = (t.flatten()[worst].item() for t in (actual, value, allowed))
        raise AssertionError(
            f"{(~fine).sum()} of {fine.numel()} elements miss the bound. "
            f"Element {worst} is {got!r}, not {want!r} ± {bound:.3g}"
        )


def eps(dtype, float32_ulps):
    if dtype == torch.float32:
        return float32_ulps * 2.0**-24
    return 1e-12 if dtype == torch.float64 else 2.0**-14


def floor(*multipliers):
    return 1e-35 * math.prod(m.abs().clamp(min=1) for m in multipliers)


def summed(terms, dtype, reduce):
    """`reduce` applied to exact terms, for a result of this dtype."""
    accumulation = 1e-12 if dtype == torch.float64 else 2.0**-18
    return Exact(reduce(terms.value), reduce(terms.slack + accumulation * terms.value.abs()))


def _logistic(z, slope):
    return torch.sigmoid(z), torch.sigmoid(z) * torch.sigmoid(-z) * slope


_K = 2 * math.sqrt(2 / math.pi)

# p and p', where the activation is g p(g); the sigmoid is p itself.
GATES = {
    "gelu": lambda g: (torch.erfc(-g / 2**0.5) / 2, torch.exp(-g * g / 2) / (2 * math.pi) ** 0.5),
    "gelu_tanh": lambda g: _logistic(_K * (g + 0.044715 * g**3), _K * (1 + 0.134145 * g * g)),
    "silu": lambda g: _logistic(g, 1),
    "quick_gelu": lambda g: _logistic(1.702 * g, 1.702),
    "relu": lambda g: ((g > 0).double(), torch.zeros_like(g)),
    "sigmoid": lambda g: _logistic(g, 1),
    "relu2": lambda g: (g.clamp(min=0), (g > 0).double()),
}


def act_mul(gate, value, grad, activation, limit=None, offset=0.0, dtype=None):
    """The result, and the terms of the gate's and the value's gradients, for finite inputs."""
    dtype = dtype or grad.dtype
    arithmetic = torch.promote_types(dtype, torch.float32)
    limit, offset = torch.tensor([limit or math.inf, offset], dtype=arithmetic).tolist()
    gate, value, grad = torch.broadcast_tensors(gate.double(), value.double(), grad.double())
    g, v = gate.clamp(max=limit), value.clamp(-limit, limit) + offset
    p, dp = GATES[activation](g)
    if activation == "sigmoid":
        act, slope, slope_scale = p, dp, dp
    else:
        act, slope, slope_scale = g * p, p + g * dp, p + (g * dp).abs()
    rarity = 0 if activation in ("relu", "relu2") else (-p.log()).clamp(max=100)
    tolerance = eps(dtype, 16 + 6 * rarity)
    value_grad = act * grad * (value.abs() <= limit)
    return (
        Exact(act * v, tolerance * (act * v).abs() + floor(v)),
        Exact(
            slope * v * grad * (gate <= limit),
            tolerance * slope_scale * (v * grad).abs() + floor(v, grad),
        ),
        Exact(value_grad, tolerance * value_grad.abs() + floor(v, grad)),
    )


def welsch(input, target, grad, beta, dtype):
    """The terms of the loss, of the input's gradient and of beta's."""
    beta = torch.as_tensor(beta, dtype=torch.float64, device=grad.device).detach()
    z = ((input.double() - target.double()) / beta).clamp(-100, 100)
    loss, grad, inverse = -torch.expm1(-z * z), grad.double(), 1 / beta
    slope = 2 * z * torch.exp(-z * z) / beta * grad
    return (
        Exact(loss, eps(dtype, 16) * loss + floor(inverse)),
        *(
            Exact(each, eps(dtype, 16 + 10 * z * z) * each.abs() + floor(inverse, grad))
            for each in (slope, -z * slope)
        ),
    )


def norm(x, weight, bias, grad, epsilon, offset=0.0, centred=False, sum_grad=None):
    """The result, the input's gradient, and the terms of the weight's and the bias's."""
    arithmetic = torch.promote_types(torch.promote_types(x.dtype, grad.dtype), torch.float32)
    is_double = all(t is None or t.dtype == torch.float64 for t in (x, weight, bias, grad))
    tolerance, x, grad = 1e-12 if is_double else 32 * 2.0**-24, x.double(), grad.double()
    weight = x.new_ones(()) if weight is None else weight.to(arithmetic).double() + offset
    bias = x.new_zeros(()) if bias is None else bias.double()
    sum_grad = x.new_zeros(()) if sum_grad is None else sum_grad.double()

    def mean(t):
        return t.mean(-1, keepdim=True)

    for _ in range(2 * centred):
        x = x - mean(x)
    scale = (mean(x * x) + epsilon) ** -0.5
    unit, pulled = x * scale, grad * weight
    x_grad = scale * (pulled - centred * mean(pulled) - unit * mean(pulled * unit)) + sum_grad
    size, pull = unit.abs() + centred, pulled.abs()
    x_grad_size = scale * (pull + centred * mean(pull) + size * mean(pull * size)) + sum_grad.abs()
    slack = floor(weight, grad, scale)
    return (
        Exact(unit * weight + bias, tolerance * (size * weight.abs() + bias.abs()) + slack),
        Exact(x_grad, tolerance * x_grad_size + slack),
        Exact(grad * unit, tolerance * grad.abs() * size + slack),
        Exact(grad, torch.zeros_like(grad)),
    )


def rotary(x, cos, sin, grad, pairs, width):
    """The result, the input's gradient, and the terms of the tables', feature by feature."""
    tolerance = 1e-12 if x.dtype == torch.float64 else 4 * 2.0**-24
    index = torch.arange(x.shape[-1] if width is None else width, device=x.device)
    width, half = len(index), max(len(index) // 2, 1)
    partner, pair = (
        (index ^ 1, index // 2) if pairs == "adjacent" else (index.roll(half), index % half)
    )
    sign = (index - partner).sign()
    x, cos, sin, grad = (t.double() for t in (x, cos, sin, grad))
    if cos.shape[-1] != width:
        cos, sin = cos[..., pair], sin[..., pair]

    def exact(first, second, whole):
        rest = whole[..., width:]
        slack = tolerance * (first.abs() + second.abs()) + 1e-35
        return Exact(torch.cat([first + second, rest], -1), torch.cat([slack, 0 * rest], -1))

    turned, g = sign * x[..., partner], grad[..., index]
    return (
        exact(x[..., index] * cos, turned * sin, x),
        exact(g * cos, (g * sign * sin)[..., partner], grad),
        *(Exact(g * t, tolerance * (g * t).abs() + 1e-35) for t in (x[..., index], turned)),
    )


def rms_rotary(x, weight, cos, sin, grad, epsilon, offset, pairs, width):
    """The result, the input's gradient and the terms of the weight's, with both steps' slacks."""
    tolerance = 1e-12 if x.dtype == torch.float64 else 4 * 2.0**-24

    def turned(values, which):
        """Also the sum of the magnitudes of each element's two terms."""
        exact = rotary(values.double(), cos, sin, values.double(), pairs, width)[which]
        return exact.value, torch.maximum((exact.slack - 1e-35) / 1e-12, exact.value.abs())

    unit = norm(x, weight, None, grad, epsilon, offset)[0]
    (result, size), (pulled, pull) = turned(unit.value, 0), turned(grad, 1)
    values, sizes = (norm(x, weight, None, g, epsilon, offset)[1:3] for g in (pulled, pull))
    return (
        Exact(result, tolerance * size + turned(unit.slack, 0)[1]),
        *(Exact(each.value, 1.125 * size.slack) for each, size in zip(values, sizes, strict=True)),
    )


def finite_values(dtype, device):
    """Every finite 16-bit value; for wider types, a dense sweep and a sample of all magnitudes."""
    if dtype.itemsize == 2:
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    else:
        any_bits = torch.randint(-(2**31), 2**31, (2**15,), dtype=torch.int32).view(torch.float32)
        sweeps = [(2 * torch.rand(2**16, dtype=dtype) - 1) * reach for reach in (2, 15, 110)]
        values = torch.cat([any_bits.to(dtype), *sweeps])
    values = values[values.isfinite()]
    return values[: len(values) // 8 * 8].to(device)


def cross_entropy(logits, target, grad, ignore_index=-100, smoothing=0.0, softcap=None, z_loss=0.0):
    """Each row's loss, and the logits' gradient where `grad` belongs to those."""
    accuracy = 1e-12 if logits.dtype == torch.float64 else 16 * 2.0**-24
    z, grad, classes = logits.detach().double(), grad.double()[..., None], logits.shape[-1]
    slope, steepness = torch.ones_like(z), 1
    if softcap:
        slope, steepness = torch.cosh(z / softcap) ** -2, 1 + (z / softcap).abs().clamp(max=1e3)
        z = softcap * torch.tanh(z / softcap)
    counts, target = (target != ignore_index)[..., None], target[..., None]
    wanted = (torch.arange(classes, device=z.device) == target).double()
    wanted = (1 - smoothing) * wanted + smoothing / classes
    log_p, logsumexp = z.log_softmax(-1), z.logsumexp(-1, keepdim=True)
    loss = -torch.where(wanted > 0, wanted * log_p, 0).sum(-1, True) + z_loss * logsumexp**2
    depth = 1 + math.log(classes) + (z.abs().amax(-1, True) if softcap else 0)
    factor = 1 + 2 * z_loss * (logsumexp.abs() + depth)
    gradient = grad * slope * ((1 + 2 * z_loss * logsumexp) * log_p.exp() - wanted)
    size = factor * log_p.exp() * (depth - log_p.clamp(min=-1e3)) + wanted
    size = grad.abs() * slope * steepness * size
    return [
        Exact(
            *(torch.where(counts, t, 0)[..., 0] for t in (loss, accuracy * (loss + factor * depth)))
        ),
        Exact(
            *(torch.where(counts, t, 0) for t in (gradient, accuracy * size + floor(grad, factor)))
        ),
    ]
