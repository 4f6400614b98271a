name: Install nvcc
description: Installs the parts of the CUDA toolkit that the build needs, from conda-forge.
inputs:
  version:
    description: The toolkit's version, such as 13.0
    required: true
runs:
  using: composite
  steps:
    - uses: mamba-org/setup-micromamba@v2
      with:
        environment-name: cuda
        init-shell: none
        condarc: "channels: [conda-forge]"
        create-args: >-
          cuda-version=${{ inputs.version }}
          cuda-nvcc-impl cuda-nvcc-tools cuda-cudart-dev cuda-cudart-static
    - run: echo "CUDA_HOME=$MAMBA_ROOT_PREFIX/envs/cuda" >> "$GITHUB_ENV"
      shell: bash
