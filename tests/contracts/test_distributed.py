"""DTensor, tensor parallelism, FSDP2 and DDP, on two real ranks."""

import pytest
from helpers import SUPPORT, run_python, run_two_ranks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "checks",
    [
        "every_placement broadcasts_and_empty_shards nothing_is_sent_needlessly",
        "autocast_and_compile sharded_losses logits_are_never_gathered sharded_experts",
        "tensor_parallel fsdp2 ddp language_model adapters head_in_its_own_group",
    ],
)
def test_two_ranks_agree_with_one(checks, tmp_path):
    run_two_ranks(SUPPORT / "two_ranks.py", tmp_path, *checks.split())


@pytest.mark.parametrize(
    "imports", ["fused_ops, torch.distributed.tensor", "torch.distributed.tensor, fused_ops"]
)
def test_rules_load_in_either_order(imports):
    assert (
        run_python(
            "-c", f"import sys, {imports}; print('fused_ops._dispatch.dtensor' in sys.modules)"
        )
        == "True\n"
    )
