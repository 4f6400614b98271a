"""transformers' `ACT2FN`, a dict that makes a new module for each look-up of an activation."""

import sys
from typing import Any

from fused_ops.patching._tracing.steps import Step
from fused_ops.patching._tracing.trace import Trace


def item(trace: Trace, container: Step, key: Any) -> Any:
    library = sys.modules.get("transformers.activations")
    if type(container.example) is not getattr(library, "ClassInstantier", None):
        return None
    table, name = trace.pin(container), trace.plain(key)
    entry = trace.source(dict.__getitem__(table, name))
    trace.guard(f"{trace.source(dict.get)}({container.path}, {name!r}) == {entry}")
    return trace.constant(table[name])
