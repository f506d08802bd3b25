name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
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
