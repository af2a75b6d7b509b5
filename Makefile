# Every target builds what it needs in .venv. PYTHON is the interpreter whose torch to use.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest
KERNEL_SOURCE := $(wildcard mxfp4_linear/kernels/*/source/* mxfp4_linear/kernels/cuda/*/*.cu*)
# Without cached bytecode, every test process would compile torch and Transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-gpu test-engines test-architectures test-tools lint format

demo: environment-demo
	$(BIN)/python examples/demo.py

test: environment-test
	$(PYTEST) -n auto --maxprocesses 8 --dist worksteal

test-slow: environment-test environment-older-clang
	$(PYTEST) -m slow

test-gpu: environment-test
	$(PYTEST) -m gpu -n 4

test-engines: environment-demo
	$(BIN)/python tests/engines/run.py

test-tools: environment-tools
	.venv-tools/bin/python -m pytest -m tools tests/checkpoints tests/calibration

test-architectures: environment-demo
	$(BIN)/python tests/engines/run.py --architectures

lint: environment-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNEL_SOURCE)
	$(BIN)/mypy

format: environment-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNEL_SOURCE)

environment-%:
	@$(PYTHON) scripts/environment.py $*
