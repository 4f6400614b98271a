"""Fit a line through points of which 30% are outliers: WelschLoss finds it; MSELoss does not."""

import torch
from torch import Tensor, nn

from fused_ops.nn import WelschLoss

SLOPE, INTERCEPT = 2.0, -1.0


def make_points(count: int = 1000) -> tuple[Tensor, Tensor]:
    x = 6 * torch.rand(count, 1) - 3
    y = SLOPE * x + INTERCEPT + 0.2 * torch.randn_like(x)
    outliers = count * 3 // 10
    y[:outliers] = 5 + 20 * torch.rand(outliers, 1)
    return x, y


def fit(x: Tensor, y: Tensor, losses: list[nn.Module]) -> tuple[float, float]:
    line = nn.Linear(1, 1)
    for loss in losses:
        optimizer = torch.optim.Rprop(line.parameters())
        for _ in range(100):
            optimizer.zero_grad()
            loss(line(x), y).backward()
            optimizer.step()
    return line.weight.item(), line.bias.item()


def main() -> None:
    torch.manual_seed(0)
    x, y = make_points()
    lines = {
        "truth": (SLOPE, INTERCEPT),
        "MSELoss": fit(x, y, [nn.MSELoss()]),
        # Far from the line the loss is flat, so start with a wide beta and narrow it.
        "WelschLoss": fit(x, y, [WelschLoss(beta=beta) for beta in (8, 2, 0.6)]),
    }
    for name, (slope, intercept) in lines.items():
        print(f"{name + ':':<12}slope {slope:6.3f}   intercept {intercept:6.3f}")


if __name__ == "__main__":
    main()
