"""Streams, graphs, devices and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import BINARY_CASES, IN_PLACE_CASES, capturable_dtype, inputs_made_by, over_cases
from helpers import assert_same, captured, result_and_grads, run_python

from fused_ops import act_mul, geglu, linear_glu, rms_norm, rotary
from fused_ops._dispatch.operator import as_tuple

LARGE = (2048, 4096)


@over_cases()
def test_graph_replays_on_new_data(gpu, case):
    tensors = [tensor.zero_() for tensor in case.inputs(gpu, LARGE, capturable_dtype(case))]
    graph, results = captured(lambda: result_and_grads(case, tensors))
    for _ in range(3):
        for tensor in tensors:
            tensor.normal_()
        graph.replay()
        assert_same(results, result_and_grads(case, tensors))


@over_cases()
def test_two_streams_at_once(gpu, case):
    inputs = [case.inputs(gpu, LARGE, torch.bfloat16) for _ in range(2)]
    expected = [result_and_grads(case, tensors) for tensors in inputs]
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    rounds = [[] for _ in range(10)]
    for results in rounds:
        for stream, tensors in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(200_000)  # On another stream, the operator would run too early.
                results.append(result_and_grads(case, [tensor.clone() for tensor in tensors]))
    torch.cuda.synchronize()
    assert_same(rounds, [expected] * len(rounds))


@over_cases()
@pytest.mark.parametrize("shape", [(2, 64), (64, 2 * 1371), LARGE])
def test_waits_for_the_kernel_before(gpu, case, shape):
    """Our kernels let the next one start early, so they are the hardest producers to follow."""
    dtype = capturable_dtype(case, shape[-1])
    seeds = [torch.randn(shape, device=gpu, dtype=dtype) for _ in range(8)]
    companions = case.companions(seeds[0])

    def chain(pause):
        results = []
        for seed in seeds:
            produced = act_mul(seed, seed, "sigmoid")
            pause()
            results.append(case(produced, *companions))
            pause()
        return results

    graph, results = captured(lambda: chain(lambda: None))
    for seed in seeds:
        seed.normal_()
    graph.replay()
    expected = chain(torch.cuda.synchronize)
    assert_same(results, expected)
    assert_same(chain(lambda: None), expected)


@over_cases()
def test_new_thread(gpu, case):
    tensors = case.inputs(gpu)
    expected = case(*tensors)
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(case, *tensors).result(), expected)


@over_cases(IN_PLACE_CASES)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, 512:], lambda x: x.T])
def test_inputs_are_read_in_place(gpu, case, view):
    if case.name == "rms_rotary" and view(torch.empty(1024, 1024)).shape[-1] > 512:
        pytest.skip("a head of over 512 features takes the slower path in docs/guarantees.md")
    tensors = inputs_made_by(case, lambda: view(torch.randn(1024, 1024, device=gpu)))
    arguments = case.arguments(*tensors)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    returned = sum(result.nbytes for result in as_tuple(case.op(*arguments)))
    assert torch.cuda.max_memory_allocated() - before < returned + arguments[0].nbytes / 8


@over_cases()
def test_gpu_that_is_not_current(gpu, case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tensors = case.inputs("cuda:1")
    assert_same(case(*tensors).to("cuda:0"), case(*(tensor.to("cuda:0") for tensor in tensors)))
    assert torch.cuda.current_device() == 0


@over_cases(BINARY_CASES)
def test_two_devices_are_an_error(gpu, case):
    a, b = case.inputs(gpu)
    with pytest.raises(ValueError, match="must be on one device, but got cuda:0 and cpu"):
        case(a, b.cpu())
    with pytest.raises(ValueError, match="must be on one device, but got cpu and cuda:0"):
        case(a.cpu(), b)


@over_cases(BINARY_CASES)
def test_cpu_scalar_joins_a_gpu_tensor(gpu, case):
    x, scalar = case.inputs(gpu)[0], torch.tensor(0.75)
    for function in (case, lambda a, b: case(b, a)):
        expected = result_and_grads(function, [x, scalar.to(gpu)])
        assert_same(result_and_grads(function, [x, scalar]), [*expected[:2], expected[2].cpu()])
    graph, result = captured(lambda: case(x, scalar))
    graph.replay()
    assert_same(result, case(x, scalar))


def test_weight_on_another_device(gpu):
    x, weight = torch.ones(2, 8, device=gpu), torch.ones(16, 8)
    with pytest.raises(ValueError, match="weight must be on cuda:0 like x, but got cpu"):
        linear_glu(x, weight, None, "gelu")
    with pytest.raises(ValueError, match="weight must be on cpu like x, but got cuda:0"):
        linear_glu(x.cpu(), weight.to(gpu), None, "gelu")


def test_parameter_or_table_on_another_device(gpu):
    x = torch.ones(2, 8, device=gpu)
    with pytest.raises(ValueError, match="weight must be on cuda:0 like x, but got cpu"):
        rms_norm(x, x[0].cpu())
    with pytest.raises(ValueError, match="sin must be on cuda:0 like x, but got cpu"):
        rotary(x, x, x.cpu())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_out_of_memory(gpu, mode):
    x = torch.ones(1, 2**20, device=gpu, requires_grad=True)
    packet = torch.ops.fused_ops.geglu
    compiled = torch.compile(lambda x: packet(x), backend="aot_eager")
    for function in (geglu, packet, packet.default, compiled):
        with mode(), pytest.raises(torch.OutOfMemoryError, match="has a total capacity of"):
            function(x.expand(2**22, -1))
    assert geglu(x).isfinite().all()


@pytest.mark.slow
def test_out_of_memory_in_a_backward_and_in_a_product(gpu):
    """In a process of its own, which may use little of the GPU."""
    script = """
import torch, fused_ops
def attempt(function):
    try:
        function()
    except torch.OutOfMemoryError as error:
        print(str(error)[:19])
x = torch.ones(2**14, 2**12, device="cuda", requires_grad=True)
y = fused_ops.geglu(x)
# cuBLAS has yet to allocate its workspace.
small = torch.ones(64, 64, device="cuda")
spare = [torch.empty(2**17, device="cuda") for _ in range(3)]
del spare
torch.cuda.set_per_process_memory_fraction(1e-6)
attempt(lambda: y.backward(y.detach()))
attempt(lambda: fused_ops.linear_glu(small, small, None, "gelu"))
"""
    assert run_python("-c", script).splitlines() == ["CUDA out of memory."] * 2
