"""What users have written and saved with earlier releases keeps working."""

import importlib
import inspect
import pickle

import pytest
import torch
from cases import CASES
from helpers import CalledOperators, needs_torchscript, result_and_grads
from saved_models import SAVED
from torch.testing import assert_close

import fused_ops
from fused_ops._runtime.torch_private import overload

SCHEMAS = [
    'geglu(Tensor x, int dim=-1, str approximate="none", str gate="second") -> Tensor',
    'swiglu(Tensor x, int dim=-1, str gate="second") -> Tensor',
    'glu(Tensor x, str activation, int dim=-1, str gate="second", float? limit=None, '
    "float offset=0.) -> Tensor",
    "act_mul(Tensor gate, Tensor value, str activation, float? limit=None, float offset=0.) "
    "-> Tensor",
    'welsch_loss(Tensor input, Tensor target, float beta=1., str reduction="mean") -> Tensor',
    'gelu_sum(Tensor x, int dim=0, bool keepdim=False, str approximate="none") -> Tensor',
    "broadcast_mask(Tensor x, Tensor mask, int src=0) -> Tensor",
    'linear_glu(Tensor x, Tensor weight, Tensor? bias, str activation, str gate="second") '
    "-> Tensor",
    "linear_act_mul(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor? gate_bias, "
    "Tensor? value_bias, str activation) -> Tensor",
    "gated_mlp(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor out_weight, "
    "str activation, Tensor? gate_bias=None, Tensor? value_bias=None, Tensor? out_bias=None) "
    "-> Tensor",
    "rms_norm(Tensor x, Tensor? weight, float eps=9.9999999999999995e-07, float offset=0., "
    "ScalarType? dtype=None) -> Tensor",
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps=9.9999999999999995e-07, "
    "float offset=0.) -> (Tensor, Tensor)",
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps=1.0000000000000001e-05) "
    "-> Tensor",
    'rotary(Tensor x, Tensor cos, Tensor sin, str pairs="halves", int? width=None) -> Tensor',
    'rotary_qk(Tensor q, Tensor k, Tensor cos, Tensor sin, str pairs="halves", int? width=None) '
    "-> (Tensor, Tensor)",
    'cross_entropy(Tensor logits, Tensor target, int ignore_index=-100, str reduction="mean", '
    "float label_smoothing=0., float? softcap=None, float z_loss=0.) -> Tensor",
    "linear_log_probs(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, "
    "int ignore_index=-100, float temperature=1., float? softcap=None) -> (Tensor, Tensor)",
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, "
    'int ignore_index=-100, str reduction="mean", float label_smoothing=0., float? softcap=None, '
    "float z_loss=0.) -> Tensor",
    "gated_experts(Tensor x, Tensor index, Tensor scores, Tensor weight, Tensor out_weight, "
    'str activation, str gate="first", Tensor? bias=None, Tensor? out_bias=None, '
    "float? limit=None, float offset=0.) -> Tensor",
    'welsch_loss.tensor_beta(Tensor input, Tensor target, Tensor beta, str reduction="mean", '
    "Tensor? weight=None) -> Tensor",
    'welsch_loss.weighted(Tensor input, Tensor target, float beta=1., str reduction="mean", '
    "Tensor? weight=None) -> Tensor",
    'gelu_sum.dims(Tensor x, int[]? dim, bool keepdim=False, str approximate="none") -> Tensor',
    "broadcast_mask.dim(Tensor x, Tensor mask, int src=0, int dim=0) -> Tensor",
    "rms_rotary(Tensor x, Tensor? weight, Tensor cos, Tensor sin, "
    'float eps=9.9999999999999995e-07, float offset=0., str pairs="halves", int? width=None) '
    "-> Tensor",
    "lora_linear(Tensor x, Tensor weight, Tensor? bias, Tensor a, Tensor b, float scale) -> Tensor",
    "add_layer_norm(Tensor x, Tensor residual, Tensor? weight, Tensor? bias, "
    "float eps=1.0000000000000001e-05) -> (Tensor, Tensor)",
    'modulated_norm(Tensor x, Tensor scale, Tensor? shift, str norm="layer", '
    "float eps=9.9999999999999995e-07, float offset=1.) -> Tensor",
    "add_modulated_norm(Tensor x, Tensor residual, Tensor? gate, Tensor scale, Tensor? shift, "
    'str norm="layer", float eps=9.9999999999999995e-07, float offset=1.) -> (Tensor, Tensor)',
    "group_norm(Tensor x, int groups, Tensor? weight, Tensor? bias, "
    "float eps=1.0000000000000001e-05, str? activation=None) -> Tensor",
    "linear_act(Tensor x, Tensor weight, Tensor? bias, str activation) -> Tensor",
    "mlp(Tensor x, Tensor weight, Tensor out_weight, str activation, Tensor? bias=None, "
    "Tensor? out_bias=None) -> Tensor",
    # A compiled package, such as AOTInductor's, may call these by name.
    "_rms_rotary_backward(Tensor grad, Tensor x, Tensor? weight, Tensor cos, Tensor sin, "
    "float eps, float offset, str pairs, int? width, bool needs_x, bool needs_weight) "
    "-> (Tensor, Tensor)",
    "_modulated_norm_backward(Tensor? grad, Tensor? sum_grad, Tensor? input, Tensor? x, "
    "Tensor? gate, Tensor? scale, Tensor? shift, str norm, float eps, float offset, "
    "bool needs_input, bool needs_x, bool needs_gate, bool needs_scale, bool needs_shift) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "_group_norm_training(Tensor x, int groups, Tensor? weight, Tensor? bias, float eps, "
    "str? activation) -> (Tensor, Tensor)",
    "_group_norm_backward(Tensor grad, Tensor moments, Tensor x, int groups, Tensor? weight, "
    "Tensor? bias, float eps, str? activation, Tensor? channel_addend, Tensor? addend, "
    "bool needs_x, bool needs_weight, bool needs_bias, bool needs_channel_addend, "
    "bool needs_addend) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "_linear_act_training(Tensor x, Tensor weight, Tensor? bias, str activation) "
    "-> (Tensor, Tensor)",
    "_mlp_training(Tensor x, Tensor weight, Tensor out_weight, str activation, Tensor? bias, "
    "Tensor? out_bias) -> (Tensor, Tensor)",
    "_activation_backward(Tensor grad, Tensor? out_weight, Tensor projection, str activation, "
    "bool needs_activated, bool needs_sums) -> (Tensor, Tensor, Tensor)",
    "_glu_backward(Tensor grad, Tensor x, str activation, int dim, str gate, float? limit, "
    "float offset) -> Tensor",
    "_act_mul_backward(Tensor grad, Tensor gate, Tensor value, str activation, float? limit, "
    "float offset, bool needs_gate, bool needs_value) -> (Tensor, Tensor)",
    "_welsch_loss_widened(Tensor input, Tensor target, float beta, str reduction) -> Tensor",
    "_welsch_loss_backward(Tensor grad, Tensor input, Tensor target, float beta, str reduction, "
    "bool needs_input, bool needs_target) -> (Tensor, Tensor)",
    "_gelu_sum_widened(Tensor x, int dim, bool keepdim, str approximate) -> Tensor",
    "_gelu_sum_backward(Tensor grad, Tensor x, int dim, bool keepdim, str approximate) -> Tensor",
    "_welsch_loss_widened.tensor_beta(Tensor input, Tensor target, Tensor beta, str reduction, "
    "Tensor? weight) -> Tensor",
    "_welsch_loss_widened.weighted(Tensor input, Tensor target, float beta, str reduction, "
    "Tensor? weight) -> Tensor",
    "_welsch_loss_gradient(Tensor factors, Tensor input, Tensor target, float beta, Tensor? betas, "
    "bool of_beta) -> Tensor",
    "_gelu_sum_widened.dims(Tensor x, int[]? dim, bool keepdim, str approximate) -> Tensor",
    "_gelu_sum_backward.dims(Tensor grad, Tensor x, int[]? dim, bool keepdim, str approximate) "
    "-> Tensor",
    "_broadcast_mask_backward.dim(Tensor grad, Tensor mask, int src, int dim) -> Tensor",
    "_linear_glu_training(Tensor x, Tensor weight, Tensor? bias, str activation, str gate) "
    "-> (Tensor, Tensor)",
    "_linear_act_mul_training(Tensor x, Tensor gate_weight, Tensor value_weight, "
    "Tensor? gate_bias, Tensor? value_bias, str activation) -> (Tensor, Tensor, Tensor)",
    "_gated_mlp_training(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor out_weight, "
    "str activation, Tensor? gate_bias, Tensor? value_bias, Tensor? out_bias) "
    "-> (Tensor, Tensor, Tensor)",
    "_gated_mlp_last_layer(Tensor product, Tensor out_weight, Tensor? out_bias) -> Tensor",
    "_gated_linear_backward(Tensor grad, Tensor? out_weight, Tensor gate, Tensor value, "
    "str activation, str packing, bool needs_product, bool needs_sums) -> (Tensor, Tensor, Tensor)",
    "_lora_linear_training(Tensor x, Tensor weight, Tensor? bias, Tensor a, Tensor b, float scale) "
    "-> (Tensor, Tensor)",
    "_lora_backward(Tensor[] grads, Tensor? x, Tensor?[] weights, Tensor[] a, Tensor[] b, "
    "Tensor?[] masks, float[] scales, float[] boosts, int[] counts, Tensor low, bool trains_b, "
    "bool needs_x) -> (Tensor, Tensor[], Tensor[])",
    "_norm_backward(Tensor grad, Tensor? sum_grad, Tensor x, Tensor? weight, Tensor? bias, "
    "float eps, float offset, bool is_centred, bool needs_x, bool needs_weight, bool needs_bias) "
    "-> (Tensor, Tensor, Tensor)",
    "_rotary_backward(Tensor grad, Tensor cos, Tensor sin, str pairs, int? width) -> Tensor",
    "_rotary_qk_backward(Tensor q_grad, Tensor k_grad, Tensor cos, Tensor sin, str pairs, "
    "int? width) -> (Tensor, Tensor)",
    "_cross_entropy_training(Tensor logits, Tensor target, int ignore_index, str reduction, "
    "float label_smoothing, float? softcap, float z_loss) -> (Tensor, Tensor, Tensor)",
    "_cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, Tensor slopes, "
    "float? softcap) -> Tensor",
    "_linear_cross_entropy_totals(Tensor grad, Tensor x, Tensor weight, Tensor target, "
    "Tensor? bias, int ignore_index, str reduction, float label_smoothing, float? softcap, "
    "float z_loss, bool needs_x, bool needs_weight, bool needs_bias) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "_scale_rows(Tensor x, Tensor factors, ScalarType? dtype) -> Tensor",
    "_gated_experts_training(Tensor x, Tensor index, Tensor scores, Tensor weight, "
    "Tensor out_weight, str activation, str gate, Tensor? bias, Tensor? out_bias, float? limit, "
    "float offset) -> (Tensor, Tensor)",
    "_gated_experts_backward(Tensor grad, Tensor projections, Tensor x, Tensor index, "
    "Tensor scores, Tensor weight, Tensor out_weight, str activation, str gate, Tensor? bias, "
    "Tensor? out_bias, float? limit, float offset, bool needs_x, bool needs_scores, "
    "bool needs_weight, bool needs_out_weight, bool needs_bias, bool needs_out_bias) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    "gated_rms_norm(Tensor x, Tensor gate, Tensor? weight, float eps=9.9999999999999995e-07, str "
    'activation="silu") -> Tensor',
    "_gated_rms_norm_backward(Tensor grad, Tensor x, Tensor gate, Tensor? weight, float eps, str "
    "activation, bool needs_x, bool needs_gate, bool needs_weight) -> (Tensor, Tensor, Tensor)",
    "causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? "
    "initial_state=None, Tensor? cu_seqlens=None) -> (Tensor, Tensor)",
    "_causal_conv1d_backward(Tensor grad, Tensor? final_grad, Tensor x, Tensor weight, Tensor? "
    "bias, str? activation, Tensor? initial_state, Tensor? cu_seqlens, bool needs_x, bool "
    "needs_weight, bool needs_bias, bool needs_state) -> (Tensor, Tensor, Tensor, Tensor)",
    "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float? scale=None, "
    "Tensor? initial_state=None, bool normalize=False, Tensor? cu_seqlens=None) -> (Tensor, "
    "Tensor)",
    "_gated_delta_rule_backward(Tensor grad, Tensor? final_grad, Tensor q, Tensor k, Tensor v, "
    "Tensor g, Tensor beta, float? scale, Tensor? initial_state, bool normalize, Tensor? "
    "cu_seqlens, bool needs_state) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.split("(")[0])
def test_schema_is_unchanged(schema):
    assert str(overload(schema.split("(")[0])._schema) == f"fused_ops::{schema}"


@pytest.mark.parametrize("module", [fused_ops, fused_ops.reference])
@pytest.mark.parametrize("name", sorted({case.name for case in CASES}))
def test_function_matches_schema(module, name):
    fullest = {"welsch_loss": "welsch_loss.weighted", "broadcast_mask": "broadcast_mask.dim"}
    arguments = overload(fullest.get(name, name))._schema.arguments
    parameters = inspect.signature(getattr(module, name)).parameters.values()
    assert [(p.name, p.default) for p in parameters] == [
        (a.name, a.default_value if a.has_default_value() else inspect.Parameter.empty)
        for a in arguments
    ]


def test_every_operator_is_pinned():
    registered = torch._C._dispatch_get_all_op_names()
    names = {name.split("::")[1] for name in registered if name.startswith("fused_ops::")}
    never_in_a_graph = {"_cpu_build", "_cuda_build", "_projection_obstacle", "_backward_obstacle"}
    never_in_a_graph |= {
        "_add_channels",
        "_activate_channels",
        "_channel_norm",
        "_add_group_norm",
        "_append_to_cache",
        "_gated_add",
        "_mlp_obstacles",
        "_pays_to_pad",
        "_few_queries_attention",
        "_experts_path",
        "_lora_gate",
        "_lora_mlp_backward",
        "_lora_obstacle",
        "_lora_project",
        "_lora_reduce",
        "_rms_norm_training",
        "_head_chunk",
        "_linear_log_probs_totals",
        "_reduce_loss_terms",
        "_restore_target_terms",
    }
    assert names - never_in_a_graph == {schema.split("(")[0] for schema in SCHEMAS}


RELEASED_NAMES = {
    "fused_ops": "PatchReport build_info explain patch unpatch",
    "fused_ops.gated": "GluOptions act_mul geglu glu swiglu",
    "fused_ops.linear": "gated_mlp linear_act_mul linear_glu",
    "fused_ops.masked": "broadcast_mask",
    "fused_ops.nn": "BroadcastMask GEGLU GatedMLP GeluSum SwiGLU WelschLoss",
    "fused_ops.patching": "PatchReport patch unpatch",
    "fused_ops.reductions": "gelu_sum",
    "fused_ops.reference": "ACTIVATIONS GELUS halves",
    "fused_ops.welsch": "welsch_loss",
    # Pickles name these.
    "fused_ops._explain": "Explanation Path explain",
    "fused_ops.patching._install": "restore",
}


@pytest.mark.parametrize("module", RELEASED_NAMES)
def test_released_names_import(module):
    assert set(RELEASED_NAMES[module].split()) <= set(vars(importlib.import_module(module)))


def test_report_pickled_by_the_first_release():
    report = pickle.loads(
        b"ccopy_reg\n_reconstructor\n(cfused_ops.patching\nPatchReport\nc__builtin__\nobject\nNtR"
        b"(dVoperators\n(dVmlp\nVglu\nssVskipped\n(dsb."
    )
    assert (report.operators, report.skipped) == ({"mlp": "glu"}, {})
    assert report.fusions == [fused_ops.Fusion("gate", "mlp", "glu")]


def test_report_pickled_by_the_second_release():
    report = pickle.loads((SAVED / "0.2.0" / "report.pickle").read_bytes())
    assert report.fusions == [fused_ops.Fusion("gate", "0", "act_mul")]
    assert report.operators == {"0": "gated_mlp"}
    assert report.skipped == {"1": "it has no gate that fused_ops can compute"}


LOADERS = {
    "scripted.pt": lambda path: torch.jit.load(path),
    "exported.pt2": lambda path: torch.export.load(path).module(),
    "pickled.pt": lambda path: torch.load(path, weights_only=False),
}
over_releases = pytest.mark.parametrize("release", sorted(SAVED.iterdir()), ids=lambda p: p.name)


@over_releases
@pytest.mark.parametrize(
    "file",
    [pytest.param(f, marks=needs_torchscript if f == "scripted.pt" else ()) for f in LOADERS],
)
def test_saved_model_gives_its_results(release, file):
    x, *expected = torch.load(release / "results.pt")
    assert_close(result_and_grads(LOADERS[file](release / file), [x]), expected)


@over_releases
def test_pickle_is_still_patched(release):
    x = torch.load(release / "results.pt")[0]
    with CalledOperators() as called:
        LOADERS["pickled.pt"](release / "pickled.pt").patched(x)
    assert called.names == {"gated_mlp"}


def test_this_release_has_saved_its_models():
    assert (SAVED / fused_ops.__version__).is_dir(), "Run: python tests/support/saved_models.py"
