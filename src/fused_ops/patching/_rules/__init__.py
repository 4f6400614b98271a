"""What `patch` looks for: patterns that are recognised by value, and rules that combine them."""

from collections.abc import Callable, Collection, Iterable

from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.match import Match
from fused_ops.patching._fusing.recogniser import matches
from fused_ops.patching._integrations.peft import snapshot
from fused_ops.patching._rules import (
    activations,
    adapters,
    convolutions,
    gates,
    images,
    losses,
    modulation,
    norms,
    rotations,
)

Rule = Callable[[Graph, Match], Iterable[Match]]

# Each rule is tried on every node of the operator beside it, and those before it go first.
_MODULATING: list[tuple[str, Rule]] = [
    ("layer_norm", modulation.modulated_norm),
    ("rms_norm", modulation.modulated_norm),
]
RULES: list[tuple[str, Rule]] = [
    ("modulated_norm", modulation.add_modulated_norm),
    ("layer_norm", modulation.add_modulated_norm),
    ("rms_norm", modulation.add_modulated_norm),
    ("layer_norm", norms.add_layer_norm),
    ("rms_norm", norms.add_rms_norm),
    ("group_norm", convolutions.stage),
    (convolutions.CHAIN, convolutions.joined_stages),
    (convolutions.CHAIN, convolutions.residual),
    ("linear_act", activations.mlp),
    ("rotary", rotations.partial_rotary),
    ("rotary", rotations.rms_rotary),
    ("rotary", rotations.rotary_qk),
    ("act_mul", gates.glu),
    ("act_mul", adapters.gated),
    ("act_mul", gates.linear_act_mul),
    ("glu", gates.linear_glu),
    ("linear_act_mul", gates.gated_mlp),
    ("linear_glu", gates.packed_gated_mlp),
]
_DROPPING = "cross_entropy", losses.linear_cross_entropy


def fuse(graph: Graph, kinds: Collection[str], drops_logits: bool) -> None:
    for pattern in (norms.PATTERN, rotations.PATTERN):
        for match in matches(graph, pattern) if pattern.kind in kinds else ():
            graph.fuse(pattern.kind, match)
    for match in matches(graph, gates.PATTERN) if "gate" in kinds or graph.fusions else ():
        _fuse_each(graph, "norm", norms.gated_rms_norm(graph, match))
        if "gate" in kinds and match.results[0] in graph.nodes and gates.is_gated_block(match):
            graph.fuse("gate", match, snapshot)
    for match in losses.cross_entropy(graph) if "loss" in kinds else ():
        graph.fuse("loss", match)
    for found in matches(graph, activations.PATTERN):
        layer, _, activation, *_ = found.arguments
        if "mlp" in kinds:
            _fuse_each(graph, "mlp", activations.linear_act(found))
        if "norm" in kinds:
            _fuse_each(graph, "norm", convolutions.group_norm(layer, activation, found.results[0]))
    if "norm" in kinds:
        for step in graph.steps():
            _fuse_each(graph, "norm", convolutions.group_norm(step, None, step))
        _fuse_each(graph, "norm", convolutions.upsampled(graph))
        _fuse_each(graph, "norm", images.batch_norms(graph))
        _fuse_each(graph, "norm", images.channel_norms(graph))
        _fuse_each(graph, "norm", norms.of_torch(graph))
        # A modulation looks like a gated residual too, so it comes first.
        _apply(graph, _MODULATING)
        _fuse_each(graph, "norm", modulation.gated_adds(graph))
    _apply(graph, [*RULES, _DROPPING] if drops_logits else RULES)
    if "mlp" in kinds:  # After the rules, which may take the convolution into a chain.
        _fuse_each(graph, "mlp", images.activated_convolutions(graph))
    for match in adapters.shared_inputs(graph):
        graph.fuse("lora", match)


def _fuse_each(graph: Graph, kind: str, found: Iterable[Match]) -> None:
    """Of several matches for the same steps, the first that the graph takes stays."""
    for match in found:
        if all(result in graph.nodes for result in match.results):
            graph.fuse(kind, match)


def _apply(graph: Graph, rules: Iterable[tuple[str, Rule]]) -> None:
    for operator, rule in rules:
        for node in graph.fusions:
            if node.match.operator == operator and node in graph.nodes:
                any(graph.fuse(node.kind, match) for match in rule(graph, node.match))
