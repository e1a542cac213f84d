name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04] # macos-15 is arm64
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      MLX_ENABLE_TF32: "0" # The newest GPUs would multiply float32 with a 10-bit mantissa.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: smolvlm-checkpoints
      - name: Fall back to the CPU if the runner's GPU does not work
        if: runner.os == 'macOS'
        run: |
          make .venv/.dev
          if ! .venv/bin/python .github/probe_gpu.py; then
            echo "::warning::This runner's GPU does not work, so nothing here tests Metal."
            echo "VISCHAT_GPU=0" >> "$GITHUB_ENV"
          fi
      - run: bash .ci/run
