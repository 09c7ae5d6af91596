PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-all lint surface notebooks crash-test benchmarks server

demo: .venv/.invoices
	$(BIN)/validate-invoices --sample

test: .venv/.dev
	$(BIN)/pytest -n 2 -m 'not slow'

test-all: test
	$(BIN)/pytest -n 2 --dist worksteal -m slow

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

surface: .venv/.dev
	$(BIN)/python -m tests.test_public_surface

notebooks: .venv/.notebooks
	$(BIN)/python -m pip install --quiet jupyterlab
	$(BIN)/jupyter lab notebooks

crash-test: .venv/.dev
	COPILOT_TOOLS_KILLS=20 COPILOT_TOOLS_REFUNDS=1000 $(BIN)/pytest -n 2 -k kill_9 tests/graphs/invoice_validation tests/journal

benchmarks: .venv/.dev
	$(BIN)/python -m pip install --quiet --constraint constraints.txt dbos==3.9.0
	for name in queue workers provider dbos effects diff journal atomic rules workbench airline growth respond invoices imports; do $(BIN)/python -m benchmarks.$$name || exit; done

server: .venv/.server
	$(BIN)/langgraph dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.invoices .venv/.dev .venv/.notebooks .venv/.server: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@
