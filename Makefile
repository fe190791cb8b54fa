PYTHON ?= python3
VENV ?= .venv
OLDEST := .venv-oldest
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
ENGINES ?= .engines

.PHONY: demo test test-all test-browser test-engines test-gpu test-gpu-kernel test-versions lint

demo: $(INSTALLED)
	$(BIN)/mediator demo --overwrite

# Tiny models gain nothing from threads, so two processes with one thread each are faster.
# Each starts with one half of the tests, so that a file's fixtures are seldom built twice.
PYTEST := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-all: $(INSTALLED)
	$(PYTEST)

# The playground in Chromium or Chrome, which must be on PATH or named by BROWSER_PATH.
test-browser: $(INSTALLED)
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/python -m pytest tests/browser

# Real merges on vLLM and llama.cpp, which get an environment of their own.
test-engines: $(ENGINES)/.installed
	PATH="$(abspath $(ENGINES))/vllm/bin:$$PATH:$(abspath $(ENGINES))/llama.cpp/bin" \
	LLAMA_CPP="$(abspath $(ENGINES))/converters" $(ENGINES)/vllm/bin/python -m pytest -rP tests/engines

$(ENGINES)/.installed: tests/engines/install.sh
	PYTHON=$(PYTHON) $< "$(abspath $(ENGINES))"
	touch $@

# The GPU tests and the speed benchmark. Add MERGE=DIR to time a real merge in place of a random one.
test-gpu: $(INSTALLED)
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA device.")'
	$(BIN)/python -m pytest tests/kernels
	$(BIN)/python benchmarks/speed.py $(MERGE) --device cuda

# The GPU's kernels without a GPU: run in Triton's interpreter, and compiled for Ampere and Hopper.
test-gpu-kernel: $(INSTALLED)
	$(BIN)/python -m pip install triton
	TRITON_INTERPRET=1 $(PYTEST) tests/kernels/test_banks.py tests/end_to_end/test_simulated_device.py -k triton
	for dtype in bfloat16 float16 float32; do $(BIN)/python tests/support/compile_kernels.py $$dtype 80 90 || exit; done

# The tests under the oldest supported transformers and the newest. Each opens what the other saved.
test-versions: $(INSTALLED)
	$(BIN)/python -m pip install --upgrade 'transformers<6'
	$(MAKE) $(OLDEST)/.installed VENV=$(OLDEST) PINS=transformers==5.17.0
	OTHER_PYTHON=$(BIN)/python $(MAKE) test-all VENV=$(OLDEST)
	OTHER_PYTHON=$(OLDEST)/bin/python $(MAKE) test-all

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Python compiles the few modules that are used, which is quicker than pip compiling all.
$(INSTALLED): pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile torch==2.13.0
	$(BIN)/python -m pip install --no-compile -e ".[dev]" $(PINS)
	touch $@
