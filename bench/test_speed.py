"""The benchmarks and their targets. A missed target is reported; it never fails a run."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

import pytest
import torch
from conftest import Compare, Targets
from expert_workloads import gated_experts
from hybrid_workloads import causal_conv1d, gated_delta_rule, gated_rms_norm
from loss_workloads import cross_entropy, linear_cross_entropy, linear_log_probs
from results import TIE
from row_workloads import (
    add_layer_norm,
    add_modulated_norm,
    add_rms_norm,
    group_norm,
    layer_norm,
    modulated_norm,
    rms_norm,
    rms_rotary,
    rotary_qk,
)
from timing import Function, Timer, bandwidth, graph_timer, peak_bytes, set_count, wall_timer
from workloads import (
    Workload,
    act_mul,
    broadcast_mask,
    gated_mlp,
    geglu,
    gelu_sum,
    gpt_oss_glu,
    linear_geglu,
    lora_linear,
    mlp,
    welsch_loss,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

NO_SLOWER = 1 - TIE

DEVICE: list[tuple[Workload, Targets]] = [
    (geglu(32768, 1280), {"ceiling": 0.95}),
    (geglu(4096, 16384), {"ceiling": 0.95}),
    (geglu(8192, 2730), {"ceiling": 0.88}),
    (geglu(8192, 2731), {"ceiling": 0.88}),
    (geglu(32, 64, 56, 28, dtype=torch.float32), {}),
    (geglu(1, 16384), {"compile": 1.1}),
    (geglu(32768, 1280, training=True), {"ceiling": 0.95}),
    (geglu(8192, 2730, training=True), {}),
    (act_mul("gelu", 4096, 16384, training=True), {"ceiling": 0.95}),
    (act_mul("gelu_tanh", 4096, 16384, training=True), {"ceiling": 0.95}),
    (gpt_oss_glu(16384, 2880, training=True), {}),
    (welsch_loss(32, 64, 56, 56), {"compile": 1.05}),
    (welsch_loss(32, 64, 56, 56, training=True), {"compile": 1.12}),
    (gelu_sum(8, 4096, 4096), {"ceiling": 0.8}),
    (gelu_sum(65536, 512), {"compile": 1.8, "ceiling": 0.85}),
    (gelu_sum(4, 14, 40, dtype=torch.float32), {}),
    (gelu_sum(8192, 4096, dim=1, training=True), {}),
    (broadcast_mask(16384, 4096), {"ceiling": 0.95}),
    (broadcast_mask(18, 44), {}),
    (broadcast_mask(16384, 4096, training=True), {}),
]

ROWS: list[tuple[Workload, Targets]] = [
    *(
        (norm(rows, width, training=training), {"ceiling": share})
        for norm in (rms_norm, add_rms_norm, layer_norm)
        for rows, width, training, share in [
            (16384, 2048, False, 0.93),
            (262144, 128, False, 0.93),
            (16384, 2048, True, 0.85),
            (16384, 4096, True, 0.88),
            (262144, 128, True, 0.85),
        ]
    ),
    (rotary_qk(8, 2048), {"ceiling": 0.94}),
    (rotary_qk(8, 2048, training=True), {}),
    (rms_rotary(4, 2048), {"ceiling": 0.85}),
    (rms_rotary(4, 2048, training=True), {"ceiling": 0.7}),
    *(
        (make(*sizes, training=training), {peer: target})
        for make, sizes, peer, targets in [
            (add_layer_norm, (32768, 768), "ceiling", (0.92, 0.85)),
            (modulated_norm, (2, 4096, 3072), "ceiling", (0.85, 0.75)),
            (add_modulated_norm, (2, 4096, 3072), "ceiling", (0.88, 0.75)),
            (group_norm, (1, 256, 512), "ceiling", (0.85, 0.75)),
            (group_norm, (1, 256, 512, True), "ceiling", (0.85, 0.75)),
            (group_norm, (8, 320, 64, True), "compile", (1.4, 1.8)),
            (gated_rms_norm, (131072, 128), "ceiling", (0.88, 0.80)),
            (causal_conv1d, (8, 2048, 6144), "ceiling", (0.85, 0.75)),
        ]
        for training, target in zip((False, True), targets, strict=True)
    ),
]

DELTA_RULE: list[tuple[Workload, Targets]] = [
    (gated_delta_rule(*sizes, training=training), {"fla": 1.0})
    for sizes in [(2, 2048), (8, 2048), (1, 16384)]
    for training in (False, True)
]

LINEAR: list[tuple[Workload, Targets]] = [
    (linear_geglu(32768, 320, 1280), {"compile": 1.8}),
    (linear_geglu(8192, 640, 2560), {"compile": 1.45}),
    (linear_geglu(2048, 1280, 5120), {"compile": 1.2}),
    (linear_geglu(16384, 768, 1152), {"compile": 1.45}),
    (linear_geglu(4096, 2048, 16384), {"compile": 1.06}),
    (linear_geglu(8192, 4096, 14336), {}),
    (linear_geglu(16, 4096, 14336), {}),
    (gated_mlp(32768, 320, 1280), {"compile": 1.25}),
    (gated_mlp(8192, 640, 2560), {"compile": 1.15}),
    (gated_mlp(16384, 768, 1152), {"compile": 1.15}),
    (gated_mlp(4096, 2048, 16384), {"compile": 1.04}),
    (gated_mlp(8192, 1280, 3420), {"compile": 1.0}),  # Not a multiple of 8.
    (mlp(32768, 768, 3072), {"compile": 1.2}),
    (mlp(32768, 768, 3072, training=True), {"compile": 1.15}),
    (mlp(4096, 3072, 12288), {}),
    (mlp(4096, 3072, 12288, training=True), {"compile": 1.02}),
]

LORA: list[tuple[Workload, Targets]] = [
    (lora_linear(8192, 2048, 8192), {"compile": 1.55}),
    (lora_linear(8192, 2048, 8192, training=True), {"compile": 1.45}),
    (lora_linear(4096, 4096, 4096), {"compile": 1.25}),
    (lora_linear(4096, 4096, 4096, training=True), {"compile": 1.25}),
]

LOSSES: list[tuple[Workload, Targets]] = [
    (cross_entropy(4096, 128256), {"ceiling": 0.9}),
    (cross_entropy(16384, 32000), {"ceiling": 0.9}),
    (cross_entropy(8192, 50257), {}),  # Its rows are not aligned.
    (linear_cross_entropy(8192, 2048, 128256), {"compile": 1.05}),
    (linear_cross_entropy(8192, 1024, 151936), {"compile": 1.15}),
    (linear_cross_entropy(16384, 768, 50368), {"compile": 1.1}),
    (linear_cross_entropy(8192, 768, 50257), {}),
    (linear_cross_entropy(8192, 4096, 128256), {}),
    (linear_log_probs(8192, 2048, 128256), {"losses": 1 / 1.08}),
    (linear_log_probs(8192, 1024, 151936), {"losses": 1 / 1.08}),
    (linear_log_probs(8192, 2048, 128256, frozen=True), {"losses": 1.25}),
]

EXPERTS: list[tuple[Workload, Targets]] = [
    (gated_experts(*shape, training=training, skewed=skewed), {"compile": target})
    for shape, skewed, targets in [
        ((8192, 2048, 768, 128, 8), False, (1.4, 1.25)),
        ((16384, 2048, 1024, 64, 8), False, (1.35, 1.3)),
        ((24576, 1536, 256, 128, 8), False, (1.6, 1.5)),
        ((8192, 2048, 768, 128, 8), True, (1.0, 1.0)),
    ]
    for training, target in zip((False, True), targets, strict=True)
]

# The speed-up over eager: as called normally, and under inference_mode.
HOST: list[tuple[Workload, float, float]] = [
    (geglu(4, 64), 1.3, 1.8),
    (welsch_loss(4, 64), 2.8, 3.5),
    (gelu_sum(4, 14, 40, dtype=torch.float32), 1.15, 1.6),
    (broadcast_mask(18, 44), 0.9, 1.15),
    (linear_geglu(4, 64, 64), 1.0, 1.0),
    (rms_norm(4, 64), 1.0, 1.0),
    (rotary_qk(1, 4), 1.0, 1.0),
]

CPU: list[tuple[Workload, Targets]] = [
    (make(rows, width, dtype=dtype), {"eager": target})
    for make, width, target in [
        (geglu, 2048, 1.3),
        (welsch_loss, 4096, 1.3),
        (gelu_sum, 4096, 1.3),
        (broadcast_mask, 4096, NO_SLOWER),
        (rms_norm, 2048, 1.3),
        (add_rms_norm, 2048, 1.3),
        (layer_norm, 2048, 1.3),
        (lambda rows, heads, dtype: rotary_qk(1, rows, heads, dtype=dtype), (16, 4), 1.3),
        (cross_entropy, 4096, 1.3),
    ]
    for dtype in (torch.float32, torch.bfloat16)
    for rows in (64, 512, 8192)
]


def sweep() -> Iterator[Workload]:
    """Sizes from 10³ to 10⁹ elements, then the length of the summed dimension."""
    for power in range(3, 10):
        rows, columns = 10 ** (power // 2), 10 ** (power - power // 2)
        for dtype in (torch.float32, torch.bfloat16):
            yield welsch_loss(rows * columns, dtype=dtype)
            yield broadcast_mask(rows, columns, dtype=dtype)
            yield from (gelu_sum(rows, columns, dim=dim, dtype=dtype) for dim in (0, 1))
    for length in (2, 3, 8, 17, 64, 250, 1001, 2**14, 2**17, 2**20, 2**23):
        for dtype in (torch.float32, torch.bfloat16):
            yield gelu_sum(length, 2**25 // length, dim=0, dtype=dtype)
            yield gelu_sum(2**25 // length, length, dim=1, dtype=dtype)


SWEEP = [(workload, {"eager": 1 / 1.1, "compile": 1 / 1.1}) for workload in sweep()]


def linear_sweep() -> Iterator[Workload]:
    """A grid of round sizes, then seeded ragged ones."""
    rows = (1, 64, 256, 1024, 4096, 16384, 65536)
    shapes = list(itertools.product(rows, (64, 320, 1024, 2048, 8192), (256, 1280, 4096, 14336)))
    generator = random.Random(0)
    for _ in range(260):
        m, k, d = (int(2 ** generator.uniform(*span)) for span in [(4, 16), (3, 10), (3, 11)])
        shapes.append((m, 8 * k, 8 * d))
    for index, shape in enumerate(shapes):
        if math.prod(shape) <= 2**38:
            yield linear_geglu(*shape, bias=index % 3 > 0)


def over(rows: list[tuple[Workload, ...]]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("row", rows, ids=lambda row: str(row[0]))


def on_gpu(
    compare: Compare, workload: Workload, targets: Targets, only: Sequence[str] | None = None
) -> None:
    first = workload.inputs("cuda")
    moved = workload.fewest_bytes(first)
    input_sets = [first, *(workload.inputs("cuda") for _ in range(set_count(moved) - 1))]
    contenders = workload.contenders("cuda", compiled=not only)
    contenders = {name: contenders[name] for name in only or contenders}

    def timer(name: str, function: Function) -> Timer:
        if name in workload.uncapturable:
            return wall_timer(function, first, calls=4, to_the_end=True)
        return graph_timer(function, input_sets)

    compare(
        {name: timer(name, function) for name, function in contenders.items()},
        dict.fromkeys(("compile", "liger", "unfused"), NO_SLOWER) | targets,
        ceiling=moved / bandwidth("cuda") if workload.has_ceiling else None,
        peaks={name: peak_bytes(function, first) for name, function in contenders.items()},
    )


@needs_gpu
@over([*DEVICE, *ROWS, *DELTA_RULE, *LINEAR, *LORA, *LOSSES, *EXPERTS])
def test_device(compare: Compare, row: tuple[Workload, Targets]) -> None:
    on_gpu(compare, *row)


@needs_gpu
@over([(gated_experts(8, 2048, 768, 128, 8), {"compile": 1.3})])
def test_wall_clock(compare: Compare, row: tuple[Workload, Targets]) -> None:
    """For calls so small that the host's time counts as much as the GPU's."""
    workload, targets = row
    inputs, contenders = workload.inputs("cuda"), workload.contenders("cuda")
    timers = {name: wall_timer(f, inputs, 100, to_the_end=True) for name, f in contenders.items()}
    compare(timers, targets)


@needs_gpu
@pytest.mark.skipif("not config.getoption('sweep')", reason="needs --sweep")
@over(SWEEP)
def test_sweep(compare: Compare, row: tuple[Workload, Targets]) -> None:
    on_gpu(compare, *row)


@needs_gpu
@pytest.mark.skipif("not config.getoption('sweep')", reason="needs --sweep")
@pytest.mark.parametrize("workload", list(linear_sweep()), ids=str)
def test_linear_sweep(compare: Compare, workload: Workload) -> None:
    on_gpu(compare, workload, {}, only=("ours", "unfused"))


@over(HOST)
@pytest.mark.parametrize("mode", ["normal", "inference_mode"])
def test_host(compare: Compare, row: tuple[Workload, float, float], mode: str) -> None:
    workload, normal_target, inference_target = row
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.inference_mode(mode == "inference_mode"):
        inputs = workload.inputs(device)
        contenders = workload.contenders(device, compiled=False)
        timers = {name: wall_timer(function, inputs, 500) for name, function in contenders.items()}
        target = normal_target if mode == "normal" else inference_target
        compare(timers, {"eager": target} if device == "cuda" else {})


@over(CPU)
def test_cpu(
    compare: Compare, row: tuple[Workload, Targets], request: pytest.FixtureRequest
) -> None:
    workload, targets = row
    inputs = workload.inputs("cpu")
    moved = workload.fewest_bytes(inputs)
    contenders = workload.contenders("cpu", compiled=request.config.getoption("compile_cpu"))
    calls = max(1, 2**26 // moved)
    compare(
        {name: wall_timer(function, inputs, calls) for name, function in contenders.items()},
        targets,
        ceiling=moved / bandwidth("cpu"),
        peaks={name: peak_bytes(function, inputs) for name, function in contenders.items()},
    )
