PYTHON ?= python3
BIN := .venv/bin
PROMPT ?= Explain in two sentences why the sky is blue.
export PROMPT

.PHONY: test fuzz-opts fuzz-chains lint demo reference generate bench install-check

test: .venv/installed-dev
	$(BIN)/pytest -q -n auto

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
