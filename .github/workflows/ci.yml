# The targets of .ci/run, then the same wheel on the oldest and newest Python and torch.
name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: make lint site
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: build/site

  asan:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: make asan

  wheel:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        cuda: ["12.6", "13.0"]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/cuda
        with:
          version: ${{ matrix.cuda }}
      - run: make wheel sdist
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.cuda }}
          path: dist

  test:
    needs: wheel
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: torch==2.11.0, cuda: "13.0" }
          - { python: "3.12", torch: torch, cuda: "12.6" }
          - { python: "3.14", torch: torch, cuda: "13.0" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: wheel-${{ matrix.cuda }}
          path: dist
      - run: make test WHEEL="$(echo dist/*.whl)" PINS=${{ matrix.torch }}
      - run: make bench WHEEL="$(echo dist/*.whl)" ARGS="--rounds 2 --models"

  installs:
    needs: wheel
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: ./.github/actions/cuda
        with:
          version: "13.0"
      - uses: actions/download-artifact@v4
        with:
          name: wheel-13.0
          path: dist
      # Not through make, whose environment would hold a second torch on the runner's 14 GB.
      - run: tools/check_installs.sh dist/*.whl
