"""Every operator in plain PyTorch.

These functions are the specification, and each family's module has their formulas. They also run on
devices that have no kernels, under `torch.func`, in forward-mode autograd and for second
derivatives. They compute in at least float32 and round once; those with weights also round after
each `F.linear`.
"""

from fused_ops import (
    channels,
    experts,
    gated,
    linear,
    linear_attention,
    lora,
    losses,
    masked,
    modulation,
    norms,
    reductions,
    rotations,
    welsch,
)
from fused_ops._dispatch.formulas import ACTIVATIONS as ACTIVATIONS
from fused_ops._dispatch.formulas import GELUS as GELUS
from fused_ops._dispatch.formulas import halves as halves
from fused_ops._dispatch.registration import reference_of
from fused_ops._dispatch.tensor_options import is_more_than_a_number as _is_more_than_a_number

act_mul = reference_of(gated.act_mul)
add_layer_norm = reference_of(modulation.add_layer_norm)
add_modulated_norm = reference_of(modulation.add_modulated_norm)
add_rms_norm = reference_of(norms.add_rms_norm)
broadcast_mask = reference_of(masked.broadcast_mask, lambda *_: "broadcast_mask.dim")
causal_conv1d = reference_of(linear_attention.causal_conv1d)
cross_entropy = reference_of(losses.cross_entropy)
gated_delta_rule = reference_of(linear_attention.gated_delta_rule)
gated_experts = reference_of(experts.gated_experts)
gated_mlp = reference_of(linear.gated_mlp)
gated_rms_norm = reference_of(linear_attention.gated_rms_norm)
geglu = reference_of(gated.geglu)
gelu_sum = reference_of(
    reductions.gelu_sum,
    lambda x, dim, *_: "gelu_sum.dims" if reductions.is_several(dim) else "gelu_sum",
)
glu = reference_of(gated.glu)
group_norm = reference_of(channels.group_norm)
layer_norm = reference_of(norms.layer_norm)
linear_act = reference_of(linear.linear_act)
linear_act_mul = reference_of(linear.linear_act_mul)
linear_cross_entropy = reference_of(losses.linear_cross_entropy)
linear_glu = reference_of(linear.linear_glu)
linear_log_probs = reference_of(losses.linear_log_probs)
lora_linear = reference_of(lora.lora_linear)
mlp = reference_of(linear.mlp)
modulated_norm = reference_of(modulation.modulated_norm)
rms_norm = reference_of(norms.rms_norm)
rms_rotary = reference_of(rotations.rms_rotary)
rotary = reference_of(rotations.rotary)
rotary_qk = reference_of(rotations.rotary_qk)
swiglu = reference_of(gated.swiglu)
welsch_loss = reference_of(
    welsch.welsch_loss,
    lambda input, target, beta, *_: (
        "welsch_loss.tensor_beta" if _is_more_than_a_number(beta) else "welsch_loss.weighted"
    ),
)
