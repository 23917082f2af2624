PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint requirements.lock

# Tests start thousands of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all recordings verdicts lint bench lock

demo: .venv/.demo
	$(BIN)/stallwatch demo

test: .venv/.dev
	$(BIN)/pytest $(or $(ARGS),-m quick --numprocesses 2)

test-all: .venv/.dev
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

recordings: .venv/.dev
	RECORD=1 EVERY_FRAMEWORK=1 $(BIN)/pytest --numprocesses 3 tests/scenarios/test_scenarios.py $(ARGS)
	$(MAKE) verdicts

verdicts: .venv/.dev
	$(BIN)/python -m tests.replay.recordings

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(if $(ARGS),,EVERY_FRAMEWORK=1 $(BIN)/pytest --numprocesses 2)
	$(BIN)/python -m tests.benchmarks $(ARGS)

lock:
	rm -rf .venv
	: > requirements.lock
	$(MAKE) .venv/.dev
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "This needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml requirements.lock | $(BIN)/pip
	$(INSTALL) --editable '.[demo]'
	touch $@

.venv/.dev: pyproject.toml requirements.lock | $(BIN)/pip
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(INSTALL) --editable '.[demo,postgres]' --group dev
	touch $@
