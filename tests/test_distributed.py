"""DTensor, tensor parallelism, FSDP2 and DDP, on two real ranks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "checks",
    [
        "every_placement broadcasts_and_empty_shards nothing_is_sent_needlessly",
        "autocast_and_compile",
        "tensor_parallel fsdp2 ddp",
    ],
)
def test_two_ranks_agree_with_one(checks, tmp_path):
    def run(rank):
        arguments = ROOT / "tests/two_ranks.py", rank, tmp_path / "store", *checks.split()
        return run_python(
            *arguments, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=""
        )

    with ThreadPoolExecutor(2) as pool:
        assert all(output.endswith("ok\n") for output in pool.map(run, range(2)))


@pytest.mark.parametrize(
    "imports", ["fused_ops, torch.distributed.tensor", "torch.distributed.tensor, fused_ops"]
)
def test_rules_load_in_either_order(imports):
    assert (
        run_python("-c", f"import sys, {imports}; print('fused_ops._sharding' in sys.modules)")
        == "True\n"
    )
