"""Describes an operator with two results, and checks what follows from that."""

import torch
from torch.testing import assert_close

import fused_ops
from fused_ops._dispatch import binary
from fused_ops._dispatch.operator import Operator
from fused_ops._dispatch.registration import register
from fused_ops._dispatch.sharding import Rule

library = torch.library.Library("fused_ops", "FRAGMENT")
library.define("product_and_sum(Tensor a, Tensor b, float scale=2.0) -> (Tensor, Tensor)")
library.impl("product_and_sum", lambda a, b, scale=2.0: (scale * a * b, a + b), "CPU")


class ProductAndSum(Operator):
    def check(self, a, b, scale):
        self.checks.broadcast("a", a, "b", b)

    def fake(self, a, b, scale):
        return torch.empty_like(a), torch.empty_like(a)

    def reference(self, a, b, scale):
        return scale * a * b, a + b

    def backward(self, needs, grad, a, b, scale):
        return {"a": scale * b * grad[0] + grad[1], "b": scale * a * grad[0] + grad[1]}

    def batched(self, in_dims, a, b, scale):
        return self.overload(*binary.batch_first(a, in_dims.a, b, in_dims.b)[:2], scale)

    def sharding(self, a, b, scale):
        labels = range(a.dim())
        return Rule({"a": labels, "b": labels}, [labels, labels])


class Model(torch.nn.Module):
    def forward(self, a, b):
        return op(a, b)


short_path, op = register(ProductAndSum("product_and_sum")), torch.ops.fused_ops.product_and_sum
a, b = (torch.randn(3, 4, dtype=torch.float64, requires_grad=True) for _ in "ab")
expected = 2 * a * b, a + b

for function in (op, lambda a, b: short_path(a, b, 2.0), lambda a, b: op(a, b)[1]):
    assert torch.autograd.gradcheck(function, (a, b), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (a, b))
assert set(torch.library.opcheck(op, (a, b)).values()) == {"SUCCESS"}
assert_close(torch.vmap(op)(a, b), expected)

program = torch.export.export(Model(), (a, b)).run_decompositions(fused_ops.decompositions())
assert "fused_ops" not in str(program.graph)
assert_close(program.module()(a, b), expected)

offsets = torch.tensor([0, 1, 3])
results = op(*(torch.nested.nested_tensor_from_jagged(x, offsets) for x in (a, b)))
assert_close(tuple(result.values() for result in results), expected)
print("ok")
