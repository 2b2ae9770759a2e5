# The version in .python-version, if it is installed, can run every extra. Otherwise python3 is used.
PYTHON ?= $(shell python$$(cat .python-version) -c 'import sys; print(sys.executable)' 2>/dev/null || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable

# Only the modules that are used get compiled, at their first import, so their bytecode must be cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: $(VENV)/.base
	$(BIN)/udcsit demo

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip: .python-version
	$(PYTHON) -m venv --clear $(VENV)

$(VENV)/.base: $(BIN)/pip pyproject.toml constraints.txt
	$(INSTALL) .
	touch $@

$(VENV)/.dev: $(BIN)/pip pyproject.toml constraints.txt
	$(INSTALL) ".[dev]"
	touch $@ $(VENV)/.base
