PYTHON ?= python3
BIN := .venv/bin
GPU ?= CUDA
TORCH_DEVICE ?= cuda
PROMPT ?= Explain in two sentences why the sky is blue.
export PROMPT

.PHONY: test test-gpu-long gpu-check fuzz-opts fuzz-chains lint demo reference generate bench install-check

test: .venv/installed-dev
	$(BIN)/pytest -q -n auto

test-gpu-long: .venv/installed-dev
	GPU_LONG=1 $(BIN)/pytest -q -n auto tests/gpu tests/kernel/test_blocks.py
	$(BIN)/python -m benchmarks.gpu --small --eager --device CL --torch-device cpu --seconds 0.01

gpu-check: .venv/installed-dev
	$(BIN)/treadle devices $(GPU)
	GPU_CHECK=$(GPU) $(BIN)/pytest -q tests/gpu/test_ops.py tests/gpu/test_running.py
	$(BIN)/python -m benchmarks.gpu --device $(GPU) --torch-device $(TORCH_DEVICE)

fuzz-opts: .venv/installed
	$(BIN)/python tests/random_opts.py 0 2000

fuzz-chains: .venv/installed
	$(BIN)/python tests/random_chains.py 0 1000

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/installed
	$(BIN)/treadle demo

reference: .venv/installed
	$(BIN)/python docs/make_reference.py

generate: .venv/installed-models
	$(BIN)/treadle generate "$$PROMPT"

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ROWS)

install-check:
	PYTHON="$(PYTHON)" tests/install_check.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
