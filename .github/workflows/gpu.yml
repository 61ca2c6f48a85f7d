name: GPU tests

# Never on a pull request: that would run a stranger's code on the self-hosted runner.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu

jobs:
  test:
    # Set the repository variable once a runner with a GPU and compute-sanitizer exists.
    if: vars.HAS_GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - run: make test-gpu
