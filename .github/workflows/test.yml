name: Test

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
        os: [ubuntu-latest, macos-latest, windows-latest]
        targets: [test test-examples]
        python: ["3.11"]
        include:
          - { os: ubuntu-latest, targets: lint docs test-minimum, python: "3.11" }
          - { os: ubuntu-latest, targets: test-latest, python: "3.13" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os == 'Windows'
        run: choco install make
      - shell: bash
        run: make ${{ matrix.targets }} PYTHON=python LATEST_PYTHON=python NOTEBOOKS=off
