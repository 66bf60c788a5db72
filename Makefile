PYTHON ?= python3
BIN := .venv/bin
# One thread a process: the tests' models are tiny, and two test processes run at once.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest
# The tests start hundreds of processes, and each would compile vlrl anew.
unexport PYTHONDONTWRITEBYTECODE
GPU_CHECK := import sys, torch, vllm; sys.exit(not torch.cuda.is_available())

.PHONY: docs gpu-check demo install test test-unit test-slow test-slow-runs test-slow-rest test-vllm test-oldest test-fla test-wheel lint vllm-env

demo: .venv/.installed
	$(BIN)/vlrl demo

install: .venv/.installed-dev

test-unit: install
	$(PYTEST) -n 2 --dist worksteal tests/unit

test: install
	$(PYTEST) -n 2 --dist loadfile --no-loadscope-reorder

# There are two parts, so that `make --jobs=2` can run them side by side.
test-slow: test-slow-runs test-slow-rest

test-slow-runs: install
	$(PYTEST) -m "slow and not gpu" tests/runs

test-slow-rest: install
	$(PYTEST) -m "slow and not gpu" --ignore=tests/runs

test-vllm: vllm-env
	if $(BIN)/python -c '$(GPU_CHECK)' 2>/dev/null; then \
		scripts/offline.sh $(BIN)/python -m pytest -m vllm; \
	else \
		OMP_NUM_THREADS=1 scripts/offline.sh .venv-vllm/bin/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder -m "vllm and not gpu"; \
	fi

test-oldest: install
	scripts/test-oldest.sh

test-fla: install
	scripts/test-fla.sh

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

test-wheel:
	scripts/test-wheel.sh

vllm-env: install
	$(BIN)/python -c '$(GPU_CHECK)' 2>/dev/null || scripts/vllm-env.sh

docs: install
	$(BIN)/python scripts/config_docs.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pip that comes with Python 3.11 cannot resolve the extras.
$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.installed
