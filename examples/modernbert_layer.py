"""Check one real ModernBERT MLP, forward and backward: eager, compiled and scripted.

    python examples/modernbert.py --save-layer layer.pt
    python examples/modernbert_layer.py layer.pt

The second step needs neither transformers nor a network.
"""

import argparse
import copy
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_ops  # noqa: F401


class FusedMLP(nn.Module):
    """ModernBERT's MLP, which activates the first half of its projection."""

    def __init__(self, wi: nn.Linear, wo: nn.Linear) -> None:
        super().__init__()
        self.Wi, self.Wo = wi, wo

    def forward(self, x: Tensor) -> Tensor:
        return self.Wo(torch.ops.fused_ops.geglu(self.Wi(x), gate="first"))


class PlainMLP(FusedMLP):
    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.Wi(x).chunk(2, -1)
        return self.Wo(F.gelu(gate) * value)


def linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


def output_and_grads(module: nn.Module, x: Tensor, grad: Tensor) -> list[Tensor]:
    x = x.detach().requires_grad_()
    output = module(x)
    return [output, *torch.autograd.grad(output, [x, *module.parameters()], grad)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", help="written by modernbert.py --save-layer")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    saved = torch.load(parser.parse_args().file, map_location=device)
    layers = [linear(saved["weights"][f"{name}.weight"]) for name in ("Wi", "Wo")]
    x, grad = saved["input"], torch.randn_like(saved["input"])
    exact = output_and_grads(copy.deepcopy(PlainMLP(*layers)).double(), x.double(), grad.double())

    print(
        f"Relative error against float64 on the {device}: output, then input, Wi and Wo gradients"
    )
    all_agree = True
    for dtype in (torch.float32, torch.bfloat16):
        plain, fused = (copy.deepcopy(kind(*layers)).to(dtype) for kind in (PlainMLP, FusedMLP))
        modes = {
            "plain PyTorch": plain,
            "geglu, eager": fused,
            "geglu, compiled": torch.compile(fused, fullgraph=True),
        }
        if hasattr(torch.jit, "script"):  # torch 2.16 has removed it.
            modes["geglu, scripted"] = torch.jit.script(fused)
        errors = {}
        for mode, module in modes.items():
            results = zip(output_and_grads(module, x.to(dtype), grad.to(dtype)), exact, strict=True)
            errors[mode] = torch.stack([(got - want).norm() / want.norm() for got, want in results])
            agrees = bool((errors[mode] <= 1.1 * errors["plain PyTorch"]).all())
            all_agree &= agrees
            figures = "  ".join(f"{error:.2e}" for error in errors[mode].tolist())
            print(f"{dtype!s:<16}{mode:<18}{figures}  {'ok' if agrees else 'WRONG'}")
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
