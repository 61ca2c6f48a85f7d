name: Matrix

# What is too slow for each push: other releases of torch and Triton, stock engines, every target, and --slow.
on:
  schedule:
    - cron: "41 2 * * 2,5"
  workflow_dispatch:

permissions:
  contents: read

env:
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    outputs:
      torches: ${{ steps.releases.outputs.torches }}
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
      - id: releases
        run: echo "torches=$(.ci/matrix --list)" >> "$GITHUB_OUTPUT"
      - run: make wheel ARCHS=90a
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: wheel
          path: dist/*.whl

  release:
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        torch: ${{ fromJSON(needs.plan.outputs.torches) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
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
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          name: wheel
          path: dist
      - run: SGL_PREBUILT_WHEEL="$(echo dist/*.whl)" .ci/matrix "$RELEASE"
        env:
          RELEASE: ${{ matrix.torch }}

  engine:
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        engine: [vllm==0.26.0, vllm==0.36.0, sglang==1.0.1]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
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
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          name: wheel
          path: dist
      - run: SGL_PREBUILT_WHEEL="$(echo dist/*.whl)" .ci/engines "$RELEASE"
        env:
          RELEASE: ${{ matrix.engine }}

  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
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
      - run: ARCHS='' PYTEST_ARGS=--slow .ci/run
