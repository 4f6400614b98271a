"""What only the matrix kernels can get wrong."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import over_cases
from helpers import HALVES, assert_same, captured, over_dtypes, result_and_grads
from linear_helpers import (
    ACT_MUL,
    FUSED_SHAPES,
    GLU,
    MLP,
    assert_within_bound,
    paths,
    require_hopper,
    sized,
    squared_errors,
)

from fused_ops import act_mul, explain, linear_act_mul, reference

over_tiles = pytest.mark.parametrize("tile", FUSED_SHAPES)


@pytest.fixture(autouse=True)
def hopper(gpu):
    require_hopper()


@over_tiles
@over_dtypes(HALVES)
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_each_activation(gpu, tile, dtype, activation):
    case, tensors = sized(MLP, FUSED_SHAPES[tile], gpu, dtype, activation=activation)
    assert_within_bound(squared_errors(case, tensors), dtype)


@over_dtypes(HALVES)
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("features", [16, 512], ids=["small", "few_rows"])
def test_every_gate_value(gpu, dtype, activation, features):
    """With exact projections, the epilogue must give the elementwise kernel's very bits."""
    gates = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=gpu).view(dtype)
    values = torch.randn_like(gates)
    x, weight = gates.new_zeros(3, features), gates.new_zeros(2**16, features)
    arguments = x, weight, weight, gates, values, activation
    assert explain(linear_act_mul, *arguments).forward.fused
    assert_same(linear_act_mul(*arguments), act_mul(gates, values, activation).expand(3, -1))


@over_cases([GLU, ACT_MUL, MLP])
@over_dtypes(HALVES)
@pytest.mark.usefixtures("poisoned")
def test_random_shapes(gpu, case, dtype):
    generator = random.Random(f"{case.id} {dtype}")
    pooled, fused = 0, 0
    while fused < 30:
        rows, features, width = (int(2 ** generator.uniform(0, top)) for top in (14, 9, 10))
        gate = generator.choice(["first", "second"])
        call = sized(case, (rows, 8 * features, 8 * width), gpu, dtype, gate=gate)
        if rows * width <= 2**21 and paths(*call).forward.fused:
            print(rows, 8 * features, 8 * width)  # Shown if it fails.
            errors = squared_errors(*call)
            assert_within_bound(errors, dtype)
            pooled, fused = pooled + errors, fused + 1
    assert_within_bound(pooled, dtype)


@over_tiles
def test_a_thousand_repeats_give_the_same_bits(gpu, tile):
    case, tensors = sized(MLP, FUSED_SHAPES[tile], gpu, torch.bfloat16)
    grad = torch.randn_like(tensors[0])
    first = result_and_grads(case, tensors, grad)
    differences = torch.zeros((), dtype=torch.int64, device=gpu)
    for _ in range(1000):
        for a, b in zip(
            [case(*tensors), *result_and_grads(case, tensors, grad)],
            [first[0], *first],
            strict=True,
        ):
            differences += (a != b).any()
    assert differences == 0


@over_tiles
def test_graph_of_a_chain(gpu, tile):
    """Each kernel starts before the one that writes its input has ended."""
    case, (x, *parameters) = sized(MLP, FUSED_SHAPES[tile], gpu, torch.bfloat16)

    def chain(pause):
        produced = act_mul(x, x, "sigmoid")
        pause()
        return result_and_grads(case, [produced, *parameters])

    graph, results = captured(lambda: chain(lambda: None))
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same(results, chain(torch.cuda.synchronize))


def test_two_threads_on_two_streams(gpu):
    calls = [sized(MLP, FUSED_SHAPES["usual"], gpu, torch.bfloat16) for _ in range(2)]
    expected = [[result_and_grads(*call)] * 10 for call in calls]
    torch.cuda.synchronize()

    def repeat(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [result_and_grads(*call) for _ in range(10)]

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(repeat, calls))
    torch.cuda.synchronize()
    assert_same(results, expected)


@pytest.mark.filterwarnings("ignore:.*GreenContext")
def test_context_with_part_of_the_device(gpu):
    case, tensors = sized(GLU, FUSED_SHAPES["usual"], gpu, torch.bfloat16)
    expected, part = case(*tensors), torch.cuda.GreenContext.create(num_sms=32, device_id=0)
    part.set_context()
    try:
        result = case(*tensors)
    finally:
        part.pop_context()
    assert_same([result, case(*tensors)], [expected] * 2)


@over_dtypes(HALVES)
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_odd_width_is_padded(gpu, dtype, activation):
    case, tensors = sized(MLP, (4096, 1024, 2043), gpu, dtype, activation=activation)
    assert paths(case, tensors).forward.fused
    assert_within_bound(squared_errors(case, tensors), dtype)
    assert_same(case(*tensors), result_and_grads(case, tensors)[0])


def test_inference_allocates_only_the_result(gpu):
    case, tensors = sized(GLU, FUSED_SHAPES["usual"], gpu, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = case(*tensors)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * result.nbytes


def test_fused_backward_with_frozen_weights(gpu):
    case, (x, *parameters) = sized(MLP, FUSED_SHAPES["usual"], gpu, torch.bfloat16)
    expected = result_and_grads(case, [x, *parameters])[:2]
    assert_same(result_and_grads(lambda x: case(x, *parameters), [x]), expected)


def test_explain_follows_autocast(gpu):
    call = sized(MLP, FUSED_SHAPES["usual"], gpu, torch.float32)
    assert "needs float16 or bfloat16" in paths(*call).forward.obstacle
    with torch.autocast(gpu):
        assert str(paths(*call)) == "forward fused\nbackward fused"


@pytest.mark.slow
def test_compiled(gpu):
    case, tensors = sized(MLP, FUSED_SHAPES["usual"], gpu, torch.bfloat16)
    compiled = torch.compile(lambda *tensors: case(*tensors), fullgraph=True)
    for actual, expected in zip(
        *(result_and_grads(f, tensors) for f in (compiled, case)), strict=True
    ):
        assert (actual - expected).float().norm() <= 2**-8 * expected.float().norm()
