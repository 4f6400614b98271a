"""The oracle of gated_experts, and calls that reach each of its paths."""

from dataclasses import replace

import pytest
import torch
from cases import EXPERTS_CASES
from helpers import assert_same, runs_hopper_code
from linear_helpers import EAGER_ACTIVATIONS, assert_within_bound, paths, squared_errors

PLAIN, GPT_OSS = EXPERTS_CASES


def eager(case, *tensors):
    """Step by step in the tensors' dtype, as transformers does it."""
    named = case.named_arguments(*tensors)
    x, index, scores = named["x"], named["index"], named["scores"]
    limit, part = named.get("limit"), named.get("gate", "first")
    layers = {name: named[name].unbind() for name in case.tensors[2:]}

    def layer(rows, prefix, expert):
        result = rows @ layers[f"{prefix}weight"][expert].T
        return result + layers[f"{prefix}bias"][expert] if f"{prefix}bias" in layers else result

    by_pair = x.unsqueeze(-2).expand(*index.shape, -1).flatten(0, -2)
    pairs, outputs = [], []
    for expert in range(case.experts):
        pairs.append((index.flatten() == expert).nonzero()[:, 0])
        packed = layer(by_pair[pairs[-1]], "", expert)
        if part == "even":
            gate, value = packed[:, ::2], packed[:, 1::2]
        else:
            gate, value = packed[:, : case.width], packed[:, case.width :]
            gate, value = (gate, value) if part == "first" else (value, gate)
        if limit is not None:
            gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
        product = EAGER_ACTIVATIONS[named["activation"]](gate) * (value + named.get("offset", 0))
        outputs.append(layer(product, "out_", expert))
    unsorted = torch.zeros_like(by_pair).index_copy(0, torch.cat(pairs), torch.cat(outputs))
    return (unsorted.view(*index.shape, x.shape[-1]) * scores.unsqueeze(-1)).sum(-2).to(x.dtype)


def routed(case, index, features, width, experts, dtype, is_transposed=None, **options):
    """The case for this index and these sizes, with its tensors."""
    case = replace(
        case,
        experts=experts,
        top=index.shape[-1],
        width=width,
        is_transposed=case.is_transposed if is_transposed is None else is_transposed,
        options={**case.options, "index": index, **options},
    )
    return case, case.inputs(index.device, (*index.shape[:-1], features), dtype)


def random_index(device, tokens, experts, top):
    return torch.rand(tokens, experts, device=device).topk(top).indices


def index_of_counts(device, counts, unrouted=0):
    """One choice for each token, in a random order."""
    experts = torch.arange(len(counts) + 1).repeat_interleave(torch.tensor([*counts, unrouted]))
    return experts[torch.randperm(len(experts)), None].to(device)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def products(case, tensors):
    """What multiplies in the forward, and in the backward."""
    found = paths(case, tensors)
    return found.forward.products, found.backward.products


def require_products(case, tensors, wanted):
    """Every Hopper GPU must take that path. Others skip the test unless they do."""
    found = products(case, tensors)[0]
    if found != wanted and not runs_hopper_code():
        pytest.skip(f"needs the path {wanted}")
    assert found == wanted


def assert_held_to_eager(case, tensors):
    """A gradient of a few elements may cancel by chance, so that takes the mean of more draws."""
    draws = 8 if min(tensor.numel() for tensor in tensors) < 32 else 1
    errors = sum(squared_errors(case, tensors, eager=eager) for _ in range(draws))
    assert_within_bound(errors / draws, tensors[0].dtype)
    with torch.no_grad():
        alone = case(*tensors)
    assert_same(case(*(tensor.detach().requires_grad_() for tensor in tensors)), alone)
