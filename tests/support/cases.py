"""The operators' sample calls. Each gets all the tests of the shared promises."""

import copy

import pytest
import torch

import fused_ops
from fused_ops._dispatch.operator import OPERATORS
from fused_ops.experts._samples import ExpertsSample
from fused_ops.linear._samples import LinearSample
from fused_ops.lora._operator import LoraSample
from fused_ops.losses._operators import LossSample


def joined(results, case=None):
    """One tensor, for tests that expect one."""
    if not isinstance(results, tuple):
        return results
    first, second = results
    if case is not None and case.name in RECURRENCES:  # The second is a state, and has no tokens.
        second = (second[:, :1] if second.dim() == 3 else second[:, None, :, 0]).to(first.dtype)
    return first - second


def _with_one_result(sample):
    class Joined(type(sample)):
        def __call__(self, *tensors):
            return joined(self.op(*self.arguments(*tensors)), self)

    if sample.schema.results > 1:
        sample = copy.copy(sample)
        object.__setattr__(sample, "__class__", Joined)
    return sample


RECURRENCES = "causal_conv1d", "gated_delta_rule"
CASES = [_with_one_result(sample) for each in OPERATORS.values() for sample in each.samples]
(LORA,) = (case for case in CASES if isinstance(case, LoraSample))
UNGATED_CASES = [case for case in CASES if case.name in ("linear_act", "mlp")]
LINEAR_CASES = [
    case for case in CASES if isinstance(case, LinearSample) and case not in (LORA, *UNGATED_CASES)
]
LOSS_CASES = [case for case in CASES if isinstance(case, LossSample)]
EXPERTS_CASES = [case for case in CASES if isinstance(case, ExpertsSample)]
IN_PLACE_CASES = [case for case in CASES if not OPERATORS[case.name].flops]  # They read any layout.
BINARY_CASES = [case for case in CASES if case.tensors in (("gate", "value"), ("input", "target"))]


def over_cases(cases=CASES):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def reference(case, *tensors):
    return joined(getattr(fused_ops.reference, case.name)(*case.arguments(*tensors)), case)


def have_rows(case, tensors):
    """For each of a call's default inputs, whether its first two dimensions are the rows'."""
    pairs = zip(case.tensors, tensors, strict=True)
    return [tensor.dim() == 3 and "weight" not in name for name, tensor in pairs]


def capturable_dtype(case, features=16):
    """With any other, or with other sizes or GPUs, the host waits for the experts' routing."""
    if case not in EXPERTS_CASES:
        return torch.float32
    if features % 8 or torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("no CUDA graph can hold this call")
    return torch.bfloat16


def inputs_made_by(case, new):
    """`new` makes all that have the first one's shape."""
    x = new()
    return [x, *(new() if other.shape == x.shape else other for other in case.companions(x))]


def permuted_inputs(case, device, *dims):
    x = case.inputs(device)[0].permute(dims)
    return [x, *case.companions(x)]
