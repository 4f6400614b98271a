"""Prints how many bytes of resident memory a million calls add. Takes the device."""

import contextlib
import resource
import sys
from pathlib import Path

from cases import CASES, joined

from fused_ops import glu


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def call(times, device):
    for case in CASES:
        plain = case.arguments(*case.inputs(device, (2, 8)))
        trained = case.arguments(*case.inputs(device, (2, 8), requires_grad=True))
        op = case.op
        for _ in range(times // len(CASES) // 100 + 1):
            for _ in range(99):
                op(*plain)
            joined(op(*trained), case).sum().backward()
            with contextlib.suppress(ValueError):
                glu(plain[0], "no such activation" * 20)


if __name__ == "__main__":
    call(200_000, sys.argv[1])
    before = resident()
    call(1_000_000, sys.argv[1])
    print(resident() - before)
