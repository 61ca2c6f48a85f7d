name: Wheels

# A run for a tag can read the caches of main, but not those of an earlier tag, and GitHub drops a
# cache after a week without use. So this also runs on main, which keeps a release's toolchains warm.
on:
  workflow_call:
  push:
    branches: [main]
    paths: [".github/workflows/wheels.yml", "CMakeLists.txt", "Makefile", "pyproject.toml", "wheels/**"]
  schedule:
    - cron: "17 3 * * 1,4"

permissions:
  contents: read

jobs:
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      builds: ${{ steps.matrix.outputs.builds }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - id: matrix
        run: python3 wheels/matrix.py github >> "$GITHUB_OUTPUT"

  build:
    needs: plan
    strategy:
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.builds) }}
    runs-on: ${{ matrix.runner }}
    # A CPU whose wheels have never run must not hold back the others.
    continue-on-error: ${{ !matrix.has_run }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.12"
      - uses: actions/cache@0057852bfaa89a56745cba8c7296529d2fc39830 # v4.3.0
        with:
          path: ~/.cache/sgl-prebuilt-container
          key: container-${{ matrix.flavour }}-${{ matrix.cpu }}-${{ hashFiles('wheels/flavours.json', 'python/sgl_prebuilt/build/toolchain.py') }}
      - run: make cibuildwheel
        env:
          CUDA: ${{ matrix.flavour }}
      - name: Let the cache read what the container's root wrote
        run: sudo chown -R "$USER" ~/.cache/sgl-prebuilt-container
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: dist-${{ matrix.flavour }}-${{ matrix.cpu }}
          path: dist/*.whl
