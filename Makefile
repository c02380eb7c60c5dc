PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest
BARE := .venv-bare

.PHONY: demo test test-oldest test-bare

demo: .venv/.core
	$(BIN)/plait demo

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadfile --durations 5

# The core tests on the oldest transformers, tokenizers, NumPy and pyarrow that plait supports.
test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/pytest -n 2 --dist loadfile -m "not newest"

# The core tests where torch is not installed.
test-bare: $(BARE)/.ready
	$(BARE)/bin/pytest -n 2 --dist loadfile -m "not newest"

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.core constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[torch,dask,fast,dev]'
	touch $@

$(OLDEST)/.ready: pyproject.toml constraints.txt Makefile
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --constraint constraints.txt --editable '.[torch]' \
		'transformers==4.46.*' 'numpy==1.26.*' 'pyarrow==14.*' accelerate pytest pytest-xdist
	touch $@

$(BARE)/.ready: pyproject.toml
	$(PYTHON) -m venv $(BARE)
	$(BARE)/bin/pip install --quiet --editable . pytest pytest-xdist
	touch $@
