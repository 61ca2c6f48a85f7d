name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.12"
      - uses: actions/cache@0057852bfaa89a56745cba8c7296529d2fc39830 # v4.3.0
        with:
          # Not the compiled kernels beside them, which each run should build for itself.
          path: |
            ~/.cache/sgl-prebuilt/cuda-*
            ~/.cache/sgl-prebuilt/triton-*
          key: toolchains-${{ hashFiles('wheels/flavours.json', 'python/sgl_prebuilt/build/toolchain.py') }}
      - run: .ci/run
        env:
          TORCH_INDEX: https://download.pytorch.org/whl/cpu

  other-torches:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    strategy:
      matrix:
        torch: ["torch==2.8.*", "torch"]
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.12"
      - uses: actions/cache/restore@0057852bfaa89a56745cba8c7296529d2fc39830 # v4.3.0
        with:
          path: |
            ~/.cache/sgl-prebuilt/cuda-*
            ~/.cache/sgl-prebuilt/triton-*
          key: toolchains-${{ hashFiles('wheels/flavours.json', 'python/sgl_prebuilt/build/toolchain.py') }}
      - run: make test ARCHS=90a PYTEST_ARGS="tests/runtime tests/ops"
        env:
          TORCH: ${{ matrix.torch }}
          TORCH_INDEX: https://download.pytorch.org/whl/cpu
