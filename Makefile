PYTHON ?= python3
BIN := .venv/bin

# The newest CUDA that the NVIDIA driver runs, as 12 or 13; empty where there is no driver.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | head -n 1)
EXTRA := $(if $(filter-out 9 10 11,$(CUDA)),$(if $(filter 12,$(CUDA)),[cuda12],[cuda13]))

.PHONY: demo test lint format docs bench

demo: .venv/demo$(CUDA).stamp
	$(BIN)/python examples/traffic/demo.py $(ARGS)

test: lint docs
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(ARGS)

CUDA_FILES = $(shell find gpugnok bench tests -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.cpp')

lint: .venv/test$(CUDA).stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CUDA_FILES)

format: .venv/test$(CUDA).stamp
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CUDA_FILES)

# Any warning fails the build. It starts afresh, so that no page of a removed name survives.
docs: .venv/docs.stamp
	rm -rf docs/api build/docs
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs
	@echo "The manual is at build/docs/index.html"

bench: .venv/bench$(CUDA).stamp
	$(BIN)/python -m bench $(ARGS)

.venv/pip.stamp:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	touch $@

.venv/demo$(CUDA).stamp: pyproject.toml .venv/pip.stamp
	$(BIN)/python -m pip install --quiet -e '.$(EXTRA)' --group demo
	touch $@

.venv/test$(CUDA).stamp: pyproject.toml .venv/pip.stamp
	$(BIN)/python -m pip install --quiet -e '.$(EXTRA)' --group test $(if $(EXTRA),,--group nvrtc)
	touch $@

.venv/bench$(CUDA).stamp: .venv/test$(CUDA).stamp
	$(BIN)/python -m pip install --quiet --group bench
	touch $@

.venv/docs.stamp: pyproject.toml .venv/pip.stamp
	$(BIN)/python -m pip install --quiet -e . --group docs
	touch $@
