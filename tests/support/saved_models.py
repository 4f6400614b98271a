"""Saves a model of every operator and module, in each format, for later releases to load.

Run it once for each release, on the oldest supported torch. Pickles name the classes in this file.
"""

import io
from pathlib import Path
from zipfile import ZipFile

import torch
from blocks import Block
from helpers import result_and_grads

import fused_ops
from fused_ops import nn

SAVED = Path(__file__).parent.with_name("saved")


class EveryOperator(torch.nn.Module):
    """Of 0.1.0. A release with more adds a class around the last one."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            nn.GEGLU(8, 8),
            nn.SwiGLU(8, 8),
            nn.GatedMLP(8, 16, "gelu_tanh", bias=True),
            nn.BroadcastMask(torch.arange(8) % 3 == 0, src=1, persistent=True),
        )
        self.total, self.loss, self.patched = nn.GeluSum(1), nn.WelschLoss("sum", 2), Block()

    def forward(self, x):
        a, b = self.patched.a, self.patched.b
        results = [
            fused_ops.geglu(x),
            fused_ops.swiglu(x, 0, "first"),
            fused_ops.glu(x, "quick_gelu", -1, "even", 1.5, 1.0),
            fused_ops.act_mul(x, x + 1, "relu"),
            fused_ops.linear_act_mul(x, a.weight, b.weight, a.bias, None, "sigmoid"),
            self.layers(x),
            self.total(x),
            self.loss(x, x.flip(0)),
            self.patched(x),
        ]
        return torch.cat([result.flatten() for result in results])


class WithNormsLossesAndExperts(torch.nn.Module):
    """Of 0.2.0."""

    def __init__(self):
        super().__init__()
        self.norms = torch.nn.Sequential(nn.RMSNorm(8, offset=1.0), nn.LayerNorm(8))
        self.experts = nn.GatedExperts(3, 8, 4, "quick_gelu", True, gate="even", transposed=True)
        self.of_logits, self.of_head = nn.CrossEntropyLoss(1), nn.LinearCrossEntropyLoss(softcap=3)
        self.robust = nn.WelschLoss(beta=torch.nn.Parameter(1 + torch.rand(8)))
        self.across = torch.nn.Sequential(
            nn.BroadcastMask(torch.rand(4, 8) < 0.5, dim=1), nn.GeluSum((0, 1))
        )
        self.first = EveryOperator()
        self.patched = Block()

    def forward(self, x):
        target, cos, sin = torch.arange(4, device=x.device), x.cos(), x.sin()
        normalized, total = fused_ops.add_rms_norm(x, cos, None)
        q, k = fused_ops.rotary_qk(normalized, total, cos, sin, "adjacent")
        results = [
            self.first(x),
            self.norms(x),
            fused_ops.rotary(q + k, cos[:, :2], sin[:, :2], "halves", 4),
            self.experts(x, torch.stack([target % 3, target // 2], 1), cos[:, :2]),
            self.of_logits(x, target),
            self.of_head(x, self.patched.a.weight, target),
            self.robust(x, cos, sin.abs()),
            fused_ops.welsch_loss(x, cos, 2.0, "sum", sin),
            self.across(x),
            self.patched(x),
        ]
        return torch.cat([result.flatten() for result in results])


class WithDiffusionAndLinearAttention(torch.nn.Module):
    """Of 0.3.0."""

    def __init__(self):
        super().__init__()
        self.groups = nn.GroupNorm(2, 8)
        self.second = WithNormsLossesAndExperts()
        self.patched = Block()

    def forward(self, x):
        square, row, cos, sin = x.T @ x / 8, x[0], x.cos(), x.sin()
        heads, gates = x.view(1, 4, 2, 4), x[None, :, :2].sigmoid()
        normalized, total = fused_ops.add_layer_norm(x, cos, row, None)
        modulated, gated = fused_ops.add_modulated_norm(x, sin, row, normalized, total)
        log_probs, entropy = fused_ops.linear_log_probs(x, square, torch.arange(4, device=x.device))
        mixed, inputs = fused_ops.causal_conv1d(x[None], square[:, :3], row, "silu")
        attended, state = fused_ops.gated_delta_rule(
            heads, heads.cos(), heads, -gates, gates, None, None, True
        )
        results = [
            self.second(x),
            self.groups(x),
            fused_ops.modulated_norm(modulated, gated, None, "rms"),
            fused_ops.rms_rotary(x, row, cos, sin),
            fused_ops.linear_act(x, square, row, "relu2"),
            fused_ops.mlp(x, square, square, "gelu"),
            fused_ops.lora_linear(x, square, None, cos, sin.T, 0.5),
            fused_ops.gated_rms_norm(x, sin, row),
            log_probs + entropy,
            mixed,
            inputs,
            attended,
            state,
            self.patched(x),
        ]
        return torch.cat([result.flatten() for result in results])


def save(folder):
    folder.mkdir(parents=True)  # A release's files never change.
    torch.manual_seed(0)
    model, x = WithDiffusionAndLinearAttention(), 2 * torch.randn(4, 8)
    fused_ops.patch(model)
    torch.save([x, *result_and_grads(model, [x])], folder / "results.pt")
    torch.save(model, folder / "pickled.pt")

    # These two would keep the paths of the sources, which are no part of a model.
    program = torch.export.export(model, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "exported.pt2")
    script = ZipFile(io.BytesIO(torch.jit.script(model).save_to_buffer()))
    with ZipFile(folder / "scripted.pt", "w") as archive:
        for name in script.namelist():
            if not name.endswith(".debug_pkl"):
                archive.writestr(name, script.read(name))


if __name__ == "__main__":
    import saved_models  # So that pickles name this module, not __main__.

    saved_models.save(SAVED / fused_ops.__version__)
