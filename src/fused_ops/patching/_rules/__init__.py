"""What `patch` looks for: patterns that are recognised by value, and rules that combine them."""

from collections.abc import Callable, Collection, Iterable

from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.match import Match
from fused_ops.patching._fusing.recogniser import matches
from fused_ops.patching._integrations.peft import snapshot
from fused_ops.patching._rules import adapters, gates, losses, norms, rotations

Rule = Callable[[Graph, Match], Iterable[Match]]

# Each rule is tried on every node of the operator beside it, and those before it go first.
RULES: list[tuple[str, Rule]] = [
    ("rms_norm", norms.add_rms_norm),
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
    for pattern in (norms.PATTERN, rotations.PATTERN, gates.PATTERN):
        for match in matches(graph, pattern) if pattern.kind in kinds else ():
            if pattern is not gates.PATTERN:
                graph.fuse(pattern.kind, match)
            elif gates.is_gated_block(match):
                graph.fuse(pattern.kind, match, snapshot)
    for match in losses.cross_entropy(graph) if "loss" in kinds else ():
        graph.fuse("loss", match)
    for operator, rule in [*RULES, _DROPPING] if drops_logits else RULES:
        for node in graph.fusions:
            if node.match.operator == operator and node in graph.nodes:
                any(graph.fuse(node.kind, match) for match in rule(graph, node.match))
    for match in adapters.shared_inputs(graph):
        graph.fuse("lora", match)
