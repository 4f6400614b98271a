# For a self-hosted runner with the label `gpu`, a Hopper card and the CUDA toolkit.
# Pull requests never run here, since they could run a stranger's code on that machine.
name: GPU
on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
concurrency: gpu # Benchmarks need the card to themselves.

jobs:
  test:
    runs-on: [self-hosted, linux, gpu]
    steps:
      - uses: actions/checkout@v4
      - run: make wheel
      - name: Check that torch sees the GPU, or its tests would be skipped
        run: .venv/bin/python -c "import torch; print(torch.cuda.get_device_name())"
      - run: make test sanitize WHEEL="$(echo dist/*.whl)"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl

  benchmark:
    needs: test
    runs-on: [self-hosted, linux, gpu]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: wheel
          path: dist
      - run: make bench WHEEL="$(echo dist/*.whl)" ARGS="--models" PINS=liger-kernel
      - uses: actions/upload-artifact@v4
        with:
          name: benchmark-json
          path: build/bench.json
      - run: make check-speed
