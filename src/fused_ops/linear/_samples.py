"""Sample calls of the linear operators, whose weights take their shapes from `x`."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fused_ops._dispatch.samples import Sample


@dataclass(frozen=True)
class LinearSample(Sample):
    activation: str = "gelu"
    gate: str = "second"
    width: int = 7
    outputs: int = 3

    def named_options(self, x: Tensor) -> dict[str, Any]:
        options = {"activation": self.activation, "gate": self.gate}
        return {name: option for name, option in options.items() if name in self.schema.names}

    def companions(self, x: Tensor) -> list[Tensor]:
        is_packed = "gate" in self.schema.names

        def parameter(name: str) -> Tensor:
            layer, _, kind = name.rpartition("_")
            rows = {"": (1 + is_packed) * self.width, "out": self.outputs}.get(layer, self.width)
            if kind == "bias":
                return x.new_empty(rows).normal_()
            columns = self.width if layer == "out" else x.shape[-1]
            return x.new_empty(rows, columns).normal_(std=max(columns, 1) ** -0.5)

        return [parameter(name) for name in self.tensors[1:]]

    def scaled(self, columns: int) -> tuple[Sample, int]:
        return replace(self, width=columns // 2, outputs=columns // 8), columns // 8
