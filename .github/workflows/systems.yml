name: Systems

on: [push, pull_request]

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    container: python:3.12-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  others:
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.system }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ".[export,onnx]" pytest pytest-xdist hypothesis mpmath gguf transformers torch==2.13.0
      - run: treadle demo --seconds 20
      - run: pytest -q tests/test_docs.py -k "exporting or quickstart"
      - run: pytest -q -n auto -m "not long" -k "not sdot_runs" tests/{backends,custom,fft,ir,kernel,lazy,linalg,nn,passes,planner,runtime,support,tensor,tracing}
