PYTHON ?= python3
BIN := .venv/bin
GPU ?= CUDA
TORCH_DEVICE ?= cuda
MINUTES ?= 10
BASE ?= HEAD
FUZZ := PYTHONPATH=tests $(BIN)/python -m fuzz
PROMPT ?= Explain in two sentences why the sky is blue.
export PROMPT
unexport PYTHONDONTWRITEBYTECODE

# System packages come before the steps that need them, even under -j.
.NOTPARALLEL:
.PHONY: test test-long test-gpu-long test-sharding-long test-network test-llama-cpp test-wine test-arm gpu-check fuzz fuzz-opts fuzz-chains onnx-cases onnx-models torch-samples test-cpus check-spills test-growth test-load lint demo reference generate chat serve bench bench-waits compare-code install-check

test: packages-for-test .venv/installed-dev
	$(BIN)/pytest -q -n auto --dist worksteal -m "not long"

test-long: packages-for-test .venv/installed-dev
	$(BIN)/pytest -q -n auto --dist worksteal -m long

test-gpu-long: packages-for-test .venv/installed-dev
	GPU_LONG=1 $(BIN)/pytest -q -n auto tests/gpu tests/kernel/test_blocks.py
	$(BIN)/python -m benchmarks.gpu --small --eager --device CL --torch-device cpu --seconds 0.01

test-sharding-long: .venv/installed-dev
	$(FUZZ) --only shardings --seed 0 --count 3300
	SHARDINGS_PER_METHOD=5 $(BIN)/pytest -q tests/sharding/test_random_shardings.py tests/sharding/long_checks.py

test-network: .venv/installed-mpi
	PYTHONPATH=tests $(BIN)/python tests/sharding/two_machines.py

test-llama-cpp: packages-for-bench .venv/installed-bench
	$(BIN)/python -m pytest -q -s tests/llama_cpp_checks.py

# test_training.py needs transformers, which is not installed there.
test-wine: TESTS ?= $(addprefix tests/,backends custom fft ir kernel lazy linalg nn passes planner runtime support tensor tracing)
test-wine: packages-for-test-wine .venv/installed-dev
	tests/other_system.sh wine -n auto --ignore tests/nn/test_training.py $(TESTS)
	$(BIN)/pytest -q tests/exporting/wine_checks.py

# That Python has no PyTorch, which the test of a growing cache needs.
test-arm: TESTS ?= tests/kernel/test_opts.py tests/tracing/test_jit.py tests/runtime/test_versions.py
test-arm: packages-for-test .venv/installed-dev
	tests/other_system.sh arm -k "not growing_cache" $(TESTS)

gpu-check: .venv/installed-dev
	$(BIN)/treadle devices $(GPU) --check
	GPU_CHECK=$(GPU) $(BIN)/pytest -q tests/gpu/test_ops.py tests/gpu/test_running.py
	$(BIN)/python -m benchmarks.gpu --device $(GPU) --torch-device $(TORCH_DEVICE)

fuzz: .venv/installed-dev
	$(FUZZ) --minutes $(MINUTES) --only $(FUZZERS) $(SEED:%=--seed %) $(COUNT:%=--count %)

fuzz-opts: .venv/installed
	$(FUZZ) --only opts --seed 0 --count 4000

fuzz-chains: .venv/installed
	$(FUZZ) --only chains --seed 0 --count 2000

onnx-cases: .venv/installed-onnx
	$(BIN)/python tests/onnx_cases.py

onnx-models: .venv/installed-dev
	$(BIN)/pytest -q -s tests/onnx/real_models.py

torch-samples: .venv/installed-dev
	$(BIN)/python tests/torch_samples.py $(SAMPLES:%=--samples %) $(NAMES)

test-cpus: .venv/installed-dev
	CPUS_LONG=1 $(BIN)/pytest -q tests/robustness/test_cpus.py -k reference

check-spills: .venv/installed-dev
	CPUS_LONG=1 $(BIN)/pytest -q --tb=line tests/robustness/test_cpus.py -k spill

test-growth: .venv/installed-dev
	GROWTH_LONG=1 $(BIN)/pytest -q -s tests/robustness/test_growth.py tests/robustness/test_threads.py

test-load: .venv/installed-dev
	$(BIN)/python tests/server/load.py $(OPTIONS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/installed
	$(BIN)/treadle demo

reference: .venv/installed-dev
	$(BIN)/python docs/make_reference.py

generate: .venv/installed-models
	$(BIN)/treadle generate "$$PROMPT"

chat: .venv/installed-models
	$(BIN)/treadle chat $(OPTIONS)

serve: .venv/installed-serve
	$(BIN)/treadle serve $(OPTIONS)

bench: packages-for-bench .venv/installed-bench
	$(BIN)/python -m benchmarks $(ROWS)

bench-waits: .venv/installed-dev
	$(BIN)/python -m benchmarks.waits

compare-code: .venv/installed-dev
	$(BIN)/python -m benchmarks.compare_code --base "$(BASE)" $(NAMES)

install-check:
	PYTHON="$(PYTHON)" tests/install_check.sh

packages-for-%:
	@PYTHON="$(PYTHON)" tests/install_packages.sh $*

# Not $(BIN)/python, which a venv that failed for want of ensurepip leaves behind.
$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# Most of the oracles' modules are never imported, so compiling them all beforehand would only add a minute.
.venv/installed-dev: PIP_OPTIONS := --no-compile
.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --editable ".[$*]"
	touch $@
