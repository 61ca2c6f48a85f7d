name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

concurrency:
  group: release

jobs:
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    permissions:
      contents: read
    outputs:
      builds: ${{ steps.matrix.outputs.builds }}
      flavours: ${{ steps.matrix.outputs.flavours }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.12"
      - id: matrix
        run: python wheels/matrix.py github --tag "$GITHUB_REF_NAME" >> "$GITHUB_OUTPUT"
      - run: make test sdist
        env:
          TORCH_INDEX: https://download.pytorch.org/whl/cpu
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    needs: plan
    strategy:
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.builds) }}
    runs-on: ${{ matrix.runner }}
    # A CPU whose wheels have never run must not hold back the others.
    continue-on-error: ${{ !matrix.has_run }}
    timeout-minutes: 40
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.12"
      - run: make cibuildwheel
        env:
          CUDA: ${{ matrix.flavour }}
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: wheel-${{ matrix.flavour }}-${{ matrix.cpu }}
          path: dist/*.whl

  publish:
    needs: wheels
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    environment: release
    permissions:
      contents: write # the index branch and the release
      id-token: write # provenance
      attestations: write # provenance
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          path: dist
          merge-multiple: true
      - uses: actions/attest-build-provenance@977bb373ede98d70efdf65b84cb5f73e068dcc2a # v3.0.0
        with:
          subject-path: dist/*
      - name: Add the wheels to the index
        run: |
          pip install --no-deps --no-index --find-links dist --only-binary :all: sgl-prebuilt
          gh auth setup-git
          git config --global user.name "$GITHUB_ACTOR"
          git config --global user.email "$GITHUB_ACTOR@users.noreply.github.com"
          wheels/update_index.sh "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" gh-pages dist/*.whl
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*

  image:
    needs: [plan, publish]
    strategy:
      fail-fast: false
      matrix:
        flavour: ${{ fromJSON(needs.plan.outputs.flavours) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write # the image
    env:
      CUDA: ${{ matrix.flavour }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          name: wheel-${{ matrix.flavour }}-x86_64
          path: dist
      - name: Build and check
        run: |
          docker build -f wheels/Dockerfile --build-arg CUDA -t image .
          docker run --rm -i --user 54321:54321 image sh < wheels/check_image.sh
      - name: Push
        env:
          TOKEN: ${{ github.token }}
        run: |
          name="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$CUDA"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker tag image "$name"
          docker push "$name"
