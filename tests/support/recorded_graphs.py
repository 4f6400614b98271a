"""Stands in for CUDA's graphs on the CPU, so that the decisions around them are tested there too.

Like a real one, its replay runs no code of the model, and uses the addresses that it recorded.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fused_ops.patching._graphs import cuda
from fused_ops.patching._graphs.calls import EagerError
from fused_ops.patching._graphs.replayer import replayer_of


class _Recorder(TorchDispatchMode):
    only_watches = True
    __module__ = cuda.__name__  # As part of the package, it does not switch the fusions off.

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            fixed = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.steps.append((op, *fixed))
        return result

    def replay(self):
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, results in self.steps:
                new = op(*args, **kwargs)
                for old, value in zip(tree_leaves(results), tree_leaves(new), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != value.data_ptr():
                        old.copy_(value)


def _capture(pool, device, function):
    # On a GPU, `tolist` copies to the host, which ends a capture. Here it would call no operator.
    refusal = EagerError("it reads a tensor's values on the host, in `tolist`")
    no_lists = mock.patch.object(torch.Tensor, "tolist", side_effect=refusal)
    with torch.random.fork_rng([]), no_lists, _Recorder() as recorder:
        result = function()
    return recorder.replay, result


@contextlib.contextmanager
def graphs_on(device):
    with contextlib.ExitStack() as stack:
        # A busy machine must not decide what a test replays.
        stack.enter_context(mock.patch.object(cuda, "seconds", lambda device, function: 0))
        if device == "cpu":
            stack.enter_context(mock.patch.object(cuda.Pool, "capture", _capture))
            stack.enter_context(mock.patch.object(cuda, "check_device", lambda device: None))
            stack.enter_context(mock.patch.object(cuda, "most_cache_bytes", lambda device: 2**28))
        yield


def outcomes(model):
    """Since the last look."""
    found = dict(replayer_of(model).outcomes)
    replayer_of(model).outcomes.clear()
    return found
