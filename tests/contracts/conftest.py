import pytest
import torch
from mlp_pairs import PAIRS


@pytest.fixture(params=PAIRS)
def pair(request, device):
    """An MLP on our operators, its eager twin, and an input."""
    ours, plain = PAIRS[request.param]()
    return ours.to(device), plain.to(device), torch.randn(4, 32, 8, device=device)
