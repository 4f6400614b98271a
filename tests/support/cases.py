"""The operators' sample calls. Each gets all the tests of the shared promises."""

import pytest

import fused_ops
from fused_ops._dispatch.operator import OPERATORS
from fused_ops.linear._samples import LinearSample

CASES = [sample for operator in OPERATORS.values() for sample in operator.samples]
LINEAR_CASES = [case for case in CASES if isinstance(case, LinearSample)]
ELEMENTWISE_CASES = [case for case in CASES if case not in LINEAR_CASES]
BINARY_CASES = [case for case in ELEMENTWISE_CASES if len(case.tensors) == 2]


def over_cases(cases=CASES):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def reference(case, *tensors):
    return getattr(fused_ops.reference, case.name)(*case.arguments(*tensors))


def permuted_inputs(case, device, *dims):
    x = case.inputs(device)[0].permute(dims)
    return [x, *case.companions(x)]
