name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # Lightning's master changes without a commit here

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run

  versions:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: oldest
            python: "3.10"
            torch: torch==2.6.0
            lightning: lightning==2.4.0 pytorch-lightning==2.4.0 torchmetrics==1.6.0
          - name: newest
            python: "3.14"
            torch: torch
            lightning: lightning
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install ${{ matrix.torch }} ${{ matrix.lightning }}
      - name: Install the guard, which must leave torch and Lightning as they are
        run: |
          pip freeze | grep -E '^(torch|lightning)==' > "$RUNNER_TEMP/before"
          pip install -e ".[test]"
          pip freeze | grep -E '^(torch|lightning)==' | diff "$RUNNER_TEMP/before" -
      - run: pytest -n 2

  lightning-master:
    name: Lightning's master
    runs-on: ubuntu-latest
    timeout-minutes: 45
    # Unreleased code may be broken for reasons of its own, so only the weekly run and main report a failure.
    continue-on-error: ${{ github.event_name == 'pull_request' }}
    env:
      SOURCE: https://github.com/Lightning-AI/pytorch-lightning/archive/refs/heads/master.zip
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install -e ".[test]"
      - name: Install master under both of its package names
        run: |
          PACKAGE_NAME=lightning pip install --force-reinstall --no-deps --no-cache-dir "$SOURCE"
          PACKAGE_NAME=pytorch pip install --force-reinstall --no-deps --no-cache-dir "$SOURCE"
      - run: pytest -n 2
