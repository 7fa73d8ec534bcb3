PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu installed

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: .venv/ready
	$(BIN)/python examples/digits.py

test: .venv/ready
	$(BIN)/pytest -q -n auto --maxprocesses 8

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/energyql fmt --check models/*.eqm

# Where there is a GPU, the tests run on it too.
gpu: .venv/ready
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/pytest -q
	cd benchmarks && ../$(BIN)/python zoo.py --device cuda --sizes usual huge --calls fit sample

installed: .venv/ready
	bash .ci/installed
