# Each target sets up what it needs in $(VENV). The kernels are built once, and again when their
# sources change.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
TORCH := torch==2.13.0
NATIVE := $(shell find csrc -type f -not -name CMakeLists.txt -not -name '*.md')
FORMATTED := $(NATIVE) $(wildcard tests/cuda/emulator/*.h tests/cuda/emulator/*.cpp tests/native/*.cpp bench/*.cpp) \
	$(wildcard fastcl/estimators/export/c/*.c tests/firmware/*.c)
BUILD_INPUTS := $(NATIVE) csrc/CMakeLists.txt setup.py pyproject.toml

# A checkout builds CUDA kernels only for a GPU that it has.
ifeq ($(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),)
export FASTCL_BUILD ?= cpu
else
export TORCH_CUDA_ARCH_LIST ?= native
endif
READ_EXTRA := import sys, tomllib; \
	print(*tomllib.load(sys.stdin.buffer)['project']['optional-dependencies'][sys.argv[1]], sep='\n')
BENCHING := $(VENV)/.with-experiments $(VENV)/.with-bench
DEVELOPING := $(BENCHING) $(VENV)/.with-dev

# Avalanche needs torchvision, which does not import beside the CPU build of the torch above.
AVALANCHE_VENV ?= .venv-avalanche
AVALANCHE_TORCH := torch==2.14.1 torchvision==0.29.1
BENCH := -m pytest -q --benchmark-max-time 0.3 --benchmark-columns min,median,iqr,rounds
TEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2

.PHONY: demo docs test test-deep test-installs bench bench-peers results gpu-check lint format

demo: $(VENV)/.built
	$(BIN)/python examples/add_classes.py

# Rewrites the generated pages of docs/reference, and builds the site in build/site.
docs: $(DEVELOPING)
	$(BIN)/python -m scripts.manual.reference
	$(BIN)/mkdocs build

test: $(DEVELOPING)
	$(TEST) --dist worksteal

# The tests of one xdist_group share a process, and so a slow fixture or most of the memory.
test-deep: $(DEVELOPING)
	$(TEST) --dist loadgroup -m deep

test-installs:
	$(PYTHON) scripts/check_installs.py

# OPTIONS go to pytest, as in OPTIONS=--benchmark-autosave.
bench: $(BENCHING)
	$(BIN)/python $(BENCH) --rounds 4 --benchmark-min-rounds 3 $(OPTIONS) bench

# Rewrites the table and the chart in docs/background/performance.md. DATA is the folder of MNIST.
bench-peers: $(BENCHING) $(VENV)/.with-peers $(AVALANCHE_VENV)/.installed
	mkdir -p build/bench
	$(BIN)/python $(BENCH) --peers $(OPTIONS) bench --benchmark-json build/bench/main.json
	$(AVALANCHE_VENV)/bin/python $(BENCH) --peers $(OPTIONS) bench/test_gem.py bench/test_gem_step.py \
		$(if $(DATA),--data $(DATA)) --benchmark-json build/bench/gem.json
	$(BIN)/python bench/publish.py build/bench/main.json build/bench/gem.json

# Rewrites the tables in docs/background/results.md. OPTIONS go to the script, as in OPTIONS='copy --afresh'.
results: $(DEVELOPING)
	$(BIN)/python -m bench.results $(if $(DATA),--data $(DATA)) $(OPTIONS)

# Uses the torch that $(PYTHON) already has, and installs nothing. OUTPUT is the report's folder.
gpu-check:
	$(PYTHON) bench/gpu_check.py $(if $(OUTPUT),--output "$(OUTPUT)")

lint: $(DEVELOPING)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: $(DEVELOPING)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(FORMATTED)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: $(BUILD_INPUTS) | $(BIN)/python
	$(PIP) $(TORCH) --editable .
	touch $@

# Installing '.[extra]' would build the kernels again.
$(VENV)/.with-%: $(VENV)/.built
	$(BIN)/python -c "$(READ_EXTRA)" $* < pyproject.toml > $(VENV)/$*.txt
	$(PIP) $(TORCH) --requirement $(VENV)/$*.txt
	touch $@

$(AVALANCHE_VENV)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(AVALANCHE_VENV)
	$(AVALANCHE_VENV)/bin/python -m pip install --quiet $(AVALANCHE_TORCH) --editable '.[experiments,avalanche]'
	touch $@
