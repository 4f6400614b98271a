"""The delta rule and the convolution in float64, one sequence and one token at a time."""

import itertools

import torch
import torch.nn.functional as F


def spans(model, bounds):
    """Each sequence's place in a tensor of [batch, time, ...]."""
    if bounds is None:
        return [(item, slice(None)) for item in range(len(model))]
    return [(0, slice(*pair)) for pair in itertools.pairwise(bounds.tolist())]


def _by_sequence(function, tensors, states, bounds):
    outcomes = [
        function(*(each[span] for each in tensors), None if states is None else states[index])
        for index, span in enumerate(spans(tensors[0], bounds))
    ]
    results, final_states = zip(*outcomes, strict=True)
    return (torch.stack(results) if bounds is None else torch.cat(results)[None]), torch.stack(
        final_states
    )


def delta_rule(q, k, v, g, beta, state=None, normalize=True, scale=None, bounds=None):
    if normalize:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    heads = torch.arange(v.shape[2], device=v.device) // (v.shape[2] // q.shape[2])
    q, k = q[:, :, heads] * (scale or q.shape[3] ** -0.5), k[:, :, heads]

    def run(q, k, v, g, beta, s):
        s, results = v.new_zeros(*k.shape[1:], v.shape[2]) if s is None else s, [v[:0]]
        for q_t, k_t, v_t, g_t, beta_t in zip(q, k, v, g.exp(), beta, strict=True):
            s = s * g_t[:, None, None]
            s = s + k_t[:, :, None] * (beta_t[:, None, None] * (v_t[:, None] - k_t[:, None] @ s))
            results.append((q_t[:, None] @ s).transpose(0, 1))
        return torch.cat(results), s

    return _by_sequence(run, (q, k, v, g, beta), state, bounds)


def convolution(x, weight, bias, state=None, bounds=None):
    """Without an activation."""
    kept = weight.shape[1] - 1

    def run(x, state):
        whole = F.pad(x, (0, 0, kept, 0)) if state is None else torch.cat([state, x])
        taps = (whole[tap : tap + len(x)] * weight[:, tap] for tap in range(kept + 1))
        return sum(taps) + bias, whole[len(x) :]

    return _by_sequence(run, [x], state, bounds)


def outcome(function, tensors, dtype=None, grad_dtype=torch.bfloat16):
    """Both results, then the gradients. Those of the results are the same in every dtype."""
    leaves = [each.detach().to(dtype or each.dtype).requires_grad_() for each in tensors]
    results, generator = function(*leaves), torch.Generator().manual_seed(1)
    grads = [torch.randn(t.shape, generator=generator).to(grad_dtype).to(t) for t in results]
    used = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
    found = torch.autograd.grad(
        [t for t, _ in used], leaves, [g for _, g in used], materialize_grads=True
    )
    return [*(each.detach() for each in results), *found]
