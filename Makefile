PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

# Two ranks, unless the machine has exactly one accelerator.
DEMO_RANKS = $(shell $(BIN)/python -c "import torch; print(1 if torch.accelerator.device_count() == 1 else 2)")

.PHONY: demo test check benchmark models

demo: .venv/ready
	$(BIN)/python examples/python_reference.py runs/python-reference.jsonl
	$(BIN)/hyper-parallel train examples/demo.yaml --nproc $(DEMO_RANKS)
	$(BIN)/python examples/complete.py runs/demo/model 'The "with" statement is used to'

test: .venv/ready
	$(BIN)/pytest -q

check: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/ready
	$(INSTALL) --editable '.[benchmark]'
	PATH="$(CURDIR)/$(BIN):$$PATH" python benchmarks/cpu_step.py

models: .venv/ready
	$(BIN)/python -m tests.model_table

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) "$$(grep '^torch==' constraints.txt)"
	$(INSTALL) --editable '.[dev]'
	touch $@
