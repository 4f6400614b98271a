"""Checks a release wheel: its name, its size, its files, and the GPU code that is really in it."""

import re
import struct
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

LARGEST_SIZE = 25_000_000
FILES = ["fused_ops/_C.abi3.so", "fused_ops/py.typed", "LICENSE"]
TARGETS = {"sm_75", "sm_80", "sm_86", "sm_90a", "compute_90"}
BLACKWELL = {"sm_100", "sm_120"}  # Toolkits before 12.8 cannot compile for these.

_FATBIN = re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16))  # Magic, version, header size.
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")
_PTX, _ARCHITECTURE_SPECIFIC = 1, 1 << 20


def targets_by_source(library: bytes) -> Iterator[set[str]]:
    """nvcc leaves a container for each .cu file, with an entry for each target."""
    for header in re.finditer(_FATBIN + b"(.{8})", library, re.DOTALL):
        at, targets = header.end(), set()
        while at < header.end() + int.from_bytes(header[1], "little"):
            kind, header_size, size, number, flags = _ENTRY.unpack_from(library, at)
            suffix = "a" if flags & _ARCHITECTURE_SPECIFIC else ""
            targets.add(f"{'compute' if kind == _PTX else 'sm'}_{number}{suffix}")
            at += header_size + size
        yield targets


def faults(wheel: Path) -> Iterator[str]:
    if not re.search(r"\+cu\d\d-cp310-abi3-", wheel.name):
        yield "its name lacks +cu<major>-cp310-abi3"
    if wheel.stat().st_size > LARGEST_SIZE:
        yield f"it has {wheel.stat().st_size} bytes, over the limit of {LARGEST_SIZE}"
    with zipfile.ZipFile(wheel) as archive:
        for file in FILES:
            if not any(name.endswith(file) for name in archive.namelist()):
                yield f"it lacks {file}"
        library = archive.read(FILES[0]) if FILES[0] in archive.namelist() else b""
    wanted = TARGETS if re.search(rb"CUDA 12\.6 for ", library) else TARGETS | BLACKWELL
    for targets in list(targets_by_source(library)) or [set()]:
        if missing := wanted - targets:
            yield f"it lacks code for {' '.join(sorted(missing))}"
            break


def main(wheel: Path) -> None:
    if found := list(faults(wheel)):
        sys.exit(f"{wheel.name}: {'; '.join(found)}")
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB, with code for every listed GPU")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
