# patch reads other libraries' code, so their new releases can change what it fuses.
# Nothing is pinned here: pip takes the newest torch, transformers, diffusers, peft and timm.
name: Weekly sweeps
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  sweeps:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      - run: make test ARGS=tests/patching
      - run: make sweeps
        if: ${{ !cancelled() }}
      - run: .venv/bin/pip list
        if: ${{ !cancelled() }}
