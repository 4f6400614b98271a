# A tag such as v0.1.0 gets a draft release, with manylinux wheels and the sdist.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    container: quay.io/pypa/manylinux_2_28_x86_64
    strategy:
      matrix:
        cuda: ["12.9", "13.0"]
    env:
      PYTHON: /opt/python/cp312-cp312/bin/python
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag names the version
        run: grep -x "__version__ = \"${GITHUB_REF_NAME#v}\"" src/fused_ops/__init__.py
      - uses: ./.github/actions/cuda
        with:
          version: ${{ matrix.cuda }}
      - run: make manylinux
      - run: make test WHEEL="$(echo dist/*manylinux*.whl)" ARGS='-m "not slow"'
      - if: matrix.cuda == '13.0'
        run: make sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.cuda }}
          path: |
            dist/*manylinux*.whl
            dist/*.tar.gz

  draft:
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
